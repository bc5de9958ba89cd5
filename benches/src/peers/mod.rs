//! One adaptor for each cache, and the means to put all of them through the same work.

pub mod amalgam;
pub mod cached;
pub mod cachekit;
pub mod floors;
pub mod moka;
pub mod multi_tier;
pub mod ours;

use std::time::Duration;

use anyhow::{Context, Result};

use crate::bench::{Bench, Sampler};
use crate::data::Item;
use crate::measure::isolated;
pub use crate::peer::{CAPACITY, Kind, Peer, Profile, Shared};

/// Longer than any section, so that nothing expires or refreshes.
const TTL: Duration = Duration::from_secs(1_800);

/// Work for any cache on Redis, which yields `N` figures.
pub trait Workload<const N: usize>: Sync {
    fn admits(&self, profile: Profile) -> bool {
        profile.kind != Kind::Yardstick
    }

    /// Runs once for each peer, before the first round.
    async fn prepare<P: Shared>(&self) -> Result<()> {
        Ok(())
    }

    async fn sample<P: Shared>(&self) -> Result<[f64; N]>;
}

/// Everyone whom `work` admits, ours first.
pub fn enter_all<'a, const N: usize>(
    bench: &Bench,
    work: &'a impl Workload<N>,
) -> Result<(Vec<Profile>, Vec<Sampler<'a, N>>)> {
    let entries = [
        enter::<ours::Instance, N>(bench, work)?,
        enter::<cached::OnRedis<false>, N>(bench, work)?,
        enter::<cached::OnRedis<true>, N>(bench, work)?,
        enter::<multi_tier::MultiTier, N>(bench, work)?,
        enter::<amalgam::Amalgam<Item>, N>(bench, work)?,
        enter::<cachekit::Kit, N>(bench, work)?,
        enter::<ours::Varied<{ ours::FULL_L1 }>, N>(bench, work)?,
        enter::<ours::Varied<{ ours::NO_L1 }>, N>(bench, work)?,
        enter::<ours::Varied<{ ours::SHORT_TTL }>, N>(bench, work)?,
        enter::<ours::Varied<{ ours::PAGES }>, N>(bench, work)?,
        enter::<ours::Varied<{ ours::LOCAL_PAGES }>, N>(bench, work)?,
        enter::<ours::Varied<{ ours::QUERY }>, N>(bench, work)?,
        enter::<ours::Varied<{ ours::QUERY_PAGES }>, N>(bench, work)?,
        enter::<ours::Varied<{ ours::VERIFYING }>, N>(bench, work)?,
        enter::<floors::BareRedis, N>(bench, work)?,
    ];
    Ok(entries.into_iter().flatten().unzip())
}

fn enter<'a, P: Shared, const N: usize>(
    bench: &Bench,
    work: &'a impl Workload<N>,
) -> Result<Option<(Profile, Sampler<'a, N>)>> {
    let (name, chosen) = (P::PROFILE.name, &bench.options.peer);
    let is_chosen =
        name == "ours" || chosen.is_empty() || chosen.iter().any(|text| name.contains(text));
    if !is_chosen || !work.admits(P::PROFILE) {
        return Ok(None);
    }
    // A peer's failure is a result. One of ours ends the run.
    let or_failed = |result: Result<[f64; N]>| match result.context(P::PROFILE.name) {
        Err(error) if !P::PROFILE.name.starts_with("ours") => {
            eprintln!("{error:#}");
            Ok([f64::NAN; N])
        }
        result => result,
    };
    or_failed(isolated(work.prepare::<P>()).map(|()| [0.0; N]))?;
    let sampler = move || or_failed(isolated(work.sample::<P>()));
    Ok(Some((P::PROFILE, Box::new(sampler))))
}

/// The medians of everyone whom `work` admits, ours first.
pub fn compare<const N: usize>(
    bench: &Bench,
    what: &str,
    rounds: usize,
    work: &impl Workload<N>,
) -> Result<Vec<(Profile, [f64; N])>> {
    bench.begin(what, 0);
    let (profiles, mut samplers) = enter_all(bench, work)?;
    let medians = bench.interleave(what, rounds, &mut samplers)?;
    Ok(profiles.into_iter().zip(medians).collect())
}
