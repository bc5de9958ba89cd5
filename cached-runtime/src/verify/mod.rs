//! Decides whether a hit that differs from its loader's value was outdated.
//!
//! Such a key is only a suspect. It is cleared if an invalidation explains the difference, or is
//! under way, or if its next load gives yet another value. Otherwise it is invalidated and
//! listed, and it is confirmed once a second load has agreed with the first.

mod report;

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use futures_util::future::select_ok;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

pub use report::OutdatedHit;

use crate::codec::{Value, ValueType};
use crate::function::Definition;
use crate::invalidation::{Invalidator, Owed, Targets};
use crate::key::{MissedKey, Name, Prefixes};
use crate::l1::Answer;
use crate::stats::{Counters, Throttle};

pub(crate) const REVIEW_EVERY: Duration = Duration::from_millis(200);
/// For an invalidation that follows its commit and is not recorded first.
const GRACE: Duration = Duration::from_secs(1);
/// For the other instances to reconnect and deliver.
const GRACE_AFTER_OUTAGE: Duration = Duration::from_secs(5);
/// One look for open writes can fall between a record and its replacement.
const LOOKS: u8 = 2;
/// When more keys than this fail with no success between them, the database is taken to be down.
const FAILURES_IN_AN_OUTAGE: usize = 8;
const MAX_SUSPECTS: usize = 256;
const MAX_REPORTS: usize = 100;

/// A hit, and what its loader has given instead.
pub(crate) struct Difference<'a> {
    pub function: &'static Definition,
    pub counters: &'a Arc<Counters>,
    pub value_type: &'a ValueType,
    pub key: &'a MissedKey,
    pub cached: &'a Answer,
    /// `None` if the loader has failed.
    pub fresh: Option<&'a Value>,
    /// How many invalidations this instance had seen before the hit.
    pub invalidations: u64,
}

struct Suspect {
    report: OutdatedHit,
    counters: Arc<Counters>,
    /// Its dependencies, and its key.
    names: Vec<Name>,
    fresh: Option<Value>,
    found: Instant,
    /// Those that it has been compared with so far.
    invalidations: u64,
    /// How many more looks must find no open write. At zero it has been invalidated.
    looks_left: u8,
    wants_a_load: bool,
}

/// Why calls may have to be verified.
#[derive(Clone, Copy)]
enum Reason {
    Share = 1,
    Switch = 2,
    /// While a test's assertion runs, it alone judges the suspects.
    Assertion = 4,
    Suspects = 8,
}

#[derive(Default)]
pub(crate) struct Verifier {
    /// By their key's checksum seed.
    suspects: Mutex<HashMap<u64, Suspect>>,
    /// The bits of each [`Reason`] that holds.
    reasons: AtomicU8,
    /// The bits of the cache's share.
    share: AtomicU64,
    /// The verified loads that are running, and whether a hit inside each has differed. If one has,
    /// that hit is to blame for the load's own difference.
    loads: Mutex<HashMap<usize, bool>>,
    /// How many keys have become suspects by an error since a verified load last succeeded.
    failures_in_a_row: AtomicUsize,
    reports: Mutex<VecDeque<OutdatedHit>>,
    warning: Throttle,
}

impl Verifier {
    fn has(&self, reason: Reason) -> bool {
        self.reasons.load(Relaxed) & reason as u8 != 0
    }

    fn set(&self, reason: Reason, holds: bool) {
        if holds {
            self.reasons.fetch_or(reason as u8, Relaxed);
        } else {
            self.reasons.fetch_and(!(reason as u8), Relaxed);
        }
    }

    /// Whether any miss may be verified.
    pub fn is_active(&self) -> bool {
        self.reasons.load(Relaxed) != 0
    }

    /// Whether a hit in L1 may be. A suspect is not in L1.
    #[inline(always)]
    pub fn is_sampling(&self) -> bool {
        self.reasons.load(Relaxed) & !(Reason::Suspects as u8) != 0
    }

    pub fn is_asserting(&self) -> bool {
        self.has(Reason::Assertion)
    }

    pub fn share(&self) -> f64 {
        f64::from_bits(self.share.load(Relaxed))
    }

    pub fn set_share(&self, share: f64) {
        self.share.store(share.to_bits(), Relaxed);
        self.set(Reason::Share, share > 0.0);
    }

    pub fn note_switches(&self, have_a_share: bool) {
        self.set(Reason::Switch, have_a_share);
    }

    pub fn start_load(&self, load: usize) {
        self.loads.lock().insert(load, false);
    }

    pub fn end_load(&self, load: usize) {
        self.loads.lock().remove(&load);
    }

    pub fn is_verifying(&self, load: usize) -> bool {
        self.loads.lock().contains_key(&load)
    }

    pub fn note_nested_difference(&self, load: usize) {
        self.loads.lock().entry(load).and_modify(|has_differed| *has_differed = true);
    }

    pub fn has_nested_difference(&self, load: usize) -> bool {
        self.loads.lock().get(&load) == Some(&true)
    }

    /// Starts or ends an assertion. Gives the suspects so far, confirmed if their loads have agreed.
    pub fn set_asserting(&self, is_asserting: bool) -> Vec<OutdatedHit> {
        self.set(Reason::Assertion, is_asserting);
        let suspects = std::mem::take(&mut *self.suspects.lock());
        suspects.into_values().map(|suspect| suspect.report).collect()
    }

    /// The confirmed ones and then the others, each latest first.
    pub fn reports(&self) -> Vec<OutdatedHit> {
        let suspects = self.suspects.lock();
        let mut invalidated = Vec::from_iter(suspects.values().filter(|s| s.looks_left == 0));
        invalidated.sort_by_key(|suspect| Reverse(suspect.found));
        let unconfirmed =
            invalidated.iter().map(|s| OutdatedHit { is_confirmed: false, ..s.report.clone() });
        self.reports.lock().iter().rev().cloned().chain(unconfirmed).collect()
    }

    /// Whether this call should give a suspect its second load. Only one call does, so that a hot
    /// key sends no crowd to the database.
    pub fn wants_a_load(&self, key: &MissedKey) -> bool {
        self.has(Reason::Suspects)
            && self
                .suspects
                .lock()
                .get_mut(&key.seed)
                .is_some_and(|s| std::mem::take(&mut s.wants_a_load))
    }

    /// Compares a load with the one that has made its key a suspect. False if it is none.
    pub fn note_load(
        &self,
        key: &MissedKey,
        value_type: &ValueType,
        fresh: Option<&Value>,
    ) -> bool {
        if fresh.is_some() {
            self.failures_in_a_row.store(0, Relaxed);
        }
        let Some(first) = self.suspects.lock().get(&key.seed).map(|suspect| suspect.fresh.clone())
        else {
            return false;
        };
        let is_alike = match (&first, fresh) {
            (Some(first), Some(fresh)) => value_type.are_alike(&**first, &**fresh) == Some(true),
            (first, fresh) => first.is_none() && fresh.is_none(),
        };
        let mut suspects = self.suspects.lock();
        if !is_alike {
            suspects.remove(&key.seed);
        } else if let Some(suspect) = suspects.get_mut(&key.seed) {
            suspect.report.is_confirmed = true;
        }
        true
    }

    pub fn suspect(&self, difference: Difference<'_>) {
        let Difference { function, counters, value_type, key, cached, fresh, invalidations } =
            difference;
        let Some((level, age)) = cached.origin else { return };
        let report = OutdatedHit {
            template: function.template,
            function: function.function,
            file: function.file,
            line: function.line,
            key: key.name.to_string(),
            level,
            age,
            dependencies: cached.names().map(ToString::to_string).collect(),
            field: fresh.and_then(|fresh| value_type.first_difference(&*cached.value, &**fresh)),
            has_failed: fresh.is_none(),
            is_confirmed: false,
        };
        let mut suspects = self.suspects.lock();
        let is_a_failure = fresh.is_none() && !self.is_asserting();
        if is_a_failure && self.failures_in_a_row.fetch_add(1, Relaxed) >= FAILURES_IN_AN_OUTAGE {
            // In an outage the entries are all that still answers.
            return suspects.retain(|_, suspect| suspect.fresh.is_some());
        }
        if suspects.len() >= MAX_SUSPECTS {
            let invalidated = suspects.iter().filter(|(_, suspect)| suspect.looks_left == 0);
            let Some((&oldest, _)) = invalidated.min_by_key(|(_, suspect)| suspect.found) else {
                return;
            };
            suspects.remove(&oldest);
        }
        suspects.entry(key.seed).or_insert_with(|| Suspect {
            report,
            counters: counters.clone(),
            names: cached.names().chain([&key.name]).cloned().collect(),
            fresh: fresh.cloned(),
            found: Instant::now(),
            invalidations,
            looks_left: LOOKS,
            wants_a_load: true,
        });
        self.set(Reason::Suspects, true);
    }

    pub async fn review(&self, invalidator: &Invalidator) {
        if !invalidator.l2.is_whole() {
            *invalidator.last_outage.lock() = Some(Instant::now());
        }
        if self.has(Reason::Suspects) && !self.is_asserting() {
            self.clear_explained(invalidator);
            self.invalidate_unexplained(invalidator).await;
            self.report_confirmed();
        }
    }

    fn clear_explained(&self, invalidator: &Invalidator) {
        let mut suspects = self.suspects.lock();
        let l1 = invalidator.l1.lock();
        let is_explained = |_: &u64, suspect: &mut Suspect| {
            let seen = std::mem::replace(&mut suspect.invalidations, l1.invalidations());
            suspect.looks_left > 0 && l1.has_invalidated(seen, suspect.names.iter())
        };
        // No user's value is dropped under L1's lock.
        let _explained = Vec::from_iter(suspects.extract_if(is_explained));
        drop(l1);
    }

    async fn invalidate_unexplained(&self, invalidator: &Invalidator) -> Option<()> {
        let now = Instant::now();
        let client = invalidator.l2.client()?;
        let is_due = |suspect: &Suspect| suspect.looks_left > 0 && suspect.found + GRACE <= now;
        let is_calm =
            invalidator.last_outage.lock().is_none_or(|at| at + GRACE_AFTER_OUTAGE <= now);
        if !is_calm || !self.suspects.lock().values().any(is_due) {
            return None;
        }
        let open = invalidator.open_names(&client).await?;
        // Its answer comes after every notice that was published before now.
        timeout(GRACE, select_ok(client.session.check_subscriptions())).await.ok()?.ok()?;
        self.clear_explained(invalidator);
        let keys = HashSet::<Name>::from_iter(open.keys);
        let prefixes = Prefixes::from_iter(open.prefixes);
        let mut outdated = Targets::default();
        self.suspects.lock().retain(|_, suspect| {
            if !is_due(suspect) {
                return true;
            }
            let is_explained =
                suspect.names.iter().any(|name| keys.contains(name) || prefixes.matches(name));
            suspect.looks_left -= 1;
            if suspect.looks_left == 0 && !is_explained {
                suspect.wants_a_load = !suspect.report.is_confirmed;
                outdated.keys.extend(suspect.names.last().cloned());
            }
            !is_explained
        });
        invalidator.submit(&outdated, Owed::default());
        Some(())
    }

    fn report_confirmed(&self) {
        let mut suspects = self.suspects.lock();

        for (_, Suspect { report, counters, .. }) in
            suspects.extract_if(|_, s| s.looks_left == 0 && s.report.is_confirmed)
        {
            let OutdatedHit { template, file, line, .. } = &report;
            let mut reports = self.reports.lock();
            if self.warning.allows() {
                tracing::warn!(
                    template,
                    file,
                    line,
                    "a hit was outdated, so some write invalidates too little; see `outdated_hits()`"
                );
            }
            counters.outdated_hits.add(1);
            reports.push_back(report);
            if reports.len() > MAX_REPORTS {
                reports.pop_front();
            }
        }
        self.set(Reason::Suspects, !suspects.is_empty());
    }
}
