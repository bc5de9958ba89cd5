//! An invalidation is written to the journal and applied to this instance's L1 at once. A
//! background task then deletes its keys in L2, and tells the other instances with a notice.

mod delivery;
mod items;
mod journal;
mod records;
mod repeats;
mod replay;
mod rollback;

use std::collections::HashMap;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout_at};

pub(crate) use journal::{MAX_KEYS, Receipt};
pub(crate) use records::OpenWrite;
pub(crate) use repeats::Owed;

use crate::codec::Token;
use crate::key::{Name, group_by_prefix};
use crate::known_keys::Filters;
use crate::l1::L1;
use crate::l2::{ClientSlot, Event, L2Client, Owner};
use journal::Journal;
use records::Records;
use repeats::Repeats;
use replay::Checkpoints;
use rollback::{Beats, Look};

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

    fn push(&mut self, name: Name, is_prefix: bool) {
        if is_prefix { self.prefixes.push(name) } else { self.keys.push(name) }
    }

    pub fn len(&self) -> usize {
        self.keys.len() + self.prefixes.len()
    }

    pub fn dedup(&mut self) {
        for names in [&mut self.keys, &mut self.prefixes] {
            names.sort_unstable();
            names.dedup();
        }
    }

    /// Covers the same names with a few hundred, by their longest common prefixes.
    pub fn widened(self) -> Self {
        let group = |names: Vec<Name>| {
            let most = (names.len() / 4).clamp(1, 256);
            group_by_prefix(names, most).into_iter()
        };
        let mut wide = Self::default();
        for (name, count) in group(self.keys) {
            if count == 1 { wide.keys.push(name) } else { wide.prefixes.push(name) }
        }
        wide.prefixes.extend(group(self.prefixes).map(|(prefix, _)| prefix));
        wide
    }
}

pub(crate) struct Invalidator {
    pub l1: Arc<L1>,
    pub l2: Arc<ClientSlot>,
    pub filters: Filters,
    /// Signs this instance's notices, which it need not act on again.
    id: u128,
    pub journal: Mutex<Journal>,
    pub repeats: Mutex<Repeats>,
    records: Mutex<Records>,
    checkpoints: Mutex<Checkpoints>,
    beats: Mutex<Beats>,
    /// When the delivery of keys, and that of prefixes, last made progress.
    progressed: Mutex<[Option<Instant>; 2]>,
    /// When a session was last lost, or a breaker seen open.
    pub last_outage: Mutex<Option<Instant>>,
    /// The keys of own notices that somebody waits to hear. Dropping the sender tells them.
    echoes: Mutex<HashMap<Name, oneshot::Sender<()>>>,
    scanning: tokio::sync::Mutex<()>,
    has_keys: Notify,
    has_prefixes: Notify,
    has_writes: Notify,
    has_delivered: Notify,
}

impl Invalidator {
    pub fn new(l1: Arc<L1>, l2: Arc<ClientSlot>) -> Self {
        let (filters, journal, repeats, records, checkpoints, progressed, scanning) =
            Default::default();
        let (last_outage, echoes, has_keys, has_prefixes, has_writes, has_delivered) =
            Default::default();
        Self {
            l1,
            l2,
            filters,
            id: Token::new().0,
            journal,
            repeats,
            records,
            checkpoints,
            beats: Mutex::default(),
            progressed,
            last_outage,
            echoes,
            scanning,
            has_keys,
            has_prefixes,
            has_writes,
            has_delivered,
        }
    }

    /// Takes effect on this instance at once, and in L2 as soon as it can.
    pub fn submit(&self, targets: &Targets) -> Receipt {
        let mut journal = self.journal.lock();
        let receipt = journal.add(targets);
        // What piles up during an outage must not hold up the writes that come after it.
        if !self.l2.is_subscribed() {
            journal.postpone();
        }
        drop(journal);
        self.apply_locally(targets);
        self.has_keys.notify_one();
        if receipt.0.last().is_some_and(|(attempt, _)| attempt.is_scan) {
            self.has_prefixes.notify_one();
        }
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

    /// Waits for as long as delivery makes progress. False if L2, or a part of it, is away.
    pub async fn confirmed(&self, receipt: Receipt) -> bool {
        let (mut since, mut is_done, client) = (Instant::now(), true, self.l2.client());
        if let Some(client) = client.as_ref().filter(|client| client.session.is_in_process()) {
            self.deliver_now(client).boxed().await;
        }
        for (attempt, places) in receipt.0 {
            while !attempt.outcome.initialized() {
                if client.is_none() {
                    return false;
                }
                if timeout_at(since + self.l2.timeout, attempt.outcome.wait()).await.is_err() {
                    match self.progressed.lock()[usize::from(attempt.is_scan)] {
                        Some(progressed) if progressed > since => since = progressed,
                        _ => return false,
                    }
                }
            }
            is_done &=
                attempt.outcome.wait().await.get(places).is_some_and(|all| !all.contains(&false));
        }
        is_done
    }

    fn note_progress(&self, is_scan: bool) {
        self.progressed.lock()[usize::from(is_scan)] = Some(Instant::now());
    }

    /// Whether L2 may still hold what was invalidated under `name`.
    pub fn is_pending(&self, name: &str) -> bool {
        self.journal.lock().is_pending(name)
    }

    /// A notice is a MessagePack array of the sender's id, the keys and the prefixes.
    pub fn notice(&self, keys: &[Name], prefixes: &[Name]) -> Bytes {
        rmp_serde::to_vec(&(self.id, keys, prefixes)).unwrap_or_default().into()
    }

    pub fn repeat(&self, targets: &Targets, owed: Owed) {
        self.repeats.lock().add(targets, owed);
    }

    /// Makes the repeats that are due, or all of them.
    pub fn submit_repeats(&self, all: bool) {
        let mut repeats = self.repeats.lock();
        let due = repeats.take_due(all);

        // Still under the lock, so that a shutdown finds each repeat in one place or the other.
        if due.len() > 0 {
            self.submit(&due);
        }
    }
}

impl Owner for Invalidator {
    fn handle(&self, event: Event) {
        match event {
            Event::Notice(notice) => match rmp_serde::from_slice::<(u128, Vec<Name>, _)>(&notice) {
                Ok((sender, keys, _)) if sender == self.id => {
                    let mut echoes = self.echoes.lock();
                    keys.iter().for_each(|key| _ = echoes.remove(key));
                }
                Ok((_, keys, prefixes)) => self.apply_locally(&Targets { keys, prefixes }),
                // It could have named anything.
                Err(_) => self.handle(Event::Gap),
            },
            Event::Changed(keys) => self.apply_locally(&Targets { keys, prefixes: Vec::new() }),
            Event::Gap => self.apply_locally(&Targets::everything()),
            Event::Disconnected => {
                *self.last_outage.lock() = Some(Instant::now());
                self.journal.lock().postpone();
                self.records.lock().postpone();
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
        Box::pin(async move {
            let mut tasks = JoinSet::new();
            if !client.session.is_in_process() {
                // Writes that began in the old session are waiting for their records.
                tasks.spawn(self.clone().append_records(client.clone()));
                tokio::join!(
                    self.replay_what_is_lost(&client, was_cut),
                    self.invalidate_overdue(&client),
                    self.look_for_rollbacks(&client, Look::First { was_cut })
                );
                tasks.spawn(self.clone().write_checkpoints(client.clone()));
                tasks.spawn(self.clone().keep_renewing(client.clone()));
                tasks.spawn(self.clone().take_over_records(client.clone()));
            }
            tasks.spawn(self.clone().deliver_keys(client.clone()));
            tasks.spawn(self.deliver_prefixes(client));
            tasks
        })
    }
}
