//! The tasks of one cache: its connection, and its upkeep.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use tokio::runtime::{Builder, Handle, RuntimeFlavor};
use tokio::sync::SetOnce;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::function::FOREVER;
use crate::instance::{Functions, Instance};
use crate::invalidation::Targets;
use crate::jobs::{Jobs, TICK};
use crate::key::Key;
use crate::l2::{Connection, StoreError, Supervisor};
use crate::stats::{Breaker, Stats};

const SWEEP_EVERY: Duration = Duration::from_millis(500);
/// A sweep reads every entry. With this much more time for each, it takes about 1% of a core.
const SWEEP_AFTER_EACH_ENTRY: Duration = Duration::from_micros(3);

/// A shutdown waits this long for repeats to fall due, and this long in all.
const REPEATS_WITHIN: Duration = Duration::from_secs(3);
const FLUSH_WITHIN: Duration = Duration::from_secs(5);

/// For the caches on Redis whose own runtime may be idle, or is gone.
static FALLBACK: LazyLock<Handle> = LazyLock::new(|| {
    let runtime =
        Builder::new_current_thread().enable_all().build().expect("cannot start a runtime");
    let handle = runtime.handle().clone();
    let thread = std::thread::Builder::new().name("cached-runtime".into());
    thread
        .spawn(move || runtime.block_on(std::future::pending::<()>()))
        .expect("cannot start a thread");
    handle
});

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
    pub functions: Functions,
    pub supervisor: Supervisor,
    running: AtomicBool,
    stopped: SetOnce<()>,
}

/// Notices that the tasks are gone, as happens when their runtime shuts down.
struct Running {
    background: Arc<Background>,
    has_finished: bool,
}

impl Drop for Running {
    fn drop(&mut self) {
        let Background { functions, supervisor, running, .. } = &*self.background;
        supervisor.disconnect();
        // No notice can arrive now. An empty L1 also makes the next call restart the tasks.
        functions.instance.l1.invalidate_prefixes(&["".into()]);
        if supervisor.backend.is_remote() && !self.has_finished && !std::thread::panicking() {
            self.background.spawn(&FALLBACK, None);
        } else {
            running.store(false, Ordering::Release);
        }
    }
}

impl Background {
    pub async fn start(
        functions: Functions,
        supervisor: Supervisor,
    ) -> Result<Arc<Self>, StoreError> {
        let background = Arc::new(Self {
            functions,
            supervisor,
            running: AtomicBool::new(true),
            stopped: SetOnce::new(),
        });
        // A runtime with one thread works only while somebody drives it.
        let own = Handle::current();
        let may_idle = own.runtime_flavor() == RuntimeFlavor::CurrentThread;
        let runtime =
            if may_idle && background.supervisor.backend.is_remote() { &FALLBACK } else { &own };
        // A connection belongs to the runtime that has made it.
        let starting = background.clone();
        let mut connecting = JoinSet::new();
        connecting.spawn_on(async move { starting.supervisor.start().await }, runtime);
        background.spawn(runtime, connecting.join_all().await.remove(0)?);
        Ok(background)
    }

    fn spawn(self: &Arc<Self>, runtime: &Handle, connection: Option<Connection>) {
        runtime.spawn(Running { background: self.clone(), has_finished: false }.run(connection));
    }

    #[inline]
    pub fn ensure_running(self: &Arc<Self>) {
        if !self.running.load(Ordering::Acquire)
            && let Ok(runtime) = Handle::try_current()
            && !self.running.swap(true, Ordering::AcqRel)
        {
            self.spawn(&runtime, None);
        }
    }

    pub fn stop(&self) {
        let _ = self.stopped.set(());
    }

    pub fn stats(&self) -> Stats {
        let is_whole = self.functions.instance.l2.is_whole();
        Stats {
            families: self.functions.stats(),
            breaker: if is_whole { Breaker::Closed } else { Breaker::Open },
            l2_problem: (!is_whole).then(|| self.supervisor.problem()),
            queued_invalidations: self.functions.instance.invalidator.unconfirmed_count(),
        }
    }

    pub async fn flush(&self) -> Result<(), Undelivered> {
        let invalidator = &self.functions.instance.invalidator;
        let now = Instant::now();
        let delivering = async {
            let last_repeat = invalidator.time_to_last_repeat();
            if !last_repeat.is_zero() {
                sleep(last_repeat.min(REPEATS_WITHIN)).await;
            }
            invalidator.submit_repeats(FOREVER);
            let Targets { keys, prefixes } = invalidator.unconfirmed();
            for name in keys.iter().chain(&prefixes) {
                while invalidator.is_unconfirmed(name) {
                    sleep(TICK / 20).await;
                }
            }
        };
        let filling = timeout(FLUSH_WITHIN, self.functions.instance.finish_fills());
        let delivered = tokio::join!(timeout(FLUSH_WITHIN, delivering), filling).0;
        // Or another instance would take this one for dead, and repeat its last writes.
        if let Some(client) = self.functions.instance.l2.client()
            && !client.session.is_in_process()
        {
            let _ = timeout_at(now + FLUSH_WITHIN, invalidator.renew_record(&client)).await;
        }
        delivered.map_err(|_| {
            let Targets { keys, prefixes } = invalidator.unconfirmed();
            let [keys, prefixes] =
                [keys, prefixes].map(|names| names.into_iter().map(Key).collect());
            Undelivered { keys, prefixes }
        })
    }

    /// The loop for all that is periodic and needs no session. It never returns.
    async fn keep_up(&self) {
        let instance = &self.functions.instance;
        let mut jobs = Jobs::default();
        let mut work_done = 0;
        loop {
            jobs.work_for(TICK).await;
            self.note_activity(&mut work_done);
            instance.leases.maintain();
            instance.invalidator.submit_repeats(Duration::ZERO);
            // These drop users' values, which can be slow. In tasks of their own they delay no lease.
            let tidied = instance.l1.clone();
            let swept = instance.l1.clone();
            jobs.start("tidy", Duration::ZERO, in_a_task(async move { tidied.tidy() }));
            let sweep_every = SWEEP_EVERY + SWEEP_AFTER_EACH_ENTRY * instance.l1.entry_count();
            jobs.start("sweep", sweep_every, in_a_task(async move { swept.sweep().await }));
            #[cfg(feature = "verify")]
            jobs.start(
                "review",
                crate::verify::REVIEW_EVERY,
                instance.verifier.review(&instance.invalidator),
            );
            #[cfg(feature = "metrics")]
            jobs.start("export", 5 * TICK, async { self.functions.export(self.stats()) });
        }
    }

    fn note_activity(&self, work_done: &mut u64) {
        let Instance { l2, invalidator, .. } = &*self.functions.instance;
        let before =
            std::mem::replace(work_done, self.functions.answers() + invalidator.confirmed_count());
        let may_rest =
            l2.client().is_some_and(|client| client.is_whole() && !client.session.is_in_process());
        if *work_done != before || invalidator.unconfirmed_count() > 0 || !may_rest {
            l2.activity.note();
        }
    }
}

async fn in_a_task(work: impl Future<Output = ()> + Send + 'static) {
    JoinSet::from_iter([work]).join_next().await;
}

impl Running {
    async fn run(mut self, connection: Option<Connection>) {
        let background = &*self.background;
        let stopping = async {
            background.stopped.wait().await;
            if let Err(undelivered) = background.flush().await {
                tracing::error!("a cache was dropped, and {undelivered}");
            }
        };
        tokio::select! {
            biased;
            () = background.supervisor.run(connection) => {}
            () = background.keep_up() => {}
            () = stopping => {}
        }
        self.has_finished = true;
    }
}
