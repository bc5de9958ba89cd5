//! `max_loads`, `load_rate` and `shed_after`.

use std::collections::HashMap;

use cached_runtime::{Cache, Mode, two_level_cached};
use futures_util::future::join_all;
use test_servers::Port;

use crate::world::{Db, DbError, Row, ms, secs, spawn_on, timed};

#[two_level_cached(
    key = "limit:slots:<id>",
    l1_ttl = "5m",
    l2_ttl = "30m",
    max_loads = 3,
    skip(db)
)]
async fn few(db: &Db, id: u64) -> Row {
    db.query(id).await
}

#[two_level_cached(
    key = "limit:rate:<id>",
    l1_ttl = "5m",
    l2_ttl = "30m",
    load_rate = "100 / s",
    skip(db)
)]
async fn paced(db: &Db, id: u64) -> Row {
    db.query(id).await
}

#[two_level_cached(
    key = "limit:shed:<id>",
    l1_ttl = "5m",
    l2_ttl = "30m",
    max_loads = 1,
    shed_after = "200ms",
    skip(db)
)]
async fn shedding(db: Db, id: u64) -> Row {
    db.query(id).await
}

async fn assert_limits_hold(cache: &Cache) {
    let db = Db::with_rows(30).slow(ms(100));
    assert!(cache.scope(join_all((0..12).map(|id| few(&db, id)))).await.iter().all(Result::is_ok));
    assert_eq!((db.most_at_once(), db.queries()), (3, 12));

    let (_, took) = timed(cache.scope(join_all((0..30).map(|id| paced(&db, id))))).await;
    assert!(took >= ms(100 + 280), "{took:?}");

    let gate = db.hold_next_query();
    let holder = spawn_on(cache, shedding(db.clone(), 0));
    db.reached(43).await;
    let queued = cache.scope(join_all([1, 1, 1, 2].map(|id| shedding(db.clone(), id)))).await;
    assert!(queued.iter().all(|row| *row == Err(DbError::Overloaded)));
    drop(gate);
    assert_eq!(
        (holder.await.unwrap(), cache.scope(shedding(db.clone(), 1)).await),
        (Ok(Some(0)), Ok(Some(10)))
    );
    assert_eq!(cache.stats().family("limit:shed:<id>").unwrap().shed, 4);
}

on_both_stores! {
    async fn limits_hold(world) {
        assert_limits_hold(&world.instance().await).await;
    }

    async fn a_batch_is_one_load_and_can_be_shed(world) {
        #[two_level_cached(key = "limit:batch:<ids>", l1_ttl = "5m", l2_ttl = "30m", each = ids, max_loads = 1, shed_after = "50ms", skip(db))]
        async fn rows(db: Db, ids: Vec<u64>) -> Result<HashMap<u64, u64>, DbError> {
            db.query_many(&ids).await
        }
        let (cache, db) = (world.instance().await, Db::with_rows(4));
        let gate = db.hold_next_query();
        let holder = spawn_on(&cache, rows(db.clone(), vec![0, 1]));
        db.reached(1).await;
        assert_eq!(cache.scope(rows(db.clone(), vec![2, 3])).await, Err(DbError::Overloaded));
        drop(gate);
        assert_eq!(holder.await.unwrap().unwrap().len(), 2);
    }
}

#[tokio::test]
async fn limits_hold_with_redis_away_and_with_the_cache_off() {
    let unused = Port::reserve();
    let away = Cache::builder().redis(format!("redis://127.0.0.1:{unused}")).build().await.unwrap();
    assert_limits_hold(&away).await;
    let off = Cache::builder().build().await.unwrap();
    off.set_mode(Mode::Off);
    assert_limits_hold(&off).await;
}

#[tokio::test(start_paused = true)]
async fn a_rate_above_the_timers_resolution_is_reached() {
    #[two_level_cached(
        key = "limit:fast:<id>",
        l1_ttl = "5m",
        l2_ttl = "off",
        load_rate = "5000/s"
    )]
    async fn fast(id: u64) {}
    let cache = Cache::builder().build().await.unwrap();
    let (_, took) = timed(cache.scope(join_all((0..5_000).map(fast)))).await;
    assert!((ms(990)..secs(1) + ms(10)).contains(&took), "{took:?}");
}

#[two_level_cached(key = "limit:even:<n>", l1_ttl = "5m", l2_ttl = "30m", max_loads = 2)]
async fn even(n: u32) -> u32 {
    tokio::time::sleep(ms(5)).await;
    if n < 2 { n } else { Box::pin(odd(n / 2)).await + 1 }
}

#[two_level_cached(key = "limit:odd:<n>", l1_ttl = "5m", l2_ttl = "30m", max_loads = 2)]
async fn odd(n: u32) -> u32 {
    tokio::time::sleep(ms(5)).await;
    if n < 2 { n } else { Box::pin(even(n / 2)).await + 1 }
}

#[tokio::test(start_paused = true)]
async fn limited_functions_never_wait_for_each_other() {
    for mode in [Mode::Both, Mode::L1Only, Mode::L2Only, Mode::Off] {
        let cache = Cache::builder().build().await.unwrap();
        cache.set_mode(mode);
        let calls =
            (1..40).rev().map(|n| cache.scope(async move { tokio::join!(even(n), odd(n)) }));
        let depths = tokio::time::timeout(secs(5), join_all(calls)).await;
        assert_eq!(depths.map(|depths| depths[0]), Ok((6, 6)), "{mode:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_load_with_a_slot_does_not_wait_for_one_whose_nested_call_needs_it() {
    #[two_level_cached(key = "limit:inner:<n>", l1_ttl = "5m", l2_ttl = "30m", max_loads = 1)]
    async fn limited(n: u32) -> u32 {
        if n == 1 { Box::pin(between()).await } else { n }
    }
    #[two_level_cached(key = "limit:between", l1_ttl = "5m", l2_ttl = "30m")]
    async fn between() -> u32 {
        tokio::time::sleep(ms(5)).await;
        limited(2).await
    }
    let cache = Cache::builder().build().await.unwrap();
    let both = cache.scope(async { tokio::join!(between(), limited(1)) });
    assert_eq!(tokio::time::timeout(secs(2), both).await, Ok((2, 2)));
}

#[tokio::test(start_paused = true)]
async fn a_hung_key_leaves_slots_for_the_others() {
    #[two_level_cached(
        key = "limit:hung:<id>",
        l1_ttl = "5m",
        l2_ttl = "30m",
        max_loads = 8,
        max_wait = "200ms"
    )]
    async fn item(id: u64) -> u64 {
        if id == 0 { std::future::pending().await } else { id }
    }

    let cache = Cache::builder().build().await.unwrap();
    for _ in 0..40 {
        spawn_on(&cache, item(0));
        tokio::time::sleep(ms(100)).await;
    }
    assert_eq!(tokio::time::timeout(secs(1), cache.scope(item(1))).await, Ok(1));
}

#[tokio::test(start_paused = true)]
async fn calls_that_nobody_polls_block_no_queue() {
    use futures_util::StreamExt;
    let (cache, db) = (Cache::builder().build().await.unwrap(), Db::with_rows(200).slow(ms(10)));
    let reading = cache.scope(async {
        let mut rows = futures_util::stream::iter(0..9).map(|id| few(&db, id)).buffered(8);
        let mut others = futures_util::stream::iter(0..9).map(|id| paced(&db, id)).buffered(8);
        let first = (rows.next().await, others.next().await);
        (first, few(&db, 100).await, paced(&db, 100).await)
    });
    let (_, slotted, rated) = tokio::time::timeout(secs(5), reading).await.unwrap();
    assert_eq!((slotted, rated), (Ok(Some(1_000)), Ok(Some(1_000))));
}

#[tokio::test(start_paused = true)]
async fn followers_outwait_their_leaders_time_in_the_queue() {
    let (cache, db) = (Cache::builder().build().await.unwrap(), Db::with_rows(0));
    #[two_level_cached(
        key = "limit:queued:<id>",
        l1_ttl = "5m",
        l2_ttl = "off",
        load_rate = "100/s",
        max_wait = "200ms",
        skip(db)
    )]
    async fn row(db: &Db, id: u64) -> Row {
        db.query(id).await
    }
    // The last key's turn comes long after `max_wait`.
    cache.scope(join_all((0..300).chain([300; 50]).map(|id| row(&db, id)))).await;
    assert_eq!(db.queries(), 301);
}

#[tokio::test(start_paused = true)]
async fn a_recursive_load_follows_no_call_that_queues_for_its_slot() {
    #[two_level_cached(key = "limit:tree:<n>", l1_ttl = "5m", l2_ttl = "30m", max_loads = 1)]
    async fn depth(n: u32) -> u32 {
        tokio::time::sleep(ms(5)).await;
        if n == 0 { 0 } else { Box::pin(depth(n - 1)).await + 1 }
    }
    #[two_level_cached(key = "limit:root", l1_ttl = "5m", l2_ttl = "30m", max_loads = 1)]
    async fn root() -> u32 {
        depth(0).await
    }
    let cache = Cache::builder().build().await.unwrap();
    let calls = cache.scope(async { tokio::join!(depth(1), root()) });
    assert_eq!(tokio::time::timeout(secs(1), calls).await, Ok((1, 0)));
}

#[tokio::test(start_paused = true)]
async fn a_reload_that_has_queued_needs_the_lease_again() {
    #[two_level_cached(
        key = "limit:reload:<id>",
        l1_ttl = "off",
        l2_ttl = "1s",
        stale_while_revalidate = "1m",
        max_loads = 1,
        skip(db)
    )]
    async fn row(db: Db, id: u64) -> Row {
        db.query(id).await
    }
    let world = crate::world::World::Memory(cached_runtime::MemoryStore::new());
    let ((a, b), db) = (world.pair().await, Db::with_rows(3).slow(ms(200)));
    a.scope(row(db.clone(), 0)).await.unwrap();
    tokio::time::sleep(secs(2)).await;
    for (cache, other) in [(&a, 1), (&b, 2)] {
        spawn_on(cache, row(db.clone(), other));
        tokio::time::sleep(ms(20)).await;
        cache.scope(row(db.clone(), 0)).await.unwrap();
        tokio::time::sleep(ms(20)).await;
    }
    tokio::time::sleep(ms(600)).await;
    assert_eq!(db.queries(), 4);
}

#[tokio::test(start_paused = true)]
async fn limits_follow_their_expressions() {
    #[two_level_cached(
        key = "limit:computed:<id>", l1_ttl = "5m", l2_ttl = "30m", max_loads = slots, load_rate = rate,
        max_wait = secs(5), skip(db, slots, rate)
    )]
    async fn row(db: &Db, id: u64, slots: usize, rate: u32) -> Row {
        db.query(id).await
    }
    let (cache, mut ids) = (Cache::builder().build().await.unwrap(), 0..);
    for (slots, rate, at_once) in
        [(0, 0, 20), (4, 0, 4), (8, 0, 8), (2, 0, 2), (0, 5, 1), (0, 0, 20)]
    {
        let db = Db::default().slow(ms(100));
        cache.scope(join_all(ids.by_ref().take(20).map(|id| row(&db, id, slots, rate)))).await;
        assert_eq!(db.most_at_once(), at_once);
    }
    // A lower limit also holds for those who have queued under the higher one.
    let db = Db::default().slow(ms(100));
    let calls =
        ids.take(20).zip([8; 19].into_iter().chain([2])).map(|(id, slots)| row(&db, id, slots, 0));
    assert!(timed(cache.scope(join_all(calls))).await.1 >= ms(700));
}

#[tokio::test(start_paused = true)]
async fn stale_windows_and_repeats_follow_their_expressions() {
    #[two_level_cached(
        key = "limit:window", l1_ttl = "off", l2_ttl = "1s", stale_if_error = secs(window), stale_while_revalidate = secs(0), skip(db, window)
    )]
    async fn row(db: Db, window: u64) -> Row {
        db.query(1).await
    }
    #[cached_runtime::cache_evict(key = "row:1", again_after = secs(after))]
    async fn write(after: u64) {}
    let (cache, db) = (Cache::builder().build().await.unwrap(), Db::with_rows(2));
    cache.scope(async { (row(db.clone(), 60).await, write(10).await) }).await.0.unwrap();
    db.read(&cache, 1).await;
    tokio::time::sleep(secs(5)).await;
    db.set_down(true);
    assert_eq!(cache.scope(row(db.clone(), 60)).await, Ok(Some(10)));
    assert_eq!(cache.scope(row(db.clone(), 1)).await, Err(DbError::Down));
    assert!(cache.inspect("row:1").await.l1.is_some());
    tokio::time::sleep(secs(6)).await;
    assert!(cache.inspect("row:1").await.l1.is_none());
}

#[tokio::test(start_paused = true)]
async fn text_that_looks_like_a_mask_is_cached_or_at_least_limited() {
    #[derive(Debug, serde::Serialize)]
    struct Search {
        text: String,
        tags: Vec<String>,
        radius: f64,
    }
    #[two_level_cached(
        key = "limit:search:<search>",
        l1_ttl = "5m",
        l2_ttl = "30m",
        max_loads = 2,
        skip(db)
    )]
    async fn find(db: &Db, search: &Search) -> Row {
        db.query(search.radius as u64).await
    }
    let cache = Cache::builder().build().await.unwrap();
    for (text, tag, queries) in [("hotels ***", "", 1), ("hotels", "***", 10)] {
        let db = Db::with_rows(2).slow(ms(10));
        let search = Search { text: text.into(), tags: vec![tag.into()], radius: 1.0 };
        cache.scope(join_all((0..10).map(|_| find(&db, &search)))).await;
        assert_eq!((db.queries(), db.most_at_once()), (queries, queries.min(2)));
    }
}
