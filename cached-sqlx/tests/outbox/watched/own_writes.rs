//! Once a write has returned, no call on its instance sees an older value.

use std::time::Duration;

use cached_runtime::{Cache, two_level_cached};
use cached_sqlx::Watched;
use sqlx::{Executor, Postgres};
use test_servers::Engine;
use tokio::sync::Notify;

use super::{all_tables, watch};
use crate::stage::Stage;

#[two_level_cached(key = "own-price", l1_ttl = "1h", l2_ttl = "1h", cache = cache, skip(db))]
async fn price<'c, E>(cache: &Cache, db: E) -> i32
where
    E: Executor<'c>,
    <E::Database as sqlx::Database>::Arguments: sqlx::IntoArguments<E::Database>,
    (i32,): for<'r> sqlx::FromRow<'r, <E::Database as sqlx::Database>::Row>,
{
    sqlx::query_scalar("SELECT price FROM product WHERE id = 1").fetch_one(db).await.unwrap()
}

#[two_level_cached(key = "slow-price", l1_ttl = "1h", l2_ttl = "1h", cache = cache, skip(db, pause))]
async fn slow_price(cache: &Cache, db: &Watched<Postgres>, pause: impl Future<Output = ()>) -> i32 {
    let price =
        sqlx::query_scalar("SELECT price FROM product WHERE id = 1").fetch_one(db).await.unwrap();
    pause.await;
    price
}

const RAISE: &str = "UPDATE product SET price = price + 1 WHERE id = 1";

on_each_database! {
    async fn a_writer_reads_its_own_write(stage) {
        // With a pool of one, and polls too rare to help.
        stage.pool = sqlx::pool::PoolOptions::new().max_connections(1).connect(&stage.db.url()).await.unwrap();
        let (cache, db) = watch(&stage, &all_tables().poll_every(Duration::from_secs(5))).await;
        let mut expected = 0;
        for is_redis_up in [true, false] {
            for round in 0..12 {
                assert_eq!([price(&cache, &db).await, price(&cache, &db).await], [expected; 2]);
                expected += 1;
                match round % 4 {
                    0 => _ = sqlx::query(RAISE).execute(&db).await.unwrap(),
                    1 if stage.db.engine != Engine::MySql => {
                        sqlx::query(sqlx::AssertSqlSafe(format!("{RAISE} RETURNING id"))).fetch_one(&db).await.unwrap();
                    }
                    2 if stage.db.engine != Engine::MySql => {
                        let query = sqlx::query(sqlx::AssertSqlSafe(format!("/* a tag */ {RAISE} RETURNING id")));
                        futures_util::StreamExt::next(&mut query.fetch(&db)).await.unwrap().unwrap();
                    }
                    _ => {
                        let mut transaction = db.begin().await.unwrap();
                        sqlx::query(RAISE).execute(&mut *transaction).await.unwrap();
                        assert_eq!(price(&cache, &mut *transaction).await, expected);
                        transaction.commit().await.unwrap();
                    }
                }
                assert_eq!(price(&cache, &db).await, expected, "round {round}, Redis up: {is_redis_up}");
            }
            stage.redis.kill();
        }
        assert!(cache.stats().families[0].l1_hits >= 24);
    }

    async fn the_assertion_waits_for_the_follower(stage) {
        let (cache, db) = watch(&stage, &all_tables().poll_every(Duration::from_secs(5))).await;
        for _ in 0..5 {
            let write = sqlx::query(RAISE).execute(&stage.pool);
            cache.assert_invalidates(async || _ = price(&cache, &db).await, write).await.unwrap();
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn on_postgres_a_load_that_a_write_overtakes_is_neither_shared_nor_kept() {
    let stage = Stage::<Postgres>::new(Engine::Postgres).await;
    let (cache, db) = watch(&stage, &all_tables()).await;
    let has_read = Notify::new();
    let pause = async {
        has_read.notify_one();
        tokio::time::sleep(Duration::from_millis(300)).await;
    };
    let writer = async {
        has_read.notified().await;
        sqlx::query(RAISE).execute(&db).await.unwrap();
        slow_price(&cache, &db, async {}).await
    };
    assert_eq!(tokio::join!(slow_price(&cache, &db, pause), writer), (0, 1));
    cache.shutdown().await.unwrap();
    let (other, db) = watch(&stage, &all_tables()).await;
    assert_eq!(slow_price(&other, &db, async {}).await, 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn on_postgres_a_write_is_seen_although_the_log_cannot_be_read() {
    let stage = Stage::<Postgres>::new(Engine::Postgres).await;
    let (cache, db) = watch(&stage, &all_tables()).await;
    assert_eq!(price(&cache, &db).await, 0);
    stage.db.sql("REVOKE SELECT ON cached_changes_state FROM app");
    for expected in 1..3 {
        sqlx::query(RAISE).execute(&db).await.unwrap();
        assert_eq!(price(&cache, &db).await, expected);
    }
}
