//! What a plain call costs in allocations, timers and tasks. In a binary of its own, since it replaces the allocator and
//! installs a cache.

use std::sync::Arc;
use std::time::Duration;

use cached_runtime::{AlreadyInstalled, Cache, two_level_cached};
use futures_util::FutureExt;
use futures_util::future::join_all;
use test_servers::Redis;
use tokio::runtime::{Builder, Runtime};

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
    let runtime = Runtime::new().unwrap();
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

#[two_level_cached(key = "plain:<id>", l1_ttl = "1h", l2_ttl = "1h", cache = cache, skip(on_load))]
async fn plain(cache: &Cache, id: u64, on_load: impl Future<Output = ()>) -> u64 {
    on_load.await;
    id
}

fn connect(runtime: &Runtime, redis: &Redis) -> Cache {
    let builder = Cache::builder().redis(redis.url()).timeout(Duration::from_secs(30));
    runtime.block_on(builder.build()).unwrap()
}

#[test]
fn an_l2_hit_allocates_little_and_sets_no_timer() {
    const HITS: u64 = 2_000;
    let redis = Redis::start();
    let runtime = Runtime::new().unwrap();
    let [writer, reader] = [(); 2].map(|()| connect(&runtime, &redis));
    runtime.block_on(join_all((0..HITS).map(|id| plain(&writer, id, async {}))));
    runtime.block_on(writer.shutdown()).unwrap();

    // It has no time driver, so a timer would panic.
    let caller = Builder::new_current_thread().build().unwrap();
    let hit = |id| caller.block_on(plain(&reader, id, async { panic!("it is in L2") }));
    (0..HITS / 2).for_each(|id| assert_eq!(hit(id), id));
    let counted =
        allocation_counter::measure(|| (HITS / 2..HITS).for_each(|id| assert_eq!(hit(id), id)));
    // On the caller's thread. Rounding down leaves out the growth of L1's tables.
    let for_each_hit = counted.count_total / (HITS / 2);
    let for_the_value = 1;
    assert!(for_each_hit <= 8 + for_the_value, "{for_each_hit}");
}

#[test]
fn a_fill_spawns_no_task() {
    let redis = Redis::start();
    let runtime = Runtime::new().unwrap();
    let cache = connect(&runtime, &redis);
    let tasks_before = runtime.metrics().num_alive_tasks();
    // Redis is frozen once all have their leases, so no fill can end.
    let claimed = tokio::sync::Barrier::new(100);
    runtime.block_on(join_all((0..100).map(|id| {
        plain(&cache, id, async {
            if claimed.wait().await.is_leader() {
                redis.freeze();
            }
            claimed.wait().await;
        })
    })));
    let tasks = runtime.metrics().num_alive_tasks();
    redis.thaw();
    // The cache's upkeep has a few short ones.
    assert!(tasks < tasks_before + 10, "{tasks_before} tasks became {tasks}");
    runtime.block_on(cache.shutdown()).unwrap();
    assert_eq!(redis.keys().iter().filter(|key| key.starts_with("plain:")).count(), 100);
}
