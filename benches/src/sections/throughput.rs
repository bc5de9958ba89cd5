//! Calls that go to Redis: L2 hits, cold misses and invalidations, with 1 KB values.

use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use tokio::task::yield_now;
use tokio::time::sleep;

use crate::bench::Bench;
use crate::chart::Chart;
use crate::database::{self, expect_loads, fresh_ids};
use crate::measure::{CALLERS, crowd, load_all, metered, micros, read_all};
use crate::peers::ours::{Instance, SHORT_TTL, VARIANTS};
use crate::peers::{Kind, Profile, Shared, Workload, compare};
use crate::report::{Table, Target, figure, times};
use crate::server::Server;

const ROUNDS: usize = 5;

/// One instance has filled Redis. A new one reads each key once, so its L1 never helps, and it
/// pays for keeping each value there.
struct L2Hits<'a> {
    redis: &'a Server,
    callers: usize,
    ids: Range<u64>,
}

impl Workload<3> for L2Hits<'_> {
    fn admits(&self, profile: Profile) -> bool {
        !VARIANTS[SHORT_TTL..].contains(&profile.name)
    }

    async fn prepare<P: Shared>(&self) -> Result<()> {
        let writer = P::connect(&self.redis.url()).await?;
        read_all(CALLERS, self.ids.clone(), &writer).await?;
        writer.close().await
    }

    async fn sample<P: Shared>(&self) -> Result<[f64; 3]> {
        let reader = P::connect(&self.redis.url()).await?;
        let before = self.redis.keys_read()?;
        let calls = self.ids.end - self.ids.start;
        let reads = expect_loads(0, read_all(self.callers, self.ids.clone(), &reader));
        let micros = metered(self.redis, calls, reads).await?;
        let read = self.redis.keys_read()? - before;
        ensure!(read >= calls, "only {read} of {calls} calls read Redis");
        reader.close().await?;
        Ok(micros)
    }
}

/// Keys that nobody has seen, with a loader that returns at once.
struct ColdMisses<'a> {
    redis: &'a Server,
    count: u64,
}

impl Workload<3> for ColdMisses<'_> {
    async fn sample<P: Shared>(&self) -> Result<[f64; 3]> {
        self.redis.flush()?;
        let peer = P::connect(&self.redis.url()).await?;
        let reads = load_all(CALLERS, fresh_ids(self.count), &peer);
        let micros = metered(self.redis, self.count, expect_loads(self.count, reads)).await?;
        let stored: u64 = self.redis.run("DBSIZE")?;
        ensure!(stored >= self.count, "only {stored} values reached Redis");
        Ok(micros)
    }
}

/// One instance invalidates keys that are in Redis and in another instance's L1. The time runs
/// until the other has dropped them, since a peer may broadcast after its call has returned.
struct Invalidations<'a> {
    redis: &'a Server,
    count: u64,
}

impl Workload<3> for Invalidations<'_> {
    fn admits(&self, profile: Profile) -> bool {
        profile.broadcasts && profile.kind != Kind::Yardstick
    }

    async fn sample<P: Shared>(&self) -> Result<[f64; 3]> {
        self.redis.flush()?;
        let url = self.redis.url();
        let (holder, writer) = (P::connect(&url).await?, P::connect(&url).await?);
        let ids = fresh_ids(self.count);
        // Twice, because client-side caching keeps what it reads and not what it writes.
        read_all(CALLERS, ids.clone(), &holder).await?;
        read_all(CALLERS, ids.clone(), &holder).await?;
        database::write();

        let dropping = async {
            let start = Instant::now();
            crowd(CALLERS, ids.clone(), &writer, |writer, id| async move {
                writer.invalidate(id).await
            })
            .await?;
            let last = ids.end - 1;
            while database::check(last, holder.get(&last).await?.row).is_err() {
                ensure!(start.elapsed() < Duration::from_secs(10), "no notice came");
                yield_now().await;
            }
            Ok(micros(start.elapsed()) / self.count as f64)
        };
        let micros = metered(self.redis, self.count, dropping).await?;

        // The last key stood for all of them, so check a share of the others. A peer that has lost
        // notices keeps its figure; ours promises better.
        sleep(Duration::from_millis(200)).await;
        let others = read_all(CALLERS, ids.start..ids.start + self.count / 10, &holder).await;
        match others {
            Err(error) if P::PROFILE.name == Instance::PROFILE.name => return Err(error),
            Err(error) => eprintln!("{}, 200 ms after invalidating: {error}", P::PROFILE.name),
            Ok(_) => {}
        }
        Ok(micros)
    }
}

pub fn l2_hits(bench: &Bench) -> Result<()> {
    let work =
        L2Hits { redis: &bench.redis, callers: CALLERS, ids: fresh_ids(bench.scaled(20_000)) };
    let target = |peer: Profile| match peer.kind {
        Kind::TwoLevel => Some(2.0),
        Kind::RedisOnly => Some(1.3),
        Kind::Yardstick => None,
    };
    rates(bench, "L2 hit", "l2-hit", &work, target)
}

pub fn cold_misses(bench: &Bench) -> Result<()> {
    let work = ColdMisses { redis: &bench.redis, count: bench.scaled(10_000) };
    let target = |peer: Profile| match peer.kind {
        Kind::TwoLevel if peer.locks => Some(2.0),
        Kind::TwoLevel => Some(1.0),
        _ => Some(0.75),
    };
    rates(bench, "Cold miss", "cold-miss", &work, target)
}

pub fn invalidations(bench: &Bench) -> Result<()> {
    let work = Invalidations { redis: &bench.redis, count: bench.scaled(10_000) };
    rates(bench, "Invalidation", "invalidation", &work, |_| Some(1.0))
}

/// Reports calls a second, and our lead over each peer against the lead that `target` asks for.
fn rates(
    bench: &Bench,
    what: &str,
    chart: &str,
    work: &impl Workload<3>,
    target: impl Fn(Profile) -> Option<f64>,
) -> Result<()> {
    let results = compare(bench, what, ROUNDS, work)?;
    let mut table = Table::new(
        &format!("{what}, {CALLERS} callers"),
        "Thousands of calls a second, with 1 KB values, and the processor time of one call.",
        &["Cache", "Rate", "Client µs", "Redis µs", "Our lead", "Target"],
    );
    let (_, [ours, ..]) = results[0];
    for (place, &(peer, [micros, client, redis])) in results.iter().enumerate() {
        let mut cells = vec![peer.name.into(), figure(1e3 / micros), figure(client), figure(redis)];
        if place > 0 {
            let lead = micros / ours;
            cells.push(times(lead));
            cells.extend(target(peer).map(|least| bench.judge(lead, Target::AtLeast(least))));
        }
        table.row(cells);
    }
    bench.print(&table);
    let title = &format!("{what}: thousands of calls a second ({CALLERS} callers; more is better)");
    let bar = |&(peer, [micros, ..]): &(Profile, [f64; 3])| (peer.name, 1e3 / micros);
    let bars = results.iter().map(bar).filter(|bar| !bar.1.is_nan()).collect();
    bench.draw(chart, &Chart { title, bars })
}

pub fn l2_hits_alone(bench: &Bench) -> Result<()> {
    let work = L2Hits { redis: &bench.redis, callers: 1, ids: fresh_ids(bench.scaled(1_000)) };
    // Many short rounds: a round trip's time depends on where the scheduler has put the threads.
    let results = compare(bench, "L2 hit", 3 * ROUNDS, &work)?;
    let mut table = Table::new(
        "L2 hit, one caller",
        "Microseconds per call, with 1 KB values.",
        &["Cache", "Time", "Over the bare GET", "Target"],
    );
    let (_, [floor, ..]) = results[results.len() - 1];
    for (place, &(peer, [micros, ..])) in results.iter().enumerate() {
        let ratio = micros / floor;
        let verdict = (place == 0).then(|| bench.judge(ratio, Target::AtMost(1.15)));
        let cells = [peer.name.into(), figure(micros), times(ratio)];
        table.row(cells.into_iter().chain(verdict));
    }
    bench.print(&table);
    Ok(())
}
