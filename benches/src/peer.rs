//! What the benchmark asks of a cache.

use std::sync::Arc;

use anyhow::Result;

use crate::data::Item;

/// A cache in front of the database.
pub trait Peer<K, V>: Send + Sync + 'static {
    fn get(&self, key: &K) -> impl Future<Output = Result<V>> + Send;
}

/// A cache whose instances meet in Redis.
pub trait Shared: Peer<u64, Item> + Sized {
    const PROFILE: Profile;

    /// A new instance, with nothing in its memory.
    async fn connect(url: &str) -> Result<Arc<Self>>;

    fn invalidate(&self, id: u64) -> impl Future<Output = Result<()>> + Send;

    /// Ends background work that would hold up the next reader of the same keys.
    async fn close(&self) -> Result<()> {
        Ok(())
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
