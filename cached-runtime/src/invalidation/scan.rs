//! Delivers prefixes, by scanning L2 for their keys.

use std::mem::take;
use std::sync::Arc;

use tokio::time::{Instant, sleep};

use super::delivery::{RETRY_AFTER, delete, publish};
use super::receipt::Attempt;
use super::{Invalidator, MAX_BYTES, Target, Targets};
use crate::codec::MARKER_SUFFIX;
use crate::key::{Name, Prefixes};
use crate::l2::{L2Client, PROBE};

const MAX_PREFIXES: usize = 1_000;

/// The prefixes that L2 has not confirmed.
#[derive(Default)]
pub(super) struct Scans {
    next: Scan,
    /// It outlasts its session, for the next one to go on with.
    running: Option<Scan>,
    /// Those to be scanned again once every shard is there.
    incomplete: Prefixes,
}

#[derive(Clone, Default)]
struct Scan {
    prefixes: Prefixes,
    attempt: Arc<Attempt>,
    position: Position,
}

#[derive(Clone, Default)]
struct Position {
    /// Each shard's replication id. A cursor means nothing to another server.
    servers: Vec<Option<String>>,
    /// How many passes over a shard are over.
    passes: usize,
    cursor: u64,
    has_skipped_a_shard: bool,
}

impl Scans {
    /// Gives the attempt that they are in, unless there are none.
    pub fn add(&mut self, prefixes: &[Name]) -> Option<Arc<Attempt>> {
        if prefixes.is_empty() {
            return None;
        }
        add_within_limit(&mut self.next.prefixes, prefixes);
        Some(self.next.attempt.clone())
    }

    pub fn replay(&mut self, lost: &[Name]) {
        let incomplete = take(&mut self.incomplete);
        self.add(&[lost, &incomplete].concat());
    }

    /// Lets their callers go.
    pub fn postpone(&mut self) {
        for scan in self.running.iter_mut().chain([&mut self.next]) {
            let _ = take(&mut scan.attempt).outcome.set(Vec::new());
        }
    }

    /// The scan that was interrupted, or else a new one.
    fn start(&mut self, client: &L2Client) -> Option<Scan> {
        if self.running.is_none() && client.is_whole() {
            self.replay(&[]);
        }
        if self.running.is_none() && !self.next.prefixes.is_empty() {
            self.running = Some(take(&mut self.next));
        }
        self.running.clone()
    }

    fn sets(&self) -> impl Iterator<Item = &Prefixes> {
        let scans = self.running.iter().chain([&self.next]);
        scans.map(|scan| &scan.prefixes).chain([&self.incomplete])
    }

    pub fn unconfirmed(&self) -> impl Iterator<Item = &Name> {
        self.sets().flat_map(|prefixes| prefixes.iter())
    }

    pub fn covers(&self, name: &str) -> bool {
        self.sets().any(|prefixes| prefixes.matches(name))
    }
}

fn add_within_limit(prefixes: &mut Prefixes, more: &[Name]) {
    prefixes.add(more.iter().cloned());
    let bytes: usize = prefixes.iter().map(|prefix| prefix.len()).sum();
    if prefixes.len() > MAX_PREFIXES || bytes > MAX_BYTES {
        let wide = Targets { keys: Vec::new(), prefixes: prefixes.to_vec() }.widened();
        *prefixes = wide.prefixes.into_iter().collect();
    }
}

impl Invalidator {
    pub(super) async fn scan_all(&self, client: &L2Client) {
        let Ok(_only_one) = self.scanning.try_lock() else { return };
        while let Some(Scan { prefixes, position, .. }) =
            self.change(|ledger| ledger.scans.start(client))
        {
            let end = self.scan(client, &prefixes, position).await;
            self.change(|ledger| {
                if end.has_skipped_a_shard {
                    add_within_limit(&mut ledger.scans.incomplete, &prefixes);
                } else {
                    prefixes
                        .iter()
                        .for_each(|prefix| ledger.history.add(Target::Prefix(prefix.clone())));
                }
                if let Some(scan) = ledger.scans.running.take() {
                    let _ = scan.attempt.outcome.set(vec![!end.has_skipped_a_shard]);
                }
            });
        }
    }

    /// Deletes the entries, then the markers, and then publishes, as the delivery of a key does.
    async fn scan(&self, client: &L2Client, prefixes: &Prefixes, mut at: Position) -> Position {
        let servers =
            Vec::from_iter(client.shards.iter().map(|shard| shard.replication_id.clone()));
        let shards = servers.len();
        if at.servers != servers || servers[at.passes % shards].is_none() {
            at = Position { servers, ..Position::default() };
        }
        // A key that moves to a shard already scanned is missed once, so a Cluster gets two rounds.
        let passes_for_each_suffix = shards * shards.min(2);
        let mut has_failed = false;
        while let Some(suffix) = ["", MARKER_SUFFIX].get(at.passes / passes_for_each_suffix) {
            let shard = at.passes % shards;
            let page = client
                .request(shard, client.session.scan(shard, prefixes.stem(), suffix, at.cursor))
                .await;
            // A page and its deletes take a round trip each. A page that keeps failing is no progress.
            if page.is_some() && !has_failed {
                self.progress.lock().of_scans = Some(Instant::now());
            }
            has_failed = true;
            if let Some((mut keys, next)) = page {
                keys.retain(|key| prefixes.matches(key) && !key.contains(PROBE));
                // A key that is moving may belong to a shard that is away.
                at.has_skipped_a_shard |=
                    keys.extract_if(.., |key| !client.serves(key)).count() > 0;
                if !delete(client, &keys).await.contains(&false) {
                    self.progress.lock().of_scans = Some(Instant::now());
                    at.cursor = next;
                    has_failed = false;
                }
            }
            if has_failed {
                if client.shards[shard].is_usable() || client.usable_shards().next().is_none() {
                    sleep(RETRY_AFTER).await;
                    continue;
                }
                at.has_skipped_a_shard = true;
                at.cursor = 0;
                has_failed = false;
            }
            if at.cursor == 0 {
                at.passes += 1;
            }
            if let Some(running) = &mut self.ledger.lock().scans.running {
                running.position = at.clone();
            }
        }
        while !publish(client, self.notice(&[], prefixes)).await {
            sleep(RETRY_AFTER).await;
        }
        at
    }
}
