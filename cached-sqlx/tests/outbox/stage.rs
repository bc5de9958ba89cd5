//! A database with products, a Redis, and readers that give whatever they are told is current.

use std::time::{Duration, Instant};

use cached_runtime::{Cache, two_level_cached};
use cached_sqlx::{Database, Follower, Outbox};
use sqlx::Pool;
use test_servers::{Engine, Redis, SqlServer};

pub struct Stage<DB: Database> {
    pub pool: Pool<DB>,
    pub db: SqlServer,
    pub redis: Redis,
}

impl<DB: Database> Stage<DB> {
    pub async fn new(engine: Engine) -> Self {
        let db = SqlServer::start(engine);
        db.sql(
            "CREATE TABLE product (id INTEGER PRIMARY KEY, slug VARCHAR(200) UNIQUE, category_id INTEGER, price INTEGER);
             INSERT INTO product VALUES (1, 'one', 7, 0), (2, 'two', 7, 0), (3, 'three', 8, 0)",
        );
        Self { pool: Pool::connect(&db.url()).await.unwrap(), db, redis: Redis::start() }
    }

    pub async fn instance(&self, outbox: &Outbox) -> (Cache, Follower<DB>) {
        let cache = connect(&self.redis.url()).await;
        (cache.clone(), outbox.follow(&cache, self.pool.clone()).await.unwrap())
    }

    pub fn logged(&self) -> u64 {
        self.db.sql("SELECT count(*) FROM cached_changes WHERE source <> 0").parse().unwrap()
    }
}

pub async fn connect(url: &str) -> Cache {
    Cache::builder().redis(url).timeout(Duration::from_secs(5)).build().await.unwrap()
}

pub fn products() -> Outbox {
    Outbox::new().table("product", ["product:<id>", "slug:<slug>", "category:<category_id>", "all"])
}

#[two_level_cached(key = "product:<id>", l1_ttl = "1h", l2_ttl = "1h", skip(now))]
pub async fn product(id: i64, now: u64) -> u64 {
    now
}

#[two_level_cached(key = "slug:<slug>", l1_ttl = "1h", l2_ttl = "1h", skip(now))]
pub async fn slug(slug: &str, now: u64) -> u64 {
    now
}

#[two_level_cached(
    key = "list:<id>",
    l1_ttl = "1h",
    l2_ttl = "1h",
    depends_on("category:<id>"),
    skip(now)
)]
pub async fn list(id: i64, now: u64) -> u64 {
    now
}

#[two_level_cached(key = "count", l1_ttl = "1h", l2_ttl = "1h", depends_on("all"), skip(now))]
pub async fn count(now: u64) -> u64 {
    now
}

/// Reads everything, and names what was not cached with an earlier `now`.
pub async fn reloaded(cache: &Cache, now: u64) -> String {
    let reading = async {
        let mut all = Vec::new();
        for (id, name) in (1..).zip(["one", "two", "three", "new"]) {
            all.extend([
                (id.to_string(), product(id, now).await),
                (name.into(), slug(name, now).await),
            ]);
        }
        all.extend([
            ("7".into(), list(7, now).await),
            ("8".into(), list(8, now).await),
            ("all".into(), count(now).await),
        ]);
        all
    };
    let all = cache.scope(reading).await;
    cache.inspect("waits for the fills").await;
    Vec::from_iter(all.into_iter().filter(|(_, seen)| *seen == now).map(|(name, _)| name)).join(" ")
}

pub const EVERYTHING: &str = "1 one 2 two 3 three 4 new 7 8 all";

/// Lets the repeats of earlier invalidations pass, and fills both levels.
pub async fn warm(caches: &[&Cache]) {
    for cache in caches {
        cache.shutdown().await.unwrap();
    }
    tokio::time::sleep(Duration::from_millis(50)).await;
    for cache in caches {
        reloaded(cache, 0).await;
    }
}

pub async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let started = Instant::now();
    while !holds().await {
        assert!(started.elapsed() < Duration::from_secs(60), "timed out waiting until {what}");
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}
