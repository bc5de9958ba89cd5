//! Counting what the cache does, and reporting it.

mod counters;
#[cfg(feature = "metrics")]
mod export;
mod hits;
mod report;

mod throttle;

pub(crate) use counters::Counters;
pub use counters::{FamilyStats, Latency};
#[cfg(feature = "metrics")]
pub(crate) use export::Exporter;
pub use report::{Breaker, Stats};

pub(crate) use throttle::Throttle;
