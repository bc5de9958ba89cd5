//! An invalidation is written to the ledger and applied to this instance's L1 at once. A
//! background task then deletes its keys in L2, and tells the other instances with a notice.

mod checkpoints;
mod delivery;
mod feeds;
mod history;
mod items;
mod ledger;
mod notices;
mod receipt;
mod records;
mod repeats;
mod rollback;
mod scan;
mod targets;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout_at};

pub(crate) use feeds::FeedState;
pub use feeds::{Coverage, Unreachable};
pub(crate) use receipt::Receipt;
pub(crate) use records::OpenWrite;
pub(crate) use repeats::Owed;
use targets::Target;
pub(crate) use targets::Targets;

use crate::codec::Token;
use crate::key::Name;
use crate::known_keys::Filters;
use crate::l1::L1;
use crate::l2::{ClientSlot, Event, L2Client, Owner};
use checkpoints::Checkpoints;
use feeds::Feeds;
use ledger::Ledger;
use receipt::Attempt;
use rollback::{Beats, Look};

/// The most names, and bytes of them, in each list that could grow in an outage.
pub(crate) const MAX_NAMES: usize = 100_000;
const MAX_BYTES: usize = 16 << 20;

/// When each kind of delivery last had an answer.
#[derive(Default)]
struct Progress {
    of_keys: Option<Instant>,
    of_scans: Option<Instant>,
}

pub(crate) struct Invalidator {
    pub l1: Arc<L1>,
    pub l2: Arc<ClientSlot>,
    pub filters: Filters,
    pub feeds: Feeds,
    /// Signs this instance's notices, which it need not act on again.
    id: u128,
    ledger: Mutex<Ledger>,
    /// A copy of the ledger's count, so that a read takes no lock while it is zero.
    unconfirmed_count: AtomicUsize,
    checkpoints: Mutex<Checkpoints>,
    beats: Mutex<Beats>,
    progress: Mutex<Progress>,
    /// When a session was last lost, or a breaker seen open.
    pub last_outage: Mutex<Option<Instant>>,
    scanning: tokio::sync::Mutex<()>,
    has_keys: Notify,
    has_prefixes: Notify,
    has_writes: Notify,
}

impl Invalidator {
    pub fn new(l1: Arc<L1>, l2: Arc<ClientSlot>) -> Self {
        Self {
            l1,
            l2,
            filters: Filters::default(),
            feeds: Feeds::default(),
            id: Token::new().0,
            ledger: Mutex::default(),
            unconfirmed_count: 0.into(),
            checkpoints: Mutex::default(),
            beats: Mutex::default(),
            progress: Mutex::default(),
            last_outage: Mutex::default(),
            scanning: Default::default(),
            has_keys: Notify::new(),
            has_prefixes: Notify::new(),
            has_writes: Notify::new(),
        }
    }

    /// Takes effect on this instance at once, and in L2 as soon as it can.
    pub fn submit(&self, targets: &Targets, owed: Owed) -> Receipt {
        let receipt = self.change(|ledger| {
            ledger.repeat(targets, owed);
            self.queue(ledger, targets)
        });
        self.apply_locally(targets);
        receipt
    }

    /// Makes the repeats that are due `within` this time.
    pub fn submit_repeats(&self, within: Duration) {
        let due = self.change(|ledger| {
            let due = ledger.take_due_repeats(within);
            self.queue(ledger, &due);
            due
        });
        self.apply_locally(&due);
    }

    fn queue(&self, ledger: &mut Ledger, targets: &Targets) -> Receipt {
        let receipt = ledger.add(targets);
        // What piles up during an outage must not hold up the writes that come after it.
        if !self.l2.is_subscribed() {
            ledger.postpone();
        }
        if !receipt.is_empty() {
            self.has_keys.notify_one();
        }
        if receipt.scan.is_some() {
            self.has_prefixes.notify_one();
        }
        receipt
    }

    /// For every change to what is unconfirmed.
    fn change<T>(&self, change: impl FnOnce(&mut Ledger) -> T) -> T {
        let mut ledger = self.ledger.lock();
        let output = change(&mut ledger);
        self.unconfirmed_count.store(ledger.unconfirmed_count(), Ordering::Release);
        output
    }

    pub fn apply_locally(&self, targets: &Targets) {
        self.filters.announce(&targets.keys, &targets.prefixes);
        // In pieces, so that a large invalidation does not hold up every miss.
        for keys in targets.keys.chunks(1_024) {
            let mut l1 = self.l1.lock();
            keys.iter().for_each(|key| l1.invalidate(key));
        }
        if !targets.prefixes.is_empty() {
            self.l1.invalidate_prefixes(&targets.prefixes);
        }
    }

    /// Waits for as long as delivery makes progress. False if L2, or a part of it, is away.
    pub async fn confirmed(&self, receipt: Receipt) -> bool {
        if let Some(client) = self.l2.client()
            && client.session.is_in_process()
        {
            self.deliver_now(&client).boxed().await;
        }
        let mut since = Instant::now();
        let mut is_done = true;
        for (attempt, places) in receipt.batches {
            let Some(outcome) =
                self.outcome(&attempt, &mut since, |progress| progress.of_keys).await
            else {
                return false;
            };
            is_done &= outcome.get(places).is_some_and(|own| !own.contains(&false));
        }
        if let Some(attempt) = receipt.scan {
            is_done &= self.outcome(&attempt, &mut since, |progress| progress.of_scans).await
                == Some(&[true]);
        }
        is_done
    }

    /// `None` if L2 is away, or a whole timeout has passed with no progress.
    async fn outcome<'a>(
        &self,
        attempt: &'a Attempt,
        since: &mut Instant,
        latest: fn(&Progress) -> Option<Instant>,
    ) -> Option<&'a [bool]> {
        if self.l2.client().is_none() {
            return attempt.outcome.get().map(Vec::as_slice);
        }
        loop {
            if let Ok(outcome) = timeout_at(*since + self.l2.timeout, attempt.outcome.wait()).await
            {
                return Some(outcome);
            }
            *since = latest(&self.progress.lock()).filter(|progressed| progressed > since)?;
        }
    }

    pub fn unconfirmed_count(&self) -> usize {
        self.unconfirmed_count.load(Ordering::Acquire)
    }

    pub fn confirmed_count(&self) -> u64 {
        self.ledger.lock().history.confirmed
    }

    pub fn unconfirmed(&self) -> Targets {
        self.ledger.lock().unconfirmed()
    }

    /// Whether L2 may still hold what was invalidated under `name`.
    pub fn is_pending(&self, name: &Name) -> bool {
        self.feeds.is_suspended(name) || self.is_unconfirmed(name)
    }

    pub fn is_unconfirmed(&self, name: &Name) -> bool {
        self.unconfirmed_count() > 0 && self.ledger.lock().is_pending(name)
    }

    /// Whether the entry under `key` may be read, once what this adds to `receipt` is confirmed.
    pub fn is_readable_after(&self, key: &Name, receipt: &mut Receipt) -> bool {
        if self.feeds.is_suspended(key) {
            return false;
        }
        self.unconfirmed_count() == 0 || self.ledger.lock().is_readable_after(key, receipt)
    }

    /// How long it is until the last repeat of an `again_after`.
    pub fn time_to_last_repeat(&self) -> Duration {
        self.ledger.lock().time_to_last_repeat()
    }
}

impl Owner for Invalidator {
    fn handle(&self, event: Event) {
        match event {
            Event::Notice(notice) => self.receive(&notice),
            Event::Changed(keys) => self.apply_locally(&Targets::keys(keys)),
            Event::Gap => self.apply_locally(&Targets::everything()),
            Event::Disconnected => {
                *self.last_outage.lock() = Some(Instant::now());
                let mut ledger = self.ledger.lock();
                ledger.postpone();
                ledger.records.postpone();
            }
            Event::Lost(_) | Event::Outdated => {}
        }
    }

    fn empty_notice(&self) -> Bytes {
        self.notice(&[], &[])
    }

    fn take_over(
        self: Arc<Self>,
        client: Arc<L2Client>,
        was_cut: bool,
    ) -> BoxFuture<'static, JoinSet<()>> {
        let (ready, is_ready) = oneshot::channel::<()>();
        let task = JoinSet::from_iter([async move {
            let delivering = async {
                if !client.session.is_in_process() {
                    tokio::join!(
                        self.replay_what_is_lost(&client, was_cut),
                        self.invalidate_overdue(&client),
                        self.look_for_rollbacks(&client, Look::First { was_cut }),
                    );
                }
                drop(ready);
                self.deliver(&client).await;
            };
            // Writes that began in the old session are waiting for their records.
            tokio::join!(self.append_records(&client), delivering);
        }]);
        is_ready.map(|_| task).boxed()
    }
}
