//! A call's wait for `max_loads` and `load_rate`.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tokio::time::Instant;

use super::Miss;
use super::remote::Remote;
use crate::function::FOREVER;
use crate::l1::Outcome;
use crate::limits::{HeldSlot, Limits, Overloaded, Slot, unless_shed};

impl Miss {
    /// False also inside a load of the same function, whose slot covers this call.
    pub(super) fn has_limits(&self) -> bool {
        let options = &self.request.options;
        if options.max_loads > 0 || !options.load_interval.is_zero() {
            self.function.limits.get_or_init(|| Limits::new().into());
        }
        let is_own = |limits| self.slot_holder().is_some_and(|holder| Arc::ptr_eq(holder, limits));
        self.function.limits.get().is_some_and(|limits| !is_own(limits))
    }

    /// The limits of the innermost enclosing load that has any.
    pub(super) fn slot_holder(&self) -> Option<&Arc<Limits>> {
        self.enclosing().find_map(|load| load.function.limits.get())
    }

    fn slot(&self, limits: &Arc<Limits>) -> Slot {
        let is_single = self.answers.len() == 1 && !self.led.is_empty() && !self.is_reload;
        limits.slot_for(
            is_single.then(|| self.flights.key(0).name.clone()),
            self.request.options.max_loads,
        )
    }

    fn hold(&self, slot: Slot) -> HeldSlot {
        let flights = self.flights.clone();
        slot.hold(move || flights.liveness.is_parked())
    }

    pub(super) async fn wait_for_turn(&mut self) -> Result<Option<HeldSlot>, Overloaded> {
        let Some(limits) = self.function.limits.get().cloned() else { return Ok(None) };
        let since = self.now;
        let mut slot = self.slot(&limits);
        if self.slot_holder().is_some_and(|holder| holder.must_not_wait_for(&limits)) {
            slot.exempt();
        }
        let must_queue = !slot.try_take();
        let slot = self.hold(slot);
        // Followers who gave up on a queued leader would only join the same queue.
        *self.flights.deadline.lock() = since + FOREVER;
        if must_queue {
            self.queue_for(&slot, since).await?;
        }
        if !self.is_answered() {
            let pacing = limits.pace(self.request.options.load_interval);
            unless_shed(&self.request.options, since, pacing).await.map_err(|_| self.shed())?;
            self.now = Instant::now();
        }
        Ok(Some(slot))
    }

    /// A load that has a slot may need this call's keys. So this call gives up its leases while it
    /// queues, and looks at both levels again afterwards.
    async fn queue_for(&mut self, slot: &HeldSlot, since: Instant) -> Result<(), Overloaded> {
        for led in self.led.iter_mut().filter(|led| led.remote.token().is_some()) {
            led.remote = Remote::Absent;
        }
        self.markers.proven.clear();
        self.flights.is_queued.store(true, Relaxed);
        unless_shed(&self.request.options, since, slot.taken()).await.map_err(|_| self.shed())?;
        self.flights.is_queued.store(false, Relaxed);
        self.now = Instant::now();
        if !self.is_reload {
            self.look_in_memory_again();
        }
        self.use_l2().await;
        // Another instance has begun the reload while this one queued.
        if self.is_reload && !self.has_a_lease() {
            return Err(Overloaded);
        }
        Ok(())
    }

    /// Like [`admit`](Self::admit), for a load that is not worth waiting for. False if the
    /// function is at its limits.
    #[cfg(feature = "verify")]
    pub fn try_admit(&mut self) -> bool {
        let mut held = None;
        if self.has_limits()
            && let Some(limits) = self.function.limits.get()
        {
            let mut slot = self.slot(limits);
            if !slot.try_take() || !limits.try_pace(self.request.options.load_interval) {
                return false;
            }
            held = Some(self.hold(slot));
        }
        self.start_loader(held);
        true
    }

    pub(super) fn shed(&mut self) -> Overloaded {
        self.function.counters.shed.add(1);
        self.end_without_value(Outcome::Shed);
        Overloaded
    }
}
