//! One time line for all processes.

use std::time::{Duration, Instant, SystemTime};

/// The time since the run began.
pub type Moment = Duration;

/// Reads the system's clock once, to agree with the other processes, and is monotonic from then on.
#[derive(Clone, Copy)]
pub struct Clock {
    pub epoch: SystemTime,
    set_at: Instant,
    showed: Moment,
}

impl Clock {
    pub fn since(epoch: SystemTime) -> Self {
        loop {
            let set_at = Instant::now();
            let showed = epoch.elapsed().unwrap_or_default();
            // Being descheduled between the two readings would skew every moment.
            if set_at.elapsed() < Duration::from_millis(1) {
                return Self { epoch, set_at, showed };
            }
        }
    }

    pub fn now(&self) -> Moment {
        self.showed + self.set_at.elapsed()
    }
}
