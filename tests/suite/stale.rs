//! `stale_while_revalidate` and `stale_if_error`.

use cached_runtime::{Cache, Mode, two_level_cached};
use tokio::time::sleep;

use crate::world::{Db, DbError, Row, World, eventually, ms, secs, spawn_on, timed, until_stale};

impl Db {
    #[two_level_cached(
        key = "stale:swr:<id>",
        l1_ttl = "100ms",
        l2_ttl = "300ms",
        stale_while_revalidate = "1m",
        skip(label)
    )]
    async fn revalidated(&self, label: &str, id: u64) -> Row {
        assert_eq!(format!("{label}!"), "copied!");
        self.query(id).await
    }

    #[two_level_cached(
        key = "stale:error:<id>",
        l1_ttl = "100ms",
        l2_ttl = "300ms",
        stale_if_error = "1m"
    )]
    async fn forgiving(self, id: u64) -> Row {
        self.query(id).await
    }
}

async fn read(cache: &Cache, db: &Db, id: u64) -> Row {
    cache.scope(db.revalidated(&String::from("copied"), id)).await
}

on_both_stores! {
    async fn a_stale_answer_comes_at_once_and_one_reload_follows(world) {
        let ((a, b), db) = (world.pair().await, Db::with_rows(2));
        read(&a, &db, 1).await.unwrap();
        db.set(1, 11);
        until_stale(&a, "stale:swr:1").await;
        until_stale(&b, "stale:swr:1").await;
        let gate = db.hold_next_query();
        for cache in [&a, &b].repeat(10) {
            assert_eq!(read(cache, &db, 1).await, Ok(Some(10)));
        }
        db.reached(2).await;
        assert_eq!((db.queries(), a.stats().families[0].stale_answers), (2, 10));
        drop(gate);
        eventually("it is reloaded", async || read(&b, &db, 1).await == Ok(Some(11))).await;

        db.remove(1);
        eventually("a row that is gone stops answering", async || read(&b, &db, 1).await == Ok(None)).await;
    }

    async fn an_invalidated_value_is_never_served_stale(world) {
        let (cache, db) = (world.instance().await, Db::with_rows(2));
        read(&cache, &db, 1).await.unwrap();
        until_stale(&cache, "stale:swr:1").await;
        let gate = db.hold_next_query();
        read(&cache, &db, 1).await.unwrap();
        db.reached(2).await;
        db.set(1, 11);
        cache.invalidate("stale:swr:1").await;
        drop(gate);
        eventually("the reload is refused", async || cache.stats().families[0].refused_fills == 1).await;
        assert_eq!(read(&cache, &db, 1).await, Ok(Some(11)));
    }

    async fn a_failed_load_gets_the_stale_value_unless_it_was_invalidated(world) {
        let ((a, b), db) = (world.pair().await, Db::with_rows(2));
        a.scope(db.clone().forgiving(1)).await.unwrap();
        until_stale(&b, "stale:error:1").await;
        db.set_down(true);
        assert_eq!(b.scope(db.clone().forgiving(1)).await, Ok(Some(10)));
        assert_eq!(b.scope(db.clone().forgiving(0)).await, Err(DbError::Down));

        let gate = db.hold_next_query();
        let failing = spawn_on(&b, db.clone().forgiving(1));
        db.reached(4).await;
        a.invalidate("stale:error:1").await;
        drop(gate);
        assert_eq!(failing.await.unwrap(), Err(DbError::Down));
    }
}

#[tokio::test(start_paused = true)]
async fn no_caller_of_a_hot_key_waits_after_the_first_load() {
    let (cache, db) = (Cache::builder().build().await.unwrap(), Db::with_rows(2).slow(ms(100)));
    read(&cache, &db, 1).await.unwrap();
    for _ in 0..1_000 {
        assert_eq!(timed(read(&cache, &db, 1)).await, (Ok(Some(10)), ms(0)));
        sleep(ms(5)).await;
    }
    assert!(db.queries() > 10);
}

#[tokio::test(start_paused = true)]
async fn reloads_are_limited_and_back_off() {
    let (cache, db) = (Cache::builder().build().await.unwrap(), Db::with_rows(40).slow(ms(100)));
    for id in 0..40 {
        read(&cache, &db, id).await.unwrap();
    }
    sleep(secs(1)).await;
    for id in 0..40 {
        read(&cache, &db, id).await.unwrap();
    }
    sleep(secs(1)).await;
    assert_eq!(db.most_at_once(), 16);

    db.set_down(true);
    let before = db.queries();
    for _ in 0..500 {
        assert_eq!(read(&cache, &db, 1).await, Ok(Some(10)));
        sleep(ms(10)).await;
    }
    assert!((2..=3).contains(&(db.queries() - before)), "{}", db.queries() - before);
}

#[tokio::test(start_paused = true)]
async fn stale_values_end_with_their_window() {
    #[two_level_cached(
        key = "stale:both",
        l1_ttl = "1s",
        l2_ttl = "1s",
        stale_while_revalidate = "10s",
        stale_if_error = "1m",
        skip(db)
    )]
    async fn both(db: &Db) -> Row {
        db.query(1).await
    }
    let (cache, db) =
        (World::Memory(Default::default()).instance().await, Db::with_rows(2).slow(ms(100)));
    cache.set_mode(Mode::L2Only);
    cache.scope(both(&db)).await.unwrap();
    db.set_down(true);
    for (wait, expected, waits) in
        [(5, Ok(Some(10)), false), (50, Ok(Some(10)), true), (7, Err(DbError::Down), true)]
    {
        sleep(secs(wait)).await;
        let (row, took) = timed(cache.scope(both(&db))).await;
        assert_eq!((row, took >= ms(100)), (expected, waits));
    }
}

#[tokio::test(start_paused = true)]
async fn a_reload_that_hangs_gives_its_turn_back() {
    let (cache, db) = (Cache::builder().max_reloads(1).build().await.unwrap(), Db::with_rows(2));
    read(&cache, &db, 0).await.unwrap();
    sleep(secs(30)).await;
    read(&cache, &db, 1).await.unwrap();
    let _gate = db.hold_next_query();
    read(&cache, &db, 0).await.unwrap();
    sleep(secs(61)).await;
    for _ in 0..2 {
        read(&cache, &db, 1).await.unwrap();
        sleep(secs(1)).await;
    }
    assert_eq!(db.queries(), 5);
}

#[tokio::test]
async fn client_tracking_does_not_defeat_stale_if_error() {
    #[two_level_cached(
        key = "stale:tracked",
        l1_ttl = "100ms",
        l2_ttl = "200ms",
        stale_if_error = "1h",
        skip(row)
    )]
    async fn rate(row: Result<u8, u8>) -> Result<u8, u8> {
        // Long enough for Redis to report the claim.
        tokio::time::sleep(ms(100)).await;
        row
    }

    let redis = test_servers::Redis::start();
    let cache = crate::world::patient(&redis.url()).client_tracking(true).build().await.unwrap();
    cache.scope(rate(Ok(1))).await.unwrap();
    crate::world::until_stale(&cache, "stale:tracked").await;
    assert_eq!(cache.scope(rate(Err(0))).await, Ok(1));
}
