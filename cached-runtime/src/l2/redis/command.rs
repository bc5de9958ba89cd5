//! Turns operations into Redis commands, and Redis's answers into replies.

use std::sync::LazyLock;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use fred::types::{Resp3Frame as Frame, Value};

use super::error::refusal;
use crate::clock::millis;
use crate::key::Name;
use crate::l2::{Op, PROBE, Reply, StoreError};

struct Script {
    text: &'static str,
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

pub(super) struct Command {
    pub name: &'static str,
    pub args: Vec<Value>,
    script: Option<&'static Script>,
}

impl Command {
    pub fn new<const N: usize>(name: &'static str, args: [&str; N]) -> Self {
        Self { name, args: args.map(Value::from).into(), script: None }
    }

    /// For a server that does not know its script yet.
    pub fn with_script_text(mut self) -> Self {
        if let Some(script) = self.script {
            self.name = "EVAL";
            self.args[0] = script.text.into();
        }
        self
    }

    /// Leaves room for `more` arguments.
    fn script<'k>(
        script: &'static Script,
        prefix: &str,
        keys: impl Iterator<Item = &'k Name> + Clone,
        more: usize,
    ) -> Self {
        let count = keys.clone().count();
        let mut args = Vec::with_capacity(2 + count + more);
        args.extend([Value::from_static(script.sha.as_bytes()), (count as i64).into()]);
        args.extend(full_keys(prefix, keys.map(|key| &**key)));
        Self { name: "EVALSHA", args, script: Some(script) }
    }

    /// All of `ops` must have one [`operation`], and a notice must be alone.
    pub fn for_ops(prefix: &str, channel: &str, ops: &[&Op]) -> Self {
        let keys = ops.iter().map(|op| op.key());
        if let Op::Delete(_) = ops[0] {
            return Self::delete(prefix, keys, 0, None);
        }
        if let Op::Publish { notice, .. } = ops[0] {
            return Self {
                name: "PUBLISH",
                args: vec![channel.into(), Value::Bytes(notice.clone())],
                script: None,
            };
        }
        if let Op::Get(_) = ops[0] {
            // fred takes a short array that starts with a word like "message" for pub/sub, and
            // another program may have stored that word. So a key that is never set goes first.
            let guard = (ops.len() > 2).then_some(PROBE);
            let args = full_keys(prefix, guard.into_iter().chain(keys.map(|key| &**key)));
            return Self { name: "MGET", args: args.collect(), script: None };
        }
        let mut command = Self::script(&OPERATE, prefix, keys, 1 + 3 * ops.len());
        command.args.push(Value::from_static_str(operation(ops[0])));
        ops.iter().for_each(|op| command.push_arguments(op));
        command
    }

    fn push_arguments(&mut self, op: &Op) {
        let (expect, value, ttl) = match op {
            Op::Get(_) | Op::Delete(_) | Op::Publish { .. } => return,
            Op::GetIfChanged { expect, .. } => return self.args.push(Value::Bytes(expect.clone())),
            Op::Create { value, ttl, .. }
            | Op::GetOrCreate { value, ttl, .. }
            | Op::Mark { value, ttl, .. } => (None, value, ttl),
            Op::Replace { expect, value, ttl, .. }
            | Op::Patch { expect, value, ttl, .. }
            | Op::SetItem { expect, value, ttl, .. } => (Some(expect), value, ttl),
        };
        self.args.extend(expect.into_iter().chain([value]).cloned().map(Value::Bytes));
        self.args.push(Value::Integer(millis(*ttl).max(1) as i64));
    }

    /// The last `markers` of `keys` are markers.
    pub fn delete<'k>(
        prefix: &str,
        keys: impl Iterator<Item = &'k Name> + Clone,
        markers: usize,
        notice: Option<(&str, Bytes)>,
    ) -> Self {
        let mut command = Self::script(&DELETE, prefix, keys, 3);
        command.args.push((markers as i64).into());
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

/// Operations with one name can share a command. `operate.lua` knows its own by that name.
pub(super) fn operation(op: &Op) -> &'static str {
    match op {
        Op::Get(_) => "get",
        Op::GetIfChanged { .. } => "get_if_changed",
        Op::Create { .. } => "create",
        Op::GetOrCreate { .. } => "get_or_create",
        Op::Replace { .. } => "replace",
        Op::Patch { .. } => "patch",
        Op::Mark { .. } => "mark",
        Op::SetItem { .. } => "set_item",
        Op::Delete(_) => "delete",
        Op::Publish { .. } => "publish",
    }
}

/// They share one allocation.
fn full_keys<'k>(
    prefix: &str,
    keys: impl Iterator<Item = &'k str> + Clone,
) -> impl Iterator<Item = Value> {
    let mut all = BytesMut::with_capacity(keys.clone().map(|key| prefix.len() + key.len()).sum());
    keys.map(move |key| {
        all.extend_from_slice(prefix.as_bytes());
        all.extend_from_slice(key.as_bytes());
        Value::Bytes(all.split().freeze())
    })
}

fn escape_glob(text: &str) -> String {
    let mut escaped = String::new();
    for c in text.chars() {
        if "\\*?[]".contains(c) {
            escaped.push('\\');
        }
        escaped.push(c);
    }
    escaped
}

/// The replies to the `count` operations of [`Command::for_ops`].
pub(super) fn replies(
    answer: Frame,
    count: usize,
) -> Result<impl Iterator<Item = Reply>, StoreError> {
    let items = match answer {
        // `PUBLISH`, and the delete script, have one answer for all.
        Frame::Number { .. } => vec![Frame::Number { data: 1, attributes: None }; count],
        answer => array(answer)?,
    };
    let leading = items.len().checked_sub(count).ok_or_else(unexpected)?;
    Ok(items.into_iter().skip(leading).map(reply))
}

fn reply(frame: Frame) -> Reply {
    match frame {
        Frame::BlobString { data, .. } => Reply::Found(data),
        Frame::Number { data: 1, .. } => Reply::Done,
        Frame::Number { .. } | Frame::Null => Reply::Absent,
        Frame::Array { data, .. } => match &data[..] {
            [Frame::BlobString { data: marker, .. }, Frame::Number { data: age, .. }] => {
                Reply::Marked(marker.clone(), Duration::from_micros(*age as u64))
            }
            [Frame::BlobString { data: error, .. }] => {
                Reply::Failed(refusal(&String::from_utf8_lossy(error)).into())
            }
            _ => Reply::Failed(unexpected().into()),
        },
        _ => Reply::Failed(unexpected().into()),
    }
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
