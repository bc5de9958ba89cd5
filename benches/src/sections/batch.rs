//! Reading 100 keys from L2 in one call, against one call each.

use std::collections::HashMap;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use cached_runtime::{Cache, two_level_cached};

use crate::bench::{Bench, Sampler};
use crate::data::Item;
use crate::database::{self, expect_loads, fresh_ids};
use crate::measure::{crowd, isolated};
use crate::peers::ours;
use crate::report::{Table, Target, figure, times};
use crate::server::Server;

const SIZE: u64 = 100;

#[two_level_cached(key = "batch:<id>", l1_ttl = "30m", l2_ttl = "30m", shared, cache = cache)]
async fn one(cache: &Cache, id: u64) -> Result<Option<Item>> {
    Ok(Some(database::load(&id).await))
}

#[two_level_cached(
    key = "batch:<ids>", each = ids, l1_ttl = "30m", l2_ttl = "30m", shared, cache = cache
)]
async fn many(cache: &Cache, ids: &[u64]) -> Result<HashMap<u64, Item>> {
    let mut items = HashMap::new();
    for id in ids {
        items.insert(*id, database::load(id).await);
    }
    Ok(items)
}

fn members(batch: u64) -> Vec<u64> {
    (batch * SIZE..(batch + 1) * SIZE).collect()
}

async fn together(cache: Cache, batch: u64) -> Result<()> {
    let items = many(&cache, &members(batch)).await?;
    ensure!(items.len() as u64 == SIZE, "a batch came back short");
    let check = |(id, item): (u64, Item)| database::check(id, item.row);
    items.into_iter().try_for_each(check)
}

async fn one_by_one(cache: Cache, batch: u64) -> Result<()> {
    for id in members(batch) {
        database::check(id, one(&cache, id).await?.context("no value")?.row)?;
    }
    Ok(())
}

/// Microseconds per batch for one caller, on a new instance so that L1 never helps.
fn sampler<F: Future<Output = Result<()>> + Send + 'static>(
    redis: &Server,
    batches: Range<u64>,
    read: fn(Cache, u64) -> F,
) -> Sampler<'_, 1> {
    Box::new(move || {
        isolated(async {
            let cache = ours::connect(&redis.url()).await?;
            let reads = crowd(1, batches.clone(), &cache, read);
            Ok([expect_loads(0, reads).await?])
        })
    })
}

pub fn run(bench: &Bench) -> Result<()> {
    let (redis, batches) = (&bench.redis, fresh_ids(bench.scaled(30)));
    isolated(async {
        let cache = ours::connect(&redis.url()).await?;
        crowd(1, batches.clone(), &cache, together).await?;
        Ok(cache.shutdown().await?)
    })?;
    let mut samplers =
        [sampler(redis, batches.clone(), together), sampler(redis, batches, one_by_one)];
    let micros = bench.interleave("batch", 9, &mut samplers)?.concat();
    let lead = micros[1] / micros[0];
    let mut table = Table::new(
        "Batch of 100 from L2",
        "Microseconds for 100 values of 1 KB, with one caller.",
        &["One batch call", "100 single calls", "Lead", "Target"],
    );
    let verdict = bench.judge(lead, Target::AtLeast(10.0));
    table.row([figure(micros[0]), figure(micros[1]), times(lead), verdict]);
    bench.print(&table);
    Ok(())
}
