//! A closed loop: each caller makes its next call as soon as its last is answered.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use hdrhistogram::Histogram;
use tokio::task::JoinSet;

use super::instance::{Instance, Via};
use super::workload::{Workload, Zipf};

/// Latencies in nanoseconds.
pub type Latencies = Histogram<u64>;

const SIGNIFICANT_DIGITS: u8 = 2;

pub struct Callers {
    pub count: usize,
    pub ids: Arc<Zipf>,
    pub instances: Vec<Arc<Instance>>,
}

impl Callers {
    /// Spreads the callers evenly over the instances. One failed call fails the run.
    pub async fn run(&self, workload: Workload, via: Via, time: Duration) -> Result<Latencies> {
        let (until, mut callers) = (Instant::now() + time, JoinSet::new());
        for instance in self.instances.iter().cycle().take(self.count) {
            let (instance, ids) = (instance.clone(), self.ids.clone());
            callers.spawn(async move {
                instance.scope(keep_calling(&instance, workload, &ids, via, until)).await
            });
        }
        let mut all = Latencies::new(SIGNIFICANT_DIGITS)?;
        for latencies in callers.join_all().await {
            all.add(latencies?)?;
        }
        Ok(all)
    }
}

async fn keep_calling(
    instance: &Instance,
    workload: Workload,
    ids: &Zipf,
    via: Via,
    until: Instant,
) -> Result<Latencies> {
    let (mut rng, mut latencies) = (fastrand::Rng::new(), Latencies::new(SIGNIFICANT_DIGITS)?);
    loop {
        let call = workload.draw(ids, &mut rng);
        let started = Instant::now();
        instance.call(via, call).await?;
        let ended = Instant::now();
        latencies.record((ended - started).as_nanos() as u64)?;
        if ended >= until {
            return Ok(latencies);
        }
        // An L1 hit never yields, so a run of them would keep the other tasks waiting.
        tokio::task::consume_budget().await;
    }
}
