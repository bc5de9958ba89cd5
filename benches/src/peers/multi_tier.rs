//! `multi-tier-cache`: `new_with_invalidation` as in its README, with a larger L1 and its binary
//! codec in place of JSON. It broadcasts invalidations, and merges loads within one instance only.

use std::sync::Arc;

use anyhow::Result;
use multi_tier_cache::serialization::BincodeSerializer;
use multi_tier_cache::{
    CacheManager, CacheSerializer, CacheStrategy, InvalidationConfig, L1Cache, L2Cache,
    MokaCacheConfig,
};

use super::{Kind, Peer, Profile, Shared, TTL};
use crate::data::{Key, Value};
use crate::database;

pub struct MultiTier(CacheManager);

impl<K: Key, V: Value> Peer<K, V> for MultiTier {
    async fn get(&self, key: &K) -> Result<V> {
        let (text, ttl) = (key.text(), CacheStrategy::Custom(TTL));
        let loader = || async { Ok(database::load(key).await) };
        Ok(self.0.get_or_compute_typed(&text, ttl, loader).await?)
    }
}

impl Shared for MultiTier {
    const PROFILE: Profile =
        Profile { name: "multi-tier-cache", kind: Kind::TwoLevel, locks: false, broadcasts: true };

    async fn with_capacity(url: &str, entries: u64) -> Result<Arc<Self>> {
        let l1 = Arc::new(L1Cache::new(MokaCacheConfig {
            max_capacity: entries,
            ..MokaCacheConfig::default()
        })?);
        let l2 = Arc::new(L2Cache::with_url(url).await?);
        let mut manager =
            CacheManager::new_with_invalidation(l1, l2, url, InvalidationConfig::default()).await?;
        manager.set_serializer(CacheSerializer::Bincode(BincodeSerializer));
        Ok(Arc::new(Self(manager)))
    }

    async fn invalidate(&self, id: u64) -> Result<()> {
        Ok(self.0.invalidate(&id.text()).await?)
    }
}
