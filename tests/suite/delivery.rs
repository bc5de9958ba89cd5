//! Invalidations at a high rate, past the ledger's limit, and after Redis has lost some.

use cached_runtime::{Breaker, Invalidation};
use futures_util::future::join_all;
use test_servers::{Proxy, Redis, Traffic};
use tokio::time::sleep;

use crate::outages::{breaker, delivered};
use crate::snapshots::primary_and_replica;
use crate::world::{Db, eventually, ms, on, patient, secs, settle, timed};

fn names(stem: &str, count: usize) -> impl Iterator<Item = String> {
    (0..count).map(move |n| format!("{stem}:{n}"))
}

#[tokio::test]
async fn no_batch_waits_for_the_one_before() {
    let redis = Redis::start();
    let proxy = Proxy::to(&redis);
    let (cache, before) = (patient(&proxy.url()).build().await.unwrap(), redis.calls("publish"));
    proxy.hold(Traffic::Replies);
    let sending = async {
        eventually("all are sent", async || redis.calls("publish") == before + 10).await;
        proxy.release(Traffic::Replies);
    };
    assert_eq!(
        tokio::join!(cache.invalidate_many(names("row", 2_560)), sending).0,
        Invalidation::Done
    );
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn an_overflow_widens_only_as_far_as_it_must() {
    let (redis, db) = (Redis::start(), Db::with_rows(20));
    let (cache, neighbour) =
        (on(&redis).await, patient(&redis.url()).namespace("rows").build().await.unwrap());
    tokio::join!(join_all([1, 2, 10].map(|id| db.read(&cache, id))), db.read(&neighbour, 1));
    tokio::join!(settle(&cache), settle(&neighbour));
    redis.command(&["EVAL", "redis.call('SET', 'other:7', redis.call('GET', 'row:1'))", "0"]);
    redis.command(&["CLIENT", "PAUSE", "600000", "WRITE"]);
    // An idle instance sends no write, and so would not notice.
    eventually("the breaker is open", async || {
        let _ = db.read(&cache, 10).await;
        cache.stats().breaker == Breaker::Open
    })
    .await;
    cache.invalidate("row:1").await;
    assert_eq!(cache.invalidate_many(names("other", 120_000)).await, Invalidation::Queued);
    join_all(names("tenant", 3_000).map(|name| cache.invalidate_prefix(name + ":"))).await;
    assert!(cache.stats().queued_invalidations < 1_300);
    redis.command(&["CLIENT", "UNPAUSE"]);
    delivered(&cache).await;
    assert_eq!(redis.keys(), ["row:10", "row:2", "rows:row:1"]);
}

#[tokio::test]
async fn only_what_redis_has_lost_is_replayed() {
    let ((mut primary, replica), db) = (primary_and_replica().await, Db::with_rows(30));
    let proxy = Proxy::to(&primary);
    let cache = patient(&proxy.url()).build().await.unwrap();
    cache.invalidate_prefix("row:").await;
    cache.invalidate("row:1").await;
    join_all([1, 2, 3].map(|id| db.read(&cache, id))).await;
    sleep(secs(1)).await;
    replica.command(&["REPLICAOF", "NO", "ONE"]);
    cache.invalidate("row:2").await;
    sleep(ms(300)).await;
    primary.kill();
    breaker(&cache, Breaker::Open).await;
    proxy.redirect(&replica);
    delivered(&cache).await;
    assert_eq!(replica.keys(), ["row:1", "row:3"]);
}

#[tokio::test]
async fn a_backup_costs_neither_l1_nor_a_replay() {
    let (redis, db) = (Redis::start(), Db::with_rows(2));
    let cache = on(&redis).await;
    cache.invalidate_prefix("row:").await;
    db.read(&cache, 1).await;
    sleep(secs(1)).await;
    // The first replica to ask for a copy changes the replication id.
    let (id, subscriptions) = (redis.info("master_replid"), redis.calls("subscribe"));
    let _replica = Redis::with(&[&format!("replicaof 127.0.0.1 {}", redis.port)]);
    eventually("it has noticed", async || redis.calls("subscribe") > subscriptions).await;
    delivered(&cache).await;
    assert_ne!(redis.info("master_replid"), id);
    assert_eq!((redis.keys().len(), cache.stats().families[0].entries), (1, 1));
}

#[tokio::test]
async fn a_loss_is_found_with_no_replication_id_and_no_broken_connection() {
    tokio::join!(lose_silently(false), lose_silently(true));
}

async fn lose_silently(is_idle: bool) {
    let (redis, db) =
        (Redis::with(&["user default on nopass ~* &* +@all -info"]), Db::with_rows(2));
    let cache = on(&redis).await;
    cache.invalidate("first").await;
    db.read(&cache, 1).await;
    sleep(secs(1)).await;
    let keys = redis.command(&["KEYS", "*"]);
    let mut saved = Vec::from_iter(keys.lines().map(|key| (key, redis.bytes(&["GET", key]))));
    // The checkpoint last, so that no replay can come before the row is back.
    saved.sort_by_key(|(key, _)| key.starts_with('%'));
    cache.invalidate("row:1").await;
    sleep(secs(if is_idle { 3 } else { 1 })).await;
    for (key, value) in saved {
        redis.command(&[b"SET", key.as_bytes(), &value]);
    }
    if !is_idle {
        cache.invalidate("next").await;
    }
    eventually("it is deleted again", async || redis.keys().is_empty()).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_write_goes_before_a_replay() {
    let mut redis = Redis::start();
    let proxy = Proxy::with_delay(&redis, ms(100));
    let cache = patient(&proxy.url()).build().await.unwrap();
    cache.invalidate_many(names("old", 60_000)).await;
    redis.kill();
    breaker(&cache, Breaker::Open).await;
    redis.restart();
    breaker(&cache, Breaker::Closed).await;
    assert_eq!(cache.invalidate_many(["old:30000", "new"]).await, Invalidation::Done);
    assert!(cache.stats().queued_invalidations > 10_000);
    delivered(&cache).await;
}

#[tokio::test]
async fn the_first_attempt_to_reconnect_comes_at_once() {
    let redis = Redis::start();
    let cache = on(&redis).await;
    let mut quickest = secs(1);
    for _ in 0..5 {
        let subscriptions = redis.calls("subscribe");
        redis.command(&["CLIENT", "KILL", "TYPE", "normal"]);
        let again = eventually("it is back", async || redis.calls("subscribe") > subscriptions);
        quickest = quickest.min(timed(again).await.1);
        breaker(&cache, Breaker::Closed).await;
        sleep(ms(450)).await;
    }
    assert!(quickest < ms(90), "{quickest:?}");
}
