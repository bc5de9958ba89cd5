//! Turns the log's rows into invalidations.

mod engine;
mod health;
mod progress;
mod readers;
mod running;
mod tasks;

use std::fmt;
use std::marker::PhantomData;

use cached_runtime::Cache;

pub(crate) use engine::Depth;
pub(crate) use running::Running;
pub use running::Status;

use crate::connection::Database;
use crate::error::Error;
use crate::mapping::Mapping;

/// Follows an [`Outbox`](crate::Outbox). Once it is dropped, the cache stops serving what the outbox covers.
#[must_use = "once it is dropped, nothing that the outbox covers is cached"]
pub struct Follower<DB: Database> {
    running: Running,
    database: PhantomData<fn() -> DB>,
}

impl<DB: Database> Follower<DB> {
    pub(crate) async fn start(
        mapping: Mapping,
        cache: &Cache,
        pool: sqlx::Pool<DB>,
    ) -> Result<Self, Error> {
        Ok(Self {
            running: Running::start(mapping, cache, Box::new(pool)).await?,
            database: PhantomData,
        })
    }

    /// A sentence for each template that no cached function of this program uses. They are also
    /// logged at the start.
    pub fn unmatched_templates(&self) -> Vec<String> {
        readers::unmatched(&self.running.engine.plan())
    }

    /// Returns once this instance and L2 see every write that was committed before the call. It
    /// waits for as long as Redis is away.
    ///
    /// # Errors
    /// If the triggers have gone, or the database fails.
    pub async fn catch_up(&self) -> Result<(), Error> {
        self.running.catch_up().await
    }

    /// Checks the triggers, and counts the waiting rows, which takes as long as there are many.
    ///
    /// # Errors
    /// If the database fails.
    pub async fn status(&self) -> Result<Status, Error> {
        self.running.status().await
    }
}

impl<DB: Database> fmt::Debug for Follower<DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Follower").field(&self.running.engine.mapping.name).finish()
    }
}
