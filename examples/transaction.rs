//! Put `write_scope` round a transaction, commit included.
//!
//! Without it, `add` would invalidate before the commit, and a reader could put the old balance
//! back. And a read inside the transaction could cache a row that is then rolled back.

use anyhow::{Result, ensure};
use cached_runtime::{Cache, cache_evict, two_level_cached, write_scope};
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode};
use sqlx::{SqliteExecutor, SqlitePool};

#[two_level_cached(key = "bank:balance:<id>", l1_ttl = "1m", l2_ttl = "30m", skip(db))]
async fn balance(db: impl SqliteExecutor<'_>, id: i64) -> sqlx::Result<i64> {
    sqlx::query_scalar("SELECT balance FROM accounts WHERE id = ?").bind(id).fetch_one(db).await
}

#[cache_evict(key = "bank:balance:<id>")]
async fn add(db: impl SqliteExecutor<'_>, id: i64, amount: i64) -> sqlx::Result<()> {
    let update = sqlx::query("UPDATE accounts SET balance = balance + ? WHERE id = ?");
    update.bind(amount).bind(id).execute(db).await.map(drop)
}

async fn transfer(pool: &SqlitePool, from: i64, to: i64, amount: i64) -> Result<()> {
    write_scope(async {
        let mut transaction = pool.begin().await?;
        add(&mut *transaction, from, -amount).await?;
        add(&mut *transaction, to, amount).await?;
        // In the scope this skips the cache, so it sees the transaction's own row.
        ensure!(balance(&mut *transaction, from).await? >= 0, "not enough money");
        Ok(transaction.commit().await?)
    })
    .await
}

#[tokio::main]
async fn main() -> Result<()> {
    let directory = tempfile::tempdir()?;
    let pool = two_accounts(&directory.path().join("bank.db")).await?;
    let cache = Cache::builder().build().await?;
    cache.install()?;
    let balances = async || anyhow::Ok([balance(&pool, 1).await?, balance(&pool, 2).await?]);

    assert_eq!(balances().await?, [100, 0]);
    assert!(cache.inspect("bank:balance:1").await.l1.is_some());

    transfer(&pool, 1, 2, 30).await?;
    assert_eq!(balances().await?, [70, 30]);
    println!("Committed: the next read gives {:?}", balances().await?);

    let refusal = transfer(&pool, 1, 2, 500).await.expect_err("it overdraws the account");
    assert_eq!(balances().await?, [70, 30]);
    println!("Rolled back ({refusal}): the next read gives {:?}", balances().await?);

    Ok(cache.shutdown().await?)
}

async fn two_accounts(file: &std::path::Path) -> sqlx::Result<SqlitePool> {
    let options = SqliteConnectOptions::new().filename(file).create_if_missing(true);
    let pool = SqlitePool::connect_with(options.journal_mode(SqliteJournalMode::Wal)).await?;
    let schema = "CREATE TABLE accounts (id INTEGER PRIMARY KEY, balance INTEGER NOT NULL);
                  INSERT INTO accounts VALUES (1, 100), (2, 0)";
    sqlx::raw_sql(schema).execute(&pool).await?;
    Ok(pool)
}
