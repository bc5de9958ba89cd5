//! Invalidations that are to be made again.
//!
//! A replica that lags needs one repeat, after `again_after`. A write whose time of commit is
//! unknown is repeated at doubling intervals, so a late commit is hidden for no longer than it took.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use tokio::time::Instant;

use super::Targets;
use crate::key::Name;

/// How late a repeat may be made. Each doubling is planned this much earlier.
const SLACK: Duration = Duration::from_millis(100);

/// Past this many, the first repeats are made early, and for the last time.
const MAX_REPEATS: usize = 100_000;

/// The repeats that a write is owed. Zero means none.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Owed {
    pub again_after: Duration,
    /// For how long the database may still commit the write.
    pub may_commit_for: Duration,
}

impl Owed {
    /// For a transaction whose end the cache is not told of.
    pub const OPEN_TRANSACTION: Duration = Duration::from_secs(120);
    /// For a statement whose caller has gone. It may be waiting for the lock of a migration.
    pub const ABANDONED_STATEMENT: Duration = Duration::from_secs(900);

    pub fn max(self, other: Self) -> Self {
        Self {
            again_after: self.again_after.max(other.again_after),
            may_commit_for: self.may_commit_for.max(other.may_commit_for),
        }
    }
}

struct Repeat {
    name: Name,
    is_prefix: bool,
    /// `Some` for one of a doubling series: when that began.
    written: Option<Instant>,
}

#[derive(Default)]
pub(crate) struct Repeats {
    /// By the time at which they are due, and a serial number.
    due: BTreeMap<(Instant, u64), Repeat>,
    serial: u64,
    /// When each name's latest doubling series began, and when it ends.
    series: HashMap<(Name, bool), (Instant, Instant), foldhash::fast::RandomState>,
}

impl Repeats {
    pub fn add(&mut self, targets: &Targets, owed: Owed) {
        let now = Instant::now();
        for (names, is_prefix) in [(&targets.keys, false), (&targets.prefixes, true)] {
            for name in names {
                let repeat = |written| Repeat { name: name.clone(), is_prefix, written };
                if !owed.again_after.is_zero() {
                    self.plan(now + owed.again_after, repeat(None));
                }
                if !owed.may_commit_for.is_zero() {
                    let series = self.series.entry((name.clone(), is_prefix)).or_insert((now, now));
                    *series = (now, series.1.max(now + owed.may_commit_for));
                    self.plan(now + SLACK / 2, repeat(Some(now)));
                }
            }
        }
    }

    fn plan(&mut self, due: Instant, repeat: Repeat) {
        self.serial += 1;
        self.due.insert((due, self.serial), repeat);
    }

    pub(super) fn take_due(&mut self, all: bool) -> Targets {
        let now = Instant::now();
        let mut targets = Targets::default();
        let mut later = Vec::new();
        while let is_full = self.due.len() + later.len() > MAX_REPEATS
            && let Some(first) =
                self.due.first_entry().filter(|first| all || is_full || first.key().0 <= now)
        {
            let repeat = first.remove();
            let name = (repeat.name.clone(), repeat.is_prefix);
            if let Some(written) = repeat.written {
                match self.series.get(&name) {
                    Some(&(began, end)) if began == written && now < end && !is_full => {
                        later.push((end.min(now + (now - written).saturating_sub(SLACK)), repeat));
                    }
                    Some(&(began, _)) if began == written => _ = self.series.remove(&name),
                    // A later write's repeats are closer together, so they replace these.
                    _ => continue,
                }
            }
            targets.push(name.0, name.1);
        }
        later.into_iter().for_each(|(due, repeat)| self.plan(due, repeat));
        targets
    }

    /// When the last repeat of `again_after` is due.
    pub fn last_due(&self) -> Option<Instant> {
        self.due.iter().rfind(|(_, repeat)| repeat.written.is_none()).map(|((due, _), _)| *due)
    }

    /// The names that wait for a single repeat, and those in a doubling series.
    pub(super) fn waiting(&self) -> [(Targets, Owed); 2] {
        let now = Instant::now();
        let [mut single, mut doubling] = <[(Targets, Owed); 2]>::default();
        for ((due, _), Repeat { name, is_prefix, written }) in &self.due {
            if written.is_none() {
                single.0.push(name.clone(), *is_prefix);
                single.1.again_after = *due - now;
            }
        }
        for ((name, is_prefix), (_, end)) in &self.series {
            doubling.0.push(name.clone(), *is_prefix);
            doubling.1.may_commit_for = doubling.1.may_commit_for.max(*end - now);
        }
        [single, doubling]
    }
}
