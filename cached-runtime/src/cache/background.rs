//! The tasks of one cache: its connection, and its upkeep.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::sync::SetOnce;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use crate::invalidate::{Connection, Supervisor, Targets};
use crate::key::Key;
use crate::read::Core;
use crate::stats::{Breaker, Stats};

const TICK: Duration = Duration::from_millis(100);

/// A shutdown waits this long for repeats to fall due, and this long in all.
const REPEATS_WITHIN: Duration = Duration::from_secs(3);
const FLUSH_WITHIN: Duration = Duration::from_secs(5);

/// The invalidations that [`Cache::shutdown`](crate::Cache::shutdown) could not deliver.
/// Other instances may serve the old values until `l2_ttl`, unless these are made again.
#[derive(Clone, PartialEq, Eq, thiserror::Error)]
#[error("Redis has not confirmed the invalidation of {} keys and {} prefixes", keys.len(), prefixes.len())]
#[non_exhaustive]
pub struct Undelivered {
    /// For [`Cache::invalidate_many`](crate::Cache::invalidate_many).
    pub keys: Vec<Key>,
    /// For [`Cache::invalidate_prefix`](crate::Cache::invalidate_prefix).
    pub prefixes: Vec<Key>,
}

/// Shows no key, since `main` and `unwrap` print an error this way.
impl std::fmt::Debug for Undelivered {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        std::fmt::Display::fmt(self, f)
    }
}

pub(super) struct Background {
    pub core: Arc<Core>,
    supervisor: Supervisor,
    #[cfg(feature = "metrics")]
    exporter: crate::stats::Exporter,
    running: AtomicBool,
    stopped: SetOnce<()>,
}

/// Notes that the tasks are gone, as happens when their runtime shuts down.
struct Running(Arc<Background>);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.supervisor.disconnect();
        // No notice can arrive now. An empty L1 also makes the next call restart the tasks.
        self.0.core.local.lock().clear();
        self.0.running.store(false, Ordering::Release);
    }
}

impl Background {
    pub fn start(
        core: Arc<Core>,
        supervisor: Supervisor,
        connection: Option<Connection>,
        namespace: &str,
    ) -> Arc<Self> {
        #[cfg(not(feature = "metrics"))]
        let _ = namespace;
        let background = Arc::new(Self {
            core,
            supervisor,
            #[cfg(feature = "metrics")]
            exporter: crate::stats::Exporter::new(namespace),
            running: AtomicBool::new(true),
            stopped: SetOnce::new(),
        });
        tokio::spawn(Running(background.clone()).run(connection));
        background
    }

    #[inline]
    pub fn ensure_running(self: &Arc<Self>) {
        if !self.running.load(Ordering::Acquire)
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
            && !self.running.swap(true, Ordering::AcqRel)
        {
            runtime.spawn(Running(self.clone()).run(None));
        }
    }

    pub fn stop(&self) {
        let _ = self.stopped.set(());
    }

    pub fn stats(&self) -> Stats {
        let invalidator = &self.core.invalidator;
        Stats {
            families: self.core.family_stats(),
            breaker: if invalidator.link.line().is_some() {
                Breaker::Closed
            } else {
                Breaker::Open
            },
            queued_invalidations: invalidator.queued(),
        }
    }

    pub async fn flush(&self) -> Result<(), Undelivered> {
        let invalidator = &self.core.invalidator;
        let delivering = async {
            if let Some(last) = invalidator.last_repeat() {
                sleep_until(last.min(Instant::now() + REPEATS_WITHIN)).await;
                invalidator.submit_repeats(last);
            }
            invalidator.repeat_uncommitted(true);
            let receipt = invalidator.everything_so_far();
            while !invalidator.confirmed(receipt).await {
                sleep(TICK).await;
            }
        };
        timeout(FLUSH_WITHIN, delivering).await.map_err(|_| {
            let Targets { keys, prefixes } = invalidator.unconfirmed();
            Undelivered {
                keys: keys.into_iter().map(Key).collect(),
                prefixes: prefixes.into_iter().map(Key).collect(),
            }
        })
    }

    async fn upkeep(&self) {
        loop {
            sleep(TICK).await;
            self.core.invalidator.submit_repeats(Instant::now());
            self.core.invalidator.repeat_uncommitted(false);
            self.core.leases.maintain(&self.core.invalidator.link);
            #[cfg(feature = "metrics")]
            self.exporter.export_if_due(|| self.stats());
            while self.core.local.lock().tidy() {
                tokio::task::yield_now().await;
            }
        }
    }
}

impl Running {
    async fn run(self, connection: Option<Connection>) {
        let stopping = async {
            self.0.stopped.wait().await;
            if let Err(undelivered) = self.0.flush().await {
                tracing::error!("a cache was dropped, and {undelivered}");
            }
        };
        tokio::select! {
            biased;
            () = self.0.supervisor.run(connection) => {}
            () = self.0.upkeep() => {}
            () = stopping => {}
        }
    }
}
