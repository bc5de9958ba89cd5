//! `stale_while_revalidate` and `stale_if_error`.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, timeout};

use super::remote::{Led, Read, Remote};
use super::{Loaded, Miss, Permit};
use crate::codec::Uncacheable;

/// The retry slot of background reloads, which no caller joins.
const RELOAD_SLOT: usize = usize::MAX;

impl Miss {
    /// For how long past its TTL an entry still answers this call at once.
    pub(super) fn grace(&self) -> Duration {
        if self.is_reload || self.function.reloads_in_caller.load(Relaxed) {
            return Duration::ZERO;
        }
        self.request.options.stale_while_revalidate
    }

    pub(super) fn note_stale_answer(&mut self, led: &Led) {
        self.function.counters.stale_answers.add(1);
        let is_being_reloaded = self.l2_now().is_ok_and(|now| led.remote.holder(now).is_some());
        if !is_being_reloaded && !self.grace().is_zero() {
            self.reload = Reload::new(self, led.at);
        }
    }

    /// Whether the loader has returned an error inside its value, and `stale_if_error` is on.
    pub fn may_replace_error(&self, loaded: &[Loaded]) -> bool {
        let holds_error = |loaded: &Loaded| {
            let examined =
                self.request.value_type.examine(&*loaded.value, self.instance().l1.max_entry);
            matches!(examined, Err(Uncacheable::HoldsError))
        };
        !self.request.options.stale_if_error.is_zero() && loaded.iter().any(holds_error)
    }

    /// After a failed load, answers with a stale value if it can. What an earlier read showed may
    /// have been invalidated since, so it reads again.
    pub(super) async fn read_stale(&mut self) -> bool {
        let grace = self.request.options.stale_if_error;
        let is_invalidated = self.instance().invalidator.is_pending(&self.flights.key(0).name);
        if grace.is_zero() || !self.has_a_token() || is_invalidated {
            return false;
        }
        self.led.iter_mut().for_each(|led| led.remote = Remote::Absent);
        self.markers.seen.clear();
        let _ = self.read(Read::Plain, grace).await;
        // The load has only just failed.
        self.reload = None;
        self.is_answered()
    }
}

/// After a stale answer: the same miss, to be run again in the background.
pub(crate) struct Reload {
    miss: Box<Miss>,
    _turn: OwnedSemaphorePermit,
}

impl Reload {
    /// `None` if too many reloads are running, or one of this key is.
    fn new(stale: &Miss, at: usize) -> Option<Box<Self>> {
        let turn = stale.instance().reloads.clone().try_acquire_owned().ok()?;
        let key = stale.flights.key(at).clone();
        let mut miss = Miss::new(stale.function.clone(), stale.request.clone(), [key].into(), None);
        miss.is_reload = true;
        *miss.flights.deadline.lock() = miss.deadline_to_start_loading();
        let mut l1 = stale.instance().l1.lock();
        if l1.follow(&miss.flights, 0, RELOAD_SLOT, |_| true).is_some() {
            return None;
        }
        let former_dependencies = l1.lead(&miss.flights, 0, RELOAD_SLOT);
        miss.led.push(Led::new(0, 0, former_dependencies));
        Some(Box::new(Self { miss, _turn: turn }))
    }

    /// Has `load` run the loader, unless someone else holds the lease.
    pub async fn run<F: Future>(self, load: impl FnOnce(Box<dyn Permit>) -> F) {
        let Self { mut miss, _turn } = self;
        // No caller can cancel a reload, so one that hangs has to end by itself.
        let patience =
            miss.request.options.max_wait.max(miss.request.options.stale_while_revalidate);
        miss.now = Instant::now();
        miss.use_l2().await;
        if miss.has_a_lease() && miss.admit().await.is_ok() && !miss.is_answered() {
            let _ = timeout(patience, load(miss)).await;
        }
    }
}
