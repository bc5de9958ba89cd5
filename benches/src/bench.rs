//! What every section is given: the server, interleaved sampling, and the output.

use std::cell::RefCell;
use std::time::Instant;
use std::{array, fs, thread};

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressStyle};

use crate::chart::Chart;
use crate::measure::median;
use crate::options::Options;
use crate::report::{Table, Target};
use crate::server::Server;

/// Takes one sample of `N` figures each time it is called.
pub type Sampler<'a, const N: usize> = Box<dyn FnMut() -> Result<[f64; N]> + Send + 'a>;

pub struct Bench {
    pub options: Options,
    pub redis: Server,
    progress: ProgressBar,
    verdicts: RefCell<Vec<bool>>,
    started: Instant,
}

impl Bench {
    pub fn start(options: Options) -> Result<Self> {
        let redis = Server::start(&options.redis_server)?;
        println!(
            "Redis {} on loopback, {} cores. Figures are medians of interleaved rounds.",
            redis.info("server", "redis_version")?,
            thread::available_parallelism()?,
        );
        if options.quick || cfg!(debug_assertions) {
            println!("This is a quick or unoptimized run: do not quote its figures.");
        }
        let style = ProgressStyle::with_template("{prefix} {bar:24} {pos}/{len} {wide_msg}")?;
        Ok(Self {
            options,
            redis,
            progress: ProgressBar::new(0).with_style(style),
            verdicts: RefCell::default(),
            started: Instant::now(),
        })
    }

    /// Begins a section, on an empty Redis.
    pub fn enter(&self, title: String) -> Result<()> {
        if self.progress.is_hidden() {
            eprintln!("{title}, at {} s", self.started.elapsed().as_secs());
        }
        self.progress.set_prefix(title);
        self.redis.flush()
    }

    /// Shows that `steps` steps of `what` are about to run.
    pub fn begin(&self, what: &str, steps: usize) -> &ProgressBar {
        self.progress.set_position(0);
        self.progress.set_length(steps as u64);
        self.progress.set_message(what.to_owned());
        &self.progress
    }

    /// `full`, or a tenth of it in a quick run.
    pub fn scaled(&self, full: u64) -> u64 {
        if self.options.quick { full / 10 } else { full }
    }

    /// Each sampler's medians. They take turns, and each round starts one further on, so that
    /// neither a noisy moment nor a place in the order favours anyone.
    pub fn interleave<const N: usize>(
        &self,
        what: &str,
        rounds: usize,
        samplers: &mut [Sampler<N>],
    ) -> Result<Vec<[f64; N]>> {
        let rounds = if self.options.quick { 1 } else { rounds };
        let count = samplers.len();
        let progress = self.begin(what, rounds * count);
        let mut samples = vec![Vec::new(); count];
        for round in 0..rounds {
            for turn in (0..count).map(|turn| (turn + round) % count) {
                samples[turn].push(samplers[turn]().context(what.to_owned())?);
                progress.inc(1);
            }
        }
        let medians = |of: &Vec<[f64; N]>| array::from_fn(|i| median(of.iter().map(|s| s[i])));
        Ok(samples.iter().map(medians).collect())
    }

    /// The table cell that says whether `value` meets `target`.
    pub fn judge(&self, value: f64, target: Target) -> String {
        if value.is_nan() {
            return String::new();
        }
        let met = target.is_met_by(value);
        self.verdicts.borrow_mut().push(met);
        format!("{target}: {}", if met { "met" } else { "**missed**" })
    }

    pub fn print(&self, table: &Table) {
        self.progress.suspend(|| println!("\n{table}"));
    }

    pub fn draw(&self, name: &str, chart: &Chart) -> Result<()> {
        let Some(folder) = &self.options.charts else {
            return Ok(());
        };
        let path = folder.join(name).with_extension("svg");
        fs::create_dir_all(folder)
            .and_then(|()| fs::write(&path, chart.to_string()))
            .with_context(|| format!("cannot write {}", path.display()))
    }

    pub fn finish(self) {
        self.progress.finish_and_clear();
        let verdicts = self.verdicts.into_inner();
        println!(
            "\n{} of {} targets met, in {} s.",
            verdicts.iter().filter(|met| **met).count(),
            verdicts.len(),
            self.started.elapsed().as_secs(),
        );
    }
}
