//! The store's clock, as this process reckons it.

use std::sync::atomic::{AtomicI64, AtomicU64, Ordering};
use std::time::Duration;

use tokio::time::Instant;

use crate::clock::millis;

pub(crate) struct StoreClock {
    origin: Instant,
    /// What it showed at `origin`, in milliseconds.
    offset: AtomicI64,
    /// The time that the quickest reading took, in microseconds.
    round_trip: AtomicU64,
}

impl StoreClock {
    /// It showed `shown` at some point between `asked` and this moment.
    pub fn new(shown: u64, asked: Instant) -> Self {
        let took = asked.elapsed();
        Self {
            origin: asked + took / 2,
            offset: (shown as i64).into(),
            round_trip: (took.as_micros() as u64).into(),
        }
    }

    /// Takes a later reading. The reckoning moves only as far as it must to agree, so that a slow
    /// answer, which says little, changes nothing.
    pub fn correct(&self, shown: u64, asked: Instant) {
        let [least, most] = [Instant::now(), asked].map(|at| shown as i64 - self.since_origin(at));
        let offset = self.offset.load(Ordering::Relaxed).clamp(least, most);
        self.offset.store(offset, Ordering::Relaxed);
        self.round_trip.fetch_min(asked.elapsed().as_micros() as u64, Ordering::Relaxed);
    }

    pub fn round_trip(&self) -> Duration {
        Duration::from_micros(self.round_trip.load(Ordering::Relaxed))
    }

    /// In milliseconds.
    pub fn now(&self) -> u64 {
        self.at(Instant::now())
    }

    pub fn at(&self, moment: Instant) -> u64 {
        (self.offset.load(Ordering::Relaxed) + self.since_origin(moment)).max(0) as u64
    }

    fn since_origin(&self, moment: Instant) -> i64 {
        millis(moment - self.origin) as i64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_slow_answer_changes_nothing_and_a_jump_is_followed() {
        let asked = Instant::now();
        let clock = StoreClock::new(5_000, asked);
        tokio::time::advance(Duration::from_millis(300)).await;
        clock.correct(5_001, asked);
        assert_eq!(clock.now(), 5_300);
        clock.correct(90, Instant::now());
        assert_eq!(clock.now(), 90);
    }
}
