//! Turns the log's rows into invalidations.

mod engine;
mod health;
mod progress;
mod readers;
mod tasks;

use std::fmt;
use std::marker::PhantomData;
use std::sync::{Arc, Once};
use std::time::Duration;

use cached_runtime::Cache;
use cached_runtime::feed::Feed;
use parking_lot::RwLock;
use tokio::task::JoinSet;

use crate::connection::{Database, Pool};
use crate::error::Error;
use crate::log;
use crate::mapping::Mapping;
use crate::plan::Plan;
use engine::{Depth, Engine};
use readers::Covered;

/// Follows an [`Outbox`](crate::Outbox). Once it is dropped, the cache stops serving what the outbox covers.
#[must_use = "once it is dropped, nothing that the outbox covers is cached"]
pub struct Follower<DB: Database> {
    engine: Arc<Engine>,
    _tasks: JoinSet<()>,
    database: PhantomData<fn() -> DB>,
}

/// How far behind a follower is.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Status {
    /// The changes that are committed, and that it does not know to be invalidated in L2.
    pub backlog: u64,
    /// The time since the first of them was written.
    pub lag: Duration,
    /// What keeps it from its work, if anything does.
    pub problem: Option<String>,
}

impl<DB: Database> Follower<DB> {
    pub(crate) async fn start(
        mapping: Mapping,
        cache: &Cache,
        pool: sqlx::Pool<DB>,
    ) -> Result<Self, Error> {
        let mut db = Pool::borrow(&pool).await?;
        let plan = Plan::read(&mut db, &mapping).await?;
        drop(db);
        plan.check()?;
        readers::check(&plan)?;
        readers::unmatched(&plan).iter().for_each(|report| tracing::warn!("{report}"));
        let name = format!("the outbox \"{}\" in {}", mapping.name, plan.log_schema);
        let plan = Arc::new(RwLock::new(Arc::new(plan)));
        let feed = Feed::new(cache, name, Covered { plan: plan.clone(), warning: Once::new() });
        let engine = Arc::new(Engine::new(mapping, Box::new(pool), feed, plan));
        engine.read_up_to_now(Depth::LogAndSchema).await?;
        engine.feed.resume();
        Ok(Self { _tasks: tasks::spawn(&engine), engine, database: PhantomData })
    }

    /// A sentence for each template that no cached function of this program uses. They are also
    /// logged at the start.
    pub fn unmatched_templates(&self) -> Vec<String> {
        readers::unmatched(&self.engine.plan())
    }

    /// Returns once this instance and L2 see every write that was committed before the call. It
    /// waits for as long as Redis is away.
    ///
    /// # Errors
    /// If the triggers have gone, or the database fails.
    pub async fn catch_up(&self) -> Result<(), Error> {
        let round = self.engine.read_up_to_now(Depth::LogAndSchema).await?;
        let mut confirmed = self.engine.recorder.confirmed.subscribe();
        let _ = confirmed.wait_for(|mark| mark.round >= round).await;
        Ok(())
    }

    /// Checks the triggers, and counts the waiting rows, which takes as long as there are many.
    ///
    /// # Errors
    /// If the database fails.
    pub async fn status(&self) -> Result<Status, Error> {
        let Engine { mapping, pool, recorder, health, .. } = &*self.engine;
        let mut db = pool.borrow().await?;
        let plan =
            match Plan::read(&mut db, mapping).await.and_then(|plan| plan.check().map(|()| plan)) {
                Err(Error::Mapping(cause)) => {
                    return Ok(Status { problem: Some(cause), ..Status::default() });
                }
                other => other?,
            };
        let cursor = recorder.confirmed.borrow().progress.cursor.clone();
        let (backlog, lag) =
            log::backlog(&mut db, &plan.log_schema, &cursor, plan.tables.keys().copied()).await?;
        let unconfirmed =
            recorder.is_stuck().then(|| "Redis has not confirmed an invalidation".into());
        Ok(Status { backlog, lag, problem: health.problem().or(unconfirmed) })
    }
}

impl<DB: Database> Drop for Follower<DB> {
    fn drop(&mut self) {
        self.engine.feed.close();
    }
}

impl<DB: Database> fmt::Debug for Follower<DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Follower").field(&self.engine.mapping.name).finish()
    }
}
