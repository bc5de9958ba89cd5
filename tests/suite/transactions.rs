//! sqlx transactions, with a `write_scope` and without.

use cached_runtime::{Cache, cache_evict, depends_on, key, two_level_cached, write_scope};
use sqlx::sqlite::{SqliteConnectOptions, SqliteConnection, SqliteJournalMode};
use sqlx::{SqlitePool, SqliteTransaction};
use tempfile::TempDir;
use test_servers::Redis;
use tokio::time::sleep;

use crate::world::{Db, World, eventually, ms, on, secs, spawn_on};

async fn database() -> (SqlitePool, TempDir) {
    let directory = tempfile::tempdir().unwrap();
    let file =
        SqliteConnectOptions::new().filename(directory.path().join("db")).create_if_missing(true);
    let pool = SqlitePool::connect_with(file.journal_mode(SqliteJournalMode::Wal)).await.unwrap();
    let schema = "CREATE TABLE product (id, price); INSERT INTO product VALUES (1, 10), (2, 20)";
    sqlx::raw_sql(schema).execute(&pool).await.unwrap();
    (pool, directory)
}

#[two_level_cached(key = "writers:price:<id>", l1_ttl = "5m", l2_ttl = "30m", skip(db))]
async fn price<'e, E: sqlx::SqliteExecutor<'e>>(db: E, id: i64) -> sqlx::Result<i64> {
    sqlx::query_scalar("SELECT price FROM product WHERE id = ?").bind(id).fetch_one(db).await
}

#[cache_evict(key = "writers:price:<id>")]
async fn set_price(connection: &mut SqliteConnection, id: i64, to: i64) -> sqlx::Result<()> {
    sqlx::query("UPDATE product SET price = ? WHERE id = ?")
        .bind(to)
        .bind(id)
        .execute(connection)
        .await?;
    Ok(())
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn nothing_stale_survives_a_transaction_that_commits_two_seconds_later() {
    let (redis, (pool, _directory)) = (Redis::start(), database().await);
    let (a, b) = (on(&redis).await, on(&redis).await);
    let read = async |cache: &Cache| {
        let pool = pool.clone();
        spawn_on(cache, async move { price(&pool, 1).await }).await.unwrap().unwrap()
    };
    for (to, commits) in [(99, false), (11, true)] {
        let transaction = async {
            let mut transaction = pool.begin().await?;
            set_price(&mut transaction, 1, to).await?;
            assert_eq!(price(&mut *transaction, 1).await?, to);
            sleep(if commits { secs(2) } else { ms(0) }).await;
            assert_eq!((read(&a).await, read(&b).await), (10, 10));
            if commits { transaction.commit().await } else { transaction.rollback().await }
        };
        a.scope(write_scope(transaction)).await.unwrap();
        assert_eq!(read(&a).await, if commits { to } else { 10 });
    }
    eventually("the other instance follows", async || read(&b).await == 11).await;
}

#[cache_evict(key = "writers:price:<id>")]
async fn set_price_in(
    transaction: &mut SqliteTransaction<'_>,
    id: i64,
    to: i64,
) -> sqlx::Result<()> {
    let update = sqlx::query("UPDATE product SET price = ? WHERE id = ?");
    update.bind(to).bind(id).execute(&mut **transaction).await.map(drop)
}

#[two_level_cached(key = "writers:cheapest", l1_ttl = "5m", l2_ttl = "30m", skip(db))]
async fn cheapest(db: &mut SqliteConnection) -> i64 {
    let query = sqlx::query_as("SELECT id, price FROM product ORDER BY price");
    let (id, price): (i64, i64) = query.fetch_one(db).await.unwrap();
    depends_on(key!("writers:price:<id>"));
    price
}

#[two_level_cached(key = "writers:total", l1_ttl = "5m", l2_ttl = "30m", skip(db))]
async fn total(db: &mut SqliteConnection) -> i64 {
    price(&mut *db, 1).await.unwrap() + price(db, 2).await.unwrap()
}

async fn everything(cache: &Cache, db: &mut SqliteConnection) -> [i64; 3] {
    cache
        .scope(async { [price(&mut *db, 1).await.unwrap(), cheapest(db).await, total(db).await] })
        .await
}

#[tokio::test]
async fn without_a_scope_an_uncommitted_row_is_its_transactions_alone() {
    for passes_transaction in [false, true] {
        let ((pool, _directory), (a, b)) =
            (database().await, World::Memory(Default::default()).pair().await);
        let (mut transaction, mut other) =
            (pool.begin().await.unwrap(), pool.acquire().await.unwrap());
        match passes_transaction {
            true => a.scope(set_price_in(&mut transaction, 1, 7)).await.unwrap(),
            false => a.scope(set_price(&mut transaction, 1, 7)).await.unwrap(),
        }
        for _ in 0..2 {
            assert_eq!(everything(&a, &mut transaction).await, [7, 7, 27]);
            assert_eq!(everything(&b, &mut other).await, [10, 10, 30]);
            assert_eq!(a.scope(price(&pool, 1)).await.unwrap(), 10);
        }

        transaction.rollback().await.unwrap();
        assert_eq!(everything(&a, &mut other).await, [10, 10, 30]);
    }
}

#[tokio::test]
async fn without_a_scope_a_late_commit_is_seen() {
    let ((pool, _directory), (a, b)) =
        (database().await, World::Memory(Default::default()).pair().await);
    let mut transaction = pool.begin().await.unwrap();
    a.scope(set_price_in(&mut transaction, 1, 7)).await.unwrap();
    sleep(ms(1_500)).await;
    assert_eq!(b.scope(price(&pool, 1)).await.unwrap(), 10);
    transaction.commit().await.unwrap();
    eventually("it is seen", async || b.scope(price(&pool, 1)).await.unwrap() == 7).await;
}

#[tokio::test(start_paused = true)]
async fn a_late_commit_is_hidden_for_no_longer_than_its_transaction_took() {
    struct Transaction;
    #[cache_evict(key = "row:<id>")]
    async fn write(_transaction: &mut Transaction, id: u64) {}
    let ((a, b), db) = (World::Memory(Default::default()).pair().await, Db::default());
    for (id, took) in (0..).zip([120, 250, 410, 1_100, 1_900, 7_000, 33_000, 119_000].map(ms)) {
        a.scope(write(&mut Transaction, id)).await;
        sleep(took).await;
        assert_eq!(db.read(&b, id).await, None);
        db.set(id, 1);
        sleep(took).await;
        assert_eq!(db.read(&b, id).await, Some(1), "{took:?}");
    }
    sleep(secs(1)).await;
    db.read(&b, 0).await;
    let queries = db.queries();
    sleep(secs(200)).await;
    assert_eq!((db.read(&b, 0).await, db.queries()), (Some(1), queries), "the repeats end");
}

#[tokio::test(start_paused = true)]
async fn a_writer_that_is_cancelled_or_fails_may_commit_late() {
    #[cache_evict(key = "row:<id>")]
    async fn write(id: u64, takes: u64) -> Result<(), ()> {
        sleep(secs(takes)).await;
        Err(())
    }
    let ((a, b), db) = (World::Memory(Default::default()).pair().await, Db::default());
    for (id, (takes, waits)) in (0..).zip([(0, 3), (0, 100), (9, 3), (9, 100), (9, 800)]) {
        let _ = a.scope(tokio::time::timeout(secs(1), write(id, takes))).await;
        sleep(secs(waits)).await;
        assert_eq!(db.read(&b, id).await, None);
        db.set(id, 1);
        sleep(secs(waits)).await;
        assert_eq!(db.read(&b, id).await, Some(1), "{takes}, {waits}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_writer_that_is_cancelled_inside_a_scope_may_commit_late() {
    #[cache_evict(key = "row:1", again_after = "off")]
    async fn write() {
        std::future::pending().await
    }
    let (cache, db) = (World::Memory(Default::default()).instance().await, Db::default());
    cache.scope(write_scope(tokio::time::timeout(secs(1), write()))).await.unwrap_err();
    sleep(secs(10)).await;
    assert_eq!(db.read(&cache, 1).await, None);
    db.set(1, 1);
    sleep(secs(10)).await;
    assert_eq!(db.read(&cache, 1).await, Some(1));
}
