//! Changes the schema without holding up the application.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::TryStreamExt;
use tokio::time::{Instant, sleep};

use crate::connection::{Connection, Pool};
use crate::dialect::{Dialect, only};
use crate::error::{Error, timed_out};
use crate::schema::Schema;

/// For how long it tries to get at a table that is in use.
const PATIENCE: Duration = Duration::from_secs(60);

/// On MySQL, a transaction that goes from reading a table to writing it fails if a statement is
/// queueing for that table. So one queues only for a table that is never idle, and only if no long
/// transaction would make it fail anyway.
const QUEUE_AFTER: Duration = Duration::from_secs(3);
const QUEUE_FOR: Duration = Duration::from_millis(300);

/// Statements that need one table to themselves.
pub(crate) struct Step {
    /// The table, as SQL names it, if that is known.
    pub table: Option<String>,
    pub statements: Vec<String>,
}

impl Step {
    pub fn new(statements: Vec<String>) -> Self {
        Self { table: None, statements }
    }

    /// One for each trigger whose name starts with `stem`. On PostgreSQL they go with their functions.
    pub fn dropping(dialect: Dialect, schema: &Schema, stem: &str) -> Vec<Self> {
        let is_function = |place: &str| schema.table(place).is_none();
        let mut own = Vec::from_iter(schema.installed.keys().filter(|(place, name)| {
            name.starts_with(stem) && (dialect != Dialect::Postgres || is_function(place))
        }));
        own.sort();
        own.into_iter()
            .map(|(place, name)| Self::new(vec![dialect.drop_trigger(place, name)]))
            .collect()
    }
}

/// While it lives, other installations wait.
pub(crate) struct Installer {
    pub db: Connection,
    /// On a server, a second connection holds the lock, since each step is a transaction of its own.
    guard: Option<Connection>,
}

impl Installer {
    pub async fn begin(pool: &dyn Pool) -> Result<Self, Error> {
        let mut first = pool.take().await?;
        first.may_be_in_transaction = true;
        let lock = match first.dialect {
            Dialect::Postgres => only::POSTGRES_LOCK,
            Dialect::MySql => only::MYSQL_LOCK,
            Dialect::Sqlite => "BEGIN IMMEDIATE",
        };
        // With no timeout, since another installation may be waiting for several tables.
        first.stream(lock).try_collect::<Vec<_>>().await?;
        if first.dialect == Dialect::Sqlite {
            return Ok(Self { db: first, guard: None });
        }
        Ok(Self { db: pool.take().await?, guard: Some(first) })
    }

    pub async fn finish(mut self) -> Result<(), Error> {
        let holder = self.guard.as_mut().unwrap_or(&mut self.db);
        holder.run("COMMIT").await?;
        holder.may_be_in_transaction = false;
        Ok(())
    }

    pub async fn run(&mut self, step: &Step) -> Result<(), Error> {
        let statements = match self.db.dialect {
            Dialect::Postgres => {
                &vec![only::brief_transaction(step.table.as_deref(), &step.statements)]
            }
            _ => &step.statements,
        };
        let started = Instant::now();
        for statement in statements {
            while let Err(error) = self.attempt(statement, started.elapsed()).await {
                if !has_given_way(&error) {
                    return Err(error);
                }
                if started.elapsed() > PATIENCE {
                    let table = step.table.as_deref().unwrap_or("a table");
                    return Err(timed_out(format!(
                        "for a minute, {table} has had no moment with no open transaction; try again later"
                    )));
                }
                // An attempt that waits holds writers up for a moment, so it leaves them more room.
                let has_waited =
                    self.db.dialect == Dialect::Postgres || started.elapsed() > QUEUE_AFTER;
                let pause = if has_waited { 300..700 } else { 10..50 };
                sleep(Duration::from_millis(fastrand::u64(pause))).await;
            }
        }
        Ok(())
    }

    /// On MySQL, the guard stops a statement that it sees waiting.
    async fn attempt(&mut self, statement: &str, tried_for: Duration) -> Result<(), Error> {
        let Self { db, guard } = self;
        let Some(guard) = guard.as_mut().filter(|guard| guard.dialect == Dialect::MySql) else {
            return db.run(statement).await;
        };
        let queues = tried_for > QUEUE_AFTER
            && !guard.first(only::LONG_TRANSACTION).await.is_ok_and(|row| row.has(0));
        db.run(if queues { only::SHORT_WAIT } else { only::NO_WAIT }).await?;
        let id = db.first(only::SESSION).await?.number(0).to_string();
        let stop_at = Instant::now() + if queues { QUEUE_FOR } else { Duration::ZERO };
        let has_ended = AtomicBool::new(false);
        let running = async {
            let outcome = db.run(statement).await;
            has_ended.store(true, Relaxed);
            outcome
        };
        let watching = async {
            while !has_ended.load(Relaxed) {
                if Instant::now() >= stop_at && guard.first(&only::is_waiting(&id)).await?.has(0) {
                    guard.run(&format!("KILL QUERY {id}")).await?;
                }
                sleep(Duration::from_millis(2)).await;
            }
            Ok::<(), Error>(())
        };
        let (outcome, watched) = tokio::join!(running, watching);
        outcome.and(watched)
    }
}

/// Whether a statement has timed out on a lock, was stopped, or has lost in a deadlock.
fn has_given_way(error: &Error) -> bool {
    let Error::Database(sqlx::Error::Database(error)) = error else { return false };
    let on_postgres = ["55P03", "57014", "40P01"].contains(&&*error.code().unwrap_or_default());
    on_postgres
        || ["1205 ", "1213 ", "1317 "].iter().any(|code| error.to_string().starts_with(code))
}
