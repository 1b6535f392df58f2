//! An interface's root qdisc, through netlink. Only fq holds a packet until the time on its stamp.

use std::io;

use netlink_packet_core::{
    DecodeError, DefaultNla, Emitable, NLM_F_ACK, NLM_F_CREATE, NLM_F_DUMP, NLM_F_EXCL,
    NLM_F_REQUEST, NetlinkDeserializable, NetlinkHeader, NetlinkMessage, NetlinkPayload,
    NlasIterator, parse_string,
};
use netlink_packet_route::RouteNetlinkMessage;
use netlink_packet_route::tc::{TcAttribute, TcHandle, TcHeader, TcMessage, TcOption};
use rustix::net::{
    AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, recv, send, socket_with,
};

/// "tr". The kernel's own qdiscs have the handle 0, and `tc` numbers an operator's from 0x8001.
const OUR_HANDLE: TcHandle = TcHandle { major: 0x7472, minor: 0 };
const TCA_FQ_PLIMIT: u16 = 1;
const TCA_FQ_FLOW_PLIMIT: u16 = 2;
/// For each socket. At fq's usual 100, small datagrams that have been paid for would be dropped.
const PACKETS_A_SOCKET: u32 = 1000;
/// For all of a queue's sockets. The packets that one flow has waiting could fill fq's usual 10,000,
/// and then others' would be dropped.
const PACKETS_A_QUEUE: u32 = 500_000;

/// The name of whatever the kernel gives an interface by itself.
pub const DEFAULT: &str = "default";
/// The name of Trimtab's.
pub const OURS: &str = "trimtab";

/// A qdisc's place and kind. The rest is not parsed, so that no stranger's options can fail a dump.
struct Qdisc(TcHeader, String);

impl NetlinkDeserializable for Qdisc {
    type Error = DecodeError;

    fn deserialize(_: &NetlinkHeader, payload: &[u8]) -> Result<Self, DecodeError> {
        let header = TcHeader::parse(payload)?;
        let mut attributes =
            NlasIterator::new(&payload[header.buffer_len()..]).map_while(Result::ok);
        let kind = attributes.find(|attribute| attribute.kind() == libc::TCA_KIND);
        Ok(Self(
            header,
            kind.map(|kind| parse_string(kind.value())).transpose()?.unwrap_or_default(),
        ))
    }
}

/// An interface's root qdisc.
#[derive(Debug)]
pub struct Root {
    handle: TcHandle,
    /// As `tc` calls it.
    pub kind: String,
    /// It is fq, or mq over nothing but fq.
    pub paces: bool,
    /// Under mq, the class of each queue that is in use and lacks fq.
    lacking: Vec<TcHandle>,
}

impl Root {
    /// For the journal.
    pub fn name(&self) -> &str {
        match self.handle {
            TcHandle::UNSPEC => DEFAULT,
            OUR_HANDLE => OURS,
            _ => &self.kind,
        }
    }

    /// Whether it does not pace, and is someone else's.
    pub fn is_in_the_way(&self) -> bool {
        !self.paces && ![TcHandle::UNSPEC, OUR_HANDLE].contains(&self.handle)
    }
}

/// Sends a request, and returns each qdisc in the answer.
fn ask(request: RouteNetlinkMessage, flags: u16) -> io::Result<Vec<Qdisc>> {
    let mut request = NetlinkMessage::from(request);
    request.header.flags = flags | NLM_F_REQUEST | NLM_F_ACK;
    request.finalize();
    let (mut qdiscs, mut buffer) = (Vec::new(), vec![0; 32 << 10]);
    let bytes = &mut buffer[..request.buffer_len()];
    request.serialize(bytes);
    let socket = socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None)?;
    send(&socket, bytes, SendFlags::empty())?;
    loop {
        let (length, _) =
            rustix::io::retry_on_intr(|| recv(&socket, &mut buffer[..], RecvFlags::empty()))?;
        let mut rest = &buffer[..length];
        while !rest.is_empty() {
            let message = NetlinkMessage::<Qdisc>::deserialize(rest).map_err(io::Error::other)?;
            rest =
                rest.get(message.header.length.next_multiple_of(4) as usize..).unwrap_or_default();
            let status = match message.payload {
                NetlinkPayload::InnerMessage(qdisc) => {
                    qdiscs.push(qdisc);
                    continue;
                }
                NetlinkPayload::Done(done) => done.code,
                NetlinkPayload::Error(error) => error.raw_code(),
                _ => continue,
            };
            return if status == 0 {
                Ok(qdiscs)
            } else {
                Err(io::Error::from_raw_os_error(-status))
            };
        }
    }
}

fn find_root(interface: u32) -> io::Result<Option<Root>> {
    let mut qdiscs =
        ask(RouteNetlinkMessage::GetQueueDiscipline(TcMessage::default()), NLM_F_DUMP)?;
    qdiscs.retain(|Qdisc(place, _)| place.index.cast_unsigned() == interface);
    let Some(Qdisc(root, kind)) = qdiscs.iter().find(|it| it.0.parent == TcHandle::ROOT) else {
        return Ok(None);
    };
    let children = qdiscs.iter().filter(|Qdisc(place, _)| place.parent.major == root.handle.major);
    let lacking: Vec<TcHandle> = children.filter(|it| it.1 != "fq").map(|it| it.0.parent).collect();
    let paces = kind == "fq" || (kind == "mq" && lacking.is_empty());
    Ok(Some(Root { handle: root.handle, kind: kind.clone(), paces, lacking }))
}

/// The root qdisc of the interface with this index.
pub fn read(interface: u32) -> io::Result<Root> {
    // A dump can skip an interface while another is deleted, and does not say so.
    let root = find_root(interface).transpose().or_else(|| find_root(interface).transpose());
    // One that has never been up has no qdisc.
    root.unwrap_or_else(|| {
        Ok(Root {
            handle: TcHandle::UNSPEC,
            kind: "noop".to_owned(),
            paces: false,
            lacking: Vec::new(),
        })
    })
}

fn about(interface: u32, parent: TcHandle, handle: TcHandle) -> TcMessage {
    let header = TcHeader { index: interface.cast_signed(), parent, handle, ..TcHeader::default() };
    TcMessage::from_parts(header, Vec::new())
}

fn add(interface: u32, parent: TcHandle, handle: TcHandle, kind: &str) -> io::Result<()> {
    let mut message = about(interface, parent, handle);
    message.attributes.push(TcAttribute::Kind(kind.to_owned()));
    if kind == "fq" {
        let limits = [(TCA_FQ_PLIMIT, PACKETS_A_QUEUE), (TCA_FQ_FLOW_PLIMIT, PACKETS_A_SOCKET)]
            .map(|(kind, packets)| {
                TcOption::Other(DefaultNla::new(kind, packets.to_ne_bytes().into()))
            });
        message.attributes.push(TcAttribute::Options(limits.into()));
    }
    // Without NLM_F_REPLACE, this displaces only a qdisc of the kernel's own.
    ask(RouteNetlinkMessage::NewQueueDiscipline(message), NLM_F_CREATE | NLM_F_EXCL).map(drop)
}

/// Puts in [`OURS`], which is an fq for each transmit queue in use, or goes back to the [`DEFAULT`].
pub fn write(interface: u32, name: &str) -> io::Result<()> {
    if name != OURS {
        let ours = about(interface, TcHandle::ROOT, OUR_HANDLE);
        return ask(RouteNetlinkMessage::DelQueueDiscipline(ours), 0).map(drop);
    }
    if read(interface)?.handle != OUR_HANDLE {
        match add(interface, TcHandle::ROOT, OUR_HANDLE, "mq") {
            // It has a single queue.
            Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => {
                return add(interface, TcHandle::ROOT, OUR_HANDLE, "fq");
            }
            outcome => outcome?,
        }
    }
    // Each graft stops the interface for a moment, and a NIC may have hundreds of queues that it does not use.
    let mut queues = read(interface)?.lacking.into_iter();
    let grafted = queues.try_for_each(|queue| add(interface, queue, TcHandle::UNSPEC, "fq"));
    grafted.inspect_err(|_| _ = write(interface, DEFAULT))
}
