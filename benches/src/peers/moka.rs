//! `moka`'s async cache with a size and a TTL, through `get_with_by_ref`, and with a faster hasher
//! than the default, as its docs suggest. It has no L2, so it neither locks nor broadcasts.

use anyhow::Result;
use foldhash::fast::RandomState;
use moka::future::Cache;

use super::{CAPACITY, Peer, TTL};
use crate::data::{Key, Value};
use crate::database;

pub struct Moka<K, V>(Cache<K, V, RandomState>);

impl<K: Key, V: Value> Moka<K, V> {
    pub fn roomy() -> Self {
        Self::with_capacity(CAPACITY)
    }

    pub fn with_capacity(entries: u64) -> Self {
        let builder = Cache::builder().max_capacity(entries).time_to_live(TTL);
        Self(builder.build_with_hasher(RandomState::default()))
    }

    pub async fn entries(&self) -> u64 {
        self.0.run_pending_tasks().await;
        self.0.entry_count()
    }
}

impl<K: Key, V: Value> Peer<K, V> for Moka<K, V> {
    async fn get(&self, key: &K) -> Result<V> {
        Ok(self.0.get_with_by_ref(key, database::load(key)).await)
    }
}
