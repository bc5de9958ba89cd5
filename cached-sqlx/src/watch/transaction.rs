//! A transaction whose commit waits for the cache.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use futures_util::future::BoxFuture;
use sqlx::{Acquire, Transaction};

use super::watcher::Watcher;
use crate::connection::Database;
use crate::statement::Effect;

/// Like sqlx's `Transaction`: run statements on `&mut *transaction`. Dropping it rolls back.
pub struct WatchedTransaction<DB: Database> {
    inner: Transaction<'static, DB>,
    watcher: Arc<Watcher>,
}

impl<DB: Database> WatchedTransaction<DB> {
    pub(super) fn new(inner: Transaction<'static, DB>, watcher: Arc<Watcher>) -> Self {
        Self { inner, watcher }
    }

    /// Once this returns, no call on this instance sees a value from before the transaction.
    ///
    /// # Errors
    /// If the database fails.
    pub async fn commit(self) -> sqlx::Result<()> {
        let outcome = self.inner.commit().await;
        self.watcher.settle(Effect::Rows).await;
        outcome
    }

    /// Undoes the transaction.
    ///
    /// # Errors
    /// If the database fails.
    pub async fn rollback(self) -> sqlx::Result<()> {
        self.inner.rollback().await
    }

    /// For a function that takes sqlx's own type.
    pub fn as_sqlx(&mut self) -> &mut Transaction<'static, DB> {
        &mut self.inner
    }
}

impl<DB: Database> Deref for WatchedTransaction<DB> {
    type Target = DB::Connection;

    fn deref(&self) -> &DB::Connection {
        &self.inner
    }
}

impl<DB: Database> DerefMut for WatchedTransaction<DB> {
    fn deref_mut(&mut self) -> &mut DB::Connection {
        &mut self.inner
    }
}

impl<'t, DB: Database> Acquire<'t> for &'t mut WatchedTransaction<DB> {
    type Database = DB;
    type Connection = &'t mut DB::Connection;

    fn acquire(self) -> BoxFuture<'t, sqlx::Result<Self::Connection>> {
        self.inner.acquire()
    }

    fn begin(self) -> BoxFuture<'t, sqlx::Result<Transaction<'t, DB>>> {
        Acquire::begin(&mut self.inner)
    }
}

impl<DB: Database> fmt::Debug for WatchedTransaction<DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.fmt(f)
    }
}
