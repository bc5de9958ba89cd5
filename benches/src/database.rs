//! The source of truth behind every loader. It is global because some peers' macros turn every
//! argument into a part of the key.

use std::hash::{BuildHasher, Hash};
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, RwLock};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use tokio::sync::{Barrier, Semaphore};

static LOADS: AtomicU64 = AtomicU64::new(0);
static VERSION: AtomicU64 = AtomicU64::new(0);
static NEXT_ID: AtomicU64 = AtomicU64::new(0);
static SLOW_LOAD_NANOS: AtomicU64 = AtomicU64::new(0);
static ROW_VERSIONS: [AtomicU64; 1 << 20] = [const { AtomicU64::new(0) }; 1 << 20];
static PACE: RwLock<Pace> = RwLock::new(Pace::Immediate);

/// What a load does between reading its row and returning it.
#[derive(Clone)]
pub enum Pace {
    Immediate,
    Slow(Duration),
    /// Takes 2 ms and one of the pool's connections, and sees [`write_row`].
    Pooled(Arc<Semaphore>),
    /// Meets the barrier twice: to say that the row is read, and to be let go.
    Gated(Arc<Barrier>),
}

pub fn set_pace(pace: Pace) {
    *PACE.write().unwrap() = pace;
}

/// Where the row of `key` is kept.
pub fn address(key: &impl Hash) -> u64 {
    foldhash::quality::FixedState::default().hash_one(key)
}

/// The number from which the current value of `key` is made.
pub fn row(key: &impl Hash) -> u64 {
    address(key) ^ VERSION.load(SeqCst)
}

pub async fn load<V: From<u64>>(key: &impl Hash) -> V {
    load_at(address(key)).await
}

pub async fn load_at<V: From<u64>>(address: u64) -> V {
    LOADS.fetch_add(1, SeqCst);
    let mut row = address ^ VERSION.load(SeqCst);
    let pace = PACE.read().unwrap().clone();
    // Boxed, so that the loader's size is not a part of what a hit is seen to cost.
    if !matches!(pace, Pace::Immediate) {
        row ^= Box::pin(linger(pace, address)).await;
    }
    V::from(row)
}

/// Gives the row's own version, if the pace has such.
async fn linger(pace: Pace, address: u64) -> u64 {
    match pace {
        Pace::Immediate => {}
        Pace::Pooled(pool) => {
            let _connection = pool.acquire().await;
            let version = row_version(address).load(SeqCst);
            tokio::time::sleep(Duration::from_millis(2)).await;
            return version;
        }
        Pace::Slow(delay) => {
            let start = Instant::now();
            tokio::time::sleep(delay).await;
            SLOW_LOAD_NANOS.store(start.elapsed().as_nanos() as u64, SeqCst);
        }
        Pace::Gated(gate) => {
            gate.wait().await;
            gate.wait().await;
        }
    }
    0
}

fn row_version(address: u64) -> &'static AtomicU64 {
    &ROW_VERSIONS[address as usize % ROW_VERSIONS.len()]
}

/// Changes one row, and gives its new version.
pub fn write_row(id: u64) -> u64 {
    row_version(address(&id)).fetch_add(1, SeqCst) + 1
}

/// The version of the row from which `answer` was made.
pub fn version_in(id: u64, answer: u64) -> u64 {
    answer ^ row(&id)
}

/// How long the last slow load really took: timers overshoot.
pub fn last_slow_load() -> Duration {
    Duration::from_nanos(SLOW_LOAD_NANOS.load(SeqCst))
}

/// Changes every row.
pub fn write() {
    VERSION.fetch_add(1, SeqCst);
}

pub fn loads() -> u64 {
    LOADS.load(SeqCst)
}

/// Ids that no cache has seen.
pub fn fresh_ids(count: u64) -> Range<u64> {
    let first = NEXT_ID.fetch_add(count, SeqCst);
    first..first + count
}

/// Runs `work`, and fails unless it made exactly `expected` loads.
pub async fn expect_loads<T>(expected: u64, work: impl Future<Output = Result<T>>) -> Result<T> {
    let before = loads();
    let output = work.await?;
    let made = loads() - before;
    ensure!(made == expected, "{made} loads, expected {expected}");
    Ok(output)
}

/// Fails unless `answer` was made from the current row of `key`.
pub fn check(key: u64, answer: u64) -> Result<()> {
    ensure!(answer == row(&key), "a wrong or stale answer for {key}");
    Ok(())
}
