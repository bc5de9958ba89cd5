//! The sections, in the order in which they run.

mod batch;
mod behaviour;
mod build_time;
mod hit_ratio;
mod invalidation_cost;
mod l1;
mod learning;
pub mod memory;
mod mixed;
mod network;
mod outbox;
mod stampede;
mod steady_writes;
mod throughput;
mod wide;

use anyhow::Result;
use clap::ValueEnum;

use crate::bench::Bench;

#[derive(Clone, Copy, ValueEnum)]
pub enum Section {
    /// One caller's misses, through a relay of 1 ms
    Relay,
    /// Reads, pages and writes on four instances, through the relay
    Mixed,
    /// The same for longer than a TTL of 5 s in L1
    MixedExpiring,
    /// L1 hits, by key, value, spread and threads
    L1,
    /// L1 hits for longer than their TTL of 5 s
    L1Expiring,
    /// L1 hits of a 1 KB struct, against a bare clone
    L1Struct,
    /// L1 hit ratio, against moka
    HitRatio,
    /// L2 hits with 256 callers
    L2,
    /// L2 hits with one caller, against a bare GET
    L2Single,
    /// Cold misses with 256 callers
    Cold,
    /// L2 hits and cold misses on a Cluster, against one server
    Cluster,
    /// 1,000 callers on four instances miss one key
    Stampede,
    /// A batch of 100 from L2, against single calls
    Batch,
    /// Invalidations with 256 callers
    Invalidations,
    /// 20,000 writes a second, through a relay of 10 ms
    SteadyWrites,
    /// What an invalidation costs as the cache grows, and how soon its notice arrives
    InvalidationCost,
    /// Forced races, a stampede and a frozen Redis
    Behaviour,
    /// Resident memory under distinct keys and through an outage (Linux)
    Memory,
    /// Every other feature, at two key counts
    Wide,
    /// Values from 8 bytes to 1 MB
    Sizes,
    /// Triggers and followers on PostgreSQL, MariaDB and SQLite
    Outbox,
    /// Dependencies that are learnt from SQL: the queries that they save, and what they cost
    Learning,
    /// Building a crate with 200 annotated functions
    BuildTime,
}

impl Section {
    pub fn run(self, bench: &Bench) -> Result<()> {
        match self {
            Self::Relay => network::one_miss(bench),
            Self::Mixed => mixed::by_writes(bench),
            Self::MixedExpiring => mixed::expiring(bench),
            Self::L1Expiring => l1::expiring(bench),
            Self::L1 => l1::cells(bench),
            Self::L1Struct => l1::large_struct(bench),
            Self::HitRatio => hit_ratio::run(bench),
            Self::L2 => throughput::l2_hits(bench),
            Self::L2Single => throughput::l2_hits_alone(bench),
            Self::Cold => throughput::cold_misses(bench),
            Self::Cluster => wide::cluster(bench),
            Self::Stampede => stampede::run(bench),
            Self::Batch => batch::run(bench),
            Self::Invalidations => throughput::invalidations(bench),
            Self::SteadyWrites => steady_writes::table(bench),
            Self::InvalidationCost => invalidation_cost::run(bench),
            Self::Behaviour => behaviour::run(bench),
            Self::Memory => memory::run(bench),
            Self::Wide => wide::features(bench),
            Self::Sizes => wide::sizes(bench),
            Self::Outbox => outbox::run(bench),
            Self::Learning => learning::run(bench),
            Self::BuildTime => build_time::run(bench),
        }
    }
}
