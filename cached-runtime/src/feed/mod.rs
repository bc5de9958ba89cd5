//! For crates that turn a stream of changes into invalidations, as `cached-sqlx` does. A service
//! that only caches has no need of it.

mod load;
mod template;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

pub use crate::invalidation::{Coverage, Unreachable};
pub use load::Load;
pub use template::KeyTemplate;

use crate::cache::Cache;
use crate::codec::{MAGIC, Token};
use crate::invalidation::{FeedState, Invalidator, Owed, Receipt, Targets};
use crate::key::{Key, Name, Prefixes};
use crate::l2::{Op, PROBE, Reply};

/// A source of invalidations for some of a cache's names. Once it is closed or dropped, the cache
/// does not serve those until another feed of the same name resumes.
pub struct Feed {
    cache: Cache,
    id: u128,
}

/// An invalidation on its way to L2. The cache goes on with it if this is dropped.
pub struct Delivery {
    invalidator: Arc<Invalidator>,
    receipt: Receipt,
}

impl Delivery {
    /// Waits for as long as it makes progress. False if L2, or a part of it, is away.
    pub async fn confirmed(self) -> bool {
        self.invalidator.confirmed(self.receipt).await
    }
}

impl Feed {
    /// Feeds with one `name` can stand in for each other. It also appears in the log.
    pub fn new(cache: &Cache, name: String, coverage: impl Coverage) -> Self {
        let id = Token::new().0;
        let state = FeedState {
            id,
            name,
            coverage: Arc::new(coverage),
            suspended: Prefixes::default(),
            is_closed: false,
        };
        cache.instance().invalidator.feeds.add(state);
        Self { cache: cache.clone(), id }
    }

    fn invalidator(&self) -> &Arc<Invalidator> {
        &self.cache.running_instance().invalidator
    }

    /// Takes effect on this instance at once, and is repeated after `again_after`, unless that is zero.
    pub fn invalidate(
        &self,
        keys: Vec<Key>,
        prefixes: Vec<Key>,
        again_after: Duration,
    ) -> Delivery {
        self.submit(&targets(keys, prefixes), Owed { again_after, ..Owed::default() })
    }

    /// Drops this instance's copies, for names that L2 is known to have dropped.
    pub fn invalidate_here(&self, keys: Vec<Key>, prefixes: Vec<Key>) {
        self.invalidator().apply_locally(&targets(keys, prefixes));
    }

    /// Stands for every invalidation that this instance has made so far.
    pub fn redeliver(&self) -> Delivery {
        self.submit(&self.invalidator().unconfirmed(), Owed::default())
    }

    fn submit(&self, targets: &Targets, owed: Owed) -> Delivery {
        let invalidator = self.invalidator().clone();
        Delivery { receipt: invalidator.submit(targets, owed), invalidator }
    }

    /// From now on, this instance serves nothing that the feed covers, from either level. Loads that
    /// have begun are not shared with later calls.
    pub fn suspend(&self) {
        self.change(|own| own.suspended = own.prefixes());
    }

    /// Like [`suspend`](Self::suspend), for good, except for what another feed of its name covers.
    pub fn close(&self) {
        self.change(|own| {
            own.suspended = own.prefixes();
            own.is_closed = true;
        });
    }

    /// Ends a suspension, and takes over from the closed feeds of its name.
    pub fn resume(&self) {
        self.change(|own| own.suspended = Prefixes::default());
    }

    fn change(&self, change: impl FnOnce(&mut FeedState)) {
        let Invalidator { feeds, l1, .. } = &*self.cache.instance().invalidator;
        let suspended = feeds.change(self.id, change);
        if !suspended.is_empty() {
            l1.invalidate_prefixes(&suspended);
        }
    }

    /// What any instance has last stored under `name`. `None` also if L2 is away.
    pub async fn load(&self, name: &str) -> Option<Vec<u8>> {
        let Reply::Found(bytes) = self.run(Op::Get(key_of("state", name))).await else {
            return None;
        };
        Some(bytes.strip_prefix(&MAGIC)?.into())
    }

    /// Keeps a few bytes in L2, if it can. No invalidation removes them.
    pub async fn store(&self, name: &str, bytes: &[u8], ttl: Duration) {
        self.set(key_of("state", name), &[], bytes, ttl).await;
    }

    /// Takes or renews the lease `name`. False if that has worked, and also if L2 is away.
    pub async fn is_led_by_another(&self, name: &str, ttl: Duration) -> bool {
        let id = self.id.to_be_bytes();
        matches!(self.set(key_of("lease", name), &id, &id, ttl).await, Reply::Found(_))
    }

    /// Sets a key that is absent, or whose bytes start with `expect`.
    async fn set(&self, key: Name, expect: &[u8], bytes: &[u8], ttl: Duration) -> Reply {
        let [expect, value] = [expect, bytes].map(|bytes| Bytes::from([&MAGIC, bytes].concat()));
        match self.run(Op::Replace { key: key.clone(), expect, value: value.clone(), ttl }).await {
            Reply::Absent => self.run(Op::Create { key, value, ttl }).await,
            other => other,
        }
    }

    async fn run(&self, op: Op) -> Reply {
        match self.invalidator().l2.client() {
            Some(client) => client.run_one(op).await,
            None => Reply::Unanswered,
        }
    }
}

impl Drop for Feed {
    fn drop(&mut self) {
        self.close();
    }
}

fn key_of(kind: &str, name: &str) -> Name {
    format!("{PROBE}:feed:{kind}:{name}").into()
}

fn targets(keys: Vec<Key>, prefixes: Vec<Key>) -> Targets {
    let [keys, prefixes] = [keys, prefixes].map(|keys| keys.into_iter().map(|key| key.0).collect());
    let mut targets = Targets { keys, prefixes };
    targets.dedup();
    targets
}
