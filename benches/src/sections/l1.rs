//! L1 hits.

use std::any::type_name_of_val;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use uuid::Uuid;

use crate::bench::{Bench, Sampler};
use crate::chart::Chart;
use crate::data::{Item, Key, Spread, Value};
use crate::database;
use crate::measure::{crowd, hammer, lasting};
use crate::peers::floors::{BareClone, BarePapaya};
use crate::peers::{Peer, Shared, cached, ours};
use crate::peers::{amalgam::Amalgam, cached::InMemory, cachekit::Kit, moka::Moka};
use crate::peers::{multi_tier::MultiTier, ours::Installed};
use crate::report::{Table, Target, figure, times};
use crate::server::Server;

pub const KEYS: u32 = 10_000;
const ROUNDS: usize = 9;
const ATTEMPTS: usize = 10;
const SAMPLE: Duration = Duration::from_millis(16);
/// In the order of `everyone`.
const NAMES: [&str; 7] = [
    "ours",
    "cached",
    "moka",
    "amalgam-cache",
    "multi-tier-cache",
    "cachekit-rs",
    "papaya (floor)",
];

/// A cache that holds every key, ready to be timed with any order of calls.
pub type Filled = Box<dyn Fn(&Server, &[Vec<u32>]) -> Result<f64> + Sync>;

/// Reads every key through `peer`, checking each answer.
pub fn fill<K: Key, V: Value>(peer: Arc<impl Peer<K, V>>) -> Result<Filled> {
    let read = |peer: Arc<_>, n| async move {
        let key = K::nth(n);
        let answer: V = Peer::get(&*peer, &key).await?;
        ensure!(answer == V::from(database::row(&key)), "a wrong answer");
        Ok(())
    };
    lasting(crowd(64, 0..KEYS.into(), &peer, read))?;
    let (keys, name) = (keys::<K>(), type_name_of_val(&*peer));
    Ok(Box::new(move |redis, orders| {
        // An instance's upkeep reads Redis now and then, which cannot be told from a miss.
        for _ in 0..ATTEMPTS {
            let before = (database::loads(), redis.keys_read()?);
            let nanos = hammer(&*peer, &keys, orders, SAMPLE)?;
            if (database::loads(), redis.keys_read()?) == before {
                return Ok(nanos);
            }
        }
        bail!("{name} keeps missing L1")
    }))
}

fn keys<K: Key>() -> Vec<K> {
    (0..KEYS.into()).map(K::nth).collect()
}

/// Each cache's nanoseconds per hit.
pub fn time_hits(
    bench: &Bench,
    caches: &[Filled],
    spread: Spread,
    threads: u64,
) -> Result<Vec<f64>> {
    let order = |thread| spread.draws(KEYS, thread).take(1 << 16).collect();
    let orders = Vec::from_iter((0..threads).map(order));
    let (redis, orders) = (&bench.redis, &orders);
    let mut samplers = Vec::from_iter(
        caches.iter().map(|cache| -> Sampler<1> { Box::new(move || Ok([cache(redis, orders)?])) }),
    );
    Ok(bench.interleave(spread.name(), ROUNDS, &mut samplers)?.concat())
}

fn everyone<K: Key, V: Value>(bench: &Bench) -> Result<Vec<Filled>>
where
    Installed: Peer<K, V>,
    InMemory: Peer<K, V>,
    Kit: Peer<K, V>,
{
    bench.begin("filling", 0);
    bench.redis.flush()?;
    let url = bench.redis.url();
    Ok(vec![
        fill::<K, V>(lasting(Installed::empty(&url))?)?,
        fill::<K, V>(Arc::new(InMemory))?,
        fill::<K, V>(Arc::new(Moka::roomy()))?,
        fill::<K, V>(lasting(Amalgam::in_memory())?)?,
        fill::<K, V>(lasting(MultiTier::connect(&url))?)?,
        fill::<K, V>(lasting(Kit::connect(&url))?)?,
        fill::<K, V>(Arc::new(BarePapaya::holding(&keys())))?,
    ])
}

pub fn cells(bench: &Bench) -> Result<()> {
    let mut table = Table::new(
        "L1 hit",
        "Nanoseconds per call on each thread, over 10,000 keys. Each row is the range over one hot key, Zipf and uniform calls. The lead is over the fastest peer.",
        &["Key", "Value", "Threads", "ours", "Fastest peer", "Lead", "Target"],
    );
    rows::<u64, u64>(bench, &mut table, "u64")?;
    rows::<u64, Arc<u64>>(bench, &mut table, "Arc")?;
    rows::<String, u64>(bench, &mut table, "u64")?;
    rows::<String, Arc<u64>>(bench, &mut table, "Arc")?;
    rows::<Uuid, u64>(bench, &mut table, "u64")?;
    rows::<Uuid, Arc<u64>>(bench, &mut table, "Arc")?;
    rows::<(u32, u64), u64>(bench, &mut table, "u64")?;
    rows::<(u32, u64), Arc<u64>>(bench, &mut table, "Arc")?;
    bench.print(&table);
    Ok(())
}

fn rows<K: Key, V: Value>(bench: &Bench, table: &mut Table, value: &str) -> Result<()>
where
    Installed: Peer<K, V>,
    InMemory: Peer<K, V>,
    Kit: Peer<K, V>,
{
    let caches = everyone::<K, V>(bench)?;
    for threads in [1, 2] {
        let mut results = Vec::new();
        for spread in Spread::ALL {
            let nanos = time_hits(bench, &caches, spread, threads)?;
            let peers = &nanos[1..nanos.len() - 1];
            let fastest = peers.iter().copied().fold(f64::MAX, f64::min);
            results.push([nanos[0], fastest, fastest / nanos[0]]);

            if (K::NAME, value, threads) == (u64::NAME, "u64", 2) && spread == Spread::Zipf {
                let title = "L1 hit: ns per call (integer key, Zipf, two threads; less is better)";
                let bars = NAMES.into_iter().zip(nanos).collect();
                bench.draw("l1-hit", &Chart { title, bars })?;
            }
        }
        let ranges = [0, 1, 2].map(|column| {
            let figures = results.iter().map(|row| row[column]);
            [figures.clone().fold(f64::MAX, f64::min), figures.fold(0.0, f64::max)]
        });
        let cells = [K::NAME, value, &threads.to_string()].map(String::from).into_iter();
        let spans = ranges.map(|range| range.map(figure).join(" to "));
        let is_simplest = (K::NAME, value, threads) == (u64::NAME, "u64", 1);
        let target = Target::AtLeast(if is_simplest { 2.5 } else { 2.0 });
        table.row(cells.chain(spans).chain([bench.judge(ranges[2][0], target)]));
    }
    Ok(())
}

/// Hits while entries expire and are read again, so the time includes all of L1's upkeep.
pub fn expiring(bench: &Bench) -> Result<()> {
    let time = Duration::from_millis(bench.scaled(12_000));
    let mut table = Table::new(
        "L1 hit with a TTL of 5 s",
        &format!(
            "Nanoseconds per call on one thread for {time:?}, with Zipf calls over 10,000 integer \
             keys. It includes reading each expired key again."
        ),
        &["Cache", "Expired keys come from", "Time"],
    );
    lasting(Installed::empty(&bench.redis.url()))?;
    let keys = keys::<u64>();
    let orders = [Vec::from_iter(Spread::Zipf.draws(KEYS, 0).take(1 << 16))];
    for (name, source, nanos) in [
        ("ours", "the loader", hammer(&ours::Expiring::<false>, &keys, &orders, time)?),
        ("cached", "the loader", hammer(&cached::Expiring, &keys, &orders, time)?),
        ("ours", "Redis", hammer(&ours::Expiring::<true>, &keys, &orders, time)?),
    ] {
        table.row([name.into(), source.into(), figure(nanos)]);
    }
    bench.print(&table);
    Ok(())
}

pub fn large_struct(bench: &Bench) -> Result<()> {
    let mut table = Table::new(
        "L1 hit of a 1 KB struct",
        "Nanoseconds per call on one thread, over 10,000 keys. The struct has eight allocations.",
        &[&["Spread"], &NAMES[..], &["bare clone", "Ours / clone", "Target"]].concat(),
    );
    let mut caches = everyone::<u64, Item>(bench)?;
    let items = keys::<u64>().into_iter().map(|id| database::row(&id).into());
    caches.push(fill(Arc::new(BareClone(items.collect())))?);
    for spread in Spread::ALL {
        let nanos = time_hits(bench, &caches, spread, 1)?;
        let ratio = nanos[0] / nanos[NAMES.len()];
        let figures = nanos.into_iter().map(figure);
        let verdict = [times(ratio), bench.judge(ratio, Target::AtMost(1.25))];
        table.row([spread.name().into()].into_iter().chain(figures).chain(verdict));
    }
    bench.print(&table);
    Ok(())
}
