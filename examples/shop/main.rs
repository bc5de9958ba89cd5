//! A product catalogue in SQLite, behind the cache. Start reading at `repository.rs`.
//!
//! ```text
//! cargo run --release --example shop             a short tour; needs nothing installed
//! cargo run --release --example shop -- serve    the HTTP service
//! cargo run --release --example shop -- load     no cache, Redis only and both levels, measured
//! ```

mod cache_aside;
mod database;
mod load;
mod model;
mod repository;
mod service;
mod tour;

use clap::{Parser, Subcommand};
use tracing::Level;

/// A product catalogue behind a two-level cache. With no command, a short tour.
#[derive(Parser)]
struct Arguments {
    /// Use this Redis. Without it, `load` starts one, and the others keep L2 in memory.
    #[arg(long, global = true, value_name = "URL")]
    redis: Option<String>,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Serve the catalogue over HTTP, until Ctrl-C or SIGTERM.
    Serve(service::Options),
    /// Measure four instances with no cache, with Redis only, and with both levels.
    Load(load::Options),
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let Arguments { redis, command } = Arguments::parse();
    // `load` provokes warnings on purpose: it runs with no cache, and saturates the machine.
    let level = if matches!(command, Some(Command::Load(_))) { Level::ERROR } else { Level::WARN };
    tracing_subscriber::fmt().with_max_level(level).with_writer(std::io::stderr).init();
    match command {
        None => tour::run(redis.as_deref()).await,
        Some(Command::Serve(options)) => service::run(options, redis.as_deref()).await,
        Some(Command::Load(options)) => load::run(options, redis).await,
    }
}
