//! Runs periodic jobs side by side in one loop, so that a slow one delays no other.

use std::collections::HashMap;
use std::future::pending;
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::time::{Instant, timeout};

/// How often a loop looks for jobs that are due.
pub(crate) const TICK: Duration = Duration::from_millis(100);

/// A job's name, and the shard that it is for.
type Job = (&'static str, usize);

#[derive(Default)]
pub(crate) struct Jobs<'a> {
    running: FuturesUnordered<BoxFuture<'a, (Job, Instant)>>,
    /// When each job last started, or `None` while it is running.
    started: HashMap<Job, Option<Instant>>,
}

impl<'a> Jobs<'a> {
    /// Starts `work`, unless this job is running or has started within `interval`.
    pub fn start(&mut self, name: &'static str, interval: Duration, work: impl Future + Send + 'a) {
        self.start_for(name, 0, interval, work);
    }

    pub fn start_for(
        &mut self,
        name: &'static str,
        shard: usize,
        interval: Duration,
        work: impl Future + Send + 'a,
    ) {
        let job = (name, shard);
        let now = Instant::now();
        let is_due = self
            .started
            .get(&job)
            .is_none_or(|last| last.is_some_and(|last| now - last >= interval));
        if is_due {
            self.started.insert(job, None);
            self.running.push(work.map(move |_| (job, now)).boxed());
        }
    }

    /// Works on the jobs until one has ended.
    pub async fn next(&mut self) {
        let Some((job, started)) = self.running.next().await else { return pending().await };
        self.started.insert(job, Some(started));
    }

    pub async fn work_for(&mut self, time: Duration) {
        let working = async {
            loop {
                self.next().await;
            }
        };
        let _ = timeout(time, working).await;
    }
}
