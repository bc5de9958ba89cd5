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

/// Statements that need one table to themselves.
pub(crate) struct Step {
    pub subject: String,
    pub statements: Vec<String>,
}

impl Step {
    /// One for each trigger whose name starts with `stem`. On PostgreSQL they go with their functions.
    pub fn dropping(dialect: Dialect, schema: &Schema, stem: &str) -> Vec<Self> {
        let is_function = |place: &str| schema.table(place).is_none();
        let mut own = Vec::from_iter(schema.installed.keys().filter(|(place, name)| {
            name.starts_with(stem) && (dialect != Dialect::Postgres || is_function(place))
        }));
        own.sort();
        let step = |(place, name): &(String, String)| Self {
            subject: format!("the table of {name}"),
            statements: vec![dialect.drop_trigger(place, name)],
        };
        own.into_iter().map(step).collect()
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
            Dialect::Postgres => &vec![only::brief_transaction(&step.statements)],
            _ => &step.statements,
        };
        let deadline = Instant::now() + PATIENCE;
        for statement in statements {
            while let Err(error) = self.attempt(statement).await {
                if !has_given_way(&error) {
                    return Err(error);
                }
                if Instant::now() > deadline {
                    let subject = &step.subject;
                    return Err(timed_out(format!(
                        "other sessions have held {subject} for a minute; try again when they have ended"
                    )));
                }
                // An attempt on PostgreSQL holds writers up for a moment, so it leaves them more room.
                let pause = if self.db.dialect == Dialect::Postgres { 300..700 } else { 10..50 };
                sleep(Duration::from_millis(fastrand::u64(pause))).await;
            }
        }
        Ok(())
    }

    /// On MySQL, the guard stops a statement as soon as it is seen to wait.
    async fn attempt(&mut self, statement: &str) -> Result<(), Error> {
        let Self { db, guard } = self;
        let Some(guard) = guard.as_mut().filter(|guard| guard.dialect == Dialect::MySql) else {
            return db.run(statement).await;
        };
        db.run(only::NO_WAIT).await?;
        let id = db.first(only::SESSION).await?.number(0).to_string();
        let has_ended = AtomicBool::new(false);
        let running = async {
            let outcome = db.run(statement).await;
            has_ended.store(true, Relaxed);
            outcome
        };
        let watching = async {
            while !has_ended.load(Relaxed) {
                if guard.first(&only::is_waiting(&id)).await?.has(0) {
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
