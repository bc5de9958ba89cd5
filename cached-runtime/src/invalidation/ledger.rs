//! What this instance still owes. It does no I/O.
//!
//! A name stays in the ledger until no write to it is open, no repeat is owed, and L2 has confirmed
//! its latest invalidation. The instance's record in L2 is the list of those names.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};
use std::mem::{replace, take};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use smallvec::SmallVec;
use tokio::time::Instant;

use super::history::History;
use super::receipt::{Attempt, Receipt};
use super::records::{Contents, Records};
use super::repeats::Repeats;
use super::scan::Scans;
use super::{MAX_BYTES, MAX_NAMES, Owed, Target, Targets};
use crate::key::Name;

/// The keys in one script, which Redis runs in about a millisecond.
const BATCH: usize = 256;
const MAX_NEW_IN_FLIGHT: usize = 16_384;
/// Retries get less, since new keys would queue behind them on the connection.
const MAX_RETRIES_IN_FLIGHT: usize = 2_048;

/// How often to look for names whose last write has ended with nothing owed.
const FORGET_EVERY: Duration = Duration::from_secs(1);

/// What one name is owed.
#[derive(Default)]
struct Debt {
    /// The writes to it. One is open for as long as its `Arc` lives.
    writes: SmallVec<Weak<Owed>, 1>,
    repeats: Repeats,
    /// For a prefix, [`Scans`] has this.
    delivery: Delivery,
}

impl Debt {
    fn is_settled(&mut self) -> bool {
        self.writes.retain(|write| write.strong_count() > 0);
        self.writes.is_empty()
            && self.repeats.is_empty()
            && matches!(self.delivery, Delivery::Confirmed)
    }
}

#[derive(Default)]
enum Delivery {
    #[default]
    Confirmed,
    /// It has this place in a batch.
    InBatch(Arc<Attempt>, usize),
    /// An attempt has failed, or was never made.
    AwaitsRetry(Achieved),
}

/// Whether a key's entry, and its marker, have been deleted and the notice sent.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Achieved {
    pub entry: bool,
    pub marker: bool,
}

impl Achieved {
    pub const ALL: Self = Self { entry: true, marker: true };
}

#[derive(Default)]
pub(super) struct Batch {
    pub keys: Vec<Name>,
    attempt: Arc<Attempt>,
    is_retry: bool,
}

/// A number of keys, and their bytes.
#[derive(Clone, Copy, Default)]
struct Size {
    count: usize,
    bytes: usize,
}

impl Size {
    fn add(&mut self, key: &str) {
        self.count += 1;
        self.bytes += key.len();
    }

    fn remove(&mut self, key: &str) {
        self.count = self.count.saturating_sub(1);
        self.bytes = self.bytes.saturating_sub(key.len());
    }
}

#[derive(Default)]
pub(super) struct Ledger {
    debts: HashMap<Target, Debt, foldhash::fast::RandomState>,
    unconfirmed: Size,
    /// The part of `unconfirmed` that a replay has added, which does not count towards the limit.
    replayed: Size,
    /// New keys, which go before any retry.
    unsent: VecDeque<Batch>,
    retries: Vec<Name>,
    new_in_flight: usize,
    retries_in_flight: usize,
    /// No repeat is due before this, so until then a tick need not look at any name.
    next_look: Option<Instant>,
    pub scans: Scans,
    pub records: Records,
    pub history: History,
}

impl Ledger {
    pub fn open_write(&mut self, targets: &Targets, write: &Arc<Owed>) {
        for target in targets.iter() {
            let writes = &mut self.debts.entry(target).or_default().writes;
            if writes.len() == writes.capacity() {
                writes.retain(|write| write.strong_count() > 0);
            }
            writes.push(Arc::downgrade(write));
        }
    }

    pub fn repeat(&mut self, targets: &Targets, owed: Owed) {
        if owed != Owed::default() {
            let now = Instant::now();
            for target in targets.iter() {
                let repeats = &mut self.debts.entry(target).or_default().repeats;
                repeats.add(owed, now);
                self.next_look = self.next_look.min(repeats.next());
            }
        }
    }

    /// Queues `targets` for delivery.
    pub fn add(&mut self, targets: &Targets) -> Receipt {
        let mut receipt = Receipt::default();
        targets.keys.iter().for_each(|key| self.add_key(key, &mut receipt));
        if self.unconfirmed.count > MAX_NAMES + self.replayed.count
            || self.unconfirmed.bytes > MAX_BYTES + self.replayed.bytes
        {
            // What is too much to remember is covered by its common prefixes.
            self.postpone_keys();
            let keys = self.awaiting_retry(|_, _| true);
            keys.iter().for_each(|key| self.set_delivery(key, Delivery::Confirmed));
            let wide = Targets::keys(keys).widened();
            receipt = Receipt::default();
            wide.keys.iter().for_each(|key| self.add_key(key, &mut receipt));
            receipt.scan = self.scans.add(&wide.prefixes);
        }
        receipt.scan = self.scans.add(&targets.prefixes).or(receipt.scan);
        receipt
    }

    fn add_key(&mut self, key: &Name, receipt: &mut Receipt) {
        // A key has one place at most among the unsent, so the limit on keys bounds them too.
        if let Some(Delivery::InBatch(attempt, place)) = self.delivery(key)
            && !attempt.is_sent.load(Relaxed)
        {
            return receipt.add(attempt, *place);
        }
        let has_room = self.unsent.back().is_some_and(|batch| batch.keys.len() < BATCH);
        let mut batch =
            if has_room { self.unsent.pop_back().unwrap_or_default() } else { Batch::default() };
        receipt.add(&batch.attempt, batch.keys.len());
        self.put_in(&mut batch, key.clone());
        self.unsent.push_back(batch);
    }

    fn put_in(&mut self, batch: &mut Batch, key: Name) {
        self.set_delivery(&key, Delivery::InBatch(batch.attempt.clone(), batch.keys.len()));
        batch.keys.push(key);
    }

    fn delivery(&self, key: &Name) -> Option<&Delivery> {
        Some(&self.debts.get(&Target::Key(key.clone()))?.delivery)
    }

    fn set_delivery(&mut self, key: &Name, delivery: Delivery) {
        if !matches!(delivery, Delivery::Confirmed) {
            self.unconfirmed.add(key);
        }
        let mut debt = match self.debts.entry(Target::Key(key.clone())) {
            Entry::Occupied(debt) => debt,
            Entry::Vacant(vacant) => vacant.insert_entry(Debt::default()),
        };
        if !matches!(replace(&mut debt.get_mut().delivery, delivery), Delivery::Confirmed) {
            self.unconfirmed.remove(key);
        }
        if debt.get_mut().is_settled() {
            debt.remove();
        }
    }

    /// Makes all that is unsent wait for a retry, and lets its callers go.
    pub fn postpone(&mut self) {
        self.postpone_keys();
        self.scans.postpone();
    }

    fn postpone_keys(&mut self) {
        take(&mut self.unsent).into_iter().for_each(|batch| self.settle(&batch, &[]));
    }

    /// Queues failed keys for a retry, unless the previous retries are still unsent.
    pub fn retry(&mut self, can_advance: impl Fn(&str, Achieved) -> bool) {
        if self.retries.is_empty() && self.unconfirmed.count > 0 {
            self.retries = self.awaiting_retry(can_advance);
        }
    }

    fn awaiting_retry(&self, is_wanted: impl Fn(&str, Achieved) -> bool) -> Vec<Name> {
        let wanted = |(target, debt): (&Target, &Debt)| match debt.delivery {
            Delivery::AwaitsRetry(achieved) if is_wanted(target.name(), achieved) => {
                Some(target.name().clone())
            }
            _ => None,
        };
        self.debts.iter().filter_map(wanted).collect()
    }

    /// The batch must come back to [`finish_batch`](Self::finish_batch).
    pub fn next_batch(&mut self) -> Option<Batch> {
        if self.new_in_flight < MAX_NEW_IN_FLIGHT
            && let Some(batch) = self.unsent.pop_front()
        {
            self.new_in_flight += batch.keys.len();
            batch.attempt.is_sent.store(true, Relaxed);
            return Some(batch);
        }
        if self.retries.is_empty() || self.retries_in_flight >= MAX_RETRIES_IN_FLIGHT {
            return None;
        }
        let mut batch = Batch { is_retry: true, ..Batch::default() };
        while batch.keys.len() < BATCH
            && let Some(key) = self.retries.pop()
        {
            if let Some(Delivery::AwaitsRetry(_)) = self.delivery(&key) {
                self.put_in(&mut batch, key);
            }
        }
        self.retries_in_flight += batch.keys.len();
        batch.attempt.is_sent.store(true, Relaxed);
        (!batch.keys.is_empty()).then_some(batch)
    }

    pub fn finish_batch(&mut self, batch: &Batch, achieved: &[Achieved]) {
        let in_flight =
            if batch.is_retry { &mut self.retries_in_flight } else { &mut self.new_in_flight };
        *in_flight -= batch.keys.len();
        self.settle(batch, achieved);
    }

    fn settle(&mut self, batch: &Batch, achieved: &[Achieved]) {
        for (place, key) in batch.keys.iter().enumerate() {
            let achieved = achieved.get(place).copied().unwrap_or_default();
            if achieved == Achieved::ALL {
                self.history.add(Target::Key(key.clone()));
            }
            // If it was invalidated again meanwhile, it stays unconfirmed until that has arrived.
            let is_latest = matches!(self.delivery(key), Some(Delivery::InBatch(attempt, _)) if Arc::ptr_eq(attempt, &batch.attempt));
            if is_latest && achieved == Achieved::ALL {
                self.set_delivery(key, Delivery::Confirmed);
                self.replayed.remove(key);
            } else if is_latest {
                self.set_delivery(key, Delivery::AwaitsRetry(achieved));
            }
        }
        let _ =
            batch.attempt.outcome.set(achieved.iter().map(|key| *key == Achieved::ALL).collect());
    }

    /// Makes `lost` unconfirmed again, so that reads of it stay out of L2 until it is delivered.
    pub fn replay(&mut self, lost: &Targets) {
        // What was achieved for a key that is only half delivered may be lost too.
        for key in self.awaiting_retry(|_, _| true).iter().chain(&lost.keys) {
            self.set_delivery(key, Delivery::AwaitsRetry(Achieved::default()));
        }
        lost.keys.iter().for_each(|key| self.replayed.add(key));
        self.replayed.count = self.replayed.count.min(MAX_NAMES);
        self.replayed.bytes = self.replayed.bytes.min(MAX_BYTES);
        self.scans.replay(&lost.prefixes);
    }

    /// Gives the names that have a repeat due `within` this time, and forgets those that are settled.
    pub fn take_due_repeats(&mut self, within: Duration) -> Targets {
        let now = Instant::now();
        let cut = self.cut_for_repeats();
        let mut due = Targets::default();
        if cut.is_none() && self.next_look > Some(now + within) {
            return due;
        }
        let mut next_look = now + FORGET_EVERY;
        self.debts.retain(|target, debt| {
            let is_cut = cut.is_some() && !debt.repeats.is_empty() && debt.repeats.end() <= cut;
            if is_cut {
                debt.repeats = Repeats::default();
            }
            let is_due = is_cut || debt.repeats.take_due(now + within, now);
            if is_due {
                due.push(target.clone());
            }
            next_look = next_look.min(debt.repeats.next().unwrap_or(next_look));
            is_due || !debt.is_settled()
        });
        self.next_look = Some(next_look);
        due
    }

    /// If too many names are owed repeats: those that end by this time get their last one now.
    fn cut_for_repeats(&self) -> Option<Instant> {
        if self.debts.len() <= MAX_NAMES {
            return None;
        }
        let mut ends = Vec::from_iter(self.debts.values().filter_map(|debt| debt.repeats.end()));
        let excess = ends.len().checked_sub(MAX_NAMES + 1)?;
        Some(*ends.select_nth_unstable(excess).1)
    }

    pub fn time_to_last_repeat(&self) -> Duration {
        let now = Instant::now();
        self.debts
            .values()
            .map(|debt| debt.repeats.still_owed(now).again_after)
            .max()
            .unwrap_or_default()
    }

    /// All the names, in two groups: those whose writes may still commit, and the others.
    pub fn contents(&self) -> [Contents; 2] {
        let now = Instant::now();
        let mut uncommitted = Contents::default();
        let mut committed = Contents::default();
        for (target, debt) in &self.debts {
            let open = debt.writes.iter().filter_map(Weak::upgrade);
            let owed = open.fold(debt.repeats.still_owed(now), |owed, write| owed.max(*write));
            if !owed.may_commit_for.is_zero() {
                uncommitted.add(target.clone(), owed);
            } else if !debt.repeats.is_empty() || !matches!(debt.delivery, Delivery::Confirmed) {
                committed.add(target.clone(), owed);
            }
        }
        committed.targets.prefixes.extend(self.scans.unconfirmed().cloned());
        [uncommitted, committed]
    }

    /// Whether L2 has yet to confirm an invalidation of `name`.
    pub fn is_pending(&self, name: &Name) -> bool {
        !matches!(self.delivery(name), None | Some(Delivery::Confirmed)) || self.scans.covers(name)
    }

    /// Whether the entry under `key` may be read, once what this adds to `receipt` is confirmed.
    /// A scan or a retry takes too long to wait for.
    pub fn is_readable_after(&self, key: &Name, receipt: &mut Receipt) -> bool {
        match self.delivery(key) {
            _ if self.scans.covers(key) => return false,
            Some(Delivery::AwaitsRetry(achieved)) => return achieved.entry,
            Some(Delivery::InBatch(attempt, place)) => receipt.add(attempt, *place),
            None | Some(Delivery::Confirmed) => {}
        }
        true
    }

    pub fn unconfirmed_count(&self) -> usize {
        self.unconfirmed.count + self.scans.unconfirmed().count()
    }

    pub fn unconfirmed(&self) -> Targets {
        let keys =
            self.debts.iter().filter(|(_, debt)| !matches!(debt.delivery, Delivery::Confirmed));
        Targets {
            keys: keys.map(|(target, _)| target.name().clone()).collect(),
            prefixes: self.scans.unconfirmed().cloned().collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn keys(range: std::ops::Range<usize>) -> Targets {
        Targets::keys(range.map(|n| n.to_string().into()).collect())
    }

    fn deliver(ledger: &mut Ledger, achieved: Achieved) {
        while let Some(batch) = ledger.next_batch() {
            ledger.finish_batch(&batch, &vec![achieved; batch.keys.len()]);
        }
    }

    fn replay_all(ledger: &mut Ledger) {
        let lost = ledger.history.take(|_, _| true);
        ledger.replay(&lost);
    }

    #[test]
    fn a_full_history_being_replayed_does_not_overflow() {
        let mut ledger = Ledger::default();
        ledger.add(&keys(0..MAX_NAMES));
        deliver(&mut ledger, Achieved::ALL);
        replay_all(&mut ledger);
        ledger.add(&keys(MAX_NAMES..MAX_NAMES + 1));
        assert_eq!(
            (ledger.unconfirmed_count(), ledger.unconfirmed().prefixes.len()),
            (MAX_NAMES + 1, 0)
        );
    }

    #[test]
    fn a_replay_distrusts_a_half_delivered_key() {
        let mut ledger = Ledger::default();
        ledger.add(&keys(0..1));
        deliver(&mut ledger, Achieved { entry: true, marker: false });
        assert!(ledger.is_readable_after(&"0".into(), &mut Receipt::default()));
        replay_all(&mut ledger);
        assert!(!ledger.is_readable_after(&"0".into(), &mut Receipt::default()));
    }

    #[tokio::test(start_paused = true)]
    async fn each_write_of_a_busy_name_is_repeated_in_time_and_the_name_then_leaves() {
        let mut ledger = Ledger::default();
        let mut repeated_at = Vec::new();
        let written_at = [0, 1, 2, 5, 18];
        for tenths in 0..60 {
            if ledger.take_due_repeats(Duration::ZERO).len() > 0 {
                repeated_at.push(tenths);
            }
            if written_at.contains(&tenths) {
                let owed = Owed { again_after: Duration::from_secs(2), ..Owed::default() };
                ledger.repeat(&keys(0..1), owed);
            }
            tokio::time::advance(Duration::from_millis(100)).await;
        }
        assert_eq!((repeated_at, ledger.debts.len()), (vec![20, 22, 25, 38], 0));
    }

    #[test]
    fn a_key_that_is_unsent_takes_no_second_place() {
        let mut ledger = Ledger::default();
        for _ in 0..10 {
            ledger.add(&keys(0..BATCH + 44));
        }
        assert_eq!(ledger.unsent.iter().map(|batch| batch.keys.len()).sum::<usize>(), BATCH + 44);
    }

    #[test]
    fn past_the_limit_the_repeats_that_end_first_are_made_early() {
        let mut ledger = Ledger::default();
        for (range, hours) in [(0..10, 1), (10..MAX_NAMES + 10, 2)] {
            let again_after = Duration::from_secs(hours * 3_600);
            ledger.repeat(&keys(range), Owed { again_after, ..Owed::default() });
        }
        let mut early = ledger.take_due_repeats(Duration::ZERO);
        early.dedup();
        assert_eq!(early.keys, keys(0..10).keys);
    }
}
