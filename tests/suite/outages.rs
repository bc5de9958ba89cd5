//! P6: Redis is optional, and no invalidation is lost to an outage.

use cached_runtime::{Breaker, Cache, Invalidation, L2State};
use futures_util::future::join_all;
use test_servers::{Proxy, Redis, Traffic};
use tokio::time::sleep;

use crate::world::{Db, eventually, ms, on, patient, secs, settle, spawn_on, timed};

pub async fn breaker(cache: &Cache, state: Breaker) {
    eventually(&format!("the breaker is {state:?}"), async || cache.stats().breaker == state).await;
}

pub async fn delivered(cache: &Cache) {
    breaker(cache, Breaker::Closed).await;
    eventually("the queue is empty", async || cache.stats().queued_invalidations == 0).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_frozen_redis_costs_one_timeout_and_then_nothing() {
    let (redis, db, timeout) = (Redis::start(), Db::with_rows(100), secs(2));
    let cache = Cache::builder().redis(redis.url()).timeout(timeout).build().await.unwrap();
    redis.freeze();
    let (rows, took) = timed(join_all((0..20).map(|id| db.read(&cache, id)))).await;
    assert_eq!(rows, Vec::from_iter((0..20).map(|id| Some(id * 10))));
    assert!(took < 2 * timeout, "{took:?} is more than one timeout");
    breaker(&cache, Breaker::Open).await;

    let asked = cache.stats().families[0].l2_latency.count;
    for id in 20..40 {
        assert_eq!(db.read(&cache, id).await, Some(id * 10));
        sleep(ms(200)).await;
    }
    assert_eq!(cache.stats().families[0].l2_latency.count, asked, "no call is used as a probe");

    redis.thaw();
    let (_, took) = timed(breaker(&cache, Breaker::Closed)).await;
    assert!(took < secs(3), "{took:?}");
    db.read(&cache, 50).await;
    assert_eq!(redis.command(&["EXISTS", "row:50"]), "1");
}

#[tokio::test]
async fn a_service_starts_without_redis_and_uses_it_when_it_appears() {
    let (mut redis, db) = (Redis::start(), Db::with_rows(3));
    redis.kill();
    let cache = on(&redis).await;
    assert_eq!(
        (db.read(&cache, 1).await, db.read(&cache, 1).await, db.queries()),
        (Some(10), Some(10), 1)
    );
    assert_eq!(cache.inspect("row:1").await.l2, L2State::Unavailable);
    redis.restart();
    breaker(&cache, Breaker::Closed).await;
    db.read(&cache, 2).await;
    assert_eq!(redis.command(&["EXISTS", "row:2"]), "1");
}

#[tokio::test]
async fn an_invalidation_is_delivered_when_redis_takes_writes_again() {
    type Fault = fn(&Redis);
    let faults: [(Fault, Fault); 2] = [
        (Redis::freeze, Redis::thaw),
        (
            |r| _ = r.command(&["CLIENT", "PAUSE", "60000", "WRITE"]),
            |r| _ = r.command(&["CLIENT", "UNPAUSE"]),
        ),
    ];
    for (fault, mend) in faults {
        let (redis, db) = (Redis::start(), Db::with_rows(2));
        let (writer, reader) =
            (Cache::builder().redis(redis.url()).build().await.unwrap(), on(&redis).await);
        db.read(&reader, 1).await;
        fault(&redis);
        db.set(1, 11);
        assert_eq!(writer.invalidate("row:1").await, Invalidation::Queued);
        assert_eq!(db.read(&writer, 1).await, Some(11));
        assert!(writer.inspect("row:1").await.invalidation_queued);
        breaker(&writer, Breaker::Open).await;
        mend(&redis);
        eventually("the reader follows", async || db.read(&reader, 1).await == Some(11)).await;
    }
}

#[tokio::test]
async fn a_replica_never_confirms_an_invalidation() {
    let (primary, redis, db) = (Redis::start(), Redis::start(), Db::with_rows(2));
    let cache = on(&redis).await;
    redis.command(&["REPLICAOF", "127.0.0.1", &primary.port.to_string()]);
    assert_eq!(cache.invalidate("row:1").await, Invalidation::Queued);
    assert_eq!(db.read(&cache, 1).await, Some(10));
    assert_eq!(
        db.read(&on(&redis).await, 1).await,
        Some(10),
        "a read-only Redis is no mistake at start-up"
    );
    redis.command(&["REPLICAOF", "NO", "ONE"]);
    delivered(&cache).await;
}

#[tokio::test]
async fn a_full_redis_still_reads_and_deletes() {
    let (redis, db) = (Redis::start(), Db::with_rows(3));
    let (other, cache) = (on(&redis).await, on(&redis).await);
    db.read(&other, 1).await;
    settle(&other).await;
    redis.command(&["CONFIG", "SET", "maxmemory", "1"]);
    assert!(patient(&redis.url()).build().await.is_ok(), "a full Redis is no mistake");
    assert_eq!(
        (db.read(&cache, 1).await, db.read(&cache, 2).await, db.queries()),
        (Some(10), Some(20), 2)
    );
    assert_eq!(cache.invalidate("row:1").await, Invalidation::Done);
    assert_eq!(redis.command(&["EXISTS", "row:1", "row:2"]), "0");
    assert_eq!((cache.stats().breaker, cache.stats().families[0].l2_errors), (Breaker::Closed, 1));
}

#[tokio::test]
async fn a_full_redis_is_read_even_after_many_absent_keys() {
    let (redis, db) = (Redis::start(), Db::with_rows(20));
    let (cache, other) = (on(&redis).await, on(&redis).await);
    db.read(&other, 1).await;
    settle(&other).await;
    redis.command(&["CONFIG", "SET", "maxmemory", "1"]);
    for id in (2..20).chain([1]) {
        assert_eq!(db.read(&cache, id).await, Some(id * 10));
    }
    assert_eq!(cache.stats().families[0].l2_hits, 1);
}

#[tokio::test]
async fn keys_that_a_snapshot_brings_back_are_deleted_again() {
    // Without INFO nothing shows the restart, so every new connection has the history replayed.
    for (info, left) in [("+info", &[][..]), ("-info", &["row:3"])] {
        let acl = format!("user default on nopass ~* &* +@all {info}");
        let (mut redis, db) = (Redis::with(&[&acl]), Db::with_rows(30));
        let cache = on(&redis).await;
        join_all([1, 20, 3].map(|id| db.read(&cache, id))).await;
        settle(&cache).await;
        redis.command(&["SAVE"]);
        [1, 20].into_iter().for_each(|id| db.set(id, 1));
        assert_eq!(
            [cache.invalidate("row:1").await, cache.invalidate_prefix("row:2").await],
            [Invalidation::Done; 2]
        );
        redis.kill();
        breaker(&cache, Breaker::Open).await;
        redis.restart();
        delivered(&cache).await;
        assert_eq!(redis.keys(), left);
    }
}

#[tokio::test]
async fn a_mere_reconnection_replays_nothing() {
    let (redis, db) = (Redis::start(), Db::with_rows(2));
    let cache = on(&redis).await;
    cache.invalidate("row:1").await;
    db.read(&cache, 1).await;
    settle(&cache).await;
    redis.command(&["CLIENT", "KILL", "TYPE", "pubsub"]);
    eventually("L1 is cleared", async || cache.stats().families[0].entries == 0).await;
    delivered(&cache).await;
    assert_eq!((db.read(&cache, 1).await, db.queries()), (Some(10), 1));
}

#[tokio::test]
async fn a_load_that_spans_a_restart_is_kept_nowhere() {
    let (mut redis, db) = (Redis::start(), Db::with_rows(2));
    let (cache, gate) = (on(&redis).await, db.hold_next_query());
    let slow = spawn_on(&cache, db.clone().row(1));
    db.reached(1).await;
    redis.command(&["SAVE"]);
    db.set(1, 11);
    redis.kill();
    breaker(&cache, Breaker::Open).await;
    redis.restart();
    breaker(&cache, Breaker::Closed).await;
    drop(gate);
    assert_eq!(slow.await.unwrap(), Ok(Some(10)));
    assert_eq!(db.read(&cache, 1).await, Some(11));
}

#[tokio::test]
async fn shutdown_says_what_it_could_not_deliver() {
    let mut redis = Redis::start();
    let cache = on(&redis).await;
    redis.kill();
    cache.invalidate("row:1").await;
    cache.invalidate_prefix("list:").await;
    let left = cache.shutdown().await.unwrap_err();
    assert_eq!((left.keys, left.prefixes), (vec!["row:1".into()], vec!["list:".into()]));
    redis.restart();
    assert_eq!(cache.shutdown().await, Ok(()));
}

#[tokio::test]
async fn a_dropped_cache_delivers_and_then_disconnects() {
    let (redis, db) = (Redis::start(), Db::with_rows(2));
    let cache = on(&redis).await;
    db.read(&cache, 1).await;
    // Polled once, so that it is in the ledger and no further.
    assert_eq!(futures_util::FutureExt::now_or_never(cache.invalidate("row:1")), None);
    drop(cache);
    eventually("it has left", async || redis.info("connected_clients") == "1").await;
    assert!(redis.keys().is_empty());
}

#[tokio::test]
async fn a_write_whose_reply_is_lost_is_never_sent_again() {
    #[cached_runtime::two_level_cached(
        key = "outage:outer",
        l1_ttl = "1m",
        l2_ttl = "1m",
        skip(db)
    )]
    async fn outer(db: Db) -> crate::world::Row {
        db.query(0).await?;
        db.row(1).await
    }
    let (redis, db) = (Redis::start(), Db::with_rows(2));
    let proxy = Proxy::to(&redis);
    let (cache, gate) = (patient(&proxy.url()).build().await.unwrap(), db.hold_next_query());
    let call = spawn_on(&cache, outer(db.clone()));
    db.reached(1).await;
    // The inner call begins by making its marker. Claims go the same way.
    proxy.hold(Traffic::Replies);
    drop(gate);
    eventually("the marker is made", async || redis.command(&["DEL", "row:1%dep"]) == "1").await;
    proxy.cut(Traffic::Replies);
    assert_eq!(call.await.unwrap(), Ok(Some(10)));
    eventually("it has reconnected", async || {
        cache.inspect("row:1").await.l2 != L2State::Unavailable
    })
    .await;
    assert_eq!(redis.command(&["EXISTS", "row:1%dep"]), "0");
}

#[tokio::test]
async fn a_fill_that_fails_leaves_no_lease_to_wait_for() {
    let faults: [&[&str]; 2] =
        [&["CONFIG", "SET", "maxmemory", "1"], &["CLIENT", "KILL", "TYPE", "pubsub"]];
    for fault in faults {
        let (redis, db) = (Redis::start(), Db::with_rows(2));
        let (cache, gate) = (on(&redis).await, db.hold_next_query());
        let slow = spawn_on(&cache, db.clone().row(1));
        db.reached(1).await;
        let subscriptions = redis.calls("subscribe");
        redis.command(fault);
        if fault[0] == "CLIENT" {
            eventually("it connects anew", async || redis.calls("subscribe") > subscriptions).await;
        }
        drop(gate);
        slow.await.unwrap().unwrap();
        // A lease that only runs out keeps its holder and deadline.
        let is_released =
            async || redis.bytes(&["GETRANGE", "row:1", "20", "23"]).iter().all(|byte| *byte == 0);
        let (_, took) = timed(eventually("it is released", is_released)).await;
        assert!(took < secs(5), "the key has merely expired");
    }
}
