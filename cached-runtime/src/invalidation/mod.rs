//! An invalidation is written to the journal and applied to this instance's L1 at once. A
//! background task then deletes its keys in L2, and tells the other instances with a notice.

mod delivery;
mod journal;
mod repeats;

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

pub(crate) use journal::Receipt;

use crate::codec::Token;
use crate::key::Name;
use crate::known_keys::Filters;
use crate::l1::L1;
use crate::l2::{ClientSlot, Event};
use journal::Journal;
use repeats::Repeats;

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

pub(crate) struct Invalidator {
    pub l1: Arc<L1>,
    pub l2: Arc<ClientSlot>,
    pub filters: Filters,
    /// Signs this instance's notices, which it need not act on again.
    id: u128,
    pub journal: Mutex<Journal>,
    /// Wake the delivery of keys, and that of prefixes.
    has_work: [Notify; 2],
    /// Wakes all who wait for a confirmation, to look at the journal again.
    has_news: Notify,
    pub repeats: Mutex<Repeats>,
}

impl Invalidator {
    pub fn new(l1: Arc<L1>, l2: Arc<ClientSlot>) -> Self {
        let (filters, journal, has_work, has_news, repeats) = Default::default();
        Self { l1, l2, filters, id: Token::new().0, journal, has_work, has_news, repeats }
    }

    /// Takes effect on this instance at once, and in L2 as soon as it can.
    pub fn submit(&self, targets: &Targets) -> Receipt {
        let (receipt, has_prefixes) = {
            let mut journal = self.journal.lock();
            (journal.add(targets), journal.prefixes.has_unconfirmed())
        };
        self.apply_locally(targets);
        self.has_work.iter().take(1 + usize::from(has_prefixes)).for_each(Notify::notify_one);
        receipt
    }

    fn apply_locally(&self, targets: &Targets) {
        self.filters.announce(&targets.keys, &targets.prefixes);
        // In pieces, so that a large invalidation does not hold up every miss.
        for keys in targets.keys.chunks(1_024) {
            let mut l1 = self.l1.lock();
            keys.iter().for_each(|key| l1.invalidate(key));
        }
        if !targets.prefixes.is_empty() {
            self.l1.lock().invalidate_prefixes(&targets.prefixes);
        }
    }

    /// Waits for as long as delivery makes progress. False if L2 is away.
    pub async fn confirmed(&self, receipt: Receipt) -> bool {
        let mut since = Instant::now();
        loop {
            let news = self.has_news.notified();
            let Some(kind) = self.journal.lock().awaited(receipt) else { return true };
            if self.l2.client().is_none() {
                return false;
            }
            if timeout_at(since + self.l2.timeout, news).await.is_err() {
                match self.journal.lock().queue(kind).progressed {
                    Some(progressed) if progressed > since => since = progressed,
                    _ => return false,
                }
            }
        }
    }

    /// If L2 may still hold what was invalidated under `name`: what to wait for.
    pub fn pending(&self, name: &str) -> Option<Receipt> {
        self.journal.lock().pending(name)
    }

    /// A notice is a MessagePack array of the sender's id, the keys and the prefixes.
    pub fn notice(&self, keys: &[Name], prefixes: &[Name]) -> Option<Bytes> {
        Some(rmp_serde::to_vec(&(self.id, keys, prefixes)).unwrap_or_default().into())
    }

    pub fn handle(&self, event: Event) {
        match event {
            Event::Notice(notice) => match rmp_serde::from_slice::<(u128, _, _)>(&notice) {
                Ok((sender, ..)) if sender == self.id => {}
                Ok((_, keys, prefixes)) => self.apply_locally(&Targets { keys, prefixes }),
                // It could have named anything.
                Err(_) => self.handle(Event::Gap),
            },
            Event::Changed(keys) => self.apply_locally(&Targets { keys, prefixes: Vec::new() }),
            Event::Gap => self.apply_locally(&Targets::everything()),
            Event::Connected(may_have_lost_writes) => {
                if may_have_lost_writes {
                    self.journal.lock().replay();
                }
                // Notices may have been missed, up to the confirmation of this subscription.
                self.handle(Event::Gap);
            }
            Event::Lost(_) | Event::Unavailable => self.has_news.notify_waiters(),
        }
    }

    /// Invalidates `targets` again `after` from now. With `may_commit_later`, they were written in
    /// a transaction that may still be open.
    pub fn repeat(&self, targets: &Targets, after: Option<Duration>, may_commit_later: bool) {
        let mut repeats = self.repeats.lock();
        repeats.add(targets, after, may_commit_later);
        self.l1.has_uncommitted.fetch_or(may_commit_later, Ordering::Release);
    }

    pub fn may_be_uncommitted<'a>(&self, mut names: impl Iterator<Item = &'a Name>) -> bool {
        let repeats = self.repeats.lock();
        names.any(|name| repeats.may_be_uncommitted(name))
    }

    /// Makes the repeats that are due, or all of them.
    pub fn submit_repeats(&self, all: bool) {
        let mut repeats = self.repeats.lock();
        let due = repeats.take_due(all);
        self.l1.has_uncommitted.store(repeats.has_uncommitted(), Ordering::Release);
        // Still under the lock, so that a shutdown finds each repeat in one place or the other.
        if due.len() > 0 {
            self.submit(&due);
        }
    }
}
