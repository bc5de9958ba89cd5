//! `max_loads`, `load_rate` and `shed_after`. They are local, so they hold with Redis away.
//!
//! A call queues in a task of its own, since one that nobody polls would block the queue.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use futures_util::FutureExt;
use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore, SetOnce};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until, timeout_at};

use crate::function::Options;
use crate::key::Name;
use crate::liveness::CHECK_EVERY;

/// Timers tick in milliseconds, so a high rate has to make up for this much lateness.
const CATCH_UP: Duration = Duration::from_millis(5);

const UNLIMITED: usize = Semaphore::MAX_PERMITS / 2;

/// The error of a call that has queued for `shed_after`. The function's own error type must
/// implement `From<Overloaded>`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("too many loads are waiting for the database")]
pub struct Overloaded;

#[derive(Default)]
struct Counts {
    /// `max_loads`, as the latest call has given it.
    wanted: usize,
    /// After that is lowered, a slot goes only once its load has ended.
    existing: usize,
}

pub(crate) struct Limits {
    slots: Arc<Semaphore>,
    counts: parking_lot::Mutex<Counts>,
    by_key: parking_lot::Mutex<HashMap<Name, Arc<Semaphore>>>,
    /// Set once one of its loads has called another function with limits.
    calls_others: AtomicBool,
    /// When the next load may start. The lock is fair, so it is also the queue.
    next_start: Mutex<Instant>,
}

impl Limits {
    pub fn new() -> Self {
        Self {
            slots: Semaphore::new(0).into(),
            counts: Default::default(),
            by_key: Default::default(),
            calls_others: false.into(),
            next_start: Instant::now().into(),
        }
    }

    /// A slot that is yet to be taken. A `max_loads` of zero is no limit.
    pub fn slot_for(self: &Arc<Self>, key: Option<Name>, max_loads: usize) -> Slot {
        let Counts { wanted, existing } = &mut *self.counts.lock();
        *wanted = if max_loads == 0 { UNLIMITED } else { max_loads.min(UNLIMITED) };
        self.slots.add_permits(wanted.saturating_sub(*existing));
        *existing = usize::max(*wanted, *existing);
        *existing -= self.slots.forget_permits(*existing - *wanted);
        // One key may take half, so that a key whose loads hang leaves some for the rest.
        let new = || Semaphore::new((*wanted / 2).max(2)).into();
        let key =
            key.map(|key| (key.clone(), self.by_key.lock().entry(key).or_insert_with(new).clone()));
        Slot { limits: self.clone(), key, permits: Vec::new(), is_taken: false }
    }

    /// Called when one of this function's loads needs a slot of `inner`. It may wait for one only
    /// if the loads of `inner` wait for nobody, since any other could be waiting for this one.
    pub fn must_not_wait_for(&self, inner: &Self) -> bool {
        self.calls_others.store(true, SeqCst);
        inner.calls_others.load(SeqCst)
    }

    /// Waits until `load_rate` allows another load.
    pub async fn pace(self: &Arc<Self>, interval: Duration) {
        if interval.is_zero() {
            return;
        }
        let limits = self.clone();
        let queueing = async move {
            let mut next_start = limits.next_start.lock().await;
            if *next_start > Instant::now() {
                sleep_until(*next_start).await;
            }
            advance(&mut next_start, interval);
        };
        JoinSet::from_iter([queueing]).join_next().await;
    }

    /// The same, if it allows one now.
    #[cfg(feature = "verify")]
    pub fn try_pace(&self, interval: Duration) -> bool {
        if interval.is_zero() {
            return true;
        }
        let Ok(mut next_start) = self.next_start.try_lock() else { return false };
        let is_due = *next_start <= Instant::now();
        if is_due {
            advance(&mut next_start, interval);
        }
        is_due
    }
}

fn advance(next_start: &mut Instant, interval: Duration) {
    let late = next_start.elapsed();
    *next_start += interval + if late > CATCH_UP { late } else { Duration::ZERO };
}

pub(crate) async fn unless_shed(
    options: &Options,
    since: Instant,
    wait: impl Future<Output = ()>,
) -> Result<(), Overloaded> {
    if options.shed_after.is_zero() {
        wait.await;
        return Ok(());
    }
    timeout_at(since + options.shed_after, wait).await.map_err(|_| Overloaded)
}

/// A place among `max_loads`, which a load holds until it ends.
pub(crate) struct Slot {
    limits: Arc<Limits>,
    key: Option<(Name, Arc<Semaphore>)>,
    permits: Vec<OwnedSemaphorePermit>,
    is_taken: bool,
}

impl Slot {
    fn semaphores(&self) -> impl Iterator<Item = Arc<Semaphore>> + use<> {
        self.key.as_ref().map(|key| key.1.clone()).into_iter().chain([self.limits.slots.clone()])
    }

    /// Lets its load run beyond the limit.
    pub fn exempt(&mut self) {
        self.is_taken = true;
    }

    pub fn try_take(&mut self) -> bool {
        if !self.is_taken
            && let Ok(permits) = self.semaphores().map(Semaphore::try_acquire_owned).collect()
        {
            self.permits = permits;
            self.is_taken = true;
        }
        self.is_taken
    }

    /// Holds it, after queueing for it if it is not taken yet. A load that nobody polls loses it.
    pub fn hold(mut self, is_parked: impl Fn() -> bool + Send + 'static) -> HeldSlot {
        let taken = Arc::new(SetOnce::<parking_lot::Mutex<_>>::new());
        let shared = taken.clone();
        let holding = async move {
            if !self.is_taken {
                for semaphore in self.semaphores() {
                    self.permits.extend(semaphore.acquire_owned().await);
                }
            }
            let _ = shared.set(Some(self).into());
            while !is_parked() {
                sleep(CHECK_EVERY).await;
            }
            shared.wait().await.lock().take();
        };
        let mut holding = Box::pin(holding);
        // So that places in the queue go in the order of the calls.
        let _ = (&mut holding).now_or_never();
        HeldSlot { taken, _task: JoinSet::from_iter([holding]) }
    }
}

pub(crate) struct HeldSlot {
    taken: Arc<SetOnce<parking_lot::Mutex<Option<Slot>>>>,
    _task: JoinSet<()>,
}

impl HeldSlot {
    pub async fn taken(&self) {
        self.taken.wait().await;
    }
}

impl Drop for HeldSlot {
    fn drop(&mut self) {
        if let Some(slot) = self.taken.get() {
            slot.lock().take();
        }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let own = self.permits.pop_if(|permit| Arc::ptr_eq(permit.semaphore(), &self.limits.slots));
        if let Some(permit) = own
            && let Counts { wanted, existing } = &mut *self.limits.counts.lock()
            && existing > wanted
        {
            permit.forget();
            *existing -= 1;
        }
        self.permits.clear();
        let Some((key, semaphore)) = self.key.take() else { return };
        let mut by_key = self.limits.by_key.lock();
        drop(semaphore);
        if by_key.get(&key).is_some_and(|semaphore| Arc::strong_count(semaphore) == 1) {
            by_key.remove(&key);
        }
    }
}
