//! Redis comes back with older data, and the writer whose invalidation it has lost is gone.

use cached_runtime::{Breaker, Cache};
use test_servers::{Proxy, Redis};
use tokio::time::sleep;

use crate::outages::{breaker, delivered};
use crate::world::{Db, eventually, on, patient, secs, settle};

async fn write_and_leave(redis: &Redis, db: &Db) {
    let writer = on(redis).await;
    db.set(1, 11);
    writer.invalidate("row:1").await;
    settle(&writer).await;
}

async fn warm(cache: &Cache, db: &Db) {
    tokio::join!(db.read(cache, 1), db.read(cache, 2));
    settle(cache).await;
}

#[tokio::test]
async fn a_restart_from_a_snapshot_serves_nothing_old_whoever_is_alive() {
    for survives in [true, false] {
        let (mut redis, db) = (Redis::start(), Db::with_rows(3));
        let reader = on(&redis).await;
        warm(&reader, &db).await;
        redis.command(&["SAVE"]);
        write_and_leave(&redis, &db).await;
        redis.kill();
        breaker(&reader, Breaker::Open).await;
        let reader = survives.then_some(reader);
        // A dropped cache must not find the new server.
        sleep(secs(1)).await;
        redis.restart();
        let reader = match reader {
            Some(reader) => reader,
            None => on(&redis).await,
        };
        breaker(&reader, Breaker::Closed).await;
        assert_eq!(db.read(&reader, 1).await, Some(11));
        delivered(&reader).await;
        assert_eq!(db.read(&on(&redis).await, 1).await, Some(11));
    }
}

#[tokio::test]
async fn older_data_is_found_with_no_replication_id_and_no_broken_connection() {
    let (redis, db) =
        (Redis::with(&["user default on nopass ~* &* +@all -info"]), Db::with_rows(3));
    let reader = on(&redis).await;
    warm(&reader, &db).await;
    let keys = redis.command(&["KEYS", "*"]);
    let mut saved = Vec::from_iter(keys.lines().map(|key| (key, redis.bytes(&["GET", key]))));
    saved.sort_by_key(|(key, _)| key.starts_with('%'));
    sleep(secs(4)).await;
    write_and_leave(&redis, &db).await;
    sleep(secs(3)).await;
    for (key, value) in saved {
        redis.command(&[b"SET", key.as_bytes(), &value]);
    }
    eventually("the old entries are gone", async || redis.keys().is_empty()).await;
}

/// A primary, and a replica that has been up for long enough to be told from a restart.
pub async fn primary_and_replica() -> (Redis, Redis) {
    let primary = Redis::start();
    let replica = Redis::with(&[&format!("replicaof 127.0.0.1 {}", primary.port)]);
    eventually("it follows", async || replica.info("master_link_status") == "up").await;
    sleep(secs(3)).await;
    (primary, replica)
}

#[tokio::test]
async fn an_ordinary_failover_keeps_the_warm_cache() {
    let ((mut primary, replica), db) = (primary_and_replica().await, Db::with_rows(3));
    let proxy = Proxy::to(&primary);
    let cache = patient(&proxy.url()).build().await.unwrap();
    warm(&cache, &db).await;
    eventually("it has the rows", async || replica.keys().len() == 2).await;
    primary.kill();
    replica.command(&["REPLICAOF", "NO", "ONE"]);
    breaker(&cache, Breaker::Open).await;
    proxy.redirect(&replica);
    delivered(&cache).await;
    warm(&cache, &db).await;
    warm(&on(&replica).await, &db).await;
    assert_eq!(db.queries(), 2);
}

#[tokio::test]
async fn a_replica_that_is_far_behind_serves_nothing_old_to_a_new_instance() {
    let ((primary, replica), db) = (primary_and_replica().await, Db::with_rows(3));
    warm(&on(&primary).await, &db).await;
    eventually("it has the rows", async || replica.keys().len() == 2).await;
    replica.command(&["REPLICAOF", "NO", "ONE"]);
    sleep(secs(4)).await;
    write_and_leave(&primary, &db).await;
    assert_eq!(db.read(&on(&replica).await, 1).await, Some(11));
}
