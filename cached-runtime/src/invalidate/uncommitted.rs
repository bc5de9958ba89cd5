//! Names that were written in a transaction whose end nobody reports, because no `write_scope`
//! is round it. They are invalidated again at doubling intervals, and meanwhile a reader that
//! may be inside that transaction neither reads nor stores them.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use tokio::time::Instant;

use super::Targets;
use crate::key::Name;

/// A transaction is taken to have ended after this long.
const LONGEST_TRANSACTION: Duration = Duration::from_secs(120);

/// How late a repeat may be made. Each is planned this much earlier.
const SLACK: Duration = Duration::from_millis(100);

/// Past this, names are forgotten, and until their time is up every name counts as uncommitted.
const MAX_NAMES: usize = 100_000;

struct Write {
    at: Instant,
    due: Instant,
    repeats: bool,
}

/// The keys, or the prefixes.
#[derive(Default)]
struct Writes {
    by_name: HashMap<Name, Write, foldhash::fast::RandomState>,
    by_due: BTreeSet<(Instant, Name)>,
}

impl Writes {
    /// A later write's repeats are closer together and end later, so they replace the earlier.
    fn add(&mut self, name: &Name, write: Write) {
        let due = write.due;
        if let Some(earlier) = self.by_name.insert(name.clone(), write) {
            self.by_due.remove(&(earlier.due, name.clone()));
        }
        self.by_due.insert((due, name.clone()));
    }

    fn take_due(&mut self, now: Instant) -> Vec<Name> {
        let (mut names, mut later) = (Vec::new(), Vec::new());
        while self.by_due.first().is_some_and(|(due, _)| *due <= now)
            && let Some((_, name)) = self.by_due.pop_first()
            && let Some(write) = self.by_name.remove(&name)
        {
            names.extend(write.repeats.then(|| name.clone()));
            let end = write.at + LONGEST_TRANSACTION;
            if now < end {
                let due = end.min(now + (now - write.at).saturating_sub(SLACK));
                later.push((name, Write { due, ..write }));
            }
        }
        later.into_iter().for_each(|(name, write)| self.add(&name, write));
        names
    }

    /// Forgets the names that are furthest from their next repeat, which are about the oldest.
    fn trim(&mut self, most: usize) -> bool {
        let is_over = self.by_name.len() > most;
        while self.by_name.len() > most
            && let Some((_, name)) = self.by_due.pop_last()
        {
            self.by_name.remove(&name);
        }
        is_over
    }

    fn repeated(&self) -> Vec<Name> {
        self.by_name
            .iter()
            .filter(|(_, write)| write.repeats)
            .map(|(name, _)| name.clone())
            .collect()
    }
}

#[derive(Default)]
pub(super) struct Uncommitted {
    keys: Writes,
    prefixes: Writes,
    overflowed_until: Option<Instant>,
}

impl Uncommitted {
    pub fn add(&mut self, targets: &Targets, repeats: bool) {
        let now = Instant::now();
        let write = || Write { at: now, due: now + SLACK / 2, repeats };
        targets.keys.iter().for_each(|key| self.keys.add(key, write()));
        targets.prefixes.iter().for_each(|prefix| self.prefixes.add(prefix, write()));
        if self.keys.trim(MAX_NAMES) | self.prefixes.trim(MAX_NAMES / 100) {
            self.overflowed_until = Some(now + LONGEST_TRANSACTION);
        }
    }

    pub fn take_due(&mut self) -> Targets {
        let now = Instant::now();
        self.overflowed_until.take_if(|until| *until <= now);
        Targets { keys: self.keys.take_due(now), prefixes: self.prefixes.take_due(now) }
    }

    /// All that is still to be repeated.
    pub fn repeated(&self) -> Targets {
        Targets { keys: self.keys.repeated(), prefixes: self.prefixes.repeated() }
    }

    pub fn is_empty(&self) -> bool {
        self.keys.by_name.is_empty()
            && self.prefixes.by_name.is_empty()
            && self.overflowed_until.is_none()
    }

    pub fn covers(&self, name: &str) -> bool {
        self.overflowed_until.is_some()
            || self.keys.by_name.contains_key(name)
            || self.prefixes.by_name.keys().any(|prefix| name.starts_with(&**prefix))
    }
}
