//! Readers that declare nothing.

mod batches;
mod narrow;
mod orm;
mod own_writes;
mod random;
mod uncached;

use std::time::Duration;

use cached_runtime::{Cache, two_level_cached};
use cached_sqlx::{Database, Outbox, Watched};

use crate::stage::{Stage, connect};

const SHOP: &str = "
    CREATE TABLE brand (id INTEGER PRIMARY KEY, name VARCHAR(20), motto VARCHAR(20));
    INSERT INTO brand VALUES (7, 'seven', ''), (8, 'eight', '');
    CREATE TABLE review (id INTEGER PRIMARY KEY, product_id INTEGER, stars INTEGER);
    CREATE INDEX review_by_product ON review (product_id);
    CREATE TABLE stock (shop INTEGER, product_id INTEGER, count INTEGER, PRIMARY KEY (shop, product_id));
    INSERT INTO stock VALUES (1, 1, 0), (1, 2, 0);
    CREATE VIEW cheap AS SELECT id, price FROM product WHERE price < 5";

/// With no repeats, which could make up for a missed invalidation.
fn all_tables() -> Outbox {
    Outbox::new().all_tables().again_after(Duration::ZERO)
}

async fn watch<DB: Database>(stage: &Stage<DB>, outbox: &Outbox) -> (Cache, Watched<DB>) {
    outbox.install(&stage.pool).await.unwrap();
    let cache = connect(&stage.redis.url()).await;
    let db = outbox.watch(&cache, stage.pool.clone()).await.unwrap();
    db.catch_up().await.unwrap();
    (cache, db)
}

#[two_level_cached(key = "statement:<name>", l1_ttl = "1h", l2_ttl = "1h", cache = cache, skip(query))]
async fn run(cache: &Cache, name: &str, query: impl AsyncFnOnce()) -> u8 {
    query().await;
    0
}

/// Whether the cache has run `query`.
async fn has_loaded(cache: &Cache, name: &str, query: impl AsyncFnOnce()) -> bool {
    let mut has_run = false;
    let noting = async || {
        has_run = true;
        query().await;
    };
    run(cache, name, noting).await;
    cache.inspect("waits for the fills").await;
    has_run
}

/// Numbers the placeholders for PostgreSQL.
fn placeholders(engine: test_servers::Engine, sql: &str) -> sqlx::AssertSqlSafe<String> {
    let mut sql = sql.to_owned();
    for number in
        (1..=sql.matches('?').count()).filter(|_| engine == test_servers::Engine::Postgres)
    {
        sql = sql.replacen('?', &format!("${number}"), 1);
    }
    sqlx::AssertSqlSafe(sql)
}
