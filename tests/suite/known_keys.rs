//! The Bloom filter keeps calls for missing rows from Redis and the database, and hides no row.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use cached_runtime::{Cache, KnownKeys, KnownKeysError, key, two_level_cached};
use futures_util::{StreamExt, stream};
use test_servers::Redis;
use tokio::sync::Barrier;

use crate::world::{Db, Row, eventually, ms, on};

fn ids_below<'a>(count: u64) -> stream::BoxStream<'a, Result<u64, Infallible>> {
    stream::iter((0..count).map(Ok)).boxed()
}

async fn know(cache: &Cache, count: u64) -> usize {
    cache.known_keys(KnownKeys::new("row:<id>"), count, |count| ids_below(*count)).await.unwrap()
}

on_both_stores! {
    async fn an_announced_row_is_found_on_every_instance(world) {
        let ((a, b), db) = (world.pair().await, Db::with_rows(10));
        assert_eq!((know(&a, 10).await, know(&b, 10).await), (10, 10));
        assert_eq!((db.read(&b, 9).await, db.read(&b, 50).await, db.queries()), (Some(90), None, 1));
        db.set(50, 1);
        a.invalidate("row:50").await;
        assert_eq!(db.read(&a, 50).await, Some(1));
        eventually("the notice comes", async || db.read(&b, 50).await == Some(1)).await;

        db.set(60, 1);
        a.invalidate_prefix("row:6").await;
        assert_eq!(db.read(&a, 60).await, Some(1));
    }

    async fn a_row_inserted_during_a_build_is_found(world) {
        let (cache, db, pause) = (world.instance().await, Db::with_rows(10), Arc::new(Barrier::new(2)));
        let build = cache.known_keys(KnownKeys::new("row:<id>"), pause.clone(), |pause| {
            let list = move |id| async move {
                if id == 4 || id == 5 {
                    pause.wait().await;
                }
                Ok::<_, Infallible>(key!("row:<id>"))
            };
            stream::iter(0..10_u64).then(list).boxed()
        });
        let insert = async {
            pause.wait().await;
            db.set(50, 1);
            cache.invalidate("row:50").await;
            pause.wait().await;
        };
        tokio::join!(build, insert).0.unwrap();
        assert_eq!((db.read(&cache, 50).await, db.read(&cache, 51).await, db.queries()), (Some(1), None, 1));
    }

    async fn the_filter_is_rebuilt(world) {
        let (cache, db, rows) = (world.instance().await, Db::with_rows(10), Arc::new(AtomicU64::new(1)));
        let settings = KnownKeys::new("row:<id>").rebuild_every(ms(50));
        cache.known_keys(settings, rows.clone(), |rows| ids_below(rows.load(SeqCst))).await.unwrap();
        assert_eq!(db.read(&cache, 1).await, None);
        rows.store(2, SeqCst);
        eventually("it is rebuilt", async || db.read(&cache, 1).await == Some(10)).await;
    }
}

#[tokio::test]
async fn of_100_000_missing_ids_among_a_million_at_most_200_get_through() {
    let (redis, db) = (Redis::start(), Db::default());
    let cache = on(&redis).await;
    know(&cache, 1_000_000).await;
    let reads = redis.calls("mget");
    for id in 1_000_000..1_100_000 {
        assert_eq!(db.read(&cache, id).await, None);
    }
    assert!(db.queries() <= 200 && redis.calls("mget") - reads <= 200, "{}", db.queries());
}

#[tokio::test]
async fn without_notices_everything_gets_through() {
    let (mut redis, db) = (Redis::start(), Db::with_rows(10));
    let cache = on(&redis).await;
    know(&cache, 1).await;
    redis.kill();
    eventually("the filter is off", async || db.read(&cache, 5).await == Some(50)).await;
    redis.restart();
    eventually("Redis is back", async || cache.stats().breaker == cached_runtime::Breaker::Closed)
        .await;
    assert_eq!(db.read(&cache, 6).await, Some(60));
}

#[tokio::test]
async fn mistakes_are_named() {
    #[two_level_cached(key = "known:<a>:<b>", l1_ttl = "5m", l2_ttl = "30m")]
    async fn pair(a: u8, b: u8) -> Row {
        Ok(None)
    }
    let cache = Cache::builder().build().await.unwrap();
    let build = async |settings, id: Result<u8, &'static str>| {
        cache.known_keys(settings, id, |id| stream::iter([*id]).boxed()).await.unwrap_err()
    };
    assert_eq!(
        build(KnownKeys::new("rows:<id>"), Ok(1)).await,
        KnownKeysError::UnknownTemplate("rows:<id>".into())
    );
    assert_eq!(
        build(KnownKeys::new("row:<id>").error_rate(0.0), Ok(1)).await,
        KnownKeysError::Setting
    );
    assert_eq!(build(KnownKeys::new("known:<a>:<b>"), Ok(1)).await, KnownKeysError::NeedsKeys);
    assert_eq!(
        build(KnownKeys::new("row:<id>"), Err("down")).await,
        KnownKeysError::Source("down".into())
    );
    assert_eq!(
        (Db::with_rows(2).read(&cache, 1).await, cache.scope(pair(1, 1)).await),
        (Some(10), Ok(None))
    );
}
