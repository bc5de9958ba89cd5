//! What the outbox costs a database's writers, and how soon their changes reach a cache.

use std::time::{Duration, Instant};

use anyhow::Result;
use cached_runtime::{Cache, two_level_cached};
use cached_sqlx::{Database, Outbox};
use futures_util::future::try_join_all;
use sqlx::pool::PoolOptions;
use sqlx::{AssertSqlSafe, Executor, Pool};
use test_servers::{Engine, SqlServer};
use tokio::time::sleep;

use crate::bench::Bench;
use crate::measure::{isolated, median};
use crate::peers::ours;
use crate::report::{Table, Target, figure};

const ROWS: u64 = 200_000;
const WRITERS: u64 = 32;

#[two_level_cached(key = "outbox:<id>", l1_ttl = "1h", l2_ttl = "1h", cache = cache, skip(now))]
async fn product(cache: &Cache, id: u64, now: u64) -> u64 {
    now
}

/// Runs an `UPDATE`, and gives its microseconds.
trait Update: AsyncFn(&str, String) -> Result<f64> {}

impl<F: AsyncFn(&str, String) -> Result<f64>> Update for F {}

fn micros(since: Instant) -> f64 {
    since.elapsed().as_secs_f64() * 1e6
}

/// The median microseconds of a write without triggers, and how many percent they add.
async fn cost_alone(update: &impl Update, writes: u64) -> Result<[f64; 2]> {
    let mut pairs = Vec::new();
    for id in 0..writes {
        let with = update("product", format!("id = {id}")).await?;
        pairs.push([update("plain", format!("id = {id}")).await?, with]);
    }
    let [without, with] = [0, 1].map(|at| median(pairs.iter().map(|pair| pair[at])));
    Ok([without, 100.0 * (with / without - 1.0)])
}

/// How many percent longer a crowd of writers takes with triggers.
async fn cost_in_crowd(update: &impl Update, writes: u64) -> Result<f64> {
    let crowd = async |table| {
        let writer = async |first: u64| {
            for id in (first..writes).step_by(WRITERS as usize) {
                update(table, format!("id = {id}")).await?;
            }
            anyhow::Ok(())
        };
        let started = Instant::now();
        try_join_all((0..WRITERS).map(writer)).await?;
        anyhow::Ok(micros(started))
    };
    let mut ratios = Vec::new();
    for _ in 0..5 {
        ratios.push(crowd("product").await? / crowd("plain").await?);
    }
    Ok(100.0 * (median(ratios) - 1.0))
}

/// The P99 milliseconds from a commit until `reader` has dropped its entry.
async fn delay(update: &impl Update, reader: &Cache, writes: u64) -> Result<f64> {
    let mut delays = Vec::new();
    for id in ROWS - writes..ROWS {
        product(reader, id, 0).await;
        sleep(Duration::from_millis(fastrand::u64(..20))).await;
        update("product", format!("id = {id}")).await?;
        let committed = Instant::now();
        while product(reader, id, 1).await == 0 {
            sleep(Duration::from_millis(1)).await;
        }
        delays.push(micros(committed) / 1e3);
    }
    delays.sort_by(f64::total_cmp);
    Ok(delays[delays.len() * 99 / 100])
}

async fn measure<DB: Database>(bench: &Bench, engine: Engine) -> Result<Vec<String>>
where
    for<'a> &'a Pool<DB>: Executor<'a>,
{
    bench.redis.flush()?;
    let db = SqlServer::start(engine);
    for table in ["product", "plain"] {
        db.sql(&format!(
            "CREATE TABLE {table} (price INTEGER, name VARCHAR(40), id INTEGER PRIMARY KEY); INSERT INTO {table} \
             WITH RECURSIVE d (n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM d WHERE n < 999) \
             SELECT 0, 'A product', a.n * 1000 + b.n FROM d a, d b WHERE a.n < {}",
            ROWS / 1000
        ));
    }
    // SQLite has one writer at a time, and its writers had better queue for one connection.
    let connections = if engine == Engine::Sqlite { 1 } else { WRITERS as u32 };
    let pool = PoolOptions::<DB>::new().max_connections(connections).connect(&db.url()).await?;
    let update = async |table: &str, condition: String| {
        let sql = format!("UPDATE {table} SET price = price + 1 WHERE {condition}");
        let started = Instant::now();
        pool.execute(AssertSqlSafe(sql)).await?;
        Ok(micros(started))
    };
    let outbox = Outbox::new().table("product", ["outbox:<id>"]);
    outbox.install(&pool).await?;
    let [write, cost] = cost_alone(&update, bench.scaled(2_000)).await?;
    let crowd_cost = cost_in_crowd(&update, bench.scaled(5_000)).await?;

    let cache = ours::connect(&bench.redis.url()).await?;
    let follower = outbox.follow(&cache, pool.clone()).await?;
    cache.shutdown().await?;
    let delay =
        delay(&update, &ours::connect(&bench.redis.url()).await?, bench.scaled(300)).await?;
    update("product", "id >= 0".into()).await?;
    let committed = Instant::now();
    follower.catch_up().await?;
    let rate = ROWS as f64 / committed.elapsed().as_secs_f64();

    let mut cells = vec![format!("{engine:?}")];
    cells.extend([delay, rate, write, cost, crowd_cost].map(figure));
    cells.push(bench.judge(delay, Target::AtMost(100.0)));
    cells.push(bench.judge(rate, Target::AtLeast(20_000.0)));
    if engine == Engine::Postgres {
        cells.push(bench.judge(cost, Target::AtMost(25.0)));
    }
    Ok(cells)
}

pub fn run(bench: &Bench) -> Result<()> {
    let mut table = Table::new(
        "The outbox",
        "Each database is on loopback with its default settings. The delay is from a commit to a second \
         instance's L1. The drain follows one `UPDATE` of 200,000 rows. The cost is that of the triggers to \
         single-row updates, commit included. `MySql` is MariaDB, unless `MYSQL_BIN` names MySQL's programs.",
        &[
            "Database",
            "Delay, P99 ms",
            "Rows drained a second",
            "A write, µs",
            "Cost, %",
            "With 32 writers, %",
            "Target: delay",
            "Drain",
            "Cost",
        ],
    );
    table.row(isolated(measure::<sqlx::Postgres>(bench, Engine::Postgres))?);
    table.row(isolated(measure::<sqlx::MySql>(bench, Engine::MySql))?);
    table.row(isolated(measure::<sqlx::Sqlite>(bench, Engine::Sqlite))?);
    bench.print(&table);
    Ok(())
}
