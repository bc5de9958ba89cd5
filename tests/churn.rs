//! Threads that fill, hit, replace, invalidate and evict in a tiny L1, all at once. CI also runs
//! it under valgrind, since mini-moka can be made to crash.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use std::time::Duration;

use cached_runtime::{Cache, key, two_level_cached};

const KEYS: usize = 64;

type Versions = Arc<[AtomicU64; KEYS]>;

/// Some expire amid the churn. The others fill L1, however slow the machine.
fn ttl(id: usize) -> Duration {
    Duration::from_millis(if id.is_multiple_of(8) { 30 } else { 600_000 })
}

#[two_level_cached(key = "churn:<id>", l1_ttl = ttl(id), l2_ttl = "off", skip(rows))]
async fn row(rows: &Versions, id: usize) -> Vec<u64> {
    // Of many weights, a few of them heavy.
    vec![rows[id].load(SeqCst); 1 + id * id]
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn no_crash_and_nothing_older_than_an_invalidation() {
    let cache = Cache::builder().l1_capacity(150_000).build().await.unwrap();
    let [rows, invalidated]: [Versions; 2] =
        [(); 2].map(|()| Arc::new([0; KEYS].map(AtomicU64::new)));
    let tasks = (0..4).map(|seed| {
        let (rows, invalidated, mut random) =
            (rows.clone(), invalidated.clone(), fastrand::Rng::with_seed(seed));
        tokio::spawn(cache.scope(async move {
            let cache = Cache::current().unwrap();
            for _ in 0..1_500 {
                let id = random.usize(..KEYS).min(random.usize(..KEYS));
                if random.u8(..8) == 0 {
                    let version = rows[id].fetch_add(1, SeqCst) + 1;
                    cache.invalidate(key!("churn:<id>")).await;
                    invalidated[id].fetch_max(version, SeqCst);
                }
                let floor = invalidated[id].load(SeqCst);
                let found = row(&rows, id).await;
                assert!(found.len() == 1 + id * id && found[0] >= floor);
            }
        }))
    });
    futures_util::future::try_join_all(tasks).await.unwrap();
    let stats = &cache.stats().families[0];
    assert!(stats.evictions > 100 && stats.l1_hits > 100, "{stats:?}");
}
