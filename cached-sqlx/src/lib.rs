//! Lets the database invalidate a [`Cache`](cached_runtime::Cache), whoever has written to it.
//!
//! Triggers record each change in a log, in the writer's own transaction. A
//! [`Follower`] turns those rows into invalidations.
//!
//! ```
//! # async fn start(cache: cached_runtime::Cache, pool: sqlx::PgPool) -> Result<(), cached_sqlx::Error> {
//! let outbox = cached_sqlx::Outbox::new()
//!     .table("product", ["pms:product:<id>", "slug:<slug>", "category:<category_id>"]);
//! outbox.install(&pool).await?;
//! let follower = outbox.follow(&cache, pool.clone()).await?;
//! follower.catch_up().await?;
//! # Ok(()) }
//! ```
//!
//! Turn on the feature `postgres`, `mysql` (also for MariaDB) or `sqlite`. The manual is
//! `docs/outbox.md` in the repository.

#![warn(missing_docs)]

// Each module imports only from those below it.
mod outbox;

mod follower;

mod install;
mod log;
mod plan;

mod catalog;
mod followed;
mod mapping;
mod template;

mod change;
mod connection;

mod dialect;

mod cursor;
mod error;
mod kind;
mod schema;

pub use connection::Database;
pub use error::Error;
pub use follower::{Follower, Status};
pub use outbox::Outbox;
pub use template::Row;
