//! Property tests of what people and files feed to the programs. `make fuzz` runs them for longer.

use proptest::prelude::*;
use proptest::sample::{Index, select};
use serde::Deserialize;
use serde_json::{Value, json};
use trimtab_engine::recording::{self, Header};
use trimtab_link::{Step, frame};
use trimtab_policy::{Bytes, CpuSet, Cpus, Decisions, Entry, Pattern, Rate, Span, Subsystem, Time};

use trimtab_subsystem::{Home, Policies};

use crate::config::tests::read;
use crate::{Catalogue, Visitor};
use trimtab_subsystem::choice::Choice;
use trimtab_subsystem::control::{self, Request};

const CONFIGS: [&str; 11] = [
    include_str!("../../../policies/card.toml"),
    include_str!("../../../policies/classes.toml"),
    include_str!("../../../policies/docker.toml"),
    include_str!("../../../policies/enclave.toml"),
    include_str!("../../../policies/memtier.toml"),
    include_str!("../../../policies/place.toml"),
    include_str!("../../../policies/shape.toml"),
    include_str!("../../../policies/steer.toml"),
    include_str!("../../../policies/systemd.toml"),
    include_str!("../../../policies/wake.toml"),
    include_str!("../../../policies/warm.toml"),
];

/// Amounts, lists of CPUs and paths that are right, nearly right and absurd.
fn word() -> impl Strategy<Value = String> {
    prop_oneof![
        " ?[-+]?[0-9]{0,22}([.,e][0-9]{0,20})? ?([kKmMGTPnuµ]i?)?(B|b|bit|bps|s|in|%)?(/s)?",
        "([0-9]{1,4}[-, :]){0,4}[0-9]{0,4}",
        "(0::|/sys/fs/cgroup|node:|file:|pci:|/)?(/|\\.|\\*|\\?| |0::|db|é|店|\\\\x2d|,){0,6}",
        "\\PC{0,8}",
    ]
}

fn json_value() -> impl Strategy<Value = Value> {
    let edges =
        select(vec![json!(0), json!(-1), json!(i64::MAX), json!(1e308), json!(1e-9), json!(true)]);
    let plain =
        prop_oneof![edges, any::<u16>().prop_map(Value::from), word().prop_map(Value::from)];
    plain.prop_recursive(2, 6, 3, |inner| prop::collection::vec(inner, 0..3).prop_map(Value::from))
}

fn reads_back<T>(text: &str) -> Result<(), TestCaseError>
where
    T: std::str::FromStr<Err: std::fmt::Display> + std::fmt::Display + std::fmt::Debug + PartialEq,
{
    match text.parse::<T>() {
        Ok(value) => prop_assert_eq!(value.to_string().parse().ok(), Some(value)),
        Err(error) => prop_assert!(error.to_string().len() > 10),
    }
    Ok(())
}

/// Whatever events the noise decodes to, each policy replays to the end or is reported as lost.
fn replay_noise<S: Subsystem>(policies: &[Entry<S>], noise: &[Vec<u8>]) {
    let decode = |bytes: &Vec<u8>| postcard::from_bytes::<S::Event>(bytes).ok();
    let events: Vec<S::Event> = noise.iter().filter_map(decode).collect();
    for entry in policies {
        let choice = Choice::new(entry.name, &[]).unwrap();
        let mut file = choice.header(S::NAME).encode().unwrap();
        for (at, events) in (0..).zip(events.chunks(3)) {
            let step =
                Step { now: Time(at * at * 7_000_000), briefing: (at % 4 == 0).then_some(at) };
            frame::write(&mut file, &(step, events, None::<Decisions<S>>), &mut Vec::new())
                .unwrap();
        }
        let mut reader = &file[..];
        Header::read(&mut reader).unwrap();
        let mut engine = choice.engine(policies).unwrap();
        let replay = recording::replay(&mut reader, &mut *engine.driver, |_, _, _| {});
        assert_eq!((replay.events, replay.damage), (events.len() as u64, None));
    }
}

struct Noise(Vec<Vec<u8>>);

impl Visitor for Noise {
    fn visit<H: Home>(&mut self, policies: Policies<H>) {
        replay_noise(policies, &self.0);
    }
}

/// Counts the subsystems that take a request for their own.
struct Owners<'a>(&'a Value, usize);

impl Visitor for Owners<'_> {
    fn visit<H: Home>(&mut self, _: Policies<H>) {
        self.1 += usize::from(H::Request::deserialize(self.0).is_ok());
    }
}

#[test]
fn every_way_to_write_a_config_gives_the_same() {
    let config = |cgroup: &str, cpu: &str, memory: &str, rate: &str| {
        read(format!(
            "[[limits.app]]\nname = 'a'\ncgroups = ['{cgroup}']\ncpu = {cpu}\nmemory = '{memory}'\n\
             [[memtier.target]]\ncgroup = '{cgroup}'\nslow = 'swap'\nrate = '{rate}'\n"
        ))
    };
    let clean = Ok(config("店.slice/my db", "1.5", "2GiB", "100MB").unwrap());
    assert_eq!(config("/店.slice/my db/", "'1500m'", "2Gi", "100MB/s"), clean);
    assert_eq!(config("/sys/fs/cgroup/店.slice/my db", "'150%'", "2G", "800Mbit"), clean);
    for sample in CONFIGS {
        assert_eq!(
            read(format!("\u{feff}{}", sample.replace('\n', "\r\n"))),
            Ok(read(sample).unwrap())
        );
    }
}

#[test]
fn an_endless_request_is_refused_at_its_limit() {
    let mut endless = std::io::BufReader::new(std::io::repeat(b'['));
    let refusal = control::read_request(&mut endless).unwrap_err();
    assert_eq!(refusal.to_string(), "the message is over the limit of 1 MiB");
}

proptest! {
    #[test]
    fn a_value_reads_back_the_same_or_is_refused(text in word()) {
        reads_back::<Bytes>(&text)?;
        reads_back::<Rate>(&text)?;
        reads_back::<Span>(&text)?;
        reads_back::<CpuSet>(&text)?;
        reads_back::<Pattern>(&text)?;
        reads_back::<trimtab_subsystem_memtier::mechanism::Tier>(&text)?;
        reads_back::<trimtab_link::window::Spec>(&text)?;
        // It is printed as a float, which has fewer digits than the largest amounts.
        if text.parse().ok() < Some(Cpus(1 << 50)) {
            reads_back::<Cpus>(&text)?;
        }
    }

    #[test]
    fn an_edited_config_reads_back_the_same_or_is_refused_with_a_line(
        samples in prop::sample::subsequence(&CONFIGS[..], 1..3),
        edits in prop::collection::vec((any::<Index>(), any::<Index>(), 0..8, json_value()), 1..4),
    ) {
        let all = samples.concat();
        let is_setting = |line: &&str| !line.is_empty() && !line.starts_with('#');
        let mut lines: Vec<String> = all.lines().filter(is_setting).map(str::to_owned).collect();
        for (at, other, act, value) in edits {
            let (at, other) = (at.index(lines.len()), other.get(&lines).clone());
            match (act, lines[at].split_once('=')) {
                (0, _) => lines[at].clear(),
                (1, _) | (_, None) => lines.insert(at, other),
                (_, Some((key, _))) => lines[at] = format!("{key}= {value}"),
            }
        }
        match read(lines.join("\n")) {
            Ok(config) => prop_assert_eq!(read(toml::to_string(&config).unwrap()), Ok(config)),
            Err(error) => prop_assert!(error.starts_with("t.toml:"), "{}", error),
        }
    }

    #[test]
    fn a_policys_parameter_is_taken_or_refused_by_name(value in json_value()) {
        struct TryEach(Value);

        impl Visitor for TryEach {
            fn visit<H: Home>(&mut self, policies: Policies<H>) {
                for entry in policies {
                    for param in entry.params(&Default::default()).unwrap() {
                        let setting = format!("{}={}", param.name, self.0).parse().unwrap();
                        let refusal = Choice::new(entry.name, &[setting]).unwrap().engine(policies).err();
                        assert!(refusal.is_none_or(|it| format!("{it:#}").contains(param.name)));
                    }
                }
            }
        }
        Catalogue::BUILT_IN.each(TryEach(value));
    }

    #[test]
    fn an_edited_request_reads_back_the_same_or_is_refused(
        mut request in select(vec![
            json!({ "request": "swap", "subsystem": "sched", "enclave": "a", "choice": { "policy": "fair" } }),
            json!({ "request": "heat", "cgroup": "db", "pid": 1, "width": 80 }),
            json!({ "request": "record", "subsystem": "wake", "enclave": null }),
            json!({ "request": "lease", "valid_for": "1s", "apps": [{ "name": "a/b", "members": [] }] }),
        ]),
        key: Index, value in json_value(), cut: Option<Index>,
    ) {
        let fields = request.as_object_mut().unwrap();
        let at = key.index(fields.len());
        *fields.values_mut().nth(at).unwrap() = value;
        let line = format!("{request}\n").into_bytes();
        let sent = &line[..cut.map_or(line.len(), |cut| cut.index(line.len()))];
        match control::read_request(&mut &*sent) {
            Ok(read) => {
                prop_assert_eq!((&read, sent.len()), (&request, line.len()));
                let owners = Catalogue::BUILT_IN.each(Owners(&read, 0)).1;
                let general = Request::deserialize(&read).ok();
                prop_assert!(owners + usize::from(general.is_some()) <= 1);
                if let Some(general) = general {
                    let again: Request = serde_json::from_value(json!(general)).unwrap();
                    prop_assert_eq!(json!(again), json!(general));
                }
            }
            Err(error) => prop_assert!(error.to_string().starts_with("the message is ")),
        }
    }

    #[test]
    fn a_recording_of_nonsense_replays_to_its_end(
        noise in prop::collection::vec(
            prop::collection::vec(prop_oneof![4 => 0..2u8, 3 => 0..9u8, 1 => Just(0xff), 1 => any::<u8>()], 48),
            30,
        ),
    ) {
        Catalogue::BUILT_IN.each(Noise(noise));
    }
}
