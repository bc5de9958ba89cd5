//! A crowd on several instances misses one key at the same moment.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio::task::JoinSet;
use tokio::time::Instant;

use crate::bench::Bench;
use crate::chart::Chart;
use crate::database::{self, Pace, fresh_ids};
use crate::measure::read_all;
use crate::peers::{Shared, Workload, compare};
use crate::report::{Table, Target, figure, times};
use crate::server::Server;

const CALLERS: usize = 1_000;
const INSTANCES: usize = 4;
const LOADER: Duration = Duration::from_millis(20);

/// Yields the loads, the slowest caller's milliseconds, and that time over the loader's.
pub struct Stampede<'a>(pub &'a Server);

impl Workload<3> for Stampede<'_> {
    async fn sample<P: Shared>(&self) -> Result<[f64; 3]> {
        let mut instances = Vec::new();
        for _ in 0..INSTANCES {
            let instance = P::connect(&self.0.url()).await?;
            // Leaves out what only a first call pays, such as loading scripts.
            read_all(1, fresh_ids(2), &instance).await?;
            instances.push(instance);
        }
        let id = fresh_ids(1).start;
        let before = database::loads();
        database::set_pace(Pace::Slow(LOADER));
        let mut callers = JoinSet::new();
        for instance in instances.iter().cycle().take(CALLERS).map(Arc::clone) {
            callers.spawn(async move {
                let start = Instant::now();
                database::check(id, instance.get(&id).await?.row)?;
                anyhow::Ok(start.elapsed())
            });
        }
        let waits = callers.join_all().await;
        database::set_pace(Pace::Immediate);

        let mut slowest = Duration::ZERO;
        for wait in waits {
            slowest = slowest.max(wait?);
        }
        Ok([
            (database::loads() - before) as f64,
            slowest.as_secs_f64() * 1e3,
            slowest.div_duration_f64(database::last_slow_load()),
        ])
    }
}

pub fn run(bench: &Bench) -> Result<()> {
    let results = compare(bench, "stampede", 9, &Stampede(&bench.redis))?;
    let mut table = Table::new(
        "Stampede",
        "1,000 callers on four instances miss one key. The loader sleeps for 20 ms.",
        &[
            "Cache",
            "Loads",
            "Slowest caller, ms",
            "Over the loader's time",
            "Target: loads",
            "Target: time",
        ],
    );
    for (place, &(peer, [loads, millis, ratio])) in results.iter().enumerate() {
        let mut cells = vec![peer.name.into(), loads.to_string(), figure(millis), times(ratio)];
        if place == 0 {
            cells.push(bench.judge(loads, Target::AtMost(1.0)));
            cells.push(bench.judge(ratio, Target::AtMost(1.25)));
        }
        table.row(cells);
    }
    bench.print(&table);
    let title = "Stampede: slowest of 1,000 callers, in ms (20 ms loader; less is better)";
    let bars = results.iter().map(|(peer, of)| (peer.name, of[1])).collect();
    bench.draw("stampede", &Chart { title, bars })
}
