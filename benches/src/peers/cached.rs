//! `cached`. In memory: `#[concurrent_cached]` with a size and a TTL, which selects its sharded
//! LRU. On Redis: `AsyncRedisCache` with defaults, called as the macro calls it, since the macro's
//! one static store cannot stand for several instances. It takes no lock. With client-side caching
//! it has an L1, which Redis's tracking keeps current: that counts as a broadcast. That L1
//! keeps its default size.

use std::sync::Arc;

use anyhow::Result;
use cached::macros::concurrent_cached;
use cached::{AsyncRedisCache, ConcurrentCachedAsync, SerializeCachedAsync};
use uuid::Uuid;

use super::{Kind, Peer, Profile, Shared, TTL};
use crate::data::Item;
use crate::database;

pub struct InMemory;

macro_rules! in_memory {
    ($($key:ty => $value:ty),*) => {$(
        impl Peer<$key, $value> for InMemory {
            async fn get(&self, key: &$key) -> Result<$value> {
                #[concurrent_cached(max_size = 100_000, ttl_secs = 1_800)]
                async fn get(key: $key) -> $value {
                    database::load(&key).await
                }
                // The macro needs an owned key even for a hit.
                Ok(get(key.to_owned()).await)
            }
        }
    )*};
}

in_memory!(u64 => u64, String => u64, Uuid => u64, (u32, u64) => u64, u64 => Item);
in_memory!(u64 => Arc<u64>, String => Arc<u64>, Uuid => Arc<u64>, (u32, u64) => Arc<u64>);

/// With a TTL of five seconds.
pub struct Expiring;

impl Peer<u64, u64> for Expiring {
    async fn get(&self, &key: &u64) -> Result<u64> {
        #[concurrent_cached(max_size = 100_000, ttl_secs = 5)]
        async fn get(key: u64) -> u64 {
            database::load(&key).await
        }
        Ok(get(key).await)
    }
}

pub struct OnRedis<const CLIENT_SIDE: bool>(AsyncRedisCache<u64, Item>);

impl<const CLIENT_SIDE: bool> Peer<u64, Item> for OnRedis<CLIENT_SIDE> {
    async fn get(&self, id: &u64) -> Result<Item> {
        if let Some(item) = self.0.async_cache_get(id).await? {
            return Ok(item);
        }
        let item = database::load(id).await;
        self.0.async_cache_set_ref(id, &item).await?;
        Ok(item)
    }
}

impl<const CLIENT_SIDE: bool> Shared for OnRedis<CLIENT_SIDE> {
    const PROFILE: Profile = {
        let (name, kind) = if CLIENT_SIDE {
            ("cached, client-side caching", Kind::TwoLevel)
        } else {
            ("cached, Redis alone", Kind::RedisOnly)
        };
        Profile { name, kind, locks: false, broadcasts: CLIENT_SIDE }
    };

    async fn with_capacity(url: &str, _: u64) -> Result<Arc<Self>> {
        let builder = AsyncRedisCache::builder(if CLIENT_SIDE { "tracked" } else { "plain" })
            .connection_string(url)
            .client_side_caching(CLIENT_SIDE)
            .ttl(TTL);
        Ok(Arc::new(Self(builder.build().await?)))
    }

    async fn invalidate(&self, id: u64) -> Result<()> {
        self.0.async_cache_delete(&id).await?;
        Ok(())
    }
}
