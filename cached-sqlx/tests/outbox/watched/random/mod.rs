//! After each random write, every cached read equals its statement. `SCHEMAS=30` makes 336,000
//! comparisons on each database, and `SEED` starts elsewhere.

mod generator;

use cached_runtime::{Cache, two_level_cached};
use sqlx::{AssertSqlSafe, Row};
use test_servers::Engine;

use super::{all_tables, placeholders};
use generator::{Bound, Generator};

const STATEMENTS: usize = 140;
const WRITES: usize = 80;

#[two_level_cached(key = "random-in-l1:<number>", l1_ttl = "1h", l2_ttl = "1h", cache = cache, skip(rows))]
async fn from_l1(
    cache: &Cache,
    number: usize,
    rows: impl Future<Output = Vec<String>>,
) -> Vec<String> {
    rows.await
}

#[two_level_cached(key = "random-in-l2:<number>", l1_ttl = "off", l2_ttl = "1h", cache = cache, skip(rows))]
async fn from_l2(
    cache: &Cache,
    number: usize,
    rows: impl Future<Output = Vec<String>>,
) -> Vec<String> {
    rows.await
}

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

/// The sorted rows of a statement.
macro_rules! rows {
    ($engine:expr, $statement:expr, $db:expr) => {
        async {
            let (sql, values) = $statement;
            let bind = |query: sqlx::query::Query<'static, _, _>, value: &Bound| match value {
                Bound::Number(number) => query.bind(*number),
                Bound::Text(text) => query.bind(text.clone()),
            };
            let rows = values
                .iter()
                .fold(sqlx::query(placeholders($engine, sql)), bind)
                .fetch_all($db)
                .await?;
            let mut rows = Vec::from_iter(rows.iter().map(|row| row.get_unchecked::<String, _>(0)));
            rows.sort();
            sqlx::Result::<Vec<String>>::Ok(rows)
        }
    };
}

on_each_database! {
    async fn every_cached_read_equals_its_statement(stage) {
        let engine = stage.db.engine;
        if engine == Engine::Postgres {
            stage.db.sql("CREATE EXTENSION citext; ALTER DATABASE app SET jit = off");
        }
        let first = setting("SEED", 1);
        let mut comparisons = 0;
        let mut loads = 0;
        for seed in first..first + setting("SCHEMAS", 1) {
            let mut generator = Generator::new(engine, seed);
            let schema = generator.schema();
            stage.db.sql(&schema);
            // With no statements prepared for the last schema.
            stage.pool = sqlx::Pool::connect(&stage.db.url()).await.unwrap();
            for _ in 0..40 {
                let _ = sqlx::raw_sql(AssertSqlSafe(generator.write())).execute(&stage.pool).await;
            }
            all_tables().install(&stage.pool).await.unwrap();
            let cache = Cache::builder().build().await.unwrap();
            let db = all_tables().watch(&cache, stage.pool.clone()).await.unwrap();
            db.catch_up().await.unwrap();
            let mut statements = Vec::new();
            while statements.len() < STATEMENTS {
                let statement = generator.statement();
                if rows!(engine, &statement, &stage.pool).await.is_ok() {
                    statements.push(statement);
                }
            }
            let mut write = String::new();
            for _ in 0..WRITES {
                for (number, statement) in statements.iter().enumerate() {
                    let mut is_hit = true;
                    let watched = async {
                        is_hit = false;
                        rows!(engine, statement, &db).await.unwrap()
                    };
                    let cached = match number % 2 {
                        0 => from_l1(&cache, number, watched).await,
                        _ => from_l2(&cache, number, watched).await,
                    };
                    let actual = rows!(engine, statement, &stage.pool).await.unwrap();
                    assert_eq!(cached, actual, "seed {seed}, hit: {is_hit}, {statement:?} after {write}, on\n{schema}");
                    comparisons += 1;
                }
                // One that breaks a key, or finds no row, is replaced.
                loop {
                    write = generator.write();
                    let query = sqlx::raw_sql(AssertSqlSafe(&*write));
                    let is_own = generator.random.bool();
                    let done = if is_own { query.execute(&db).await } else { query.execute(&stage.pool).await };
                    if !is_own {
                        db.catch_up().await.unwrap();
                    }
                    if done.is_ok_and(|done| done.rows_affected() > 0) {
                        break;
                    }
                }
            }
            let report = db.report();
            assert!(report.functions.values().all(|function| function.uncached.is_empty()), "{report}");
            loads += cache.stats().families.iter().map(|family| family.loads).sum::<u64>();
        }
        println!("{engine:?}: {comparisons} comparisons, {loads} loads");
        assert!(loads < comparisons * 2 / 3, "{loads} loads for {comparisons} reads");
    }
}
