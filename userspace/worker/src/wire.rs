//! What a front end and a worker say to each other: one call, and then its reply.

use std::time::Duration;

use trimtab_hint::Class;

/// The longest request or reply, which is also gRPC's usual limit.
pub const LONGEST: usize = 4 << 20;
/// The length of either head.
pub const HEAD: usize = 16;
const VERSION: u8 = 1;

fn pack(small: u8, medium: u16, length: usize, time: u64) -> [u8; HEAD] {
    let front = u64::from(VERSION)
        | u64::from(small) << 8
        | u64::from(medium) << 16
        | (length as u64) << 32;
    (u128::from(time) << 64 | u128::from(front)).to_le_bytes()
}

fn unpack(head: [u8; HEAD]) -> Option<(u8, u16, usize, u64)> {
    let bits = u128::from_le_bytes(head);
    let length = (bits >> 32) as u32 as usize;
    let fields = (head[1], (bits >> 16) as u16, length, (bits >> 64) as u64);
    (head[0] == VERSION && length <= LONGEST).then_some(fields)
}

fn nanos(span: Duration) -> u64 {
    u64::try_from(span.as_nanos()).unwrap_or(u64::MAX)
}

/// It is followed by the method's name and by the request.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct CallHead {
    /// The front end's decision.
    pub class: Class,
    /// The time that the call has left. The two sides share no clock.
    pub timeout: Option<Duration>,
    /// A length.
    pub method: u16,
    /// Likewise.
    pub request: usize,
}

impl CallHead {
    /// As it is sent.
    pub fn to_bytes(self) -> [u8; HEAD] {
        pack(self.class as u8, self.method, self.request, self.timeout.map_or(u64::MAX, nanos))
    }

    /// `None` if it makes no sense.
    pub fn read(head: [u8; HEAD]) -> Option<Self> {
        let (class, method, request, time) = unpack(head)?;
        let class = [Class::Latency, Class::Normal, Class::Batch]
            .into_iter()
            .find(|it| *it as u8 == class)?;
        let timeout = (time != u64::MAX).then(|| Duration::from_nanos(time));
        Some(Self { class, timeout, method, request })
    }
}

/// It is followed by the reply or, with any code but 0, by a message.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ReplyHead {
    /// gRPC's status.
    pub code: u8,
    /// The CPU time that the call took.
    pub cost: Duration,
    /// Of what follows.
    pub length: usize,
}

impl ReplyHead {
    /// As it is sent.
    pub fn to_bytes(self) -> [u8; HEAD] {
        pack(self.code, 0, self.length, nanos(self.cost))
    }

    /// `None` if it makes no sense.
    pub fn read(head: [u8; HEAD]) -> Option<Self> {
        let (code, _, length, cost) = unpack(head)?;
        Some(Self { code, cost: Duration::from_nanos(cost), length })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_head_reads_back_unless_it_is_too_long_or_of_another_version() {
        let timeout = Some(Duration::from_secs(9));
        let call = CallHead { class: Class::Batch, timeout, method: 300, request: LONGEST };
        assert_eq!(CallHead::read(call.to_bytes()), Some(call));
        assert_eq!(CallHead::read(CallHead { request: LONGEST + 1, ..call }.to_bytes()), None);
        assert_eq!(ReplyHead::read([2; HEAD]), None);
    }

    proptest! {
        #[test]
        fn any_head_that_is_taken_is_within_the_limit_and_means_the_same_again(mut head: [u8; HEAD]) {
            // Or hardly any would pass.
            (head[0], head[1], head[7]) = (head[0] % 2, head[1] % 5, head[7] % 2);
            if let Some(call) = CallHead::read(head) {
                prop_assert!(call.request <= LONGEST && call.to_bytes() == head);
            }
            if let Some(reply) = ReplyHead::read(head) {
                prop_assert!(reply.length <= LONGEST && ReplyHead::read(reply.to_bytes()) == Some(reply));
            }
        }
    }
}
