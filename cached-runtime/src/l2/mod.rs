//! L2: the store that instances share. It compares and writes bytes, and leaves the rules of leases to `miss`.

mod activity;
mod client;
mod clock;
mod health;
mod memory;
mod permissions;
mod queue;
mod redis;
mod shard;
mod supervisor;
mod watchdog;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;

pub(crate) use activity::Activity;
pub(crate) use client::{ClientSlot, L2Client, Unavailable};
pub(crate) use clock::StoreClock;
pub use memory::MemoryStore;
pub(crate) use queue::{Ops, Replies};
pub use redis::Credentials;
pub(crate) use redis::{Callback, RedisStore, Tls};
pub(crate) use supervisor::{Connection, Owner, Supervisor};

use crate::cause::Cause;
use crate::codec::Token;
use crate::key::Name;

/// How the library's own keys start. No key part renders to it.
pub(crate) const PROBE: &str = "%probe";

/// The length of an item of [`Op::SetItem`].
pub(crate) const ITEM_LEN: usize = 24;

pub(crate) type Answered<'a, T> = BoxFuture<'a, Result<T, StoreError>>;

pub(crate) trait Backend: Send + Sync {
    /// Returns once the subscription is confirmed, so that `listener` misses no later notice.
    /// `prefix` is the namespace, and goes before every key.
    fn connect<'a>(&'a self, prefix: &'a str, listener: Listener)
    -> Answered<'a, Box<dyn Session>>;

    /// Whether it is another process, which keeps its own time.
    fn is_remote(&self) -> bool {
        false
    }
}

/// Unbroken connections to a store. It never reconnects, and never sends anything twice.
pub(crate) trait Session: Send + Sync {
    /// One reply for each operation. Each is atomic, and they run in any order.
    fn run<'a>(&'a self, ops: &'a [Op]) -> BoxFuture<'a, Vec<Reply>>;

    /// How many primaries share the keys.
    fn shards(&self) -> usize {
        1
    }

    /// Whether keys are spread by hash slot, even if it shows only one shard.
    fn has_slots(&self) -> bool {
        false
    }

    /// Tells the listener if the primaries have changed.
    fn check_primaries(&self) -> Answered<'_, ()> {
        Box::pin(async { Ok(()) })
    }

    fn shard_of(&self, _key: &str) -> usize {
        0
    }

    /// The size of the values under `keys`. It overtakes other requests, and is answered only if
    /// the store takes writes.
    fn stored_bytes<'a>(&'a self, _keys: &'a [Name]) -> Answered<'a, usize> {
        Box::pin(async { Ok(0) })
    }

    /// A key on `shard` that starts with `stem`, unless that shard has no keys.
    fn key_on(&self, _shard: usize, stem: &str) -> Option<Name> {
        Some(stem.into())
    }

    /// In one atomic step, deletes the keys and markers that start with the magic, and publishes.
    /// False if the store cannot do that, and has done nothing.
    fn delete<'a>(
        &'a self,
        keys: &'a [Name],
        markers: &'a [Name],
        notice: Bytes,
    ) -> Answered<'a, bool>;

    /// One page of the keys that start with `prefix` and end with `suffix`, and the next cursor.
    /// The first and the last cursor are zero.
    fn scan<'a>(
        &'a self,
        shard: usize,
        prefix: &'a str,
        suffix: &'a str,
        cursor: u64,
    ) -> Answered<'a, (Vec<Name>, u64)>;

    /// Succeeds only if the shard takes writes.
    fn ping(&self, shard: usize) -> Answered<'_, Pong>;

    /// `None` if the store will not say.
    fn process(&self, _shard: usize) -> BoxFuture<'_, Option<Process>> {
        Box::pin(async { None })
    }

    /// Returns when the connection to `shard` has closed.
    fn ended(&self, _shard: usize) -> BoxFuture<'_, StoreError> {
        Box::pin(std::future::pending())
    }

    /// Succeeds if a new connection to `shard` could write.
    fn try_anew(&self, _shard: usize) -> Answered<'_, ()> {
        Box::pin(async { Ok(()) })
    }

    /// A check of each subscription. Any one that is alive has brought all notices so far.
    fn check_subscriptions(&self) -> Vec<Answered<'_, ()>> {
        vec![Box::pin(async { Ok(()) })]
    }

    /// Whether its answers cost no round trip, so that nothing is gained by not waiting for them.
    fn is_in_process(&self) -> bool {
        false
    }
}

#[derive(Clone, Debug)]
pub(crate) enum Op {
    /// Gives `Found` or `Absent`.
    Get(Name),
    /// Like `Get`, but gives `Done` for a value that starts with `expect`.
    GetIfChanged { key: Name, expect: Bytes },
    /// Sets an absent key. Gives `Done`, or `Found` with the first `HEAD_LEN` bytes of its value.
    Create { key: Name, value: Bytes, ttl: Duration },
    /// Like `Create`, but gives all of a value that is there.
    GetOrCreate { key: Name, value: Bytes, ttl: Duration },
    /// Sets a key whose value starts with `expect`. Gives `Done`, `Absent`, or `Found` as
    /// `Create` does.
    Replace { key: Name, expect: Bytes, value: Bytes, ttl: Duration },
    /// Like `Replace`, but writes only from `LEASE_AT`, and never shortens the key's life.
    Patch { key: Name, expect: Bytes, value: Bytes, ttl: Duration },
    /// Sets an absent key to `value` and its time of birth; extends one that has the magic.
    /// Gives `Marked`, or `Found` for a foreign value.
    Mark { key: Name, value: Bytes, ttl: Duration },
    /// For a key that holds the magic and a list: removes the items that start with `expect`, and
    /// adds `value`, which is an item or empty. Gives `Done`, or `Found` for a foreign value.
    SetItem { key: Name, expect: Bytes, value: Bytes, ttl: Duration },
    /// Deletes a key that starts with the magic. Gives `Done`.
    Delete(Name),
    /// Publishes through the shard that has `key`. Gives `Done`.
    Publish { key: Name, notice: Bytes },
}

impl Op {
    /// Gets the marker at `key`, or makes it with a new token.
    pub fn mark(key: Name, ttl: Duration) -> Self {
        Self::Mark { key, value: Bytes::copy_from_slice(&Token::new().prefix()), ttl }
    }

    pub fn key(&self) -> &Name {
        match self {
            Self::Get(key) | Self::GetIfChanged { key, .. } | Self::GetOrCreate { key, .. } => key,
            Self::Create { key, .. } | Self::Replace { key, .. } => key,
            Self::Patch { key, .. } | Self::Mark { key, .. } => key,
            Self::SetItem { key, .. } | Self::Delete(key) | Self::Publish { key, .. } => key,
        }
    }

    fn bytes(&self) -> usize {
        match self {
            Self::Replace { key, value, .. } | Self::Create { key, value, .. } => {
                key.len() + value.len()
            }
            other => other.key().len(),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Reply {
    Done,
    /// `Get` also says this of a key that holds no string.
    Absent,
    Found(Bytes),
    /// The marker without its time of birth, and its age by the store's clock.
    Marked(Bytes, Duration),
    Failed(Box<StoreError>),
    /// Its shard is away. It may or may not have run.
    Unanswered,
}

impl Reply {
    pub fn is_failure(&self) -> bool {
        matches!(self, Self::Failed(_) | Self::Unanswered)
    }

    /// The token of the entry or marker that a `Get` or a `Mark` has found.
    pub fn token(&self) -> Option<Token> {
        let (Self::Found(marker) | Self::Marked(marker, _)) = self else { return None };
        Token::read(marker)
    }
}

pub(crate) struct Pong {
    /// The store's clock, in milliseconds.
    pub now: u64,
    /// Changes whenever deleted keys may have come back. `None` if the store will not say.
    pub replication_id: Option<String>,
}

/// One run of a server's program.
#[derive(Clone, Copy)]
pub(crate) struct Process {
    pub id: u128,
    /// It started no later than this.
    pub started: tokio::time::Instant,
}

pub(crate) type Listener = Arc<dyn Fn(Event) + Send + Sync>;

pub(crate) enum Event {
    Notice(Bytes),
    /// Redis's key tracking saw some client write these.
    Changed(Vec<Name>),
    /// Events were lost, but more will come.
    Gap,
    /// The session is over. Only the supervisor gets this.
    Lost(StoreError),
    /// A new session would be better, for new primaries or credentials. Only the supervisor gets this.
    Outdated,
    /// There is no session for now.
    Disconnected,
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{detail}")]
pub(crate) struct StoreError {
    /// Whether the configuration is at fault, so that waiting will not help.
    pub is_permanent: bool,
    /// May quote a key, though never a password.
    pub detail: Cause,
    /// Safe to log.
    pub summary: String,
}

impl StoreError {
    pub fn outage(cause: impl Into<String>) -> Self {
        let summary = cause.into();
        Self { is_permanent: false, detail: summary.clone().into(), summary }
    }

    pub fn caused_by(mut self, original: impl std::error::Error + Send + Sync + 'static) -> Self {
        self.detail.original = Some(Arc::new(original));
        self
    }

    pub fn permanent(cause: impl Into<String>) -> Self {
        Self { is_permanent: true, ..Self::outage(cause) }
    }
}
