//! Runs the two-level cache beside its peers, on a Redis of its own, and prints Markdown tables.

mod bench;
mod chart;
mod data;
mod database;
mod measure;
mod peers;
mod report;
mod sections;
mod server;

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::{Parser, ValueEnum};

use crate::bench::Bench;
use crate::sections::{Section, memory};

/// Runs the two-level cache beside its peers, on a Redis of its own, and prints Markdown tables.
#[derive(Parser)]
struct Options {
    /// The sections to run; all of them by default
    sections: Vec<Section>,
    /// Fewer rounds and keys: shows that everything runs, with noisy figures
    #[arg(long)]
    quick: bool,
    /// The server program to start
    #[arg(long, value_name = "PATH", env = "REDIS_SERVER")]
    #[arg(default_value = "redis-server")]
    redis_server: PathBuf,
    /// Draw SVG charts into this folder
    #[arg(long, value_name = "DIR")]
    charts: Option<PathBuf>,
    /// How the memory section starts its child processes
    #[arg(long, hide = true)]
    probe: Option<memory::Probe>,
}

fn main() -> Result<()> {
    let options = Options::parse();
    if let Some(probe) = options.probe {
        return memory::child(probe, &options);
    }
    let sections = match options.sections.as_slice() {
        [] => Section::value_variants().to_vec(),
        chosen => chosen.to_vec(),
    };
    let bench = Bench::start(options)?;
    for (done, section) in sections.iter().enumerate() {
        let name = name_of(section);
        bench.enter(format!("[{}/{}] {name}", done + 1, sections.len()))?;
        section.run(&bench).with_context(|| format!("in section {name}"))?;
    }
    bench.finish();
    Ok(())
}

/// How the command line spells `value`.
fn name_of(value: &impl ValueEnum) -> String {
    let value = value.to_possible_value().expect("no variant is skipped");
    value.get_name().to_owned()
}
