//! This instance's latest invalidations. Unconfirmed ones are retried; confirmed ones are kept
//! for a replay, because a snapshot or a replica can bring deleted keys back.

use std::collections::{HashMap, VecDeque};

use tokio::time::Instant;

use super::Targets;
use crate::key::Name;

const MAX_KEYS: usize = 100_000;
/// Every miss is compared with the unconfirmed prefixes, so there must be few.
const MAX_PREFIXES: usize = 1_000;
const MAX_BYTES: usize = 16 << 20;

/// How far each queue must be confirmed.
#[derive(Clone, Copy, Default)]
pub(crate) struct Receipt {
    keys: u64,
    prefixes: u64,
}

impl Receipt {
    /// A prefix takes a scan of the store, which is too long for a read to wait for.
    pub fn needs_a_scan(self) -> bool {
        self.prefixes > 0
    }

    pub fn and(self, other: Self) -> Self {
        Self { keys: self.keys.max(other.keys), prefixes: self.prefixes.max(other.prefixes) }
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Kind {
    Keys,
    Prefixes,
}

/// Names in order, numbered from 1. Keys and prefixes have a queue each, so that a scan never
/// holds up a key.
#[derive(Default)]
pub(crate) struct Queue {
    names: VecDeque<Name>,
    /// How many have left the front of `names`.
    dropped: u64,
    bytes: usize,
    latest: HashMap<Name, u64, foldhash::fast::RandomState>,
    sent: u64,
    confirmed: u64,
    /// The furthest that `confirmed` has been. A replay does not set it back.
    once_confirmed: u64,
    /// When delivery last made progress.
    pub progressed: Option<Instant>,
}

impl Queue {
    fn end(&self) -> u64 {
        self.dropped + self.names.len() as u64
    }

    /// A name that is waiting to be sent needs no second place.
    fn add(&mut self, name: &Name) -> u64 {
        let next = self.end() + 1;
        let latest = self.latest.entry(name.clone()).or_default();
        if *latest <= self.sent {
            *latest = next;
            self.bytes += name.len();
            self.names.push_back(name.clone());
        }
        *latest
    }

    /// Drops the oldest names. True if one of them was never confirmed.
    fn trim(&mut self, limit: usize) -> bool {
        while self.names.len() > limit || self.bytes > MAX_BYTES {
            let Some(name) = self.names.pop_front() else { break };
            self.dropped += 1;
            self.bytes -= name.len();
            if self.latest.get(&name) == Some(&self.dropped) {
                self.latest.remove(&name);
            }
        }
        let lost = self.once_confirmed < self.dropped;
        self.confirm(self.dropped);
        lost
    }

    fn unconfirmed(&self) -> impl ExactSizeIterator<Item = &Name> {
        self.names.range((self.confirmed - self.dropped) as usize..)
    }

    pub fn has_unconfirmed(&self) -> bool {
        self.confirmed < self.end()
    }

    /// The next names to send, and the number to confirm when they have arrived.
    pub fn next_batch(&mut self, most: usize) -> (Vec<Name>, u64) {
        let batch: Vec<Name> = self.unconfirmed().take(most).cloned().collect();
        let end = self.confirmed + batch.len() as u64;
        self.sent = self.sent.max(end);
        (batch, end)
    }

    pub fn confirm(&mut self, up_to: u64) {
        self.confirmed = self.confirmed.max(up_to);
        self.once_confirmed = self.once_confirmed.max(up_to);
    }

    fn pending(&self, name: &str) -> Option<u64> {
        self.has_unconfirmed()
            .then(|| self.latest.get(name).copied())?
            .filter(|at| *at > self.confirmed)
    }
}

#[derive(Default)]
pub(crate) struct Journal {
    pub keys: Queue,
    pub prefixes: Queue,
}

impl Journal {
    pub fn add(&mut self, targets: &Targets) -> Receipt {
        let keys = targets.keys.iter().map(|key| self.keys.add(key)).max().unwrap_or(0);
        let prefixes =
            targets.prefixes.iter().map(|prefix| self.prefixes.add(prefix)).max().unwrap_or(0);
        // What is too much to remember is covered by invalidating everything.
        let mut overflowed = self.keys.trim(MAX_KEYS) | self.prefixes.trim(MAX_PREFIXES);
        while overflowed {
            self.prefixes.add(&"".into());
            overflowed = self.prefixes.trim(MAX_PREFIXES);
        }
        Receipt { keys, prefixes }
    }

    pub fn queue(&mut self, kind: Kind) -> &mut Queue {
        match kind {
            Kind::Keys => &mut self.keys,
            Kind::Prefixes => &mut self.prefixes,
        }
    }

    /// The queue that has yet to confirm `receipt`, if any.
    pub fn awaited(&self, receipt: Receipt) -> Option<Kind> {
        if self.keys.confirmed < receipt.keys {
            return Some(Kind::Keys);
        }
        let overflowed = |queue: &Queue, at: u64| at > 0 && at <= queue.dropped;
        let is_widened =
            overflowed(&self.keys, receipt.keys) || overflowed(&self.prefixes, receipt.prefixes);
        let everything = is_widened.then(|| self.prefixes.pending("")).flatten();
        let number = receipt.prefixes.max(everything.unwrap_or(0));
        (self.prefixes.confirmed < number).then_some(Kind::Prefixes)
    }

    pub fn pending(&self, name: &str) -> Option<Receipt> {
        let by_prefix = self.prefixes.unconfirmed().any(|prefix| name.starts_with(&**prefix));
        let receipt = Receipt {
            keys: self.keys.pending(name).unwrap_or(0),
            prefixes: if by_prefix { self.prefixes.end() } else { 0 },
        };
        (receipt.keys > 0 || by_prefix).then_some(receipt)
    }

    pub fn everything_so_far(&self) -> Receipt {
        Receipt { keys: self.keys.end(), prefixes: self.prefixes.end() }
    }

    pub fn queued(&self) -> usize {
        self.keys.unconfirmed().len() + self.prefixes.unconfirmed().len()
    }

    pub fn unconfirmed(&self) -> Targets {
        let names = |queue: &Queue| queue.unconfirmed().cloned().collect();
        Targets { keys: names(&self.keys), prefixes: names(&self.prefixes) }
    }

    /// Makes everything unconfirmed again. Until it is, reads of those keys stay out of L2.
    pub fn replay(&mut self) {
        for queue in [&mut self.keys, &mut self.prefixes] {
            (queue.confirmed, queue.sent) = (queue.dropped, queue.dropped);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_journal_being_replayed_does_not_overflow() {
        let keys = |range: std::ops::Range<usize>| Targets {
            keys: range.map(|n| n.to_string().into()).collect(),
            prefixes: Vec::new(),
        };
        let mut journal = Journal::default();
        journal.add(&keys(0..MAX_KEYS));
        let (_, end) = journal.keys.next_batch(MAX_KEYS);
        journal.keys.confirm(end);
        journal.replay();
        journal.add(&keys(MAX_KEYS..MAX_KEYS + 1));
        assert_eq!((journal.queued(), journal.unconfirmed().prefixes.len()), (MAX_KEYS, 0));
    }
}
