//! What the benchmark asks of a cache.

use std::sync::Arc;

use anyhow::Result;
use futures_util::future::try_join_all;

use crate::data::Item;

/// Entries that a peer's L1 may hold: more than any timed work uses, so that none of them evicts.
pub const CAPACITY: u64 = 100_000;

pub fn rows_of(page: u64) -> std::ops::Range<u64> {
    10 * page..10 * page + 10
}

/// A cache in front of the database.
pub trait Peer<K, V>: Send + Sync + 'static {
    fn get(&self, key: &K) -> impl Future<Output = Result<V>> + Send;
}

/// A cache whose instances meet in Redis.
pub trait Shared: Peer<u64, Item> + Sized {
    const PROFILE: Profile;

    /// A new instance, with nothing in its memory.
    async fn connect(url: &str) -> Result<Arc<Self>> {
        Self::with_capacity(url, CAPACITY).await
    }

    /// The same, with room for this many values in its memory.
    async fn with_capacity(url: &str, entries: u64) -> Result<Arc<Self>>;

    /// Ten rows, which are read at once.
    fn page(&self, number: u64) -> impl Future<Output = Result<Vec<Item>>> + Send {
        try_join_all(rows_of(number).map(async |id| self.get(&id).await))
    }

    /// Waits until what it has loaded is in Redis.
    async fn settle(&self) -> Result<()> {
        Ok(())
    }

    fn invalidate(&self, id: u64) -> impl Future<Output = Result<()>> + Send;

    /// Ends background work that would hold up the next reader of the same keys.
    async fn close(&self) -> Result<()> {
        self.settle().await
    }
}

#[derive(Clone, Copy)]
pub struct Profile {
    pub name: &'static str,
    pub kind: Kind,
    /// It takes a lock in Redis before it loads.
    pub locks: bool,
    /// An invalidation reaches the memory of other instances.
    pub broadcasts: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    TwoLevel,
    RedisOnly,
    /// Not a peer: it shows what a part of the work costs.
    Yardstick,
}
