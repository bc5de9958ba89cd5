//! The size of a run.

use std::fmt;
use std::time::Duration;

use clap::value_parser;

use super::workload::ZIPF_EXPONENT;
use crate::database::READERS;

pub const INSTANCES: usize = 4;

#[derive(clap::Args)]
pub struct Options {
    /// A small run of a few seconds, which shows that it works. Its figures are rough.
    #[arg(long)]
    quick: bool,
    /// The size of the catalogue.
    #[arg(long, default_value = "200000", default_value_if("quick", "true", "2000"))]
    #[arg(value_parser = value_parser!(u32).range(1..))]
    pub products: u32,
    /// Each instance's L1, in MiB. The default holds only a part of the catalogue.
    #[arg(long, default_value = "256", default_value_if("quick", "true", "3"))]
    pub l1_mib: u32,
    /// Concurrent callers, on all instances together.
    #[arg(long, default_value_t = 64, value_parser = value_parser!(u16).range(1..))]
    pub callers: u16,
    /// Connections that read the database. The fastest number depends on the machine.
    #[arg(long, default_value_t = READERS, value_parser = value_parser!(u32).range(1..))]
    pub connections: u32,
    /// The length of each of the 18 measurements, in milliseconds.
    #[arg(long, default_value = "5000", default_value_if("quick", "true", "150"))]
    #[arg(value_parser = value_parser!(u32).range(1..))]
    measure_ms: u32,
}

impl Options {
    pub fn measuring(&self) -> Duration {
        Duration::from_millis(self.measure_ms.into())
    }

    /// Unmeasured calls before each measurement. In a full run they outlast `again_after`, so
    /// repeated invalidations are at their steady rate.
    pub fn settling(&self) -> Duration {
        self.measuring() / 4
    }

    /// Unmeasured Zipf traffic that fills L1.
    pub fn warming(&self) -> Duration {
        self.measuring() * 4
    }
}

impl fmt::Display for Options {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { products, l1_mib, callers, connections, .. } = self;
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let build = if cfg!(debug_assertions) { "debug" } else { "release" };
        writeln!(f, "{products} products in SQLite, read through {connections} connections.")?;
        writeln!(f, "{INSTANCES} instances with {l1_mib} MiB of L1 each (L1 5 min, L2 30 min).")?;
        write!(
            f,
            "{callers} callers; Zipf exponent {ZIPF_EXPONENT}; {:?} a measurement; ",
            self.measuring()
        )?;
        write!(f, "{cores} cores; {build} build.")
    }
}
