//! P3 and P4 between instances: invalidations, and the notices that carry them.

use cached_runtime::{Cache, Invalidation, L2State, key};
use test_servers::{Proxy, Redis, Traffic};

use crate::world::{Db, eventually, on, patient, settle, spawn_on};

/// Publishes the MessagePack of `[0, ["x"], []]`, which is a notice from another instance.
const FLOOD: &str =
    r"for i = 1, 50000 do redis.call('PUBLISH', 'cached:0', '\147\0\145\161x\144') end";

async fn sees(cache: &Cache, db: &Db, id: u64, value: u64) {
    eventually("the new row is seen", async || db.read(cache, id).await == Some(value)).await;
}

on_both_stores! {
    async fn an_invalidation_reaches_every_instance(world) {
        let ((a, b), db, id) = (world.pair().await, Db::default(), 1);
        assert_eq!((db.read(&a, id).await, db.read(&b, id).await), (None, None));
        db.set(id, 5);
        assert_eq!(a.invalidate(key!("row:<id>")).await, Invalidation::Done);
        assert_eq!(db.read(&a, id).await, Some(5));
        sees(&b, &db, id, 5).await;
        assert_eq!(db.queries(), 2);
    }

    async fn a_load_that_an_invalidation_overtakes_is_kept_nowhere(world) {
        for writer_is_local in [true, false] {
            let ((a, b), db) = (world.pair().await, Db::with_rows(2));
            let gate = db.hold_next_query();
            let slow = spawn_on(&a, db.clone().row(1));
            db.reached(1).await;
            db.set(1, 11);
            if writer_is_local { &a } else { &b }.invalidate("row:1").await;
            drop(gate);
            assert_eq!(slow.await.unwrap(), Ok(Some(10)));
            let found = a.inspect("row:1").await;
            assert_eq!((found.l1, found.l2), (None, L2State::Absent));
            assert_eq!(a.stats().families[0].refused_fills, 1);
        }
    }

    async fn a_call_after_an_invalidation_joins_no_older_load(world) {
        let (cache, db) = (world.instance().await, Db::with_rows(2));
        let gate = db.hold_next_query();
        let slow = spawn_on(&cache, db.clone().row(1));
        db.reached(1).await;
        db.set(1, 11);
        cache.invalidate("row:1").await;
        assert_eq!(db.read(&cache, 1).await, Some(11));
        assert_eq!(cache.stats().families[0].waits, 0);
        drop(gate);
        slow.await.unwrap().unwrap();
        assert_eq!((db.read(&cache, 1).await, db.queries()), (Some(11), 2));
    }

    async fn many_keys_and_prefixes(world) {
        let ((a, b), db) = (world.pair().await, Db::with_rows(30));
        for id in 0..30 {
            db.read(&b, id).await;
            db.set(id, 1);
        }
        assert_eq!(a.invalidate_many(["row:0", "row:3"]).await, Invalidation::Done);
        assert_eq!(a.invalidate_prefix("row:1").await, Invalidation::Done);
        for glob in ["row:?", "row:[2]", "*", "row:\\"] {
            a.invalidate_prefix(glob).await;
        }
        a.invalidate("row:29").await;
        sees(&b, &db, 29, 1).await;
        for id in 0..29 {
            let is_named = [0, 3, 1].contains(&id) || (10..20).contains(&id);
            for cache in [&a, &b] {
                assert_eq!(db.read(cache, id).await, Some(if is_named { 1 } else { id * 10 }));
            }
        }
    }

    async fn a_prefix_voids_loads_under_way(world) {
        let ((a, b), db) = (world.pair().await, Db::with_rows(2));
        let gate = db.hold_next_query();
        let slow = spawn_on(&a, db.clone().row(1));
        db.reached(1).await;
        b.invalidate_prefix("row:").await;
        drop(gate);
        slow.await.unwrap().unwrap();
        assert_eq!(a.inspect("row:1").await.l2, L2State::Absent);
    }

    async fn namespaces_share_nothing(world) {
        let [a, b] = ["shop", "s[h]*"].map(|name| world.builder().namespace(name).build());
        let (a, b, db) = (a.await.unwrap(), b.await.unwrap(), Db::with_rows(2));
        assert_eq!((db.read(&a, 1).await, db.read(&b, 1).await, db.queries()), (Some(10), Some(10), 2));
        b.invalidate_prefix("").await;
        assert_eq!(b.inspect("row:1").await.l2, L2State::Absent);
        let found = a.inspect("row:1").await;
        assert!(found.l1.is_some() && found.l2 != L2State::Absent);
    }
}

#[tokio::test]
async fn a_prefix_scans_and_never_lists() {
    let redis = Redis::start();
    let (cache, db) = (on(&redis).await, Db::default());
    futures_util::future::join_all((0..3_000).map(|id| db.read(&cache, id))).await;
    cache.invalidate_prefix("row:").await;
    assert_eq!((redis.calls("keys"), redis.keys().len()), (0, 0));
    assert!(redis.calls("scan") > 3);
}

#[tokio::test]
async fn a_plain_del_voids_a_load_under_way() {
    let (redis, db) = (Redis::start(), Db::with_rows(2));
    let (cache, gate) = (on(&redis).await, db.hold_next_query());
    let slow = spawn_on(&cache, db.clone().row(1));
    db.reached(1).await;
    db.set(1, 11);
    redis.command(&["DEL", "row:1"]);
    drop(gate);
    slow.await.unwrap().unwrap();
    settle(&cache).await;
    assert_eq!(db.read(&cache, 1).await, Some(11));
}

#[tokio::test]
async fn a_notice_that_overtakes_a_reply_keeps_it_out_of_l1() {
    let (redis, db) = (Redis::start(), Db::with_rows(3));
    let proxy = Proxy::to(&redis);
    let (writer, reader) = (on(&redis).await, patient(&proxy.url()).build().await.unwrap());
    db.read(&writer, 1).await;
    db.read(&reader, 2).await;
    tokio::join!(settle(&writer), settle(&reader));
    proxy.hold(Traffic::Replies);
    let reads = redis.calls("mget");
    let call = spawn_on(&reader, db.clone().row(1));
    eventually("Redis has answered", async || redis.calls("mget") > reads).await;
    db.set(1, 11);
    writer.invalidate_many(["row:1", "row:2"]).await;
    eventually("the notice has come", async || reader.stats().families[0].entries == 0).await;
    proxy.release(Traffic::Replies);
    assert_eq!(call.await.unwrap(), Ok(Some(10)));
    assert_eq!(db.read(&reader, 1).await, Some(11));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_burst_of_notices_leaves_nothing_stale() {
    let (redis, db) = (Redis::start(), Db::with_rows(50));
    let proxy = Proxy::to(&redis);
    let (writer, reader) = (on(&redis).await, patient(&proxy.url()).build().await.unwrap());
    for id in 0..50 {
        db.read(&reader, id).await;
        db.set(id, 1);
    }
    // Held back and then let go, so that they do come at once.
    proxy.hold(Traffic::Notices);
    writer.invalidate_many((0..50).map(|id| format!("row:{id}"))).await;
    redis.command(&["EVAL", FLOOD, "0"]);
    proxy.release(Traffic::Notices);
    for id in 0..50 {
        sees(&reader, &db, id, 1).await;
    }
    eventually("L1 is in use", async || {
        db.read(&reader, 7).await.is_some() && reader.inspect("row:7").await.l1.is_some()
    })
    .await;
    db.set(7, 2);
    writer.invalidate("row:7").await;
    sees(&reader, &db, 7, 2).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_burst_of_notices_does_not_empty_l1() {
    assert_l1_outlasts_a_burst().await;
}

#[tokio::test]
async fn a_burst_of_notices_does_not_empty_l1_on_one_thread() {
    assert_l1_outlasts_a_burst().await;
}

async fn assert_l1_outlasts_a_burst() {
    let redis = Redis::start();
    let db = Db::with_rows(3);
    let writer = on(&redis).await;
    let reader = on(&redis).await;
    db.read(&reader, 1).await;
    db.read(&reader, 2).await;
    settle(&reader).await;
    // Redis sends nothing while a script runs, so these come at once.
    redis.command(&["EVAL", FLOOD, "0"]);
    db.set(2, 21);
    writer.invalidate("row:2").await;
    sees(&reader, &db, 2, 21).await;
    assert!(reader.inspect("row:1").await.l1.is_some());
}

#[tokio::test]
async fn nothing_stale_survives_a_dropped_or_silent_subscription() {
    for is_cut in [true, false] {
        let (redis, db) = (Redis::start(), Db::with_rows(2));
        let proxy = Proxy::to(&redis);
        let (writer, reader) =
            (on(&redis).await, Cache::builder().redis(proxy.url()).build().await.unwrap());
        db.read(&reader, 1).await;
        settle(&reader).await;
        proxy.hold(Traffic::Notices);
        db.set(1, 11);
        writer.invalidate("row:1").await;
        assert_eq!(db.read(&reader, 1).await, Some(10));
        if is_cut {
            proxy.cut(Traffic::Notices);
        }
        sees(&reader, &db, 1, 11).await;
    }
}

#[tokio::test]
async fn with_tracking_other_programs_deletes_reach_l1() {
    let (redis, db) = (Redis::start(), Db::with_rows(2));
    let cache =
        patient(&redis.url()).namespace("shop").client_tracking(true).build().await.unwrap();
    let deletes: [&[&str]; 3] = [&["DEL", "shop:row:1"], &["FLUSHALL"], &["DEL", "shop:row:1"]];
    for (value, delete) in (11..).zip(deletes) {
        if value == 13 {
            redis.command(&["CLIENT", "KILL", "TYPE", "normal"]);
            eventually("it has reconnected", async || {
                redis.info("tracking_clients") == "1"
                    && cache.inspect("x").await.l2 == L2State::Absent
            })
            .await;
        }
        eventually("it stays in L1", async || {
            db.read(&cache, 1).await;
            tokio::time::sleep(crate::world::ms(100)).await;
            cache.inspect("row:1").await.l1.is_some()
        })
        .await;
        db.set(1, value);
        redis.command(delete);
        sees(&cache, &db, 1, value).await;
    }
}
