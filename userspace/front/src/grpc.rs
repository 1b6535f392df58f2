//! gRPC's headers and framing, over HTTP/2.

use std::time::Duration;

use bytes::Bytes;
use h2::server::SendResponse;
use http::{HeaderMap, HeaderValue, Response};
use percent_encoding::{CONTROLS, percent_encode};
use trimtab_worker::{Code, Status};

/// A byte that says whether a message is compressed, and four for its length.
pub const PREFIX: usize = 5;
/// So much of a reply is queued whether or not its client reads.
pub const SMALL: usize = 4096;
/// Of a status. Clients take only a few KiB of headers.
const LONGEST_MESSAGE: usize = 2048;

/// The value of `grpc-timeout`: up to eight digits, and a unit.
pub fn timeout(value: &[u8]) -> Option<Duration> {
    let (unit, digits) = value
        .split_last()
        .filter(|(_, digits)| digits.len() <= 8 && digits.iter().all(u8::is_ascii_digit))?;
    let count: u64 = str::from_utf8(digits).ok()?.parse().ok()?;
    Some(match unit {
        b'H' => Duration::from_secs(count * 3600),
        b'M' => Duration::from_secs(count * 60),
        b'S' => Duration::from_secs(count),
        b'm' => Duration::from_millis(count),
        b'u' => Duration::from_micros(count),
        b'n' => Duration::from_nanos(count),
        _ => return None,
    })
}

/// The one message of a request's body.
pub fn message(body: &[u8]) -> Result<&[u8], Status> {
    let cut_short = || Status::new(Code::Internal, "the request is cut short");
    let (&[compressed, length @ ..], message) =
        body.split_first_chunk::<PREFIX>().ok_or_else(cut_short)?;
    match message.len().cmp(&(u32::from_be_bytes(length) as usize)) {
        _ if compressed != 0 => Err(Status::new(Code::Unimplemented, "send it uncompressed")),
        std::cmp::Ordering::Less => Err(cut_short()),
        std::cmp::Ordering::Equal => Ok(message),
        _ => Err(Status::new(Code::Unimplemented, "only unary calls are served")),
    }
}

fn heads(code: u8) -> (Response<()>, HeaderMap) {
    let (mut response, mut status) = (Response::new(()), HeaderMap::new());
    response.headers_mut().insert("content-type", HeaderValue::from_static("application/grpc"));
    status.insert("grpc-status", u16::from(code).into());
    (response, status)
}

/// Ends a call with any code but 0. That fails only if the client has gone, or has had its answer.
pub fn refuse(client: &mut SendResponse<Bytes>, code: u8, message: &[u8]) {
    const ESCAPED: &percent_encoding::AsciiSet = &CONTROLS.add(b'%').add(b' ');
    let (mut response, mut status) = heads(code);
    let message = &message[..message.len().min(LONGEST_MESSAGE)];
    let message = HeaderValue::try_from(percent_encode(message, ESCAPED).to_string());
    message.into_iter().for_each(|message| _ = status.insert("grpc-message", message));
    response.headers_mut().extend(status);
    let _ = client.send_response(response, true);
}

/// Ends a call with its reply. It returns once the client has had room for all but a [`SMALL`] part.
pub async fn reply(client: &mut SendResponse<Bytes>, reply: Vec<u8>) -> Result<(), h2::Error> {
    let (response, status) = heads(0);
    let mut rest = Bytes::from([&[0][..], &(reply.len() as u32).to_be_bytes(), &reply].concat());
    drop(reply);
    let mut stream = client.send_response(response, false)?;
    while rest.len() > SMALL {
        stream.reserve_capacity(rest.len());
        let room = std::future::poll_fn(|task| stream.poll_capacity(task)).await;
        let part = rest.split_to(room.ok_or(h2::Reason::CANCEL)??.min(rest.len()));
        // A copy, since a slice would keep the whole reply.
        stream.send_data(Bytes::copy_from_slice(&part), false)?;
    }
    stream.send_data(Bytes::copy_from_slice(&rest), false)?;
    stream.send_trailers(status)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn timeouts_and_messages_are_read_as_the_protocol_has_them() {
        assert_eq!(timeout(b"250m"), Some(Duration::from_millis(250)));
        assert_eq!(timeout(b"99999999H"), Some(Duration::from_secs(99_999_999 * 3600)));
        assert!([&b""[..], b"S", b"5", b"-1S", b"123456789S"].map(timeout) == [None; 5]);
        let code = |body: &[u8]| message(body).map(<[u8]>::len).map_err(|status| status.code);
        assert_eq!(code(&[0, 0, 0, 0, 1, 9]), Ok(1));
        assert_eq!([code(&[0, 0]), code(&[0, 0, 0, 0, 2, 9])], [Err(Code::Internal); 2]);
        assert_eq!([code(&[1, 0, 0, 0, 0]), code(&[0; 10])], [Err(Code::Unimplemented); 2]);
    }

    proptest! {
        #[test]
        fn a_timeout_is_digits_and_a_unit(digits in "[0-9+ é-]{0,3}[0-9]{0,8}", unit in "[HMSmunx]") {
            let is_count = (1..=8).contains(&digits.len()) && digits.bytes().all(|it| it.is_ascii_digit());
            let read = timeout(format!("{digits}{unit}").as_bytes());
            prop_assert_eq!(read.is_some(), is_count && unit != "x");
        }

        #[test]
        fn only_a_whole_plain_message_is_taken(body in prop::collection::vec(0..3u8, 0..9)) {
            let is_whole = body.len() >= PREFIX && body[..PREFIX] == [0, 0, 0, 0, (body.len() - PREFIX) as u8];
            prop_assert_eq!(message(&body).ok(), is_whole.then(|| &body[PREFIX..]));
        }
    }
}
