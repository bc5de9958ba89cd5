//! A follower from its start to its end, on any database.

use std::sync::{Arc, Once};
use std::time::Duration;

use cached_runtime::Cache;
use cached_runtime::feed::Feed;
use parking_lot::RwLock;
use tokio::task::JoinSet;

use super::engine::{Depth, Engine};
use super::readers::{self, Covered};
use super::tasks;
use crate::connection::Pool;
use crate::error::Error;
use crate::log;
use crate::mapping::Mapping;
use crate::plan::Plan;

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

pub(crate) struct Running {
    pub engine: Arc<Engine>,
    _tasks: JoinSet<()>,
}

impl Running {
    pub async fn start(
        mapping: Mapping,
        cache: &Cache,
        pool: Box<dyn Pool>,
    ) -> Result<Self, Error> {
        let plan = Plan::read(&mut pool.borrow().await?, &mapping).await?;
        plan.check()?;
        readers::check(&plan)?;
        readers::unmatched(&plan).iter().for_each(|report| tracing::warn!("{report}"));
        let name = format!("the outbox \"{}\" in {}", mapping.name, plan.log_schema);
        let plan = Arc::new(RwLock::new(Arc::new(plan)));
        let engine = Arc::new_cyclic(|engine| {
            let covered =
                Covered { plan: plan.clone(), engine: engine.clone(), warning: Once::new() };
            Engine::new(mapping, pool, Feed::new(cache, name, covered), plan)
        });
        engine.read_up_to_now(Depth::LogAndSchema).await?;
        engine.feed.resume();
        Ok(Self { _tasks: tasks::spawn(&engine), engine })
    }

    pub async fn catch_up(&self) -> Result<(), Error> {
        let round = self.engine.read_up_to_now(Depth::LogAndSchema).await?;
        let mut confirmed = self.engine.recorder.confirmed.subscribe();
        let _ = confirmed.wait_for(|mark| mark.round >= round).await;
        Ok(())
    }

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

impl Drop for Running {
    fn drop(&mut self) {
        self.engine.feed.close();
    }
}
