//! A SQLite file that fills itself, and counts the queries made of it.

mod product_row;

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use anyhow::{Context, Result};
use sqlx::SqlitePool;
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteSynchronous};
use tempfile::TempDir;

/// The usual number of connections for reading. sqlx gives each a thread.
pub const READERS: u32 = 16;

pub const PRODUCT: &str = include_str!("product.sql");

pub struct Database {
    readers: SqlitePool,
    /// SQLite has one writer at a time. Queueing for it is faster than its own sleep and retry.
    writer: SqlitePool,
    namespace: String,
    reads: AtomicU64,
    _directory: Option<TempDir>,
}

impl Database {
    /// A new catalogue with the ids 1 to `products`, deleted when it is dropped.
    pub async fn temporary(products: u32, readers: u32) -> Result<Arc<Self>> {
        let directory = tempfile::tempdir()?;
        Self::connect(&directory.path().join("shop.db"), products, readers, Some(directory)).await
    }

    /// The catalogue in `file`. A new file is filled as a temporary one is.
    pub async fn open(file: &Path, products: u32) -> Result<Arc<Self>> {
        let opened = Self::connect(file, products, READERS, None).await;
        opened.with_context(|| format!("cannot open the catalogue in {}", file.display()))
    }

    async fn connect(
        file: &Path,
        products: u32,
        readers: u32,
        directory: Option<TempDir>,
    ) -> Result<Arc<Self>> {
        let writer = pool(file, 1).await?;
        fill_if_empty(&writer, products).await?;
        let name: String =
            sqlx::query_scalar("SELECT name FROM identity").fetch_one(&writer).await?;
        Ok(Arc::new(Self {
            readers: pool(file, readers).await?,
            writer,
            namespace: format!("shop-{name}"),
            reads: AtomicU64::new(0),
            _directory: directory,
        }))
    }

    /// The pool for one read query, which is counted.
    pub fn reader(&self) -> &SqlitePool {
        self.count_read();
        &self.readers
    }

    pub fn count_read(&self) {
        self.reads.fetch_add(1, Relaxed);
    }

    pub fn pool(&self) -> &SqlitePool {
        &self.readers
    }

    pub fn writer(&self) -> &SqlitePool {
        &self.writer
    }

    /// How many read queries there have been.
    pub fn reads(&self) -> u64 {
        self.reads.load(Relaxed)
    }

    /// Cached entries describe one database. Under this namespace, instances on the same file
    /// share them, and what another run has left in Redis is never read.
    pub fn namespace(&self) -> &str {
        &self.namespace
    }

    pub async fn close(&self) {
        self.readers.close().await;
        self.writer.close().await;
    }
}

/// Set up for speed, so that the cache is measured against SQLite at its best.
async fn pool(file: &Path, connections: u32) -> sqlx::Result<SqlitePool> {
    let options = SqliteConnectOptions::new()
        .filename(file)
        .create_if_missing(true)
        .journal_mode(SqliteJournalMode::Wal)
        .synchronous(SqliteSynchronous::Normal)
        .pragma("mmap_size", "2000000000");
    let pool = SqlitePoolOptions::new().max_connections(connections).test_before_acquire(false);
    pool.connect_with(options).await
}

async fn fill_if_empty(writer: &SqlitePool, products: u32) -> sqlx::Result<()> {
    // IMMEDIATE, so that of two instances that start together only one finds it empty.
    let mut transaction = writer.begin_with("BEGIN IMMEDIATE").await?;
    let is_empty: bool = sqlx::query_scalar("SELECT count(*) = 0 FROM sqlite_schema")
        .fetch_one(&mut *transaction)
        .await?;
    if is_empty {
        sqlx::raw_sql(include_str!("schema.sql")).execute(&mut *transaction).await?;
        sqlx::query(include_str!("seed.sql")).bind(products).execute(&mut *transaction).await?;
    }
    transaction.commit().await
}
