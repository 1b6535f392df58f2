//! A flight as a Perfetto trace. The numbers are those of the fields in its `perfetto_trace.proto`.
//!
//! Switches and wake-ups go in as ftrace events, of which Perfetto makes its tracks for CPUs and threads,
//! and its wake-up arrows. All else goes on tracks of our own.

use std::collections::{BTreeMap, HashMap};
use std::io::{self, Write};

use trimtab_machinery::bpf::c_text;
use trimtab_machinery::cgroups::Cgroup;
use trimtab_subsystem::text::plain;
use zerocopy::IntoBytes;

use crate::Flight;
use crate::abi::*;
use crate::protobuf::Message;

const EVENTS_TO_A_PACKET: usize = 1000;
const LONGEST_NAME: usize = 80;
const LONGEST_DETAIL: usize = 4000;
const USUAL_PRIORITY: u8 = 120;
/// In an ftrace event's flags.
const IN_HARDIRQ: u8 = 0x08;

/// `TrackEvent.Type`.
#[derive(Clone, Copy)]
enum Mark {
    Begin = 1,
    End,
    Instant,
    Counter,
}

struct Trace<W> {
    out: W,
    tracks: HashMap<String, u64>,
    paths: HashMap<u64, String>,
}

fn is(moment: &tt_moment, kind: tt_moment_kind) -> bool {
    u32::from(moment.kind) == kind
}

fn name_of(moment: &tt_moment) -> String {
    c_text(moment.name.as_bytes())
}

/// The state in which a switch leaves a task, as ftrace reports it.
fn reported(state: u16) -> u16 {
    const IDLE: u16 = 0x402;
    match state {
        0x100 => state,
        _ if state & IDLE == IDLE => 0x80,
        _ if state & 0x7f == 0 => {
            if state == 0 {
                0
            } else {
                0x10
            }
        }
        _ => 1 << (state & 0x7f).ilog2(),
    }
}

impl<W: Write> Trace<W> {
    fn packet(&mut self, packet: Message) -> io::Result<()> {
        self.out.write_all(&Message::default().bytes(1, packet.number(10, 1u8)).0)
    }

    /// The id of a track, which is declared if it is new.
    fn track(&mut self, name: String, is_counter: bool) -> io::Result<u64> {
        if let Some(id) = self.tracks.get(&name) {
            return Ok(*id);
        }
        let id = self.tracks.len() as u64 + 1;
        let track = Message::default().number(1, id).bytes(2, &name);
        self.tracks.insert(name, id);
        self.packet(
            Message::default().bytes(60, if is_counter { track.bytes(8, "") } else { track }),
        )?;
        Ok(id)
    }

    fn mark(&mut self, at: u64, track: u64, mark: Mark, event: Message) -> io::Result<()> {
        self.packet(
            Message::default()
                .number(8, at)
                .bytes(11, event.number(9, mark as u8).number(11, track)),
        )
    }

    fn path(&self, cgroup: u64) -> String {
        self.paths
            .get(&cgroup)
            .map_or(format!("cgroup {cgroup}"), |path| plain(&format!("/{path}")))
    }

    fn name_threads(&mut self, flight: &Flight) -> io::Result<HashMap<u32, String>> {
        let mut latest = BTreeMap::<u32, &tt_moment>::new();
        for moment in
            flight.moments.iter().flatten().filter(|it| !is(it, TT_MOMENT_THROTTLED) && it.pid != 0)
        {
            latest
                .entry(moment.pid)
                .and_modify(|it| *it = if it.at < moment.at { moment } else { it })
                .or_insert(moment);
        }
        let mut tree = Message::default();
        let processes: BTreeMap<u32, &tt_moment> =
            latest.values().map(|it| (it.process, *it)).collect();
        for (process, any) in processes {
            let present = trimtab_machinery::procfs::name_in(format!("/proc/{process}").as_ref());
            let name = latest
                .get(&process)
                .map(|it| name_of(it))
                .or(Some(present).filter(|it| !it.is_empty()));
            let name = name.unwrap_or_else(|| name_of(any));
            tree =
                tree.bytes(1, Message::default().number(1, process).number(2, 0u8).bytes(3, name));
        }
        for (id, it) in &latest {
            tree = tree.bytes(
                2,
                Message::default().number(1, *id).bytes(2, name_of(it)).number(3, it.process),
            );
        }
        self.packet(Message::default().number(8, flight.from.0).bytes(2, tree))?;
        Ok(latest.into_iter().map(|(id, it)| (id, name_of(it))).collect())
    }

    fn cpu(
        &mut self,
        cpu: u32,
        moments: &[&tt_moment],
        names: &HashMap<u32, String>,
    ) -> io::Result<()> {
        let mut present: Option<&tt_moment> = None;
        for some in moments.chunks(EVENTS_TO_A_PACKET) {
            let mut bundle = Message::default().number(1, cpu);
            for it in some {
                let (event, detail) =
                    (Message::default().number(1, it.at).number(2, it.other), Message::default());
                let event = if is(it, TT_MOMENT_SWITCH) {
                    let leaves = present.replace(it).filter(|earlier| earlier.pid == it.other);
                    let name =
                        names.get(&it.other).cloned().or(leaves.map(name_of)).unwrap_or_default();
                    let priority = leaves.map_or(USUAL_PRIORITY, |it| it.priority);
                    let detail = detail
                        .bytes(1, name)
                        .number(2, it.other)
                        .number(3, priority)
                        .number(4, reported(it.state));
                    event.bytes(
                        4,
                        detail.bytes(5, name_of(it)).number(6, it.pid).number(7, it.priority),
                    )
                } else {
                    let detail =
                        detail.bytes(1, name_of(it)).number(2, it.pid).number(3, it.priority);
                    event
                        .number(5, if it.state == 0 { 0 } else { IN_HARDIRQ })
                        .bytes(20, detail.number(4, 1u8).number(5, cpu))
                };
                bundle = bundle.bytes(2, event);
            }
            self.packet(Message::default().bytes(1, bundle))?;
        }
        Ok(())
    }

    /// Each thread that was held tells of the same stretch, so those that overlap become one.
    fn throttling(&mut self, flight: &Flight) -> io::Result<()> {
        let each = flight.moments.iter().flatten().filter(|it| is(it, TT_MOMENT_THROTTLED));
        let mut stretches: Vec<[u64; 3]> =
            each.map(|it| [it.name[0], it.at, it.at + it.name[1]]).collect();
        stretches.retain(|[_, _, end]| *end > flight.from.0);
        stretches.sort_unstable();
        stretches.dedup_by(|later, earlier| {
            let overlaps = later[0] == earlier[0] && later[1] <= earlier[2];
            earlier[2] = if overlaps { earlier[2].max(later[2]) } else { earlier[2] };
            overlaps
        });
        for [cgroup, from, to] in stretches {
            let track = self.track(format!("{} throttled", self.path(cgroup)), false)?;
            self.mark(
                from.max(flight.from.0),
                track,
                Mark::Begin,
                Message::default().bytes(23, "throttled"),
            )?;
            self.mark(to, track, Mark::End, Message::default())?;
        }
        Ok(())
    }

    fn happenings(&mut self, flight: &Flight) -> io::Result<()> {
        for (subsystem, (at, happening)) in &flight.entries {
            let mut items = Vec::new();
            happening.each(&mut |kind, item, gauge| items.push((kind, format!("{item:?}"), gauge)));
            for (kind, text, gauge) in items {
                let cut = |length: usize| plain(&text.chars().take(length).collect::<String>());
                let detail = Message::default().bytes(10, "detail").bytes(6, cut(LONGEST_DETAIL));
                let name = cut(LONGEST_NAME);
                let name = if kind == "log" {
                    &name
                } else {
                    name.split(['(', ' ']).next().unwrap_or_default()
                };
                let track = self.track(format!("{subsystem} {kind}"), false)?;
                self.mark(
                    at.0,
                    track,
                    Mark::Instant,
                    Message::default().bytes(23, name).bytes(4, detail),
                )?;
                if let Some((cgroup, what, value)) = gauge {
                    let track = self.track(format!("{} {what}", self.path(cgroup)), true)?;
                    self.mark(at.0, track, Mark::Counter, Message::default().double(44, value))?;
                }
            }
        }
        Ok(())
    }
}

impl Flight {
    /// How long it is.
    pub fn length(&self) -> trimtab_policy::Span {
        let first = self.moments.iter().flatten().map(|it| it.at).min().unwrap_or(self.to.0);
        self.to - self.from.max(trimtab_policy::Time(first))
    }

    /// Writes it as a Perfetto trace.
    pub fn write(&self, out: impl Write) -> io::Result<()> {
        let cgroups = Cgroup::root().map(|root| root.descendants()).unwrap_or_default();
        let paths = cgroups.into_iter().map(|it| (it.id, it.path)).collect();
        let mut trace = Trace { out, tracks: HashMap::new(), paths };
        let names = trace.name_threads(self)?;
        for (cpu, moments) in (0..).zip(&self.moments) {
            let kept =
                moments.iter().filter(|it| it.at >= self.from.0 && !is(it, TT_MOMENT_THROTTLED));
            let mut kept: Vec<&tt_moment> = kept.collect();
            kept.sort_by_key(|it| it.at);
            trace.cpu(cpu, &kept, &names)?;
        }
        trace.throttling(self)?;
        trace.happenings(self)?;
        trace.out.flush()
    }
}
