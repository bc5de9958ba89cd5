//! The handle that users hold.

mod ambient;
mod background;
mod builder;
mod inherit;

#[cfg(feature = "known-keys")]
mod known_keys;

mod write_scope;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;

pub use ambient::AlreadyInstalled;
pub(crate) use ambient::with_ambient;
pub use background::Undelivered;
pub use builder::{BuildError, CacheBuilder};
pub use inherit::{inherit, spawn};

#[cfg(feature = "known-keys")]
pub use known_keys::{KnownId, KnownKeys, KnownKeysError};

pub use write_scope::write_scope;
pub(crate) use write_scope::{Deferred, WriteScope};

use crate::function::{Instantiation, other_spellings};
use crate::instance::{FunctionState, Functions, Instance, Mode};
use crate::invalidation::{Owed, Targets};
use crate::key::{Key, Name};
use crate::l1::L1;
use crate::stats::Stats;
use background::Background;

/// One instance of the two-level cache. Clones are cheap, and are the same instance.
///
/// Its background tasks end when the last clone is dropped, after a last attempt to deliver
/// what is queued.
#[derive(Clone)]
pub struct Cache(Arc<Handle>);

struct Handle {
    /// Short cuts for hits.
    l1: Arc<L1>,
    instance: Arc<Instance>,
    background: Arc<Background>,
    scoped_on: ambient::ScopedOn,
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.background.stop();
    }
}

/// What has become of an invalidation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Invalidation {
    /// L2 has deleted the entries and sent the notice.
    Done,
    /// L2, or a primary of it, is away. This instance already sees the change; the others do once L2 is back.
    Queued,
    /// It waits for the enclosing [`write_scope`] to end.
    Deferred,
}

impl Cache {
    /// Starts with the defaults: an embedded L2 and 64 MiB of L1.
    pub fn builder() -> CacheBuilder {
        CacheBuilder::default()
    }

    /// Drops the entry with this key, and every entry that depends on it, on all instances.
    ///
    /// Text need not be escaped: `"city:New York"` reaches the entry `city:New%20York`.
    ///
    /// Once this returns, no later call on this instance sees an older value, and no load that
    /// began before it can store one. Dropping the future does not stop it once it is polled.
    pub async fn invalidate(&self, key: impl Into<Key>) -> Invalidation {
        self.invalidate_many([key]).await
    }

    /// Like [`invalidate`](Self::invalidate), in as few round trips as possible.
    ///
    /// More than 100,000 undelivered keys become invalidations of their common prefixes.
    pub fn invalidate_many<K: Into<Key>>(
        &self,
        keys: impl IntoIterator<Item = K>,
    ) -> impl Future<Output = Invalidation> + Send {
        let keys = keys.into_iter().flat_map(|key| self.spellings(key.into(), false)).collect();
        self.invalidate_targets(Targets::keys(keys))
    }

    /// Invalidates every name that starts with `prefix`, taken as plain text.
    ///
    /// It scans all of Redis and of each L1. For anything frequent, give the entries a common
    /// name with `depends_on` and invalidate that.
    pub async fn invalidate_prefix(&self, prefix: impl Into<Key>) -> Invalidation {
        self.invalidate_targets(Targets {
            keys: Vec::new(),
            prefixes: self.spellings(prefix.into(), true),
        })
        .await
    }

    /// `text`, and the names that it means if it was not made by `key!`.
    fn spellings(&self, Key(text): Key, is_prefix: bool) -> Vec<Name> {
        let mut names = other_spellings(&text, is_prefix);
        // It may have been copied from Redis, with the namespace.
        if !is_prefix
            && !self.prefix().is_empty()
            && let Some(bare) = text.strip_prefix(self.prefix())
        {
            names.extend(other_spellings(bare, false).into_iter().chain([bare.into()]));
        }
        names.push(text);
        names
    }

    async fn invalidate_targets(&self, targets: Targets) -> Invalidation {
        if let Some(scope) = Deferred::enclosing() {
            scope.defer(self, targets, Duration::ZERO).await;
            return Invalidation::Deferred;
        }
        let invalidator = &self.running_instance().invalidator;
        if invalidator.confirmed(invalidator.submit(&targets, Owed::default())).await {
            Invalidation::Done
        } else {
            Invalidation::Queued
        }
    }

    /// The figures of each template, and the state of L2.
    pub fn stats(&self) -> Stats {
        self.0.background.stats()
    }

    /// Which levels are in use.
    pub fn mode(&self) -> Mode {
        self.instance().mode()
    }

    /// Switches levels off and on, on this instance. Nothing that was invalidated while a level
    /// was off is served when it is on again.
    pub fn set_mode(&self, mode: Mode) {
        self.instance().set_mode(mode);
    }

    /// Delivers the fills and invalidations that are queued, and the repeats that `again_after`
    /// still owes. Call it before the process exits. It takes five seconds at most.
    ///
    /// # Errors
    /// Lists what L2 has not confirmed by then. The cache goes on working, and trying.
    pub async fn shutdown(&self) -> Result<(), Undelivered> {
        self.0.background.ensure_running();
        self.0.background.flush().await
    }

    #[inline]
    pub(crate) fn instance(&self) -> &Arc<Instance> {
        &self.0.instance
    }

    pub(crate) fn functions(&self) -> &Functions {
        &self.0.background.functions
    }

    pub(crate) fn state_of(&self, function: &Instantiation) -> &Arc<FunctionState> {
        self.0.background.ensure_running();
        self.functions().state_of(function)
    }

    /// The instance, with its tasks restarted if their runtime has gone.
    pub(crate) fn running_instance(&self) -> &Arc<Instance> {
        self.0.background.ensure_running();
        self.instance()
    }

    /// The namespace and a colon, or nothing.
    pub(crate) fn prefix(&self) -> &str {
        &self.0.background.supervisor.prefix
    }

    /// Tells this instance from all others that are alive.
    pub(crate) fn address(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    #[inline]
    pub(crate) fn l1(&self) -> &L1 {
        &self.0.l1
    }
}

impl fmt::Debug for Cache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cache").field("mode", &self.mode()).finish_non_exhaustive()
    }
}
