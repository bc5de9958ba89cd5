//! `amalgam-cache`, as in its Redis example: store, backplane and distributed locker, so it locks
//! across instances and broadcasts invalidations. Its binary codec replaces the example's JSON.
//! L1 hits are timed on a cache without Redis, which lets it use its cheaper clock.

use std::convert::Infallible;
use std::sync::Arc;

use amalgam::provider::{
    PostcardSerializer, RedisBackplane, RedisDistributedCache, RedisDistributedLocker,
};
use amalgam::{Cache, CacheBuilder, EntryOptions};
use anyhow::Result;

use super::{CAPACITY, Kind, Peer, Profile, Shared, TTL};
use crate::data::{Item, Key, Value};
use crate::database;

pub struct Amalgam<V: Value>(Cache<V>);

impl<V: Value> Amalgam<V> {
    pub async fn in_memory() -> Result<Arc<Self>> {
        Ok(Arc::new(Self(Self::builder().try_build_ready().await?)))
    }

    /// Its loaders must own what they use. An address spares it a clone of the key on every hit.
    async fn get_at(&self, key: &str, address: u64) -> Result<V> {
        let loader = move |_| async move { Ok::<V, Infallible>(database::load_at(address).await) };
        Ok(self.0.get_or_set(key, loader).await?)
    }

    fn builder() -> CacheBuilder<V> {
        Cache::builder().max_capacity(CAPACITY).default_options(EntryOptions::new(TTL))
    }
}

impl<K: Key, V: Value> Peer<K, V> for Amalgam<V> {
    async fn get(&self, key: &K) -> Result<V> {
        self.get_at(&key.text(), database::address(key)).await
    }
}

impl Shared for Amalgam<Item> {
    const PROFILE: Profile =
        Profile { name: "amalgam-cache", kind: Kind::TwoLevel, locks: true, broadcasts: true };

    async fn with_capacity(url: &str, entries: u64) -> Result<Arc<Self>> {
        let builder = Self::builder()
            .max_capacity(entries)
            .distributed(Arc::new(RedisDistributedCache::connect(url).await?))
            .serializer(Arc::new(PostcardSerializer))
            .backplane(Arc::new(RedisBackplane::connect(url).await?))
            .distributed_locker(Arc::new(RedisDistributedLocker::connect(url).await?));
        Ok(Arc::new(Self(builder.try_build_ready().await?)))
    }

    async fn invalidate(&self, id: u64) -> Result<()> {
        Ok(self.0.remove(id.text()).await?)
    }

    /// It releases locks in the background, and one left behind blocks its key for 30 s.
    async fn close(&self) -> Result<()> {
        self.0.shutdown().await?;
        Ok(())
    }
}
