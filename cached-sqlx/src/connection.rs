//! One interface to all three drivers. Every value that is read is text.

use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt};
use sqlx::pool::PoolConnection;
use sqlx::{ConnectOptions, Connection as _};
use tokio::time::timeout;

use crate::dialect::Dialect;
use crate::error::{Error, timed_out};

/// A connection that has gone silent is given up after this.
const PATIENCE: Duration = Duration::from_secs(60);

type Rows<'a> = BoxStream<'a, sqlx::Result<Fields>>;

/// `sqlx::Postgres`, `sqlx::MySql` or `sqlx::Sqlite`, each with its feature.
pub trait Database: sqlx::Database {
    #[doc(hidden)]
    const DIALECT: Dialect;

    /// `sql` may be several statements.
    #[doc(hidden)]
    fn rows(own: &mut Self::Connection, sql: String) -> Rows<'_>;
}

macro_rules! databases {
    ($($feature:literal $database:ident $text:ty),*) => {$(
        #[cfg(feature = $feature)]
        impl Database for sqlx::$database {
            const DIALECT: Dialect = Dialect::$database;

            fn rows(own: &mut Self::Connection, sql: String) -> Rows<'_> {
                use sqlx::Row;
                let field = |row: &Self::Row, at| {
                    let bytes = row.try_get_unchecked::<Option<$text>, _>(at)?;
                    Ok(bytes.map(|bytes| String::from_utf8_lossy(bytes.as_ref()).into_owned()))
                };
                let fields = move |row: Self::Row| (0..row.len()).map(|at| field(&row, at)).collect::<sqlx::Result<_>>();
                let rows = sqlx::Executor::fetch(own, sqlx::raw_sql(sqlx::AssertSqlSafe(sql)));
                rows.map(move |row| Ok(Fields(fields(row?)?))).boxed()
            }
        }
    )*};
}

// SQLite stores any bytes as text, and one such row must not stop the rest.
databases!("postgres" Postgres &str, "mysql" MySql &[u8], "sqlite" Sqlite &[u8]);

/// One row. A field that it lacks counts as `NULL`.
#[derive(Debug, Default, PartialEq)]
pub struct Fields(Vec<Option<String>>);

impl Fields {
    pub(crate) fn get(&self, at: usize) -> Option<&str> {
        self.0.get(at)?.as_deref()
    }

    pub(crate) fn take(&mut self, at: usize) -> Option<String> {
        self.0.get_mut(at)?.take()
    }

    pub(crate) fn text(&self, at: usize) -> &str {
        self.get(at).unwrap_or_default()
    }

    pub(crate) fn number(&self, at: usize) -> u64 {
        self.text(at).parse().unwrap_or(0)
    }

    pub(crate) fn has(&self, at: usize) -> bool {
        self.get(at).is_some()
    }
}

trait Driver: Send {
    fn rows(&mut self, sql: String) -> Rows<'_>;
    fn close_on_drop(&mut self) {}
}

struct Pooled<DB: Database>(PoolConnection<DB>);
struct Detached<DB: Database>(DB::Connection);

impl<DB: Database> Driver for Pooled<DB> {
    fn rows(&mut self, sql: String) -> Rows<'_> {
        DB::rows(&mut self.0, sql)
    }

    fn close_on_drop(&mut self) {
        self.0.close_on_drop();
    }
}

impl<DB: Database> Driver for Detached<DB> {
    fn rows(&mut self, sql: String) -> Rows<'_> {
        DB::rows(&mut self.0, sql)
    }
}

pub(crate) struct Connection {
    driver: Box<dyn Driver>,
    pub dialect: Dialect,
    /// Whether it goes back to the pool.
    pub is_pooled: bool,
    /// While it is set, the connection is closed when it is dropped.
    pub may_be_in_transaction: bool,
}

impl Connection {
    pub async fn rows(&mut self, sql: &str) -> Result<Vec<Fields>, Error> {
        patiently(self.stream(sql).try_collect()).await
    }

    pub async fn first(&mut self, sql: &str) -> Result<Fields, Error> {
        Ok(self.rows(sql).await?.into_iter().next().unwrap_or_default())
    }

    pub async fn run(&mut self, sql: &str) -> Result<(), Error> {
        self.rows(sql).await.map(drop)
    }

    pub fn stream(&mut self, sql: &str) -> Rows<'_> {
        self.driver.rows(sql.into())
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        if self.may_be_in_transaction {
            self.driver.close_on_drop();
        }
    }
}

pub(crate) async fn patiently<T>(query: impl Future<Output = sqlx::Result<T>>) -> Result<T, Error> {
    Ok(timeout(PATIENCE, query).await.map_err(|_| timed_out("the database has not answered"))??)
}

/// A pool of any of the drivers.
pub(crate) trait Pool: Send + Sync {
    fn borrow(&self) -> BoxFuture<'_, Result<Connection, Error>>;

    /// A connection that is set up as the pool's are, and is not one of them.
    fn take(&self) -> BoxFuture<'_, Result<Connection, Error>>;

    /// Whether the database answers, also if the application holds all of the pool.
    fn is_up(&self) -> BoxFuture<'_, bool>;
}

fn connection<DB: Database>(driver: Box<dyn Driver>, is_pooled: bool) -> Connection {
    Connection { driver, dialect: DB::DIALECT, is_pooled, may_be_in_transaction: false }
}

impl<DB: Database> Pool for sqlx::Pool<DB> {
    fn borrow(&self) -> BoxFuture<'_, Result<Connection, Error>> {
        Box::pin(async { Ok(connection::<DB>(Box::new(Pooled(self.acquire().await?)), true)) })
    }

    fn take(&self) -> BoxFuture<'_, Result<Connection, Error>> {
        Box::pin(async {
            if self.is_closed() {
                return Err(sqlx::Error::PoolClosed.into());
            }
            // Polls would fill the application's log.
            let quiet = (*self.connect_options()).clone().disable_statement_logging();
            let own = self.options().clone().min_connections(0).connect_lazy_with(quiet);
            let mut own =
                connection::<DB>(Box::new(Detached::<DB>(own.acquire().await?.detach())), false);
            // A database in memory may exist only in the pool's connection.
            if DB::DIALECT == Dialect::Sqlite
                && own.first("SELECT file FROM pragma_database_list").await?.text(0).is_empty()
            {
                return Pool::borrow(self).await;
            }
            Ok(own)
        })
    }

    fn is_up(&self) -> BoxFuture<'_, bool> {
        Box::pin(async {
            if let Some(mut idle) = self.try_acquire()
                && idle.ping().await.is_ok()
            {
                return true;
            }
            match self.connect_options().connect().await {
                // A server that refuses this user may take others' writes, unless it is starting or stopping.
                Err(sqlx::Error::Database(refusal)) => refusal.code().as_deref() != Some("57P03"),
                outcome => outcome.is_ok(),
            }
        })
    }
}
