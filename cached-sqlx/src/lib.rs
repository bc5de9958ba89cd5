//! Lets the database invalidate a [`Cache`](cached_runtime::Cache), whoever has written to it.
//!
//! Triggers record each change in a log, in the writer's own transaction. A [`Watched`] pool learns
//! from a cached function's SQL which of those changes drop its value.
//!
//! ```
//! # async fn start(cache: cached_runtime::Cache, pool: sqlx::PgPool) -> Result<(), cached_sqlx::Error> {
//! let outbox = cached_sqlx::Outbox::new().all_tables();
//! outbox.install(&pool).await?;
//! let db = outbox.watch(&cache, pool).await?;
//! sqlx::query("UPDATE product SET price = 0").execute(&db).await?;
//! # Ok(()) }
//! ```
//!
//! For readers that use something else, [`Outbox::table`] maps a table to key templates.
//!
//! Turn on the feature `postgres`, `mysql` (also for MariaDB) or `sqlite`, and `sea-orm` for SeaORM 2.
//! The manual is `docs/outbox.md` in the repository.

#![warn(missing_docs)]

// Each module imports only from those below it.
mod outbox;

mod watch;

mod follower;
mod statement;

mod install;
mod log;
mod plan;

mod catalog;
mod followed;
mod mapping;
mod template;

mod lookup;
mod usage;

mod change;
mod connection;

mod dialect;

mod argument;
mod cursor;
mod error;
mod kind;
mod schema;

pub use connection::Database;
pub use error::Error;
pub use follower::{Follower, Status};
pub use outbox::Outbox;
pub use template::Row;
pub use usage::{FunctionReport, Report, Scope, TableReport};
pub use watch::{Watched, WatchedTransaction};
#[cfg(feature = "sea-orm")]
pub use watch::{WatchedOrm, WatchedOrmTransaction};
