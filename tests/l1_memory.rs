//! P8: the heap that L1 holds stays near `l1_capacity`. In a binary of its own, since it replaces
//! the allocator, and in one test, since it counts the bytes of all threads.

use std::alloc::System;
use std::sync::Arc;
use std::time::Duration;

use cached_runtime::{Cache, two_level_cached};
use serde::{Deserialize, Serialize};
use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};
use test_servers::Redis;

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

const CAPACITY: usize = 4 << 20;

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Big([u64; 32], String);

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Page {
    slots: Vec<Option<Big>>,
    by_name: std::collections::BTreeMap<u8, Option<Big>>,
}

struct Opaque(Vec<u8>);

/// Offers each of `count` keys twice. Gives the live heap, and the entries that are left.
macro_rules! fill {
    ($key:literal, $count:expr, $type:ty, $value:expr $(, $($option:tt)*)?) => {{
        #[two_level_cached(key = $key, l1_ttl = "1h", l2_ttl = "off" $(, $($option)*)?)]
        async fn load(id: u64) -> $type {
            $value
        }
        let (region, builder) = (Region::new(ALLOCATOR), Cache::builder());
        let cache = builder.l1_capacity(CAPACITY as u64).build().await.unwrap();
        for id in 0..2 * $count {
            cache.scope(load(id / 2)).await;
        }
        tokio::time::sleep(Duration::from_millis(400)).await;
        let (change, entries) = (region.change(), cache.stats().families[0].entries as usize);
        let heap = change.bytes_allocated - change.bytes_deallocated;
        println!("{}: {entries} entries, {heap} bytes, {:.2} of the capacity", $key, heap as f64 / CAPACITY as f64);
        drop(cache);
        tokio::time::sleep(Duration::from_millis(100)).await;
        assert!(heap < 2 * CAPACITY, "{}: {heap}", $key);
        (heap, entries)
    }};
}

/// The live heap of a cache that is connected to Redis and holds nothing.
async fn heap_of_an_empty_cache(is_tracking: bool) -> usize {
    let redis = Redis::start();
    let region = Region::new(ALLOCATOR);
    let builder = Cache::builder().redis(redis.url()).client_tracking(is_tracking);
    let cache = builder.timeout(Duration::from_secs(10)).build().await.unwrap();
    let change = region.change();
    assert_eq!(cache.stats().l2_problem, None);
    drop(cache);
    tokio::time::sleep(Duration::from_millis(100)).await;
    change.bytes_allocated - change.bytes_deallocated
}

#[tokio::test]
async fn the_heap_stays_under_twice_the_capacity() {
    for is_tracking in [false, true] {
        let heap = heap_of_an_empty_cache(is_tracking).await;
        println!("empty, tracking {is_tracking}: {heap} bytes");
        assert!(heap < 1 << 20, "an empty cache takes {heap} bytes");
    }

    let (heap, entries) = fill!("number:<id>", 60_000, u64, 7);
    assert!(entries >= CAPACITY / 320 && heap < CAPACITY * 5 / 4);

    let json = fill!("json:<id>", 2_000, serde_json::Value, {
        (0..20)
            .map(|n| serde_json::json!({"id": n, "price": {"eur": 1}, "tags": [1, null]}))
            .collect()
    });
    let numbers = fill!("numbers:<id>", 2_000, serde_json::Value, vec![0; 500].into());
    let options = fill!("options:<id>", 2_000, Vec<Option<Big>>, vec![None; 100]);
    let nested = fill!("page:<id>", 2_000, Page, {
        Page { slots: vec![None; 50], by_name: (0..50).map(|n| (n, None)).collect() }
    });
    let opaque = fill!("opaque:<id>", 2_000, Arc<Opaque>, Opaque(vec![1; 50_000]).into());
    for (heap, _) in [json, numbers, options, nested, opaque] {
        assert!(heap > CAPACITY / 2, "the estimate wastes most of the capacity");
    }

    let small = fill!(
        "weighed:<id>",
        20_000,
        Arc<Opaque>,
        Opaque(vec![1; 100]).into(),
        weight = |value| 40 + value.0.len()
    );
    assert!(small.1 > CAPACITY / 500);
}
