//! What the tests share: a store to build instances on, and a stand-in for a database.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use cached_runtime::{Cache, CacheBuilder, Inspection, L2State, MemoryStore};
use test_servers::Redis;
use tokio::sync::{Semaphore, watch};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep};

pub enum World {
    Memory(MemoryStore),
    Redis(Redis),
}

impl World {
    pub fn builder(&self) -> CacheBuilder {
        match self {
            Self::Memory(store) => Cache::builder().store(store.clone()).timeout(secs(10)),
            Self::Redis(redis) => patient(&redis.url()),
        }
    }

    pub async fn instance(&self) -> Cache {
        self.builder().build().await.unwrap()
    }

    pub async fn pair(&self) -> (Cache, Cache) {
        (self.instance().await, self.instance().await)
    }
}

/// For tests that are not about timeouts, which a busy machine must not set off.
pub fn patient(url: &str) -> CacheBuilder {
    Cache::builder().redis(url).timeout(secs(10))
}

pub async fn on(redis: &Redis) -> Cache {
    patient(&redis.url()).build().await.unwrap()
}

/// Runs each test once on a real Redis and once on `MemoryStore`.
macro_rules! on_both_stores {
    ($(async fn $name:ident($world:ident) $body:block)*) => {$(
        mod $name {
            use super::*;
            use $crate::world::World;

            async fn run($world: World) $body

            #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
            async fn on_redis() {
                run(World::Redis(test_servers::Redis::start())).await;
            }

            #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
            async fn on_memory() {
                run(World::Memory(cached_runtime::MemoryStore::new())).await;
            }
        }
    )*};
}

pub fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

/// Waits for something that is on its way, such as a notice.
pub async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let started = Instant::now();
    while !holds().await {
        assert!(started.elapsed() < secs(30), "timed out waiting until {what}");
        sleep(ms(2)).await;
    }
}

/// Waits until the entry is past `l2_ttl` in `cache`'s eyes, and gone from its L1.
pub async fn until_stale(cache: &Cache, key: &str) {
    eventually("it is stale", async || {
        let Inspection { l1, l2, .. } = cache.inspect(key).await;
        l1.is_none() && matches!(l2, L2State::Entry { fresh_for: Duration::ZERO, .. })
    })
    .await;
}

pub async fn timed<T>(work: impl Future<Output = T>) -> (T, Duration) {
    let started = Instant::now();
    (work.await, started.elapsed())
}

pub fn spawn_on<F: Future<Output: Send> + Send + 'static>(
    cache: &Cache,
    call: F,
) -> JoinHandle<F::Output> {
    tokio::spawn(cache.scope(call))
}

#[derive(Debug, PartialEq)]
pub enum DbError {
    Down,
    Overloaded,
}

impl From<cached_runtime::Overloaded> for DbError {
    fn from(_: cached_runtime::Overloaded) -> Self {
        Self::Overloaded
    }
}

impl std::fmt::Display for DbError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{self:?}")
    }
}

pub type Row = Result<Option<u64>, DbError>;

/// Rows of numbers. A query can be slowed, failed, or stopped after it has read its row.
#[derive(Clone, Default)]
pub struct Db(Arc<Tables>);

#[derive(Default)]
struct Tables {
    rows: Mutex<HashMap<u64, u64>>,
    queries: watch::Sender<usize>,
    running: AtomicUsize,
    most_at_once: AtomicUsize,
    latency: Mutex<Duration>,
    is_down: AtomicBool,
    next_gate: Mutex<Option<Arc<Semaphore>>>,
}

/// Holds one query back until it is dropped.
pub struct Gate(Arc<Semaphore>);

impl Drop for Gate {
    fn drop(&mut self) {
        self.0.close();
    }
}

impl cached_runtime::SingleSource for Db {}

impl Db {
    /// Rows 0 to `count - 1`, each holding ten times its id.
    pub fn with_rows(count: u64) -> Self {
        let db = Self::default();
        (0..count).for_each(|id| db.set(id, id * 10));
        db
    }

    pub fn slow(self, latency: Duration) -> Self {
        *self.0.latency.lock().unwrap() = latency;
        self
    }

    pub fn set(&self, id: u64, value: u64) {
        self.0.rows.lock().unwrap().insert(id, value);
    }

    pub fn remove(&self, id: u64) {
        self.0.rows.lock().unwrap().remove(&id);
    }

    pub fn set_down(&self, is_down: bool) {
        self.0.is_down.store(is_down, SeqCst);
    }

    pub fn hold_next_query(&self) -> Gate {
        Gate(self.0.next_gate.lock().unwrap().insert(Arc::new(Semaphore::new(0))).clone())
    }

    pub fn queries(&self) -> usize {
        *self.0.queries.borrow()
    }

    pub fn most_at_once(&self) -> usize {
        self.0.most_at_once.load(SeqCst)
    }

    /// Waits until this many queries have read their rows.
    pub async fn reached(&self, queries: usize) {
        let mut count = self.0.queries.subscribe();
        let reached = tokio::time::timeout(secs(30), count.wait_for(|count| *count >= queries));
        assert!(reached.await.is_ok(), "query {queries} never came");
    }

    pub async fn query(&self, id: u64) -> Row {
        Ok(self.query_many(&[id]).await?.remove(&id))
    }

    pub async fn query_many(&self, ids: &[u64]) -> Result<HashMap<u64, u64>, DbError> {
        let found = {
            let rows = self.0.rows.lock().unwrap();
            ids.iter().filter_map(|id| Some((*id, *rows.get(id)?))).collect()
        };
        let (gate, latency) =
            (self.0.next_gate.lock().unwrap().take(), *self.0.latency.lock().unwrap());
        self.0.most_at_once.fetch_max(self.0.running.fetch_add(1, SeqCst) + 1, SeqCst);
        self.0.queries.send_modify(|count| *count += 1);
        if let Some(gate) = gate {
            let _ = gate.acquire().await;
        }
        if !latency.is_zero() {
            sleep(latency).await;
        }
        self.0.running.fetch_sub(1, SeqCst);
        if self.0.is_down.load(SeqCst) { Err(DbError::Down) } else { Ok(found) }
    }

    /// The plainest cached function, for the tests that need no other.
    #[cached_runtime::two_level_cached(
        key = "row:<id>",
        l1_ttl = "5m",
        l2_ttl = "30m",
        null_ttl = "5m"
    )]
    pub async fn row(self, id: u64) -> Row {
        self.query(id).await
    }

    pub async fn read(&self, cache: &Cache, id: u64) -> Option<u64> {
        cache.scope(self.clone().row(id)).await.unwrap()
    }
}

/// Counts the runs of a loader.
#[derive(Default)]
pub struct Runs(AtomicUsize);

impl Runs {
    pub fn bump(&self) -> usize {
        self.0.fetch_add(1, SeqCst) + 1
    }

    pub fn get(&self) -> usize {
        self.0.load(SeqCst)
    }
}

/// Waits until the fills that `cache` makes in the background have reached L2.
pub async fn settle(cache: &Cache) {
    cache.shutdown().await.unwrap();
}
