//! What each kind of call pays for going through a watched pool.

use std::hint::black_box;
use std::time::{Duration, Instant};

use anyhow::Result;
use cached_runtime::{Cache, two_level_cached};
use cached_sqlx::Outbox;
use sqlx::{Executor, PgExecutor, PgPool};
use test_servers::{Engine, Proxy, Redis, SqlServer};

use crate::bench::Bench;
use crate::measure::{isolated, median};
use crate::peers::ours;
use crate::report::{Table, Target, figure};

const READ: &str = "SELECT price FROM product WHERE id = $1";
const WRITE: &str = "UPDATE product SET price = price + 1 WHERE id = $1";

#[two_level_cached(key = "price:<id>", l1_ttl = "30m", l2_ttl = "30m", cache = cache, skip(db))]
async fn price(cache: &Cache, db: impl PgExecutor<'_>, id: i32) -> sqlx::Result<i32> {
    sqlx::query_scalar(READ).bind(id).fetch_one(db).await
}

/// The median microseconds of a call in each of two ways, which take turns with ids of their own.
async fn pair<T>(
    rounds: i32,
    calls: i32,
    plain: impl AsyncFn(i32) -> sqlx::Result<T>,
    watched: impl AsyncFn(i32) -> sqlx::Result<T>,
) -> Result<[f64; 2]> {
    let mut samples = Vec::new();
    for round in 0..rounds {
        let started = Instant::now();
        for _ in 0..calls {
            black_box(plain(2 * round).await?);
        }
        let between = Instant::now();
        for _ in 0..calls {
            black_box(watched(2 * round + 1).await?);
        }
        samples.push([between - started, between.elapsed()]);
    }
    Ok([0, 1].map(|at| {
        median(samples.iter().map(|pair| pair[at].as_secs_f64() * 1e6 / f64::from(calls)))
    }))
}

async fn measure(bench: &Bench, table: &mut Table) -> Result<()> {
    let server = SqlServer::start(Engine::Postgres);
    server.sql("CREATE TABLE product AS SELECT generate_series(0, 9999) AS id, 0 AS price; ALTER TABLE product ADD PRIMARY KEY (id)");
    let pool = PgPool::connect(&server.url()).await?;
    let outbox = Outbox::new().all_tables().again_after(Duration::ZERO);
    outbox.install(&pool).await?;
    let mut row = |name: &str, [plain, watched]: [f64; 2], most: Option<f64>| {
        let verdict = most.map(|most| bench.judge(watched - plain, Target::AtMost(most)));
        let figures = [plain, watched, watched - plain]
            .map(|micros| if micros < 1.0 { format!("{micros:.3}") } else { figure(micros) });
        table.row([name.into()].into_iter().chain(figures).chain(verdict));
    };

    let cache = ours::connect(&bench.redis.url()).await?;
    let db = outbox.watch(&cache, pool.clone()).await?;
    db.catch_up().await?;
    let hits = pair(
        51,
        100_000,
        async |id| price(&cache, &pool, id % 2).await,
        async |id| price(&cache, &db, id % 2).await,
    );
    row("L1 hit", hits.await?, None);
    // The rest of such a read is the pool's own future, whose noise would hide this.
    let read = |id| sqlx::query(READ).bind(id);
    let plain = async |id| Ok(size_of_val(&black_box(pool.fetch_optional(read(id)))));
    let watched = async |id| Ok(size_of_val(&black_box(db.fetch_optional(read(id)))));
    row("Starting a read outside a loader", pair(51, 10_000, plain, watched).await?, Some(1.0));
    let write = |id| sqlx::query(WRITE).bind(id);
    let writes = pair(
        1_000,
        1,
        async |id| pool.execute(write(id)).await,
        async |id| db.execute(write(id)).await,
    );
    row("A write, with triggers either way", writes.await?, Some(2_000.0));
    drop(db);

    let redis = Redis::start();
    let relay = Proxy::with_delay(&redis, Duration::from_millis(1));
    let cache = ours::connect(&relay.url()).await?;
    let db = outbox.watch(&cache, pool.clone()).await?;
    db.catch_up().await?;
    let misses = pair(
        300,
        1,
        async |id| price(&cache, &pool, id).await,
        async |id| price(&cache, &db, id).await,
    );
    row("A key's first load, with Redis 1 ms away", misses.await?, None);
    Ok(())
}

pub fn run(bench: &Bench) -> Result<()> {
    let mut table = Table::new(
        "What a watched pool costs",
        "Microseconds for one caller, with PostgreSQL on loopback.",
        &["Call", "Plain pool", "Watched", "Added", "Target"],
    );
    isolated(measure(bench, &mut table))?;
    bench.print(&table);
    Ok(())
}
