//! Invalidation: journal it, evict locally, then delete and publish on the runtime's own task.

mod deliver;
mod journal;
mod notice;
mod supervise;
mod uncommitted;
mod waiters;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

pub(crate) use journal::Receipt;
pub(crate) use supervise::{Connection, Supervisor};

use crate::entry::Token;
use crate::key::Name;
use crate::local::Local;
use crate::protect::Filters;
use crate::store::Link;
use journal::{Journal, Kind};
use uncommitted::Uncommitted;

/// Beyond this many names, the repeats that are due first are made early.
const MAX_REPEATS: usize = 100_000;

/// What one invalidation names.
#[derive(Clone, Default)]
pub(crate) struct Targets {
    pub keys: Vec<Name>,
    pub prefixes: Vec<Name>,
}

impl Targets {
    pub fn everything() -> Self {
        Self { keys: Vec::new(), prefixes: vec!["".into()] }
    }

    pub fn extend(&mut self, more: Self) {
        self.keys.extend(more.keys);
        self.prefixes.extend(more.prefixes);
    }

    pub fn len(&self) -> usize {
        self.keys.len() + self.prefixes.len()
    }
}

#[derive(Default)]
struct Repeats {
    due: BTreeMap<(Instant, u64), Targets>,
    names: usize,
    serial: u64,
}

pub(crate) struct Invalidator {
    pub local: Arc<Local>,
    pub link: Link,
    pub filters: Filters,
    /// Whether notices are arriving.
    pub is_subscribed: AtomicBool,
    /// Signs this instance's notices, which it need not act on again.
    id: u128,
    journal: Mutex<Journal>,
    /// Wake the delivery of keys, and that of prefixes.
    work: [Notify; 2],
    repeats: Mutex<Repeats>,
    uncommitted: Mutex<Uncommitted>,
}

impl Invalidator {
    pub fn new(local: Arc<Local>, link: Link) -> Self {
        Self {
            local,
            link,
            filters: Filters::default(),
            is_subscribed: AtomicBool::new(false),
            id: Token::new().0,
            journal: Mutex::default(),
            work: Default::default(),
            repeats: Mutex::default(),
            uncommitted: Mutex::default(),
        }
    }

    /// Takes effect on this instance at once, and in L2 as soon as it can.
    pub fn submit(&self, targets: &Targets) -> Receipt {
        let (receipt, has_prefixes) = {
            let mut journal = self.journal.lock();
            (journal.add(targets), journal.prefixes.has_unconfirmed())
        };
        self.forget(targets);
        self.work[0].notify_one();
        if has_prefixes {
            self.work[1].notify_one();
        }
        receipt
    }

    /// Acts on this instance alone.
    fn forget(&self, targets: &Targets) {
        self.filters.announce(&targets.keys, &targets.prefixes);
        // In pieces, so that a large invalidation does not hold up every miss.
        for keys in targets.keys.chunks(1_024) {
            let mut directory = self.local.lock();
            keys.iter().for_each(|key| directory.forget(key));
        }
        if !targets.prefixes.is_empty() {
            self.local.lock().forget_prefixes(&targets.prefixes);
        }
    }

    /// Waits for as long as delivery gets on. False if L2 is away.
    pub async fn confirmed(&self, receipt: Receipt) -> bool {
        let mut since = Instant::now();
        loop {
            let (kind, woken) = {
                let mut journal = self.journal.lock();
                let Some((kind, number)) = journal.awaited(receipt) else { return true };
                (kind, journal.lane(kind).waiters.add(number))
            };
            if self.link.line().is_none() {
                return false;
            }
            if timeout_at(since + self.link.timeout, woken).await.is_err() {
                match self.journal.lock().lane(kind).progressed {
                    Some(progressed) if progressed > since => since = progressed,
                    _ => return false,
                }
            }
        }
    }

    /// Has those who wait for a confirmation look again.
    fn wake_waiters(&self) {
        for kind in [Kind::Keys, Kind::Prefixes] {
            let _woken = self.journal.lock().lane(kind).waiters.take_up_to(u64::MAX);
        }
    }

    /// If L2 may still hold what was invalidated under `name`: what to wait for.
    pub fn pending(&self, name: &str) -> Option<Receipt> {
        self.journal.lock().pending(name)
    }

    pub fn queued(&self) -> usize {
        self.journal.lock().queued()
    }

    /// What L2 has not confirmed.
    pub fn unconfirmed(&self) -> Targets {
        self.journal.lock().unconfirmed()
    }

    pub fn everything_so_far(&self) -> Receipt {
        self.journal.lock().everything_so_far()
    }

    pub fn repeat(&self, targets: Targets, after: Duration) {
        let mut repeats = self.repeats.lock();
        repeats.names += targets.len();
        repeats.serial += 1;
        let place = (Instant::now() + after, repeats.serial);
        repeats.due.insert(place, targets);
        drop(repeats);
        self.submit_repeats(Instant::now());
    }

    pub fn submit_repeats(&self, due_by: Instant) {
        let mut due = Targets::default();
        let mut guard = self.repeats.lock();
        let repeats = &mut *guard;
        while let Some(first) = repeats.due.first_entry()
            && (first.key().0 <= due_by || repeats.names > MAX_REPEATS)
        {
            let targets = first.remove();
            repeats.names -= targets.len();
            due.extend(targets);
        }
        // Still under the lock, so that a shutdown finds each repeat in one place or the other.
        if due.len() > 0 {
            self.submit(&due);
        }
    }

    /// Notes that `targets` were written in a transaction that may still be open.
    pub fn expect_commit(&self, targets: &Targets, repeats: bool) {
        let mut uncommitted = self.uncommitted.lock();
        uncommitted.add(targets, repeats);
        self.local.index.set_has_uncommitted(true);
    }

    pub fn may_be_uncommitted<'a>(&self, names: impl IntoIterator<Item = &'a Name>) -> bool {
        let uncommitted = self.uncommitted.lock();
        names.into_iter().any(|name| uncommitted.covers(name))
    }

    /// Repeats those invalidations of open transactions that are due, or all of them.
    pub fn repeat_uncommitted(&self, all: bool) {
        let mut uncommitted = self.uncommitted.lock();
        let due = if all { uncommitted.repeated() } else { uncommitted.take_due() };
        self.local.index.set_has_uncommitted(!uncommitted.is_empty());
        drop(uncommitted);
        if due.len() > 0 {
            self.submit(&due);
        }
    }

    pub fn last_repeat(&self) -> Option<Instant> {
        self.repeats.lock().due.last_key_value().map(|((due, _), _)| *due)
    }
}
