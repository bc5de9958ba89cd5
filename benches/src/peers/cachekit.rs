//! `cachekit-rs`: the `production` preset with a larger L1, through `#[cachekit]`. Its limit of 100
//! concurrent commands is lifted, since with 256 callers it turns L2 hits into loads. It locks across
//! instances. A delete reaches Redis and the caller's own L1, and is not broadcast.

use std::sync::Arc;

use anyhow::Result;
use cachekit::interop::interop_key;
use cachekit::{CacheKit, ReliabilityConfig, cachekit};
use uuid::Uuid;

use super::{Kind, Peer, Profile, Shared};
use crate::data::Item;
use crate::database;

pub struct Kit(CacheKit);

/// Takes the key's type and how to take it apart, then the function that is called with it.
macro_rules! functions {
    ($($key:ty, $parts:pat => $operation:tt ($($name:ident: $type:tt $($of:ident)?),*) -> $value:ty;)*) => {$(
        impl Peer<$key, $value> for Kit {
            async fn get(&self, $parts: &$key) -> Result<$value> {
                #[cachekit(client = kit, ttl = 1_800, interop = $operation, namespace = "kit")]
                // Types stay as tokens, or the attribute does not see that `&str` is borrowed.
                async fn get(kit: &CacheKit, $($name: $type $($of)?),*) -> Result<$value> {
                    Ok(database::load(&($(&$name,)*)).await)
                }
                get(&self.0, $($name),*).await
            }
        }
    )*};
}

functions! {
    u64, &id => "integer" (id: u64) -> u64;
    u64, &id => "integer-arc" (id: u64) -> Arc<u64>;
    u64, &id => "item" (id: u64) -> Item;
    String, name => "string" (name: &str) -> u64;
    String, name => "string-arc" (name: &str) -> Arc<u64>;
    Uuid, &id => "uuid" (id: Uuid) -> u64;
    Uuid, &id => "uuid-arc" (id: Uuid) -> Arc<u64>;
    (u32, u64), &(shop, id) => "pair" (shop: u32, id: u64) -> u64;
    (u32, u64), &(shop, id) => "pair-arc" (shop: u32, id: u64) -> Arc<u64>;
}

impl Shared for Kit {
    const PROFILE: Profile =
        Profile { name: "cachekit-rs", kind: Kind::TwoLevel, locks: true, broadcasts: false };

    async fn with_capacity(url: &str, entries: u64) -> Result<Arc<Self>> {
        let builder = CacheKit::production(url)
            .await?
            .reliability(ReliabilityConfig { backpressure: None, ..ReliabilityConfig::default() });
        let kit = builder.l1_capacity(entries as usize).build()?;
        Ok(Arc::new(Self(kit)))
    }

    async fn invalidate(&self, id: u64) -> Result<()> {
        let key = interop_key("kit", "item", &[id.into()])?;
        self.0.delete(&key).await?;
        Ok(())
    }
}
