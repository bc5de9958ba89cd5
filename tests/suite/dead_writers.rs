//! P10: a write is seen even if its process dies. To Redis, a process whose proxy is gone is dead.

use std::future::pending;

use cached_runtime::{Cache, cache_evict, two_level_cached, write_scope};
use futures_util::future::join_all;
use test_servers::{Proxy, Redis, Traffic};
use tokio::time::sleep;

use crate::world::{Db, Row, eventually, ms, on, patient, secs, settle, spawn_on, timed};

#[two_level_cached(key = "dead:page", l1_ttl = "5m", l2_ttl = "30m", skip(db))]
async fn page(db: Db) -> Row {
    db.row(1).await
}

#[cache_evict(key = "row:<id>")]
async fn commit_and_hang(db: Db, id: u64) {
    db.set(id, 11);
    pending().await
}

#[cache_evict(prefix = "row:")]
async fn commit_all_and_hang(db: Db) {
    db.set(1, 11);
    pending().await
}

#[cache_evict(key = "row:<result>", again_after = "1s")]
async fn commit(id: u64) -> u64 {
    id
}

#[cache_evict(key = "row:<id>", again_after = "off")]
async fn commit_at_once(id: u64) {}

async fn transaction_that_hangs(db: Db, by_hand: bool) {
    write_scope(async {
        match by_hand {
            true => _ = Cache::current().unwrap().invalidate("row:1").await,
            false => _ = commit(1).await,
        }
        db.set(1, 11);
        pending().await
    })
    .await
}

struct Stage {
    redis: Redis,
    proxy: Proxy,
    writer: Cache,
    reader: Cache,
    db: Db,
}

async fn stage() -> Stage {
    let (redis, db) = (Redis::start(), Db::with_rows(2));
    let (proxy, reader) = (Proxy::to(&redis), on(&redis).await);
    let writer = patient(&proxy.url()).build().await.unwrap();
    reader.scope(page(db.clone())).await.unwrap();
    settle(&reader).await;
    Stage { redis, proxy, writer, reader, db }
}

async fn committed(db: &Db) {
    eventually("it has committed", async || db.query(1).await == Ok(Some(11))).await;
}

async fn assert_seen_in_time(reader: &Cache, db: &Db) {
    let is_seen = async || reader.scope(page(db.clone())).await == Ok(Some(11));
    let (_, took) = timed(eventually("the write is seen", is_seen)).await;
    assert!(took < secs(5), "{took:?}");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_writer_dies_between_its_commit_and_its_invalidation() {
    let die = async |way| {
        let Stage { proxy, writer, reader, db, redis: _redis } = stage().await;
        match way {
            0 => spawn_on(&writer, commit_and_hang(db.clone(), 1)),
            1 => spawn_on(&writer, commit_all_and_hang(db.clone())),
            _ => spawn_on(&writer, transaction_that_hangs(db.clone(), way == 2)),
        };
        committed(&db).await;
        drop(proxy);
        assert_seen_in_time(&reader, &db).await;
    };
    join_all((0..4).map(die)).await;
}

#[tokio::test]
async fn a_writer_dies_before_its_repeat() {
    #[cache_evict(key = "row:1", again_after = "3s")]
    async fn commit_on_the_primary() {}
    let Stage { proxy, writer, reader, db, redis: _redis } = stage().await;
    writer.scope(commit_on_the_primary()).await;
    // Long enough for its first record to be replaced.
    sleep(secs(2)).await;
    assert_eq!(reader.scope(page(db.clone())).await, Ok(Some(10)), "the replica lags");
    drop(proxy);
    db.set(1, 11);
    assert_seen_in_time(&reader, &db).await;
}

#[tokio::test]
async fn a_successor_looks_for_records_before_its_first_read() {
    let Stage { proxy, writer, reader, db, redis } = stage().await;
    drop(reader);
    spawn_on(&writer, commit_and_hang(db.clone(), 1));
    committed(&db).await;
    drop(proxy);
    sleep(secs(3)).await;
    let record = redis.command(&["KEYS", "*}:*"]);
    let successor = on(&redis).await;
    assert_eq!(successor.scope(page(db.clone())).await, Ok(Some(11)));
    eventually("the record is removed", async || redis.command(&["EXISTS", &record]) == "0").await;
}

#[tokio::test]
async fn a_long_write_stays_recorded_and_is_not_taken_for_dead() {
    let Stage { proxy, writer, reader, db, redis } = stage().await;
    spawn_on(&writer, commit_and_hang(db.clone(), 1));
    sleep(secs(4)).await;
    assert_eq!(reader.scope(page(db.clone())).await, Ok(Some(10)));
    assert!(redis.command(&["KEYS", "*}:*"]).lines().count() <= 2, "old records stay");
    drop(proxy);
    assert_seen_in_time(&reader, &db).await;
}

#[tokio::test]
async fn a_body_starts_only_once_it_is_recorded() {
    let Stage { proxy, writer, db, redis: _redis, .. } = stage().await;
    proxy.hold(Traffic::Replies);
    let write = spawn_on(&writer, commit_and_hang(db.clone(), 1));
    sleep(ms(200)).await;
    assert_eq!(db.query(1).await, Ok(Some(10)));
    proxy.release(Traffic::Replies);
    committed(&db).await;
    write.abort();
}

#[tokio::test]
async fn a_shutdown_leaves_a_record_only_of_a_write_that_may_still_commit() {
    let Stage { writer, db, redis, proxy: _proxy, .. } = stage().await;
    writer.scope(commit(1)).await;
    settle(&writer).await;
    assert_eq!(redis.command(&["KEYS", "*}:*"]), "");
    let write = spawn_on(&writer, commit_and_hang(db.clone(), 1));
    committed(&db).await;
    write.abort();
    write.await.unwrap_err();
    settle(&writer).await;
    assert_ne!(redis.command(&["KEYS", "*}:*"]), "");
}

#[tokio::test]
async fn a_dead_writers_statement_commits_after_the_takeover() {
    let Stage { proxy, writer, reader, db, redis: _redis } = stage().await;
    let elsewhere = Db::default();
    spawn_on(&writer, commit_and_hang(elsewhere.clone(), 1));
    committed(&elsewhere).await;
    drop(proxy);
    eventually("it is taken over", async || reader.inspect("dead:page").await.l1.is_none()).await;
    sleep(secs(2)).await;
    assert_eq!(reader.scope(page(db.clone())).await, Ok(Some(10)));
    db.set(1, 11);
    assert_seen_in_time(&reader, &db).await;
}

#[tokio::test]
async fn a_record_stays_until_its_successor_has_one_of_its_own() {
    let Stage { proxy, writer, reader, db, redis } = stage().await;
    spawn_on(&writer, commit_and_hang(db.clone(), 1));
    committed(&db).await;
    drop(proxy);
    redis.command(&["CONFIG", "SET", "maxmemory", "1"]);
    assert_seen_in_time(&reader, &db).await;
    sleep(secs(1)).await;
    assert_ne!(redis.command(&["KEYS", "*}:*"]), "");
}

#[tokio::test]
async fn a_frozen_redis_costs_a_write_one_timeout() {
    #[cache_evict(key = "row:<id>")]
    async fn write(id: u64) {}
    let (cluster, timeout) = (test_servers::Cluster::start(), secs(2));
    let cache = Cache::builder().redis(cluster.url()).timeout(timeout).build().await.unwrap();
    cluster.nodes.iter().for_each(Redis::freeze);
    let (_, took) = timed(cache.scope(write_scope(async {
        for id in 0..20 {
            write(id).await;
        }
    })))
    .await;
    assert!(took < timeout * 3 / 2, "{took:?}");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn many_dead_writers_are_taken_over_side_by_side() {
    let (redis, db) = (Redis::start(), Db::with_rows(20));
    let (near, far) = (Proxy::to(&redis), Proxy::with_delay(&redis, ms(100)));
    let reader = patient(&far.url()).build().await.unwrap();
    let rows = async || join_all((0..20).map(|id| db.read(&reader, id))).await;
    rows().await;
    settle(&reader).await;
    for id in 0..20 {
        spawn_on(&patient(&near.url()).build().await.unwrap(), commit_and_hang(db.clone(), id));
    }
    eventually("the last has committed", async || db.query(19).await == Ok(Some(11))).await;
    drop(near);
    let are_seen = async || rows().await.iter().all(|row| *row == Some(11));
    let (_, took) = timed(eventually("the writes are seen", are_seen)).await;
    assert!(took < secs(5), "{took:?}");
}

#[tokio::test]
async fn a_write_is_recorded_after_many_that_a_full_redis_has_refused() {
    let Stage { proxy, writer, reader, db, redis } = stage().await;
    redis.command(&["CONFIG", "SET", "maxmemory", "1"]);
    for id in 100..140 {
        writer.scope(commit_at_once(id)).await;
    }
    redis.command(&["CONFIG", "SET", "maxmemory", "0"]);
    spawn_on(&writer, commit_and_hang(db.clone(), 1));
    committed(&db).await;
    drop(proxy);
    assert_seen_in_time(&reader, &db).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn the_record_of_a_huge_transaction_stays_small() {
    let Stage { proxy, writer, reader, db, redis } = stage().await;
    let (cache, written) = (writer.clone(), db.clone());
    spawn_on(
        &writer,
        write_scope(async move {
            for part in 0..11 {
                cache
                    .invalidate_many((0..10_000).map(|n| format!("row:{}", 10_000 * part + n)))
                    .await;
            }
            written.set(1, 11);
            pending::<()>().await
        }),
    );
    committed(&db).await;
    eventually("it has few pieces", async || redis.command(&["KEYS", "*}:*"]).lines().count() <= 5)
        .await;
    drop(proxy);
    assert_seen_in_time(&reader, &db).await;
}
