//! Turns operations into Redis commands, and Redis's answers into replies.

use std::sync::LazyLock;
use std::time::Duration;

use bytes::Bytes;
use fred::types::{Resp3Frame as Frame, Value};

use super::node::refusal;
use crate::clock::millis;
use crate::key::Name;
use crate::store::{Op, PROBE, Reply, StoreError};

pub(super) struct Script {
    pub text: &'static str,
    sha: LazyLock<String>,
}

macro_rules! script {
    ($file:literal) => {
        Script {
            text: include_str!($file),
            sha: LazyLock::new(|| fred::util::sha1_hash(include_str!($file))),
        }
    };
}

static OPERATE: Script = script!("operate.lua");
static DELETE: Script = script!("delete.lua");

#[derive(Clone)]
pub(super) struct Command {
    pub name: &'static str,
    pub args: Vec<Value>,
    pub script: Option<&'static Script>,
}

impl Command {
    pub fn new<const N: usize>(name: &'static str, args: [&str; N]) -> Self {
        Self { name, args: args.map(Value::from).into(), script: None }
    }

    fn script(script: &'static Script, keys: Vec<Value>, more: usize) -> Self {
        let mut args = Vec::with_capacity(2 + keys.len() + more);
        args.extend([Value::from_static(script.sha.as_bytes()), (keys.len() as i64).into()]);
        args.extend(keys);
        Self { name: "EVALSHA", args, script: Some(script) }
    }

    /// All of `ops` must be `Get`s, or none of them.
    pub fn for_ops(prefix: &str, ops: &[Op]) -> Self {
        let keys = ops.iter().map(|op| full_key(prefix, op.key()));
        if let [Op::Get(_), ..] = ops {
            // fred takes a short array that starts with a word like "message" for pub/sub, and
            // another program may have stored that word. So a key that is never set goes first.
            let guard = (ops.len() > 2).then(|| full_key(prefix, PROBE));
            return Self {
                name: "MGET",
                args: guard.into_iter().chain(keys).collect(),
                script: None,
            };
        }
        let mut command = Self::script(&OPERATE, keys.collect(), 4 * ops.len());
        command.args.extend(ops.iter().flat_map(script_arguments));
        command
    }

    pub fn delete(
        prefix: &str,
        keys: &[Name],
        markers: &[Name],
        notice: Option<(&str, Bytes)>,
    ) -> Self {
        let all = keys.iter().chain(markers).map(|key| full_key(prefix, key));
        let mut command = Self::script(&DELETE, all.collect(), 3);
        command.args.push((markers.len() as i64).into());
        if let Some((channel, notice)) = notice {
            command.args.extend([channel.into(), Value::Bytes(notice)]);
        }
        command
    }

    pub fn scan(cursor: u64, prefix: &str, suffix: &str) -> Self {
        let pattern = format!("{}*{}", escape_glob(prefix), escape_glob(suffix));
        Self::new("SCAN", [&cursor.to_string(), "MATCH", &pattern, "COUNT", "1000"])
    }
}

fn full_key(prefix: &str, key: &str) -> Value {
    Value::Bytes([prefix, key].concat().into())
}

fn escape_glob(text: &str) -> String {
    let escaped = |c: char| "\\*?[]".contains(c).then_some('\\').into_iter().chain([c]);
    text.chars().flat_map(escaped).collect()
}

fn script_arguments(op: &Op) -> [Value; 4] {
    let none = &Bytes::new();
    let (letter, expect, value, ttl) = match op {
        Op::Get(_) | Op::Peek(_) => (b"h", none, none, &Duration::ZERO),
        Op::Create { value, ttl, .. } => (b"c", none, value, ttl),
        Op::Replace { expect, value, ttl, .. } => (b"r", expect, value, ttl),
        Op::Patch { expect, value, ttl, .. } => (b"p", expect, value, ttl),
        Op::Mark { value, ttl, .. } => (b"m", none, value, ttl),
    };
    let ttl = Value::Integer(millis(*ttl).max(1) as i64);
    [Value::from_static(letter), Value::Bytes(expect.clone()), Value::Bytes(value.clone()), ttl]
}

/// The replies to the `count` operations of [`Command::for_ops`].
pub(super) fn replies(answer: Frame, count: usize) -> Result<Vec<Reply>, StoreError> {
    let items = array(answer)?;
    let leading = items.len().checked_sub(count).ok_or_else(unexpected)?;
    items.into_iter().skip(leading).map(reply).collect()
}

fn reply(frame: Frame) -> Result<Reply, StoreError> {
    Ok(match frame {
        Frame::Number { data: 1, .. } => Reply::Done,
        Frame::Number { .. } | Frame::Null => Reply::Absent,
        Frame::Array { data, .. } => match &data[..] {
            [Frame::BlobString { data: marker, .. }, Frame::Number { data: age, .. }] => {
                Reply::Marked(marker.clone(), Duration::from_micros(*age as u64))
            }
            [error] => Reply::Failed(refusal(&text(error)?).into()),
            _ => return Err(unexpected()),
        },
        other => Reply::Found(bytes(&other)?),
    })
}

pub(super) fn array(frame: Frame) -> Result<Vec<Frame>, StoreError> {
    match frame {
        Frame::Array { data, .. } => Ok(data),
        _ => Err(unexpected()),
    }
}

pub(super) fn pair(frame: Frame) -> Result<[Frame; 2], StoreError> {
    array(frame)?.try_into().map_err(|_| unexpected())
}

fn bytes(frame: &Frame) -> Result<Bytes, StoreError> {
    match frame {
        Frame::BlobString { data, .. } | Frame::SimpleString { data, .. } => Ok(data.clone()),
        Frame::Number { data, .. } => Ok(data.to_string().into()),
        _ => Err(unexpected()),
    }
}

pub(super) fn text(frame: &Frame) -> Result<String, StoreError> {
    String::from_utf8(bytes(frame)?.into()).map_err(|_| unexpected())
}

pub(super) fn number<T: std::str::FromStr>(frame: &Frame) -> Result<T, StoreError> {
    text(frame)?.parse().map_err(|_| unexpected())
}

pub(super) fn unexpected() -> StoreError {
    StoreError::outage("Redis gave a reply of an unexpected form")
}
