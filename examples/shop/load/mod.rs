//! `load`: four instances, one Redis and one database, with no cache, Redis only and both levels.
//!
//! The callers and the instances share this process. Each set-up gets new instances, is warmed,
//! and then runs each workload, as repository calls and as HTTP requests.

mod callers;
mod instance;
mod meters;
mod options;
mod report;
mod routes;
mod workload;

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, anyhow};
use cached_runtime::{Cache, CacheBuilder, Mode};
use futures_util::future::try_join_all;
use indicatif::{ProgressBar, ProgressStyle};

use crate::cache_aside::Catalogue;
use crate::database::Database;
use callers::Callers;
use instance::{Instance, Setup, Via};
use meters::Meters;
use options::INSTANCES;
pub use options::Options;
use report::{Measurement, Report};
use workload::{Workload, Zipf};

const MEASUREMENTS: usize = Setup::ALL.len() * Workload::ALL.len() * Via::ALL.len();
const WARM_CONCURRENCY: usize = 64;
const WARM_PROGRESS_EVERY: usize = 25_000;

pub async fn run(options: Options, redis: Option<String>) -> Result<()> {
    // Unlike being killed, being dropped deletes the large temporary database.
    tokio::select! {
        result = run_to_the_end(options, redis) => result,
        _ = tokio::signal::ctrl_c() => Err(anyhow!("interrupted")),
    }
}

async fn run_to_the_end(options: Options, redis: Option<String>) -> Result<()> {
    let own_redis;
    let url = match redis {
        Some(url) => url,
        None => {
            own_redis = test_servers::Redis::start();
            own_redis.url()
        }
    };
    println!("{options}");
    let experiment = Experiment::new(options, &url).await?;
    let report = experiment.measure_all().await;
    experiment.progress.finish_and_clear();
    let cleaned = experiment.clean_up().await;
    report?.print();
    cleaned
}

struct Experiment {
    options: Options,
    database: Arc<Database>,
    cache: CacheBuilder,
    meters: Meters,
    progress: ProgressBar,
}

impl Experiment {
    async fn new(options: Options, url: &str) -> Result<Self> {
        let style = ProgressStyle::with_template("[{elapsed}] {bar:18} {pos}/{len} {msg}")?;
        let progress = ProgressBar::new(MEASUREMENTS as u64).with_style(style);
        progress.enable_steady_tick(std::time::Duration::from_secs(1));
        announce(&progress, "Filling the database".into());
        let database = Database::temporary(options.products, options.connections).await?;
        let meters = Meters::connect(database.clone(), url).await?;
        let cache = Cache::builder().redis(url).namespace(database.namespace());
        let cache = cache.l1_capacity(u64::from(options.l1_mib) << 20);
        Ok(Self { options, database, cache, meters, progress })
    }

    async fn measure_all(&self) -> Result<Report> {
        let mut measurements = Vec::new();
        for setup in Setup::ALL {
            let callers = self.start(setup).await?;
            self.warm(setup, &callers).await?;
            for workload in Workload::ALL {
                for via in Via::ALL {
                    measurements.push(self.measure(setup, workload, via, &callers).await?);
                }
            }
            try_join_all(callers.instances.iter().map(|instance| instance.stop())).await?;
        }
        Ok(Report(measurements))
    }

    async fn start(&self, setup: Setup) -> Result<Callers> {
        let start = async |_| {
            let catalogue = Catalogue(self.database.clone());
            Instance::start(setup, self.cache.clone(), catalogue).await.map(Arc::new)
        };
        Ok(Callers {
            count: self.options.callers.into(),
            ids: Arc::new(Zipf::new(self.options.products)),
            instances: try_join_all((0..INSTANCES).map(start)).await?,
        })
    }

    /// Redis gets the whole catalogue. L1 gets only what traffic brings it.
    async fn warm(&self, setup: Setup, callers: &Callers) -> Result<()> {
        if setup != Setup::NoCache {
            announce(&self.progress, format!("{setup}: warming Redis"));
            self.warm_redis().await?;
        }
        if setup == Setup::BothLevels {
            announce(&self.progress, format!("{setup}: warming L1"));
            callers.run(Workload::Zipf, Via::Repository, self.options.warming()).await?;
        }
        Ok(())
    }

    async fn warm_redis(&self) -> Result<()> {
        let (cache, catalogue) =
            (self.cache.clone().build().await?, Catalogue(self.database.clone()));
        cache.set_mode(Mode::L2Only);
        let warm_up = cache.warm_up(1..=self.options.products.into(), |id| catalogue.product(id));
        let warm_up = warm_up.concurrency(WARM_CONCURRENCY).progress(|report| {
            if report.succeeded % WARM_PROGRESS_EVERY == 0 {
                announce(&self.progress, format!("{} products are in Redis", report.succeeded));
            }
        });
        let report = warm_up.run().await;
        report.first_error.map_or(Ok(()), |error| Err(anyhow!("warming Redis failed: {error}")))
    }

    async fn measure(
        &self,
        setup: Setup,
        workload: Workload,
        via: Via,
        callers: &Callers,
    ) -> Result<Measurement> {
        announce(&self.progress, format!("{setup}: {workload}: {via}"));
        callers.run(workload, via, self.options.settling()).await?;
        let (before, started) = (self.meters.read(&callers.instances).await?, Instant::now());
        let latencies = callers.run(workload, via, self.options.measuring()).await?;
        let elapsed = started.elapsed();
        let counts = self.meters.read(&callers.instances).await? - before;
        self.progress.inc(1);
        Ok(Measurement { setup, workload, via, elapsed, latencies, counts })
    }

    /// Takes this run's entries out of Redis, which may be the user's own.
    async fn clean_up(self) -> Result<()> {
        let cache = self.cache.build().await?;
        cache.invalidate_prefix("load:").await;
        self.database.close().await;
        Ok(cache.shutdown().await?)
    }
}

/// The bar is hidden when stderr is not a terminal, so a log gets a line instead.
fn announce(progress: &ProgressBar, stage: String) {
    if progress.is_hidden() {
        let (seconds, done) = (progress.elapsed().as_secs(), progress.position());
        eprintln!("[{seconds}s] {done}/{MEASUREMENTS} {stage}");
    }
    progress.set_message(stage);
}
