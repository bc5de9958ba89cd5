//! One caller's miss, with Redis behind the relay.

use anyhow::Result;

use crate::bench::Bench;
use crate::database::{expect_loads, fresh_ids};
use crate::measure::load_all;
use crate::peers::{Shared, Workload, compare};
use crate::relay;
use crate::report::{Table, Target, figure, times};

struct Misses {
    url: String,
    count: u64,
}

impl Workload<1> for Misses {
    async fn sample<P: Shared>(&self) -> Result<[f64; 1]> {
        let peer = P::connect(&self.url).await?;
        Ok([expect_loads(self.count, load_all(1, fresh_ids(self.count), &peer)).await?])
    }
}

pub fn one_miss(bench: &Bench) -> Result<()> {
    let work = Misses { url: relay::start(&bench.redis)?, count: bench.scaled(100) };
    let results = compare(bench, "miss", 3, &work)?;
    let mut table = Table::new(
        "Miss through the relay, one caller",
        "Microseconds per call, with 1 KB values and a loader that returns at once.",
        &["Cache", "Time", "Our lead", "Target"],
    );
    for (place, &(peer, [micros])) in results.iter().enumerate() {
        let lead = micros / results[0].1[0];
        let verdict = (place > 0).then(|| [times(lead), bench.judge(lead, Target::AtLeast(1.8))]);
        table.row(
            [peer.name.into(), figure(micros)].into_iter().chain(verdict.into_iter().flatten()),
        );
    }
    bench.print(&table);
    Ok(())
}
