//! Runs the two-level cache beside its peers, on a Redis of its own, and prints Markdown tables.

mod bench;
mod chart;
mod data;
mod database;
mod measure;
mod options;
mod peer;
mod peers;
mod relay;
mod report;
mod sections;
mod server;

use anyhow::{Context, Result};
use clap::{Parser, ValueEnum};

use crate::bench::Bench;
use crate::options::{Options, name_of};
use crate::sections::{Section, memory};

/// Runs the two-level cache beside its peers, on a Redis of its own, and prints Markdown tables.
#[derive(Parser)]
struct Arguments {
    /// The sections to run; all of them by default
    sections: Vec<Section>,
    #[command(flatten)]
    options: Options,
    /// How the memory section starts its child processes
    #[arg(long, hide = true)]
    probe: Option<memory::Probe>,
}

fn main() -> Result<()> {
    let Arguments { sections, options, probe } = Arguments::parse();
    if let Some(probe) = probe {
        return memory::child(probe, &options);
    }
    let sections = match sections.as_slice() {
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
