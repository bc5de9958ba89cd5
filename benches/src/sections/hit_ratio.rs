//! How well L1 chooses what to keep.

use anyhow::Result;

use crate::bench::{Bench, Sampler};
use crate::data::Spread;
use crate::database;
use crate::measure::isolated;
use crate::peers::{Peer, moka::Moka, ours::L1Alone};
use crate::report::{Table, Target, figure};

const KEYS: u32 = 100_000;
const ROOM: u64 = 10_000;
/// A scan is twice the cache's size, so it flushes a plain LRU.
const SCAN: u64 = 2 * ROOM;
const CALLS_BETWEEN_SCANS: usize = 80_000;

/// Zipf draws, with scans of keys that never come again if `scans` is set.
fn trace(draws: u64, scans: bool) -> Vec<u64> {
    let mut unseen = u64::from(KEYS)..;
    let mut trace = Vec::new();
    for (n, key) in Spread::Zipf.draws(KEYS, 0).take(draws as usize).enumerate() {
        if scans && n % CALLS_BETWEEN_SCANS == CALLS_BETWEEN_SCANS - 1 {
            trace.extend(unseen.by_ref().take(SCAN as usize));
        }
        trace.push(key.into());
    }
    trace
}

/// The percentage of hits in the second half of `trace`; the first half warms the cache.
async fn replay(peer: &impl Peer<u64, u64>, trace: &[u64]) -> Result<f64> {
    let mut percentage = 0.0;
    for half in trace.chunks(trace.len().div_ceil(2)) {
        let before = database::loads();
        for id in half {
            database::check(*id, peer.get(id).await?)?;
        }
        percentage = 100.0 * (1.0 - (database::loads() - before) as f64 / half.len() as f64);
    }
    Ok(percentage)
}

/// Our L1 is bounded in bytes: this many hold `ROOM` of these entries.
async fn capacity() -> Result<u64> {
    let roomy = L1Alone::with_capacity(1 << 30).await?;
    replay(&roomy, &Vec::from_iter(0..ROOM)).await?;
    let stats = roomy.stats()?;
    Ok(stats.bytes * ROOM / stats.entries)
}

pub fn run(bench: &Bench) -> Result<()> {
    let mut table = Table::new(
        "L1 hit ratio",
        "Percent of calls, Zipf over 100,000 keys with room for 10,000. Scans add 20,000 new keys \
         after every 80,000 calls. Entries are counted at the end.",
        &["Calls", "ours", "Entries", "moka", "Entries", "Points behind", "Target"],
    );
    let bytes = isolated(capacity())?;
    for (name, scans) in [("Zipf", false), ("Zipf with scans", true)] {
        let trace = trace(bench.scaled(1_000_000), scans);
        let ours = async || {
            let cache = L1Alone::with_capacity(bytes).await?;
            Ok([replay(&cache, &trace).await?, cache.stats()?.entries as f64])
        };
        let moka = async || {
            let cache = Moka::with_capacity(ROOM);
            Ok([replay(&cache, &trace).await?, cache.entries().await as f64])
        };
        let mut samplers: [Sampler<2>; 2] =
            [Box::new(|| isolated(ours())), Box::new(|| isolated(moka()))];
        let results = bench.interleave(name, 1, &mut samplers)?;
        let behind = results[1][0] - results[0][0];
        let figures = results.concat().into_iter().chain([behind]).map(figure);
        let verdict = bench.judge(behind, Target::AtMost(2.0));
        table.row([name.into()].into_iter().chain(figures).chain([verdict]));
    }
    bench.print(&table);
    Ok(())
}
