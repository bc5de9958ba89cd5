//! An L1 hit allocates nothing. In a binary of its own, since it replaces the allocator and
//! installs a cache.

use std::sync::Arc;

use cached_runtime::{AlreadyInstalled, Cache, two_level_cached};
use futures_util::FutureExt;

#[two_level_cached(key = "number:<id>", l1_ttl = "1h", l2_ttl = "1h", depends_on("all"))]
async fn by_number(id: u64) -> Result<Option<u64>, String> {
    Ok(Some(id))
}

#[two_level_cached(key = "text:<name>:<id>:<day>", l1_ttl = "1h", l2_ttl = "1h")]
async fn by_text(name: String, id: uuid::Uuid, day: chrono::NaiveDate) -> Arc<String> {
    Arc::new(name)
}

#[test]
fn a_hit_allocates_nothing() {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let cache = runtime.block_on(Cache::builder().build()).unwrap();
    assert_eq!((cache.install(), cache.install()), (Ok(()), Err(AlreadyInstalled)));
    let names = || [3, 40, 256, 5_000].map(|len| "x".repeat(len));
    let calls = async |names: [String; 4]| {
        assert_eq!(by_number(7).await, Ok(Some(7)));
        for name in names {
            let len = name.len();
            assert_eq!(by_text(name, uuid::Uuid::max(), chrono::NaiveDate::MIN).await.len(), len);
        }
    };
    let (misses, inputs) = (names(), vec![names(); 2_000]);
    assert!(allocation_counter::measure(|| runtime.block_on(calls(misses))).count_total > 0);
    // A thread's first hit registers it for the freeing of removed entries.
    runtime.block_on(calls(names()));

    let hits = || inputs.into_iter().for_each(|names| calls(names).now_or_never().expect("hits"));
    assert_eq!(allocation_counter::measure(hits).count_total, 0);
    assert_eq!(cache.stats().family("number:<id>").unwrap().l1_hits, 2_001);
}
