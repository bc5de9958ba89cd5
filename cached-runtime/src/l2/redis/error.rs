//! Tells a mistake in the set-up from an outage.

use fred::error::{Error, ErrorKind};
use fred::types::Resp3Frame as Frame;
use fred::types::config::Server;

use crate::l2::StoreError;

/// What a reply says that is surely about the credentials, the permissions or the URL. Any other
/// error is an outage, since each service has its own words for being busy, full or over quota.
const MISTAKES: [&str; 16] = [
    "noauth",
    "wrongpass",
    "invalid password",
    "without any password",
    "noperm",
    "user executing the script can't",
    "acl failure",
    "denied",
    "db index",
    "unknown command",
    "unknown subcommand",
    "unsupported command",
    "is not allowed",
    "cluster support disabled",
    "crossslot",
    "moved ",
];

/// Codes that a script's error has in its midst, and what an operator can do about each.
const ADVICE: [(&str, &str); 8] = [
    ("READONLY", "the URL must lead to the primary"),
    ("OOM", "free some memory, or set a `maxmemory-policy`"),
    ("CLUSTERDOWN", "some hash slot has no working primary"),
    ("MISCONF", "Redis cannot write to its disk"),
    ("NOPERM", "grant the user the ACL in the manual"),
    ("WRONGPASS", "check the user and the password"),
    ("MOVED", "it is a Cluster, so the user needs `+cluster|nodes`"),
    ("limit exceeded", "a quota of the service is spent"),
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

/// `reply` without what it quotes, which may be a key and so says nothing about the error.
/// A key may itself hold quotes, so everything from the first quote to the last is left out.
pub(super) fn unquoted(reply: &str) -> String {
    const QUOTES: [char; 3] = ['\'', '"', '`'];
    // The apostrophe in "can't" opens nothing.
    let opens = |at: &usize| !reply[..*at].ends_with(char::is_alphanumeric);
    let Some(start) = reply.match_indices(QUOTES).map(|(at, _)| at).find(opens) else {
        return reply.to_owned();
    };
    let after = reply[start + 1..].rsplit_once(QUOTES).map_or("", |(_, after)| after);
    [&reply[..start], after].concat()
}

/// An error reply. It may quote a key, so only its code is fit for the log.
pub(super) fn refusal(reply: &str) -> StoreError {
    let words = unquoted(reply);
    // The earliest, since a user's name may follow the code without quotes.
    let codes = ADVICE.into_iter().filter(|(code, _)| words.contains(code));
    let known = codes.min_by_key(|(code, _)| words.find(code));
    let code = known.map(|known| known.0).or(words.split(' ').next()).unwrap_or_default();
    let advice = known.map(|known| format!("; {}", known.1)).unwrap_or_default();
    let lower = words.to_ascii_lowercase();
    StoreError {
        is_permanent: MISTAKES.iter().any(|mistake| lower.contains(mistake)),
        detail: format!("Redis said: {reply}{advice}").into(),
        summary: format!("Redis said {code}"),
    }
}

pub(super) fn connection_error(error: &Error, server: &Server) -> StoreError {
    let mut cause = error.details().to_owned();
    let is_permanent = match error.kind() {
        // That is how rustls reports a bad certificate or handshake.
        ErrorKind::IO => {
            cause.contains("InvalidData") || cause.contains("PermissionDenied") && server.port == 0
        }
        ErrorKind::Protocol => {
            cause = "the server does not speak the Redis protocol".into();
            true
        }
        ErrorKind::Config | ErrorKind::Url => true,
        #[cfg(feature = "tls")]
        ErrorKind::Tls => true,
        _ => refusal(&cause).is_permanent,
    };
    // A server that lacks AUTH quotes the password back.
    let cause = cause.split(", with args").next().unwrap_or_default();
    let original = Error::new(error.kind().clone(), cause.to_owned());
    StoreError {
        is_permanent,
        ..StoreError::outage(format!("{server}: {cause}")).caused_by(original)
    }
}
