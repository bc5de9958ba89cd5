//! Which calls are made.

use std::fmt;

use fastrand::Rng;

/// The skew that the YCSB benchmark uses.
pub const ZIPF_EXPONENT: f64 = 0.99;
const HOT_ID: i64 = 1;
const HOT_SHARE: f64 = 0.8;
const WRITE_SHARE: f64 = 0.01;

#[derive(Clone, Copy)]
pub enum Call {
    Read { id: i64 },
    SetPrice { id: i64, cents: u32 },
}

#[derive(Clone, Copy, PartialEq)]
pub enum Workload {
    Zipf,
    /// The calls that are not for the hot key follow Zipf.
    HotKey,
    /// Writes follow Zipf too, so the most read products are the most often invalidated.
    Writes,
}

impl Workload {
    /// Writes go last, so that the others find the cache as the warm-up left it.
    pub const ALL: [Self; 3] = [Self::Zipf, Self::HotKey, Self::Writes];

    pub fn draw(self, ids: &Zipf, rng: &mut Rng) -> Call {
        match self {
            Self::HotKey if rng.f64() < HOT_SHARE => Call::Read { id: HOT_ID },
            Self::Writes if rng.f64() < WRITE_SHARE => {
                Call::SetPrice { id: ids.draw(rng), cents: rng.u32(100..100_000) }
            }
            _ => Call::Read { id: ids.draw(rng) },
        }
    }
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Zipf => "Zipf",
            Self::HotKey => "One key at 80%",
            Self::Writes => "Zipf, 1% writes",
        })
    }
}

/// Ids from 1, the most popular first. That puts the hot rows on few pages, to SQLite's advantage.
pub struct Zipf {
    cumulative_weights: Vec<f64>,
    total: f64,
}

impl Zipf {
    pub fn new(ids: u32) -> Self {
        let mut total = 0.0;
        let add_weight = |id: u32| {
            total += f64::from(id).powf(-ZIPF_EXPONENT);
            total
        };
        Self { cumulative_weights: (1..=ids).map(add_weight).collect(), total }
    }

    fn draw(&self, rng: &mut Rng) -> i64 {
        let point = rng.f64() * self.total;
        1 + self.cumulative_weights.partition_point(|weight| *weight < point) as i64
    }
}
