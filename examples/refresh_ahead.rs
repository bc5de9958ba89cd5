//! Refresh before expiry, so that no caller of a busy key waits for a load.
//!
//! Split the greatest age that you accept in two. `l2_ttl` is when to refresh, and
//! `stale_while_revalidate` is the rest, during which callers get the old value while one reload
//! runs in the background. For "ten minutes at most, refreshed after eight", write `"8m"` and
//! `"2m"`. A key that nobody asks for is not refreshed, and an invalidated one is never served.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::{Duration, Instant};

use anyhow::Result;
use cached_runtime::{Cache, two_level_cached};
use tokio::time::sleep;

/// Stands for a slow service that has a new edition each time that it is asked.
static EDITIONS: AtomicU32 = AtomicU32::new(0);

/// The reload outlives the call, so it gets its own copy of each argument: here a `String`.
#[two_level_cached(
    key = "rates:<currency>",
    l1_ttl = "100ms",
    l2_ttl = "300ms",
    stale_while_revalidate = "1m"
)]
async fn rates(currency: &str) -> (String, u32) {
    sleep(Duration::from_millis(100)).await;
    (currency.to_owned(), EDITIONS.fetch_add(1, SeqCst) + 1)
}

#[tokio::main]
async fn main() -> Result<()> {
    let cache = Cache::builder().build().await?;
    cache.install()?;

    let started = Instant::now();
    let (_, mut edition) = rates("EUR").await;
    println!("The first caller waited {:.1?} for edition {edition}", started.elapsed());

    let (mut calls, mut slowest) = (0, Duration::ZERO);
    while edition < 4 {
        assert!(started.elapsed() < Duration::from_secs(30), "the value is not being refreshed");
        sleep(Duration::from_millis(10)).await;
        let called = Instant::now();
        (_, edition) = rates("EUR").await;
        (calls, slowest) = (calls + 1, slowest.max(called.elapsed()));
    }
    let stats = &cache.stats().families[0];
    assert_eq!(stats.l1_hits + stats.l2_hits + stats.stale_answers, calls, "none of them loaded");
    assert_eq!(stats.waits, 0, "and none waited for a load");
    println!("The next {calls} calls reached edition {edition}; the slowest took {slowest:.1?}");
    Ok(())
}
