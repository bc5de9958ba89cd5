//! The results, as Markdown.

use std::time::Duration;

use super::callers::Latencies;
use super::instance::{Setup, Via};
use super::meters::Counts;
use super::workload::Workload;

/// Twice the gains published for this architecture in Java: see `PUBLISHED`.
const THROUGHPUT_AIM: f64 = 25.0;
const FEWER_QUERIES_AIM: f64 = 96.0;
const FEWER_COMMANDS_AIM: f64 = 92.0;

const PUBLISHED: &str = "\
The aims are for repository calls on the read workloads. They double the results published for
this architecture in Java: 12.5x the throughput, 33x lower P99 and 92% fewer queries than no
cache, and 84% fewer Redis commands than Redis alone, at an L1 hit ratio of 92%. The set-ups
differ in hardware, database, data and workload, so this is no comparison of the two.";

pub struct Measurement {
    pub setup: Setup,
    pub workload: Workload,
    pub via: Via,
    pub elapsed: Duration,
    pub latencies: Latencies,
    pub counts: Counts,
}

impl Measurement {
    fn calls_a_second(&self) -> f64 {
        self.latencies.len() as f64 / self.elapsed.as_secs_f64()
    }

    fn percentile(&self, percent: f64) -> Duration {
        Duration::from_nanos(self.latencies.value_at_percentile(percent))
    }

    /// The set-ups make different numbers of calls in the same time, so only rates compare.
    fn per_call(&self, count: fn(&Counts) -> u64) -> f64 {
        count(&self.counts) as f64 / self.latencies.len() as f64
    }

    fn percent_fewer_than(&self, baseline: &Self, count: fn(&Counts) -> u64) -> f64 {
        100.0 * (1.0 - self.per_call(count) / baseline.per_call(count))
    }
}

pub struct Report(pub Vec<Measurement>);

impl Report {
    pub fn print(&self) {
        Via::ALL.into_iter().for_each(|via| self.print_figures(via));
        self.print_gains();
        println!("\n{PUBLISHED}");
        let errors: u64 = self.0.iter().map(|measurement| measurement.counts.l2_errors).sum();
        if errors > 0 {
            println!("\n{errors} requests to Redis failed or timed out: do not trust this run.");
        }
    }

    fn print_figures(&self, via: Via) {
        println!("\n### {via}\n\nQueries, commands and keys are per 1,000 calls.\n");
        let times = ["Workload", "Set-up", "Calls/s", "P50", "P95", "P99"];
        let costs = ["DB queries", "Redis commands", "Redis keys read", "L1 hits"];
        let rows = Workload::ALL
            .into_iter()
            .flat_map(|workload| Setup::ALL.map(|setup| figures(self.find(setup, workload, via))));
        print_table(&[&times[..], &costs].concat(), rows);
    }

    fn print_gains(&self) {
        println!("\n### What both levels gain\n");
        println!("Throughput, P99 and queries against no cache; the rest against Redis only.\n");
        let header = [
            "Calls",
            "Workload",
            &format!("Throughput (aim {THROUGHPUT_AIM}x)"),
            "Lower P99",
            &format!("Fewer queries (aim {FEWER_QUERIES_AIM}%)"),
            &format!("Fewer commands (aim {FEWER_COMMANDS_AIM}%)"),
            "Fewer keys read",
        ];
        let rows = Via::ALL.map(|via| Workload::ALL.map(|workload| self.gains(workload, via)));
        print_table(&header, rows.into_iter().flatten());
    }

    fn gains(&self, workload: Workload, via: Via) -> Vec<String> {
        let [none, redis, both] = Setup::ALL.map(|setup| self.find(setup, workload, via));
        let has_aims = via == Via::Repository && workload != Workload::Writes;
        let judged = |value: f64, unit: &str, aim: f64| match (has_aims, value >= aim) {
            (false, _) => format!("{value:.1}{unit}"),
            (true, true) => format!("{value:.1}{unit}, met"),
            (true, false) => format!("{value:.1}{unit}, missed"),
        };
        let fewer_commands = both.percent_fewer_than(redis, |counts| counts.redis_commands);
        vec![
            via.to_string(),
            workload.to_string(),
            judged(both.calls_a_second() / none.calls_a_second(), "x", THROUGHPUT_AIM),
            format!("{:.1}x", none.percentile(99.0).div_duration_f64(both.percentile(99.0))),
            judged(both.percent_fewer_than(none, |counts| counts.queries), "%", FEWER_QUERIES_AIM),
            judged(fewer_commands, "%", FEWER_COMMANDS_AIM),
            format!("{:.1}%", both.percent_fewer_than(redis, |counts| counts.redis_keys_read)),
        ]
    }

    fn find(&self, setup: Setup, workload: Workload, via: Via) -> &Measurement {
        let found = self.0.iter().find(|m| (m.setup, m.workload, m.via) == (setup, workload, via));
        found.expect("every combination is measured")
    }
}

fn figures(measurement: &Measurement) -> Vec<String> {
    let latency = |percent| format!("{:.1?}", measurement.percentile(percent));
    let per_thousand = |count| format!("{:.1}", 1_000.0 * measurement.per_call(count));
    vec![
        measurement.workload.to_string(),
        measurement.setup.to_string(),
        indicatif::HumanCount(measurement.calls_a_second() as u64).to_string(),
        latency(50.0),
        latency(95.0),
        latency(99.0),
        per_thousand(|counts| counts.queries),
        per_thousand(|counts| counts.redis_commands),
        per_thousand(|counts| counts.redis_keys_read),
        format!("{:.1}%", 100.0 * measurement.per_call(|counts| counts.l1_hits)),
    ]
}

/// Pads the cells, so that the table reads in a terminal too.
fn print_table(header: &[&str], rows: impl Iterator<Item = Vec<String>>) {
    let mut rows: Vec<Vec<String>> = rows.collect();
    rows.insert(0, header.iter().map(ToString::to_string).collect());
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths: Vec<usize> = (0..header.len()).filter_map(width).collect();
    rows.insert(1, widths.iter().map(|width| "-".repeat(*width)).collect());
    for row in rows {
        let cells = row.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}"));
        println!("| {} |", cells.collect::<Vec<_>>().join(" | "));
    }
}
