//! Compares every read with all that was ever written, through migrations and deploys, in two schemas.

use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use cached_runtime::{Cache, two_level_cached};
use cached_sqlx::Outbox;
use futures_util::future::join_all;
use sqlx::AssertSqlSafe;
use test_servers::{Engine, SqlServer};
use tokio::sync::RwLock;
use tokio::time::sleep;

/// For how long a write may go unseen if nobody calls `catch_up`. A schema is checked every second.
const MAX_LAG: Duration = Duration::from_secs(8);

#[two_level_cached(key = "version:<id>", l1_ttl = "1h", l2_ttl = "1h", cache = cache, skip(query))]
async fn version(
    cache: &Cache,
    id: i32,
    query: impl Future<Output = sqlx::Result<i32>>,
) -> sqlx::Result<i32> {
    query.await
}

/// For each row, the write of each price. Prices rise by one from zero.
#[derive(Default)]
struct History(Mutex<[Vec<Write>; 4]>);

/// When it returned, if it has.
type Write = Option<Instant>;

impl History {
    async fn write(&self, ids: &[i32], write: impl Future<Output = ()>) {
        ids.iter().for_each(|id| self.0.lock().unwrap()[*id as usize].push(None));
        write.await;
        for id in ids {
            *self.0.lock().unwrap()[*id as usize].last_mut().unwrap() = Some(Instant::now());
        }
    }

    /// A read has given `price`, and had to see all that was written before `since`.
    fn check(&self, id: i32, price: i32, since: Instant) {
        let writes = &self.0.lock().unwrap()[id as usize];
        assert!(price as usize <= writes.len(), "row {id} never had {price}");
        let next = writes.get(price as usize).copied().flatten();
        assert!(next.is_none_or(|next| next > since), "row {id} gave {price} of {}", writes.len());
    }
}

fn mapping(release: usize) -> Outbox {
    let extra = ["slug:<slug>", "category:<category_id>", "all"][release % 3];
    Outbox::new().table("product", ["version:<id>", extra])
}

/// Statements that raise every price, and fire no trigger of ours.
fn migration(engine: Engine) -> &'static str {
    match engine {
        Engine::Postgres => "ALTER TABLE product ALTER price TYPE int USING price + 1",
        Engine::MySql => {
            "CREATE TABLE fresh LIKE product; INSERT INTO fresh (id, slug, category_id, price) SELECT id, slug, category_id, price + 1 FROM product;
             RENAME TABLE product TO old, fresh TO product; DROP TABLE old"
        }
        Engine::Sqlite => {
            "BEGIN IMMEDIATE; CREATE TABLE fresh AS SELECT id, slug, category_id, price + 1 AS price FROM product;
             CREATE TABLE typed (id INTEGER PRIMARY KEY, slug TEXT, category_id INTEGER, price INTEGER); INSERT INTO typed SELECT * FROM fresh;
             DROP TABLE fresh; DROP TABLE product; ALTER TABLE typed RENAME TO product; COMMIT"
        }
    }
}

/// Gives the URL of a second schema with the same products.
fn second_schema(db: &SqlServer) -> String {
    match db.engine {
        Engine::Postgres => {
            db.sql("CREATE SCHEMA other; CREATE TABLE other.product AS SELECT * FROM product");
            format!("{}?options=-csearch_path%3Dother,public", db.url())
        }
        Engine::MySql => {
            db.sql_as_root("CREATE DATABASE app2; GRANT ALL ON app2.* TO app; CREATE TABLE app2.product AS SELECT * FROM app.product");
            db.url() + "2"
        }
        Engine::Sqlite => {
            db.sql(&format!("VACUUM INTO '{}2'", db.url().trim_start_matches("sqlite://")));
            db.url() + "2"
        }
    }
}

on_each_database! {
    async fn every_read_agrees_with_the_history(stage) {
        let mut pools = [stage.pool.clone(), stage.pool.clone()];
        pools[1] = sqlx::Pool::connect(&second_schema(&stage.db)).await.unwrap();
        let soak = async |namespace: &str, pool| {
            let run = async |sql: String| _ = sqlx::raw_sql(AssertSqlSafe(sql)).execute(pool).await.unwrap();
            let deploy = async |release| {
                let cache = Cache::builder().redis(stage.redis.url()).namespace(namespace).build().await.unwrap();
                mapping(release).install(pool).await.unwrap();
                (mapping(release).follow(&cache, sqlx::Pool::clone(pool)).await.unwrap(), cache)
            };
            let instances = [RwLock::new(deploy(0).await), RwLock::new(deploy(0).await)];
            let history = History::default();
            let is_over = AtomicBool::new(false);
            let read = async |instance: &RwLock<(cached_sqlx::Follower<_>, Cache)>| {
                while !is_over.load(Relaxed) {
                    sleep(Duration::from_millis(2)).await;
                    let (follower, cache) = &*instance.read().await;
                    let mut since = Instant::now();
                    if fastrand::u8(..8) > 0 || follower.catch_up().await.is_err() {
                        since -= MAX_LAG;
                    }
                    for id in 1..=3 {
                        let query = sqlx::query_scalar(AssertSqlSafe(format!("SELECT price FROM product WHERE id = {id}")));
                        if let Ok(price) = version(cache, id, query.persistent(false).fetch_one(pool)).await {
                            history.check(id, price, since);
                        }
                    }
                }
                instance.read().await.1.stats().families[0].l1_hits
            };
            let write = async {
                for round in 0..std::env::var("ROUNDS").map_or(6, |rounds| rounds.parse().unwrap()) {
                    for _ in 0..20 {
                        let id = fastrand::i32(1..=3);
                        history.write(&[id], run(format!("UPDATE product SET price = price + 1 WHERE id = {id}"))).await;
                        sleep(Duration::from_millis(fastrand::u64(..40))).await;
                    }
                    match round % 3 {
                        0 => {
                            history.write(&[1, 2, 3], run(migration(stage.db.engine).into())).await;
                            sleep(Duration::from_millis(200)).await;
                            for release in 0..3 {
                                mapping(release).install(pool).await.unwrap();
                            }
                        }
                        1 => run(format!("ALTER TABLE product ADD extra{round} INTEGER")).await,
                        _ => *instances[round % 2].write().await = deploy(round / 3 + 1).await,
                    }
                }
                sleep(Duration::from_millis(500)).await;
                is_over.store(true, Relaxed);
            };
            let (hits, ()) = tokio::join!(join_all(instances.iter().map(read)), write);
            assert!(hits.iter().all(|hits| *hits > 20), "the reads must come from the cache: {hits:?}");
        };
        tokio::join!(soak("first", &pools[0]), soak("second", &pools[1]));
    }
}
