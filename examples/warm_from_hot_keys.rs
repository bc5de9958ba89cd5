//! Warm a new instance from the old one's hot keys, before it takes traffic.
//!
//! In a deployment the list travels as JSON, from an admin route such as the shop example's
//! `/admin/hot-keys`. It holds keys and no values: those come from L2, by the usual path.

use anyhow::Result;
use cached_runtime::{Cache, HotKey, MemoryStore, key, two_level_cached};

const TEMPLATE: &str = "pms:product:<id>";
const BEST_SELLERS: [u64; 3] = [7, 42, 99];

#[two_level_cached(key = "pms:product:<id>", l1_ttl = "1m", l2_ttl = "30m")]
async fn product(id: u64) -> Result<String> {
    Ok(format!("Product {id}"))
}

/// Skips what it does not know, since the old instance may run other code.
fn product_ids(hot_keys: &str) -> Result<Vec<u64>> {
    let listed: Vec<HotKey> = serde_json::from_str(hot_keys)?;
    let products = listed.iter().filter(|key| key.template == TEMPLATE);
    Ok(products.filter_map(|key| key.parts.first()?.parse().ok()).collect())
}

#[tokio::main]
async fn main() -> Result<()> {
    let builder = Cache::builder().store(MemoryStore::new());
    let old = builder.clone().build().await?;
    old.scope(traffic()).await?;
    let hot_keys = serde_json::to_string(&old.hot_keys(20))?;

    let new = builder.build().await?;
    let report = new.warm_up(product_ids(&hot_keys)?, product).concurrency(4).run().await;
    let loads = new.stats().family(TEMPLATE).map_or(0, |family| family.loads);
    println!("Warmed {} keys in {:.1?}, with {loads} loads", report.succeeded, report.elapsed);

    assert_eq!((report.failed, loads), (0, 0), "L2 had them all");
    for id in BEST_SELLERS {
        assert!(new.inspect(key!("pms:product:<id>")).await.l1.is_some(), "{id} is in L1");
    }
    Ok(())
}

/// Hot keys come from a sample of the L1 hits, so it takes some thousands of calls to find them.
async fn traffic() -> Result<()> {
    for best_seller in BEST_SELLERS.into_iter().cycle().take(20_000) {
        let is_browsing = fastrand::f64() < 0.2;
        product(if is_browsing { fastrand::u64(1..=1_000) } else { best_seller }).await?;
    }
    Ok(())
}
