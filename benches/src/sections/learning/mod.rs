//! Readers that learn their dependencies from their SQL.

mod overhead;
mod shop;

use anyhow::Result;

use crate::bench::Bench;

pub fn run(bench: &Bench) -> Result<()> {
    shop::run(bench)?;
    overhead::run(bench)
}
