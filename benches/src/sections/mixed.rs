//! A service's mix of reads, pages and writes, with Redis behind the relay.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures_util::future::{poll_immediate, try_join_all};
use tokio::sync::Semaphore;
use tokio::task::{JoinSet, coop};
use tokio::time::timeout;

use crate::bench::Bench;
use crate::data::{Item, Spread};
use crate::database::{self, Pace};
use crate::measure::{load_all, micros};
use crate::peer::rows_of;
use crate::peers::ours::{PAGES, SHORT_TTL, VARIANTS};
use crate::peers::{Kind, Profile, Shared, Workload, compare};
use crate::relay;
use crate::report::{Table, Target, figure, times};
use crate::server::Server;

const INSTANCES: usize = 4;
const CALLERS: u64 = 64;
const KEYS: u32 = 20_000;
const L1_ENTRIES: u64 = 5_000;
const POOL: usize = 16;
const PATIENCE: Duration = Duration::from_secs(60);

struct Mixed<'a> {
    redis: &'a Server,
    url: String,
    warm_up: u64,
    calls: u64,
    writes_in_100: u32,
    admits: fn(Profile) -> bool,
}

/// What one sample has seen.
#[derive(Default)]
struct Counts {
    reads: AtomicU64,
    l1_hits: AtomicU64,
    stale_answers: AtomicU64,
}

/// What the callers of one sample share.
struct Service<P> {
    instances: Vec<Arc<P>>,
    /// For each row, the latest version whose invalidation has returned, on any instance.
    invalidated: Vec<AtomicU64>,
    counts: Counts,
    writes_in_100: u32,
}

impl<P: Shared> Service<P> {
    /// Only L1 can answer without waiting, whichever cache it is.
    async fn read(&self, peer: &P, id: u64) -> Result<Item> {
        self.counts.reads.fetch_add(1, SeqCst);
        let mut read = pin!(peer.get(&id));
        let Some(item) = poll_immediate(&mut read).await else { return read.await };
        self.counts.l1_hits.fetch_add(1, SeqCst);
        item
    }

    async fn call(&self, peer: &P, id: u64, random: &mut fastrand::Rng) -> Result<()> {
        let floor = |id: u64| (id, self.invalidated[id as usize].load(SeqCst));
        let (floors, items) = match random.u32(..100) {
            draw if draw < self.writes_in_100 => {
                let version = database::write_row(id);
                peer.invalidate(id).await?;
                self.invalidated[id as usize].fetch_max(version, SeqCst);
                return Ok(());
            }
            90.. => (rows_of(id / 10).map(floor).collect(), peer.page(id / 10).await?),
            _ => (vec![floor(id)], vec![self.read(peer, id).await?]),
        };
        let mut rows = floors.into_iter().zip(items);
        let is_stale = rows.any(|((id, floor), item)| database::version_in(id, item.row) < floor);
        self.counts.stale_answers.fetch_add(is_stale.into(), SeqCst);
        Ok(())
    }

    /// The microseconds of each call.
    async fn run(self: &Arc<Self>, ids: &[u32]) -> Result<Vec<f64>> {
        let (mut callers, next, ids) =
            (JoinSet::new(), Arc::new(AtomicU64::new(0)), Arc::<[u32]>::from(ids));
        for caller in 0..CALLERS {
            let (service, next, ids) = (self.clone(), next.clone(), ids.clone());
            callers.spawn(async move {
                let (peer, mut times) =
                    (&service.instances[caller as usize % INSTANCES], Vec::new());
                while let turn = next.fetch_add(1, SeqCst)
                    && let Some(id) = ids.get(turn as usize)
                {
                    let mut random = fastrand::Rng::with_seed(turn);
                    let start = Instant::now();
                    service.call(peer, (*id).into(), &mut random).await?;
                    times.push(micros(start.elapsed()));
                    coop::consume_budget().await;
                }
                anyhow::Ok(times)
            });
        }
        let times = timeout(PATIENCE, callers.join_all()).await.context("it did not finish")?;
        try_join_all(self.instances.iter().map(|peer| peer.settle())).await?;
        Ok(times.into_iter().collect::<Result<Vec<_>>>()?.concat())
    }
}

impl Workload<6> for Mixed<'_> {
    fn admits(&self, profile: Profile) -> bool {
        (self.admits)(profile)
    }

    async fn sample<P: Shared>(&self) -> Result<[f64; 6]> {
        self.redis.flush()?;
        database::set_pace(Pace::Immediate);
        let filler = P::connect(&self.url).await?;
        load_all(256, 0..KEYS.into(), &filler).await?;
        filler.close().await?;
        drop(filler);
        let connect = (0..INSTANCES).map(|_| P::with_capacity(&self.url, L1_ENTRIES));
        let service = Arc::new(Service {
            instances: try_join_all(connect).await?,
            invalidated: (0..KEYS).map(|_| 0.into()).collect(),
            counts: Counts::default(),
            writes_in_100: self.writes_in_100,
        });
        database::set_pace(Pace::Pooled(Semaphore::new(POOL).into()));
        let ids =
            Vec::from_iter(Spread::Zipf.draws(KEYS, 1).take((self.warm_up + self.calls) as usize));
        let (warm_up, timed) = ids.split_at(self.warm_up as usize);
        service.run(warm_up).await?;
        let Counts { reads, l1_hits, stale_answers } = &service.counts;
        for count in [reads, l1_hits, stale_answers] {
            count.store(0, SeqCst);
        }
        let (start, loads) = (Instant::now(), database::loads());
        let mut times = service.run(timed).await?;
        let rate = self.calls as f64 / start.elapsed().as_secs_f64() / 1e3;
        times.sort_by(f64::total_cmp);
        let [p50, p99] = [50, 99].map(|percent| times[times.len() * percent / 100]);
        Ok([
            rate,
            p50,
            p99,
            100.0 * l1_hits.load(SeqCst) as f64 / reads.load(SeqCst) as f64,
            (database::loads() - loads) as f64,
            stale_answers.load(SeqCst) as f64,
        ])
    }
}

pub fn by_writes(bench: &Bench) -> Result<()> {
    let url = relay::start(&bench.redis)?;
    let calls = bench.scaled(40_000);
    for (writes_in_100, lead) in [(0, 1.5), (1, 1.3), (5, 1.0)] {
        let work = Mixed {
            redis: &bench.redis,
            url: url.clone(),
            warm_up: calls,
            calls,
            writes_in_100,
            admits: |peer| peer.kind != Kind::Yardstick || VARIANTS[PAGES..].contains(&peer.name),
        };
        report(bench, &work, 3, lead)?;
    }
    Ok(())
}

pub fn expiring(bench: &Bench) -> Result<()> {
    let work = Mixed {
        redis: &bench.redis,
        url: relay::start(&bench.redis)?,
        warm_up: bench.scaled(40_000),
        calls: bench.scaled(1_500_000),
        writes_in_100: 1,
        admits: |peer| ["ours", "multi-tier-cache", VARIANTS[SHORT_TTL]].contains(&peer.name),
    };
    report(bench, &work, 1, 1.3)
}

/// `least_lead` is the target against the two-level peers.
fn report(bench: &Bench, work: &Mixed, rounds: usize, least_lead: f64) -> Result<()> {
    let results = compare(bench, "mixed", rounds, work);
    database::set_pace(Pace::Immediate);
    let results = results?;
    let Mixed { calls, warm_up, writes_in_100, .. } = work;
    let mut table = Table::new(
        &format!("Mixed work through the relay, {writes_in_100}% writes"),
        &format!(
            "{CALLERS} callers on {INSTANCES} instances make {calls} calls, after {warm_up} to warm up. Zipf over \
             {KEYS} rows of 1 KB, with room for {L1_ENTRIES} in each L1. One call in ten is a page of ten rows. \
             A load takes 2 ms and one of {POOL} connections. L1 hits are those of single rows. An answer is \
             stale if an invalidation of its row had returned, on any instance, before the call."
        ),
        &[
            "Cache",
            "Thousand calls a second",
            "P50 µs",
            "P99 µs",
            "L1 hits, %",
            "Loads",
            "Stale answers",
            "Our lead",
            "Target",
        ],
    );
    let (_, [ours, ..]) = results[0];
    for (place, &(peer, figures)) in results.iter().enumerate() {
        let lead = ours / figures[0];
        let mut cells = vec![peer.name.into()];
        cells.extend(figures.map(figure));
        if place > 0 {
            cells.push(times(lead));
        }
        if place > 0 && peer.kind == Kind::TwoLevel {
            cells.push(bench.judge(lead, Target::AtLeast(least_lead)));
        } else if peer.name == VARIANTS[PAGES] {
            cells.push(bench.judge(lead, Target::AtMost(1.25)));
        }
        table.row(cells);
    }
    bench.print(&table);
    Ok(())
}
