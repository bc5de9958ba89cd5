//! Several instances on one `MemoryStore`, under seeded reads, writes, cancellations, delays,
//! evictions, broken connections and a writer that dies. Every answer is checked against the database's history.
//!
//! `SEED=7 cargo test simulation` runs one seed.

use std::collections::HashMap;
use std::future::pending;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, OptionFuture, join_all};
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use super::rows::{Kind, ROWS, Rows, Version};
use super::tapped::{Step, Tap, Tapped};
use crate::l2::{Backend, Op, PROBE};
use crate::{Cache, MemoryStore, Mode};

const SEEDS: u64 = 2_000;
const INSTANCES: usize = 2;
const CLIENTS: usize = 6;
const ACTIONS: usize = 10;
const TIMEOUT: Duration = Duration::from_millis(40);

/// For each row, the oldest version that may still be seen.
type Floor = [u64; ROWS];

fn raise(floor: &mut Floor, to: Floor) {
    floor.iter_mut().zip(to).for_each(|(floor, to)| *floor = to.max(*floor));
}

#[derive(Default)]
struct History {
    /// P4: raised by an instance's own invalidation as it returns. P3: and by a notice.
    /// The last is for an observer without L1, and rises when a delete has reached the store.
    floors: [Floor; INSTANCES + 1],
    /// The writes that each instance has submitted an invalidation for.
    submitted: [Floor; INSTANCES + 1],
    /// What its latest scan, and each notice on its way, stands for.
    scanned: [Floor; INSTANCES + 1],
    notices: HashMap<usize, (Bytes, Floor)>,
}

struct Network {
    instance: usize,
    history: Arc<Mutex<History>>,
}

fn pause() -> BoxFuture<'static, ()> {
    let millis = match fastrand::u8(..100) {
        0..40 => return Box::pin(async {}),
        40..93 => fastrand::u64(1..4),
        93..99 => fastrand::u64(4..25),
        _ => fastrand::u64(25..80),
    };
    Box::pin(sleep(Duration::from_millis(millis)))
}

impl Tap for Network {
    fn before(&self, step: &Step) -> BoxFuture<'static, ()> {
        let history = &mut *self.history.lock();
        let submitted = history.submitted[self.instance];
        match step {
            Step::Scan { suffix } if suffix.is_empty() => {
                history.scanned[self.instance] = submitted
            }
            Step::Delete { keys, notice: Some(notice) } => {
                let (_, _, prefixes): (u128, Vec<String>, Vec<String>) =
                    rmp_serde::from_slice(notice).unwrap();
                let covered = |row: usize| match format!("row:{row}") {
                    name if keys.iter().any(|key| **key == name) => submitted[row],
                    name if prefixes.contains(&name) => history.scanned[self.instance][row],
                    _ => 0,
                };
                // By address, since two notices may have the same bytes.
                history
                    .notices
                    .insert(notice.as_ptr().addr(), (notice.clone(), std::array::from_fn(covered)));
            }
            _ => {}
        }
        pause()
    }

    fn after(&self, step: &Step) -> BoxFuture<'static, ()> {
        let history = &mut *self.history.lock();
        let heard = match step {
            Step::Delete { notice: Some(notice), .. } => Some((INSTANCES, notice)),
            Step::Notice(notice) => Some((self.instance, notice)),
            _ => None,
        };
        if let Some((instance, notice)) = heard {
            let covered = history.notices.get(&notice.as_ptr().addr()).map(|known| known.1);
            raise(&mut history.floors[instance], covered.unwrap_or_default());
        }
        pause()
    }
}

/// Once it is dead, nothing that it sends arrives.
#[derive(Default)]
struct Mortal {
    is_dead: AtomicBool,
}

impl Tap for Mortal {
    fn before(&self, _: &Step) -> BoxFuture<'static, ()> {
        if self.is_dead.load(Relaxed) { Box::pin(pending()) } else { Box::pin(async {}) }
    }

    fn after(&self, _: &Step) -> BoxFuture<'static, ()> {
        pause()
    }
}

struct World {
    store: MemoryStore,
    rows: Arc<Rows>,
    history: Arc<Mutex<History>>,
    instances: Vec<(Cache, Tapped)>,
    /// A few kinds and rows for each seed, so that calls meet.
    kinds: [Kind; 2],
    row_count: usize,
}

impl World {
    async fn new() -> Self {
        let (store, history) = (MemoryStore::new(), Arc::<Mutex<History>>::default());
        let rows = Rows::new(Box::new(|| {
            Box::pin(async {
                pause().await;
                pause().await;
                fastrand::u8(..10) > 0
            })
        }));
        let mut instances = Vec::new();
        for instance in 0..=INSTANCES {
            let network = Tapped::new(
                Arc::new(store.clone()),
                Arc::new(Network { instance, history: history.clone() }),
            );
            let capacity = if fastrand::u8(..4) == 0 { 2_000 } else { 1 << 20 };
            instances.push((
                network.build(Cache::builder().timeout(TIMEOUT).l1_capacity(capacity)).await,
                network,
            ));
        }
        instances[INSTANCES].0.set_mode(Mode::L2Only);
        let kinds = [(); 2].map(|()| Kind::ALL[fastrand::usize(..Kind::ALL.len())]);
        Self { store, rows, history, instances, kinds, row_count: fastrand::usize(1..=ROWS) }
    }

    async fn read(&self, instance: usize, kind: Kind, row: usize) -> Result<(), String> {
        let floor = self.history.lock().floors[instance];
        let found =
            self.rows.read(&self.instances[instance].0, kind, row).await.unwrap_or_default();
        match found.iter().find(|(row, version)| version.0 < floor[**row]) {
            Some((row, Version(version))) => Err(format!(
                "instance {instance}, {kind:?}: row {row} is at {version}, not {}",
                floor[*row]
            )),
            None => Ok(()),
        }
    }

    async fn write(&self, instance: usize, row: usize) {
        let (cache, version) = (&self.instances[instance].0, self.rows.write(row));
        pause().await;
        let mut written = Floor::default();
        written[row] = version;
        raise(&mut self.history.lock().submitted[instance], written);
        match fastrand::u8(..5) {
            0 => cache.invalidate_prefix(format!("row:{row}")).await,
            _ => cache.invalidate(format!("row:{row}")).await,
        };
        raise(&mut self.history.lock().floors[instance], written);
    }

    /// Gives the version that it has committed, if it has lived that long.
    async fn dying_writer(&self) -> Floor {
        #[crate::cache_evict(key = "row:0", again_after = "off", crate = crate)]
        async fn write(rows: &Rows, written: &mut Option<u64>, waits_for_a_lock: bool) {
            *written = Some(0);
            if waits_for_a_lock {
                pending::<()>().await;
            }
            *written = Some(rows.write(0));
            pause().await;
        }
        let (network, mut written, is_late) = (Arc::<Mortal>::default(), None, fastrand::bool());
        let tapped = Tapped::new(Arc::new(self.store.clone()), network.clone());
        let cache = tapped.build(Cache::builder().timeout(Duration::from_secs(1))).await;
        sleep(Duration::from_millis(fastrand::u64(..150))).await;
        let life = Duration::from_millis(fastrand::u64(..8));
        let dying = async {
            sleep(life).await;
            network.is_dead.store(true, Relaxed);
        };
        tokio::select! {
            biased;
            () = dying => {}
            () = cache.scope(write(&self.rows, &mut written, is_late)).then(|()| pending()) => {}
        }
        if is_late && written.is_some() {
            sleep(Duration::from_millis(fastrand::u64(..6_000))).await;
            // The last entries before the commit are the ones that could stay.
            for kind in self.kinds {
                let _ = self.read(0, kind, 0).await;
            }
            written = Some(self.rows.write(0));
        }
        std::array::from_fn(|row| written.filter(|_| row == 0).unwrap_or(0))
    }

    /// As Redis does when it is full: any key may go, with no notice.
    async fn evict(&self) {
        let session = self.store.connect("", Arc::new(|_| ())).await.unwrap();
        let (mut keys, _) = session.scan(0, "", "", 0).await.unwrap();
        keys.retain(|key| !key.starts_with(PROBE));
        session.run(fastrand::choice(keys).map(Op::Delete).as_slice()).await;
    }

    async fn client(&self, instance: usize) -> Result<(), String> {
        for _ in 0..ACTIONS {
            let (kind, row) = (self.kinds[fastrand::usize(..2)], fastrand::usize(..self.row_count));
            let patience = Duration::from_millis(fastrand::u64(..10));
            match if instance == INSTANCES { 0 } else { fastrand::u8(..100) } {
                0..62 => self.read(instance, kind, row).await?,
                62..72 => {
                    timeout(patience, self.read(instance, kind, row)).await.unwrap_or(Ok(()))?
                }
                72..92 => self.write(instance, row).await,
                92..95 => _ = timeout(patience, self.write(instance, row)).await,
                95..99 => self.evict().await,
                _ => self.instances[instance].1.disconnect(),
            }
            pause().await;
        }
        Ok(())
    }
}

async fn simulate() -> Result<(), String> {
    let world = World::new().await;
    let clients = (0..CLIENTS)
        .map(|n| n % INSTANCES)
        .chain([INSTANCES])
        .map(|instance| world.client(instance));
    let dying = OptionFuture::from((fastrand::u8(..4) == 0).then(|| world.dying_writer()));
    let (results, orphaned) =
        timeout(Duration::from_secs(600), async { tokio::join!(join_all(clients), dying) })
            .await
            .map_err(|_| "a call never ended")?;
    results.into_iter().collect::<Result<(), String>>()?;

    // Once all is quiet, no invalidation may have been lost.
    for (cache, _) in &world.instances {
        cache.shutdown().await.map_err(|left| left.to_string())?;
    }
    sleep(Duration::from_secs(if orphaned.is_some() { 5 } else { 1 })).await;
    {
        let history = &mut *world.history.lock();
        for submitted in history.submitted.into_iter().chain(orphaned) {
            history.floors.iter_mut().for_each(|floor| raise(floor, submitted));
        }
    }
    for (instance, row) in
        (0..=INSTANCES).flat_map(|instance| (0..world.row_count).map(move |row| (instance, row)))
    {
        for kind in world.kinds {
            world.read(instance, kind, row).await?;
        }
    }
    Ok(())
}

fn run(seed: u64) {
    fastrand::seed(seed);
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    if let Err(violation) = runtime.unwrap().block_on(simulate()) {
        panic!("SEED={seed}: {violation}");
    }
}

/// `SEEDS=100000` runs more.
#[test]
fn no_answer_is_older_than_promised() {
    let number = |name| std::env::var(name).ok().map(|text| text.parse().expect("a number"));
    let seeds = number("SEED").map_or(0..number("SEEDS").unwrap_or(SEEDS), |seed| seed..seed + 1);
    std::thread::scope(|threads| {
        for half in 0..2 {
            let seeds = seeds.clone().filter(move |seed| seed % 2 == half);
            threads.spawn(|| seeds.for_each(run));
        }
    });
}
