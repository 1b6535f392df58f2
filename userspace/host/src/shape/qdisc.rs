//! An interface's root qdisc, through netlink. Only fq holds a packet until the time on its stamp.

use std::io;

use rustix::net::{
    AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, recv, send, socket_with,
};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// "tr". The kernel's own qdiscs have the handle 0, and `tc` numbers an operator's from 0x8001.
const OUR_HANDLE: u32 = 0x7472 << 16;
const ROOT: u32 = u32::MAX;
const TCA_FQ_PLIMIT: u16 = 1;
const TCA_FQ_FLOW_PLIMIT: u16 = 2;
/// For each socket. At fq's usual 100, small datagrams that have been paid for would be dropped.
const PACKETS_A_SOCKET: u32 = 1000;
/// For all of a queue's sockets. The packets that one flow has waiting could fill fq's usual 10,000,
/// and then others' would be dropped.
const PACKETS_A_QUEUE: u32 = 500_000;

pub const DEFAULT: &str = "default";
pub const OURS: &str = "trimtab";

/// A netlink header, then a `tcmsg`.
#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Message {
    length: u32,
    kind: u16,
    flags: u16,
    sequence_and_port: [u32; 2],
    family: u32,
    interface: u32,
    handle: u32,
    parent: u32,
    info: u32,
}

#[derive(Debug)]
pub struct Root {
    handle: u32,
    /// As `tc` calls it.
    pub kind: String,
    /// It is fq, or mq over nothing but fq.
    pub paces: bool,
}

impl Root {
    /// For the journal.
    pub fn name(&self) -> &str {
        match self.handle {
            0 => DEFAULT,
            OUR_HANDLE => OURS,
            _ => &self.kind,
        }
    }

    /// Whether it does not pace, and is someone else's.
    pub fn is_in_the_way(&self) -> bool {
        !self.paces && self.handle != 0
    }
}

fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let mut bytes = [[4 + value.len() as u16, kind].as_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

/// Sends a request, and returns each qdisc in the answer with its kind.
fn ask(mut request: Message, attributes: &[u8]) -> io::Result<Vec<(Message, String)>> {
    let socket = socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None)?;
    request.length = (size_of::<Message>() + attributes.len()) as u32;
    request.flags |= (libc::NLM_F_REQUEST | libc::NLM_F_ACK) as u16;
    send(&socket, &[request.as_bytes(), attributes].concat(), SendFlags::empty())?;
    let (mut qdiscs, mut buffer) = (Vec::new(), vec![0; 32 << 10]);
    loop {
        let (length, _) =
            rustix::io::retry_on_intr(|| recv(&socket, &mut buffer[..], RecvFlags::empty()))?;
        let mut rest = &buffer[..length];
        while let Ok(([length, kind, _, _, status], _)) = <[u32; 5]>::read_from_prefix(rest) {
            let (message, after) =
                rest.split_at((length as usize).next_multiple_of(4).clamp(20, rest.len()));
            let kind = u16::read_from_prefix(kind.as_bytes()).map_or(0, |(kind, _)| kind);
            if matches!(kind.into(), libc::NLMSG_ERROR | libc::NLMSG_DONE) {
                return match status as i32 {
                    0 => Ok(qdiscs),
                    errno => Err(io::Error::from_raw_os_error(-errno)),
                };
            }
            // The kind is always the first attribute.
            if let Ok((qdisc, attributes)) = Message::read_from_prefix(message) {
                qdiscs.push((qdisc, crate::bpf::c_text(attributes.get(4..).unwrap_or_default())));
            }
            rest = after;
        }
    }
}

fn find_root(interface: u32) -> io::Result<Option<Root>> {
    let dump =
        Message { kind: libc::RTM_GETQDISC, flags: libc::NLM_F_DUMP as u16, ..Message::default() };
    let mut qdiscs = ask(dump, &[])?;
    qdiscs.retain(|(qdisc, _)| qdisc.interface == interface);
    let Some((root, kind)) = qdiscs.iter().find(|(qdisc, _)| qdisc.parent == ROOT) else {
        return Ok(None);
    };
    let mut children = qdiscs.iter().filter(|(qdisc, _)| qdisc.parent >> 16 == root.handle >> 16);
    let paces = kind == "fq" || (kind == "mq" && children.all(|(_, kind)| kind == "fq"));
    Ok(Some(Root { handle: root.handle, kind: kind.clone(), paces }))
}

pub fn read(interface: u32) -> io::Result<Root> {
    // A dump can skip an interface while another is deleted, and does not say so.
    let root = find_root(interface).transpose().or_else(|| find_root(interface).transpose());
    // One that has never been up has no qdisc.
    root.unwrap_or_else(|| Ok(Root { handle: 0, kind: "noop".to_owned(), paces: false }))
}

fn add(interface: u32, parent: u32, handle: u32, kind: &str) -> io::Result<()> {
    let mut attributes = attribute(libc::TCA_KIND, format!("{kind}\0").as_bytes());
    if kind == "fq" {
        let limits = [(TCA_FQ_PLIMIT, PACKETS_A_QUEUE), (TCA_FQ_FLOW_PLIMIT, PACKETS_A_SOCKET)]
            .map(|(kind, packets)| attribute(kind, packets.as_bytes()));
        attributes.extend(attribute(libc::TCA_OPTIONS, &limits.concat()));
    }
    // Without NLM_F_REPLACE, this displaces only a qdisc of the kernel's own.
    let flags = (libc::NLM_F_CREATE | libc::NLM_F_EXCL) as u16;
    let request = Message {
        kind: libc::RTM_NEWQDISC,
        flags,
        interface,
        parent,
        handle,
        ..Message::default()
    };
    ask(request, &attributes).map(drop)
}

/// Puts in [`OURS`], which is an fq for each transmit queue, or goes back to the [`DEFAULT`].
pub fn write(interface: u32, name: &str) -> io::Result<()> {
    if name != OURS {
        let (kind, handle) = (libc::RTM_DELQDISC, OUR_HANDLE);
        return ask(Message { kind, interface, parent: ROOT, handle, ..Message::default() }, &[])
            .map(drop);
    }
    let one_for_all = || add(interface, ROOT, OUR_HANDLE, "fq");
    if !["mq", "noop"].contains(&read(interface)?.kind.as_str()) {
        return one_for_all();
    }
    match add(interface, ROOT, OUR_HANDLE, "mq") {
        // It is not up yet, and turns out to have a single queue.
        Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => return one_for_all(),
        outcome => outcome?,
    }
    // The first class past the last queue does not exist.
    let refusal = (1..0xffff).find_map(|queue| add(interface, OUR_HANDLE | queue, 0, "fq").err());
    if read(interface)?.paces {
        return Ok(());
    }
    write(interface, DEFAULT).and(refusal.map_or(Ok(()), Err))
}
