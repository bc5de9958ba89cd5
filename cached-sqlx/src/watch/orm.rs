//! The same for SeaORM.

use std::fmt::{Debug, Display};
use std::sync::Arc;

use async_trait::async_trait;
use cached_runtime::Cache;
use futures_util::future::BoxFuture;
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use sea_orm::{
    AccessMode, ConnectionTrait, DatabaseConnection, DatabaseConnectionType, DatabaseTransaction,
    DbBackend, DbErr, ExecResult, IsolationLevel, QueryResult, Statement, StreamTrait,
    TransactionError, TransactionOptions, TransactionSession, TransactionStream, TransactionTrait,
    Value,
};

use super::IN_TRANSACTION;
use super::watcher::Watcher;
use crate::argument::Argument;
use crate::connection::Pool;
use crate::error::Error;
use crate::follower::Status;
use crate::mapping::Mapping;
use crate::statement::Effect;
use crate::usage::Report;

/// Takes the place of SeaORM's `DatabaseConnection`, as [`Watched`](crate::Watched) does for a sqlx pool.
#[derive(Clone, Debug)]
pub struct WatchedOrm {
    inner: DatabaseConnection,
    watcher: Arc<Watcher>,
}

/// Takes the place of SeaORM's `DatabaseTransaction`.
#[derive(Debug)]
pub struct WatchedOrmTransaction {
    inner: DatabaseTransaction,
    watcher: Arc<Watcher>,
}

fn pool_of(db: &DatabaseConnection) -> Result<Box<dyn Pool>, Error> {
    match db.inner {
        #[cfg(feature = "postgres")]
        DatabaseConnectionType::SqlxPostgresPoolConnection(_) => {
            Ok(Box::new(db.get_postgres_connection_pool().clone()))
        }
        #[cfg(feature = "mysql")]
        DatabaseConnectionType::SqlxMySqlPoolConnection(_) => {
            Ok(Box::new(db.get_mysql_connection_pool().clone()))
        }
        #[cfg(feature = "sqlite")]
        DatabaseConnectionType::SqlxSqlitePoolConnection(_) => {
            Ok(Box::new(db.get_sqlite_connection_pool().clone()))
        }
        _ => Err(Error::Mapping(
            "turn on this database's feature of `cached-sqlx`, and pass a real connection".into(),
        )),
    }
}

fn argument(value: &Value) -> Argument {
    let known = match value {
        Value::Bool(value) => value.map(|value| Argument::Integer(value.into())),
        Value::TinyInt(value) => value.map(|value| Argument::Integer(value.into())),
        Value::SmallInt(value) => value.map(|value| Argument::Integer(value.into())),
        Value::Int(value) => value.map(|value| Argument::Integer(value.into())),
        Value::BigInt(value) => value.map(|value| Argument::Integer(value.into())),
        Value::Unsigned(value) => value.map(|value| Argument::Integer(value.into())),
        Value::BigUnsigned(value) => value.map(|value| Argument::Integer(value.into())),
        Value::String(value) => value.clone().map(Argument::Text),
        Value::Bytes(value) => value.clone().map(Argument::Bytes),
        Value::Uuid(value) => value.map(|value| Argument::Bytes(value.into_bytes().into())),
        #[cfg(feature = "postgres")]
        Value::Array(_, items) => {
            items.as_ref().map(|items| Argument::List(items.iter().map(argument).collect()))
        }
        _ => Some(Argument::Unknown),
    };
    known.unwrap_or(Argument::Null)
}

impl WatchedOrm {
    pub(crate) async fn start(
        mapping: Mapping,
        cache: &Cache,
        inner: DatabaseConnection,
    ) -> Result<Self, Error> {
        Ok(Self { watcher: Watcher::start(mapping, cache, pool_of(&inner)?).await?, inner })
    }

    /// The plain connection. Nothing is learnt from what runs on it, and a write does not wait for the cache.
    pub fn connection(&self) -> &DatabaseConnection {
        &self.inner
    }

    /// As [`Watched::catch_up`](crate::Watched::catch_up).
    ///
    /// # Errors
    /// If the triggers have gone, or the database fails.
    pub async fn catch_up(&self) -> Result<(), Error> {
        self.watcher.running.catch_up().await
    }

    /// As [`Watched::status`](crate::Watched::status).
    ///
    /// # Errors
    /// If the database fails.
    pub async fn status(&self) -> Result<Status, Error> {
        self.watcher.running.status().await
    }

    /// As [`Watched::report`](crate::Watched::report).
    pub fn report(&self) -> Report {
        self.watcher.report()
    }

    async fn learn(&self, sql: &str, values: Option<&sea_orm::Values>) -> Effect {
        let arguments = || values.iter().flat_map(|values| values.iter()).map(argument).collect();
        let (effect, lesson) = self.watcher.examine(sql, arguments);
        if let Some(lesson) = lesson {
            self.watcher.learn(lesson).await;
        }
        effect
    }

    async fn run<T>(&self, effect: Effect, running: impl Future<Output = T>) -> T {
        let outcome = running.await;
        self.watcher.settle(effect).await;
        outcome
    }
}

#[async_trait]
impl ConnectionTrait for WatchedOrm {
    fn get_database_backend(&self) -> DbBackend {
        self.inner.get_database_backend()
    }

    async fn execute_raw(&self, statement: Statement) -> Result<ExecResult, DbErr> {
        let effect = self.learn(&statement.sql, statement.values.as_ref()).await;
        self.run(effect, self.inner.execute_raw(statement)).await
    }

    async fn execute_unprepared(&self, sql: &str) -> Result<ExecResult, DbErr> {
        let effect = self.learn(sql, None).await;
        self.run(effect, self.inner.execute_unprepared(sql)).await
    }

    async fn query_one_raw(&self, statement: Statement) -> Result<Option<QueryResult>, DbErr> {
        let effect = self.learn(&statement.sql, statement.values.as_ref()).await;
        if effect == Effect::None {
            return self.inner.query_one_raw(statement).await;
        }
        // A driver may give the first row before the statement has committed.
        Ok(self.run(effect, self.inner.query_all_raw(statement)).await?.into_iter().next())
    }

    async fn query_all_raw(&self, statement: Statement) -> Result<Vec<QueryResult>, DbErr> {
        let effect = self.learn(&statement.sql, statement.values.as_ref()).await;
        self.run(effect, self.inner.query_all_raw(statement)).await
    }
}

impl StreamTrait for WatchedOrm {
    type Stream<'a> = BoxStream<'a, Result<QueryResult, DbErr>>;

    fn get_database_backend(&self) -> DbBackend {
        self.inner.get_database_backend()
    }

    fn stream_raw(&self, statement: Statement) -> BoxFuture<'_, Result<Self::Stream<'_>, DbErr>> {
        Box::pin(async {
            let effect = self.learn(&statement.sql, statement.values.as_ref()).await;
            let rows = self.inner.stream_raw(statement).await?;
            if effect == Effect::None {
                return Ok(rows.boxed());
            }
            let rows: Vec<_> = self.run(effect, rows.try_collect()).await?;
            Ok(stream::iter(rows).map(Ok).boxed())
        })
    }
}

impl WatchedOrmTransaction {
    /// Once this returns, no call on this instance sees a value from before the transaction.
    ///
    /// # Errors
    /// If the database fails.
    pub async fn commit(self) -> Result<(), DbErr> {
        let outcome = self.inner.commit().await;
        self.watcher.settle(Effect::Rows).await;
        outcome
    }

    /// Undoes the transaction.
    ///
    /// # Errors
    /// If the database fails.
    pub async fn rollback(self) -> Result<(), DbErr> {
        self.inner.rollback().await
    }

    async fn run<F, T, E>(self, callback: F) -> Result<T, TransactionError<E>>
    where
        F: for<'c> FnOnce(&'c Self) -> BoxFuture<'c, Result<T, E>>,
        E: Display + Debug,
    {
        let outcome = callback(&self).await;
        if outcome.is_ok() {
            self.commit().await?;
        } else {
            self.rollback().await?;
        }
        outcome.map_err(TransactionError::Transaction)
    }
}

#[async_trait]
impl TransactionSession for WatchedOrmTransaction {
    async fn commit(self) -> Result<(), DbErr> {
        Self::commit(self).await
    }

    async fn rollback(self) -> Result<(), DbErr> {
        Self::rollback(self).await
    }
}

#[async_trait]
impl ConnectionTrait for WatchedOrmTransaction {
    fn get_database_backend(&self) -> DbBackend {
        ConnectionTrait::get_database_backend(&self.inner)
    }

    async fn execute_raw(&self, statement: Statement) -> Result<ExecResult, DbErr> {
        self.inner.execute_raw(statement).await
    }

    async fn execute_unprepared(&self, sql: &str) -> Result<ExecResult, DbErr> {
        self.inner.execute_unprepared(sql).await
    }

    async fn query_one_raw(&self, statement: Statement) -> Result<Option<QueryResult>, DbErr> {
        self.watcher.refuse(IN_TRANSACTION);
        self.inner.query_one_raw(statement).await
    }

    async fn query_all_raw(&self, statement: Statement) -> Result<Vec<QueryResult>, DbErr> {
        self.watcher.refuse(IN_TRANSACTION);
        self.inner.query_all_raw(statement).await
    }
}

impl StreamTrait for WatchedOrmTransaction {
    type Stream<'a> = TransactionStream<'a>;

    fn get_database_backend(&self) -> DbBackend {
        ConnectionTrait::get_database_backend(&self.inner)
    }

    fn stream_raw(&self, statement: Statement) -> BoxFuture<'_, Result<Self::Stream<'_>, DbErr>> {
        self.watcher.refuse(IN_TRANSACTION);
        self.inner.stream_raw(statement)
    }
}

macro_rules! begins_transactions {
    ($($type:ty),*) => {$(
        #[async_trait]
        impl TransactionTrait for $type {
            type Transaction = WatchedOrmTransaction;

            async fn begin(&self) -> Result<WatchedOrmTransaction, DbErr> {
                self.begin_with_config(None, None).await
            }

            async fn begin_with_config(
                &self,
                isolation_level: Option<IsolationLevel>,
                access_mode: Option<AccessMode>,
            ) -> Result<WatchedOrmTransaction, DbErr> {
                self.begin_with_options(TransactionOptions { isolation_level, access_mode, ..Default::default() }).await
            }

            async fn begin_with_options(&self, options: TransactionOptions) -> Result<WatchedOrmTransaction, DbErr> {
                self.watcher.refuse(IN_TRANSACTION);
                let inner = self.inner.begin_with_options(options).await?;
                Ok(WatchedOrmTransaction { inner, watcher: self.watcher.clone() })
            }

            async fn transaction<F, T, E>(&self, callback: F) -> Result<T, TransactionError<E>>
            where
                F: for<'c> FnOnce(&'c WatchedOrmTransaction) -> BoxFuture<'c, Result<T, E>> + Send,
                T: Send,
                E: Display + Debug + Send,
            {
                self.begin().await?.run(callback).await
            }

            async fn transaction_with_config<F, T, E>(
                &self,
                callback: F,
                isolation_level: Option<IsolationLevel>,
                access_mode: Option<AccessMode>,
            ) -> Result<T, TransactionError<E>>
            where
                F: for<'c> FnOnce(&'c WatchedOrmTransaction) -> BoxFuture<'c, Result<T, E>> + Send,
                T: Send,
                E: Display + Debug + Send,
            {
                self.begin_with_config(isolation_level, access_mode).await?.run(callback).await
            }
        }
    )*};
}

begins_transactions!(WatchedOrm, WatchedOrmTransaction);
