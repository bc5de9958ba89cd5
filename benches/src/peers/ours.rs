//! The product, through its attribute and with default settings. It locks across instances and
//! broadcasts invalidations.

use std::sync::Arc;

use anyhow::{Context, Result};
use cached_runtime::{Cache, FamilyStats, Mode, key, two_level_cached};
use futures_util::future::join_all;
use uuid::Uuid;

use super::{Kind, Peer, Profile, Shared};
use crate::data::Item;
use crate::database;
use crate::peer::rows_of;

/// Functions on the installed cache, which is how most programs call them.
pub struct Installed;

impl Installed {
    /// Installs a cache the first time, and empties it after that.
    pub async fn empty(url: &str) -> Result<Arc<Self>> {
        if let Some(cache) = Cache::current() {
            cache.invalidate_prefix("l1:").await;
        } else {
            // Under a namespace, so that it hears no other section's notices.
            let builder = Cache::builder().redis(url).namespace("installed");
            builder.build().await?.install_as_fallback()?;
        }
        Ok(Arc::new(Self))
    }
}

/// Takes the key's type and how to take it apart, then the function that is called with it.
macro_rules! installed {
    ($($key:ty, $parts:pat => $template:tt ($($name:ident: $type:ty),*) -> $value:ty;)*) => {$(
        impl Peer<$key, $value> for Installed {
            async fn get(&self, $parts: &$key) -> Result<$value> {
                #[two_level_cached(key = $template, l1_ttl = "30m", l2_ttl = "30m")]
                async fn get($($name: $type),*) -> $value {
                    // A tuple of one hashes as its element does.
                    database::load(&($($name,)*)).await
                }
                Ok(get($($name),*).await)
            }
        }
    )*};
}

installed! {
    u64, &id => "l1:integer:<id>" (id: u64) -> u64;
    u64, &id => "l1:integer-arc:<id>" (id: u64) -> Arc<u64>;
    u64, &id => "l1:item:<id>" (id: u64) -> Item;
    String, name => "l1:string:<name>" (name: &str) -> u64;
    String, name => "l1:string-arc:<name>" (name: &str) -> Arc<u64>;
    Uuid, &id => "l1:uuid:<id>" (id: Uuid) -> u64;
    Uuid, &id => "l1:uuid-arc:<id>" (id: Uuid) -> Arc<u64>;
    (u32, u64), &(shop, id) => "l1:pair:<shop>:<id>" (shop: u32, id: u64) -> u64;
    (u32, u64), &(shop, id) => "l1:pair-arc:<shop>:<id>" (shop: u32, id: u64) -> Arc<u64>;
}

/// Functions on the installed cache whose entries leave L1 after five seconds.
pub struct Expiring<const HAS_L2: bool>;

impl Peer<u64, u64> for Expiring<true> {
    async fn get(&self, &id: &u64) -> Result<u64> {
        #[two_level_cached(key = "l1:expiring:<id>", l1_ttl = "5s", l2_ttl = "30m")]
        async fn get(id: u64) -> u64 {
            database::load(&id).await
        }
        Ok(get(id).await)
    }
}

impl Peer<u64, u64> for Expiring<false> {
    async fn get(&self, &id: &u64) -> Result<u64> {
        #[two_level_cached(key = "l1:expiring-locally:<id>", l1_ttl = "5s", l2_ttl = "off")]
        async fn get(id: u64) -> u64 {
            database::load(&id).await
        }
        Ok(get(id).await)
    }
}

/// One of several instances in the process.
pub struct Instance(Cache);

#[two_level_cached(key = "product:<id>", l1_ttl = "30m", l2_ttl = "30m", cache = cache)]
async fn product(cache: &Cache, id: u64) -> Item {
    database::load(&id).await
}

impl Peer<u64, Item> for Instance {
    async fn get(&self, &id: &u64) -> Result<Item> {
        Ok(product(&self.0, id).await)
    }
}

impl Shared for Instance {
    const PROFILE: Profile =
        Profile { name: "ours", kind: Kind::TwoLevel, locks: true, broadcasts: true };

    async fn connect(url: &str) -> Result<Arc<Self>> {
        Ok(Arc::new(Self(connect(url).await?)))
    }

    async fn with_capacity(url: &str, entries: u64) -> Result<Arc<Self>> {
        let (probe, builder) = (Cache::builder().build().await?, Cache::builder().redis(url));
        product(&probe, u64::MAX).await;
        let bytes = entries * probe.stats().families[0].bytes;
        Ok(Arc::new(Self(builder.l1_capacity(bytes).build().await?)))
    }

    async fn settle(&self) -> Result<()> {
        Ok(self.0.shutdown().await?)
    }

    async fn invalidate(&self, id: u64) -> Result<()> {
        self.0.invalidate(key!("product:<id>")).await;
        Ok(())
    }
}

pub const FULL_L1: usize = 0;
pub const NO_L1: usize = 1;
pub const SHORT_TTL: usize = 2;
pub const PAGES: usize = 3;
pub const LOCAL_PAGES: usize = 4;
pub const QUERY: usize = 5;
pub const QUERY_PAGES: usize = 6;
pub const VERIFYING: usize = 7;
pub const VARIANTS: [&str; 8] = [
    "ours, with L1 full",
    "ours, with L1 off",
    "ours, with 5 s in L1",
    "ours, pages cached",
    "ours, pages cached in L1 only",
    "ours, pages with a query",
    "ours, pages with a query cached",
    "ours, verifying 0.1%",
];

/// An instance that is set up in one of the [`VARIANTS`].
pub struct Varied<const WAY: usize>(Arc<Instance>);

async fn rows(cache: &Cache, page: u64) -> Vec<Item> {
    join_all(rows_of(page).map(|id| product(cache, id))).await
}

/// As when a query finds the ids.
async fn query_and_rows(cache: &Cache, page: u64) -> Vec<Item> {
    database::load::<u64>(&("page", page)).await;
    rows(cache, page).await
}

#[two_level_cached(key = "page:<number>", l1_ttl = "30m", l2_ttl = "30m", cache = cache)]
async fn page(cache: &Cache, number: u64) -> Vec<Item> {
    rows(cache, number).await
}

#[two_level_cached(key = "local-page:<number>", l1_ttl = "30m", l2_ttl = "off", cache = cache)]
async fn local_page(cache: &Cache, number: u64) -> Vec<Item> {
    rows(cache, number).await
}

#[two_level_cached(key = "query-page:<number>", l1_ttl = "30m", l2_ttl = "30m", cache = cache)]
async fn query_page(cache: &Cache, number: u64) -> Vec<Item> {
    query_and_rows(cache, number).await
}

#[two_level_cached(key = "brief:<id>", l1_ttl = "5s", l2_ttl = "30m", cache = cache)]
async fn brief_product(cache: &Cache, id: u64) -> Item {
    database::load(&id).await
}

impl<const WAY: usize> Peer<u64, Item> for Varied<WAY> {
    async fn get(&self, &id: &u64) -> Result<Item> {
        let cache = &self.0.0;
        Ok(if WAY == SHORT_TTL { brief_product(cache, id).await } else { product(cache, id).await })
    }
}

impl<const WAY: usize> Shared for Varied<WAY> {
    const PROFILE: Profile =
        Profile { name: VARIANTS[WAY], kind: Kind::Yardstick, ..Instance::PROFILE };

    async fn with_capacity(url: &str, entries: u64) -> Result<Arc<Self>> {
        let instance =
            Instance::with_capacity(url, if WAY == FULL_L1 { 500 } else { entries }).await?;
        if WAY == NO_L1 {
            instance.0.set_mode(Mode::L2Only);
        }
        instance.0.set_verify(if WAY == VERIFYING { 0.001 } else { 0.0 })?;
        Ok(Arc::new(Self(instance)))
    }

    async fn page(&self, number: u64) -> Result<Vec<Item>> {
        let cache = &self.0.0;
        Ok(match WAY {
            SHORT_TTL => join_all(rows_of(number).map(|id| brief_product(cache, id))).await,
            PAGES => page(cache, number).await,
            LOCAL_PAGES => local_page(cache, number).await,
            QUERY => query_and_rows(cache, number).await,
            QUERY_PAGES => query_page(cache, number).await,
            _ => rows(cache, number).await,
        })
    }

    async fn invalidate(&self, id: u64) -> Result<()> {
        if WAY != SHORT_TTL {
            return self.0.invalidate(id).await;
        }
        self.0.0.invalidate(key!("brief:<id>")).await;
        Ok(())
    }

    async fn settle(&self) -> Result<()> {
        self.0.settle().await
    }
}

pub async fn connect(url: &str) -> Result<Cache> {
    Ok(Cache::builder().redis(url).build().await?)
}

/// An L1 with nothing behind it, so that a key it does not hold is a load.
pub struct L1Alone(pub Cache);

#[two_level_cached(key = "local:<id>", l1_ttl = "30m", l2_ttl = "off", cache = cache)]
pub async fn local(cache: &Cache, id: u64) -> u64 {
    database::load(&id).await
}

impl L1Alone {
    pub async fn with_capacity(bytes: u64) -> Result<Self> {
        Ok(Self(Cache::builder().l1_capacity(bytes).build().await?))
    }

    pub fn stats(&self) -> Result<FamilyStats> {
        let stats = self.0.stats();
        let family = stats.family("local:<id>").context("no figures")?;
        Ok(family.clone())
    }
}

impl Peer<u64, u64> for L1Alone {
    async fn get(&self, &id: &u64) -> Result<u64> {
        Ok(local(&self.0, id).await)
    }
}
