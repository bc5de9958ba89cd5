//! Resident memory. Each probe runs in a child process, whose heap no other section has grown.

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use cached_runtime::{Cache, key, two_level_cached};
use clap::ValueEnum;

use crate::bench::Bench;
use crate::data::{Item, prose};
use crate::database::{self, check, fresh_ids};
use crate::measure::{CALLERS, crowd, isolated};
use crate::options::{Options, name_of};
use crate::peers::ours::local;
use crate::report::{Table, Target, figure, times};
use crate::server::Server;

/// The default `l1_capacity`.
const CAPACITY_MIB: u64 = 64;
const LARGE: usize = 100_000;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Probe {
    Small,
    Medium,
    Large,
    Outage,
}

impl Probe {
    fn describe(self) -> &'static str {
        match self {
            Self::Small => "8-byte values, L1 alone",
            Self::Medium => "1 KB values, with Redis",
            Self::Large => "100 KB values, L1 alone",
            Self::Outage => "1 KB values and invalidations, Redis frozen",
        }
    }
}

#[two_level_cached(key = "medium:<id>", l1_ttl = "30m", l2_ttl = "30m", cache = cache)]
async fn medium(cache: &Cache, id: u64) -> Item {
    database::load(&id).await
}

#[two_level_cached(key = "large:<id>", l1_ttl = "30m", l2_ttl = "off", cache = cache)]
async fn large(cache: &Cache, id: u64) -> String {
    prose(database::load(&id).await, LARGE)
}

async fn call(probe: Probe, cache: Cache, id: u64) -> Result<()> {
    match probe {
        Probe::Small => check(id, local(&cache, id).await)?,
        Probe::Large => ensure!(large(&cache, id).await.len() == LARGE, "a wrong answer"),
        Probe::Medium | Probe::Outage => check(id, medium(&cache, id).await.row)?,
    }
    if probe == Probe::Outage && id.is_multiple_of(4) {
        cache.invalidate(key!("medium:<id>")).await;
    }
    Ok(())
}

/// Makes half of a probe's calls, each for a new key, and says how many that was.
async fn half(probe: Probe, cache: &Cache, scale: u64) -> Result<u64> {
    let calls = async |count| {
        let call = move |cache, id| call(probe, cache, id);
        crowd(CALLERS, fresh_ids(count), cache, call).await?;
        anyhow::Ok(count)
    };
    match probe {
        Probe::Small => calls(5_000_000 / scale).await,
        Probe::Medium => calls(150_000 / scale).await,
        Probe::Large => calls(100_000 / scale).await,
        Probe::Outage => {
            let (start, mut made) = (Instant::now(), 0);
            while start.elapsed() < Duration::from_secs(8 / scale.min(8)) {
                made += calls(10_000).await?;
            }
            Ok(made)
        }
    }
}

/// Prints the number of keys, then the peak growth in MiB at half time and at the end.
pub fn child(probe: Probe, options: &Options) -> Result<()> {
    let redis = Server::start(&options.redis_server)?;
    let scale = if options.quick { 10 } else { 1 };
    isolated(async {
        let builder = Cache::builder().redis(redis.url());
        let cache = builder.l1_capacity(CAPACITY_MIB << 20).build().await?;
        // What a first call sets up is not growth.
        call(probe, cache.clone(), fresh_ids(1).start).await?;
        if probe == Probe::Outage {
            redis.freeze()?;
        }
        let base = status_mib("VmRSS:")?;
        let mut keys = half(probe, &cache, scale).await?;
        let midway = status_mib("VmHWM:")? - base;
        keys += half(probe, &cache, scale).await?;
        println!("{keys} {midway} {}", status_mib("VmHWM:")? - base);
        Ok(())
    })
}

fn status_mib(field: &str) -> Result<f64> {
    let status = fs::read_to_string("/proc/self/status")?;
    let line = status.lines().find_map(|line| line.strip_prefix(field));
    let kib = line.and_then(|line| line.split_whitespace().next());
    Ok(kib.context("no memory figure")?.parse::<f64>()? / 1024.0)
}

fn run_child(probe: Probe, options: &Options) -> Result<[f64; 3]> {
    let output = Command::new(env::current_exe()?)
        .args(["--probe", &name_of(&probe), "--redis-server"])
        .arg(&options.redis_server)
        .args(options.quick.then_some("--quick"))
        .stderr(Stdio::inherit())
        .output()?;
    ensure!(output.status.success(), "a probe failed: {}", output.status);
    let text = String::from_utf8(output.stdout)?;
    let figures = Vec::from_iter(text.split_whitespace().flat_map(str::parse::<f64>));
    figures[..].try_into().context("a probe printed no figures")
}

pub fn run(bench: &Bench) -> Result<()> {
    if !cfg!(target_os = "linux") {
        eprintln!("The memory section needs Linux, and is left out.");
        return Ok(());
    }
    let mut table = Table::new(
        "Memory",
        &format!(
            "Peak growth of resident memory in MiB, with an `l1_capacity` of {CAPACITY_MIB} MiB \
             and {CALLERS} callers. The outage lasts {} s.",
            if bench.options.quick { 2 } else { 16 },
        ),
        &["Load", "Distinct keys", "Half time", "End", "Ratio", "Target"],
    );
    let probes = Probe::value_variants();
    let progress = bench.begin("child processes", probes.len());
    for &probe in probes {
        let [keys, midway, end] = run_child(probe, &bench.options)?;
        let (ratio, of, target) = match probe {
            Probe::Outage => (end / midway, "half time", Target::AtMost(1.1)),
            _ => (end / CAPACITY_MIB as f64, "capacity", Target::AtMost(1.5)),
        };
        table.row([
            probe.describe().into(),
            keys.to_string(),
            figure(midway),
            figure(end),
            format!("{} {of}", times(ratio)),
            bench.judge(ratio, target),
        ]);
        progress.inc(1);
    }
    bench.print(&table);
    Ok(())
}
