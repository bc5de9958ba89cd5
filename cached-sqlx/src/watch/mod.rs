//! A pool that learns what a cached function depends on from the statements that it runs.

mod bound;
mod dependencies;
mod executor;
#[cfg(feature = "sea-orm")]
mod orm;
mod transaction;
mod watcher;

use std::fmt;
use std::sync::Arc;

use cached_runtime::Cache;
use sqlx::{Pool, SqlSafeStr};

#[cfg(feature = "sea-orm")]
pub use orm::{WatchedOrm, WatchedOrmTransaction};
pub use transaction::WatchedTransaction;

use crate::connection::Database;
use crate::error::Error;
use crate::follower::Status;
use crate::mapping::Mapping;
use crate::usage::Report;
use watcher::Watcher;

const IN_TRANSACTION: &str =
    "it uses a transaction, whose statements are not watched; run them on the pool";

/// A sqlx pool whose readers depend on what their statements read, and whose writers read their
/// own writes. A reference to it is an `Executor`.
///
/// Clones are cheap. It follows the outbox until the last one is dropped.
pub struct Watched<DB: Database> {
    pool: Pool<DB>,
    watcher: Arc<Watcher>,
}

impl<DB: Database> Watched<DB> {
    pub(crate) async fn start(
        mapping: Mapping,
        cache: &Cache,
        pool: Pool<DB>,
    ) -> Result<Self, Error> {
        Ok(Self { watcher: Watcher::start(mapping, cache, Box::new(pool.clone())).await?, pool })
    }

    /// The plain pool. Nothing is learnt from what runs on it, and a write does not wait for the cache.
    pub fn pool(&self) -> &Pool<DB> {
        &self.pool
    }

    /// As `Pool::begin`.
    ///
    /// # Errors
    /// If the database fails.
    pub async fn begin(&self) -> sqlx::Result<WatchedTransaction<DB>> {
        self.watcher.refuse(IN_TRANSACTION);
        Ok(WatchedTransaction::new(self.pool.begin().await?, self.watcher.clone()))
    }

    /// As `Pool::begin_with`, with a statement such as `BEGIN IMMEDIATE`.
    ///
    /// # Errors
    /// If the database fails.
    pub async fn begin_with(
        &self,
        statement: impl SqlSafeStr,
    ) -> sqlx::Result<WatchedTransaction<DB>> {
        self.watcher.refuse(IN_TRANSACTION);
        Ok(WatchedTransaction::new(self.pool.begin_with(statement).await?, self.watcher.clone()))
    }

    /// As [`Follower::catch_up`](crate::Follower::catch_up), for writes that others have made.
    ///
    /// # Errors
    /// If the triggers have gone, or the database fails.
    pub async fn catch_up(&self) -> Result<(), Error> {
        self.watcher.running.catch_up().await
    }

    /// As [`Follower::status`](crate::Follower::status).
    ///
    /// # Errors
    /// If the database fails.
    pub async fn status(&self) -> Result<Status, Error> {
        self.watcher.running.status().await
    }

    /// What each function has read on this instance, and which ones are not cached or not watched.
    pub fn report(&self) -> Report {
        self.watcher.report()
    }
}

impl<DB: Database> Clone for Watched<DB> {
    fn clone(&self) -> Self {
        Self { pool: self.pool.clone(), watcher: self.watcher.clone() }
    }
}

impl<DB: Database> fmt::Debug for Watched<DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Watched").field(&self.watcher).finish()
    }
}
