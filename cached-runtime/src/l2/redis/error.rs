//! Tells a mistake in the set-up from an outage.

use fred::error::{Error, ErrorKind};
use fred::types::Resp3Frame as Frame;
use fred::types::config::Server;

use crate::l2::StoreError;

/// Replies that say "not now". Any other error reply is a mistake in the set-up.
const PASSING: [&str; 10] = [
    "READONLY",
    "OOM",
    "LOADING",
    "BUSY",
    "MISCONF",
    "CLUSTERDOWN",
    "MASTERDOWN",
    "NOREPLICAS",
    "TRYAGAIN",
    "max number of clients",
];

pub(super) fn error_in(frame: &Frame) -> Option<&str> {
    match frame {
        Frame::SimpleError { data, .. } => Some(data),
        _ => None,
    }
}

pub(super) fn accepted(answer: Frame) -> Result<Frame, StoreError> {
    match error_in(&answer) {
        Some(error) => Err(refusal(error)),
        None => Ok(answer),
    }
}

/// An error reply. It may quote a key, so only its code is fit for the log.
pub(super) fn refusal(reply: &str) -> StoreError {
    let passing = PASSING.into_iter().find(|code| reply.contains(code));
    let code = passing.or(reply.split(' ').next()).unwrap_or_default();
    let detail: String = match code {
        "MOVED" | "CROSSSLOT" => {
            "the server is part of a Cluster; use a `redis-cluster://` URL".into()
        }
        _ => format!("Redis said: {reply}"),
    };
    StoreError {
        is_permanent: passing.is_none(),
        detail: detail.into(),
        summary: format!("Redis said {code}"),
    }
}

pub(super) fn connection_error(error: &Error, server: &Server) -> StoreError {
    let mut cause = error.details().to_owned();
    let is_permanent = match error.kind() {
        // That is how rustls reports a bad certificate or handshake.
        ErrorKind::IO => cause.contains("InvalidData"),
        ErrorKind::Timeout | ErrorKind::Canceled => false,
        ErrorKind::Protocol => {
            cause = "the server does not speak the Redis protocol".into();
            true
        }
        ErrorKind::Unknown | ErrorKind::Cluster => {
            ["ERR", "NOPERM", "DENIED"].iter().any(|code| cause.starts_with(code))
                && refusal(&cause).is_permanent
        }
        _ => true,
    };
    // A server that lacks AUTH quotes the password back.
    let cause = cause.split(", with args").next().unwrap_or_default();
    let original = Error::new(error.kind().clone(), cause.to_owned());
    StoreError {
        is_permanent,
        ..StoreError::outage(format!("{server}: {cause}")).caused_by(original)
    }
}
