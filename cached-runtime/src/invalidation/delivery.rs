//! Carries the journal to the store.

use std::mem::take;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::Invalidator;
use super::journal::{Achieved, Batch, Scan};
use crate::codec::{MARKER_SUFFIX, Token, marker_of};
use crate::key::Name;
use crate::l2::{L2Client, Op, PROBE, Reply};

const RETRY_AFTER: Duration = Duration::from_millis(50);
/// Looking for retries holds the journal's lock, so with many keys it is done less often.
const RETRY_AFTER_EACH_KEY: Duration = Duration::from_micros(10);

/// A batch on its way. However it ends, the journal hears of it.
struct Sent<'a> {
    invalidator: &'a Invalidator,
    batch: Batch,
    achieved: Vec<Achieved>,
}

impl Drop for Sent<'_> {
    fn drop(&mut self) {
        self.invalidator.journal.lock().finish_batch(&self.batch, &self.achieved);
        self.invalidator.has_delivered.notify_one();
    }
}

impl Invalidator {
    /// Delivers keys for as long as `client` lasts. No batch waits for another.
    pub(super) async fn deliver_keys(self: Arc<Self>, client: Arc<L2Client>) {
        let (mut away, mut next_retry) = (FuturesUnordered::new(), Instant::now());
        loop {
            if next_retry <= Instant::now() {
                let can_advance = |name: &str, done: Achieved| {
                    (!done.entry && client.serves(name))
                        || (!done.marker && client.serves(&marker_of(name)))
                };
                let count = self.journal.lock().retry(can_advance);
                next_retry = Instant::now() + RETRY_AFTER + RETRY_AFTER_EACH_KEY * count as u32;
            }
            away.extend(
                std::iter::from_fn(|| self.next_batch()).map(|sent| self.send(&client, sent)),
            );
            let (count, has_keys) = (away.len(), self.journal.lock().has_keys());
            tokio::select! {
                biased;
                Some(()) = away.next() => {}
                () = async { self.has_keys.notified().await; client.gather(count).await } => {}
                () = sleep_until(next_retry), if has_keys => {}
            }
        }
    }

    pub(super) async fn deliver_prefixes(self: Arc<Self>, client: Arc<L2Client>) {
        loop {
            self.scan_all(&client).await;
            // A shard that is back gives no signal.
            let _ = timeout(10 * RETRY_AFTER, self.has_prefixes.notified()).await;
        }
    }

    /// For a store in this process, whose tasks may be on a runtime that nobody drives.
    pub(super) async fn deliver_now(&self, client: &L2Client) {
        while let Some(sent) = self.next_batch() {
            self.send(client, sent).await;
        }
        self.scan_all(client).await;
    }

    /// Publishes a notice of its own, and waits for it to come back behind the others.
    pub async fn hear_all_notices(&self) {
        loop {
            let (key, (sender, heard)) =
                (Name::from(format!("{PROBE}:echo:{:x}", Token::new().0)), oneshot::channel());
            let notice = self.notice(std::slice::from_ref(&key), &[]);
            // Those of callers that have gone.
            self.echoes.lock().retain(|_, sender| !sender.is_closed());
            self.echoes.lock().insert(key, sender);
            if let Some(client) = self.l2.client()
                && publish(&client, notice).await
                && timeout(2 * self.l2.timeout, heard).await.is_ok()
            {
                return;
            }
            sleep(RETRY_AFTER).await;
        }
    }

    fn next_batch(&self) -> Option<Sent<'_>> {
        let batch = self.journal.lock().next_batch()?;
        Some(Sent { invalidator: self, batch, achieved: Vec::new() })
    }

    /// Entries go before markers: a load that makes a new marker must find no old entry. A key
    /// that fails a step still takes the others, so that living shards serve nothing stale, and
    /// takes all three again later.
    async fn send(&self, client: &L2Client, mut sent: Sent<'_>) {
        let keys = &sent.batch.names;
        let markers = Vec::from_iter(keys.iter().map(|key| marker_of(key)));
        let notice = self.notice(keys, &[]);
        if client.shards.len() == 1 {
            let Some(is_done) =
                client.request(0, client.session.delete(keys, &markers, notice.clone())).await
            else {
                return;
            };
            if is_done {
                self.note_progress(false);
                return sent.achieved = vec![Achieved { entry: true, marker: true }; keys.len()];
            }
        }
        let step = async |keys| {
            let gone = self.delete(client, keys).await;
            if gone.contains(&true) {
                self.note_progress(false);
            }
            gone
        };
        let (entries, markers) = (step(keys).await, step(&markers).await);
        let is_published = publish(client, notice).await;
        let achieved = |(entry, marker)| Achieved {
            entry: entry && is_published,
            marker: marker && is_published,
        };
        sent.achieved = entries.into_iter().zip(markers).map(achieved).collect();
    }

    /// Whether each key is gone.
    async fn delete(&self, client: &L2Client, keys: &[Name]) -> Vec<bool> {
        let replies = client.run(keys.iter().cloned().map(Op::Delete).collect()).await;
        replies.iter().map(|reply| *reply == Reply::Done).collect()
    }

    async fn scan_all(&self, client: &L2Client) {
        let Ok(_only_one) = self.scanning.try_lock() else { return };
        let next = || self.journal.lock().next_scan(client.is_whole());
        while let Some(scan) = next() {
            self.scan(client, scan).await;
            self.journal.lock().finish_scan();
            self.has_delivered.notify_one();
        }
    }

    /// Entries go before markers here too. Its progress is kept, for the next session to go on from.
    async fn scan(&self, client: &L2Client, mut scan: Scan) {
        let servers =
            Vec::from_iter(client.shards.iter().map(|shard| shard.replication_id.clone()));
        let shards = servers.len();
        if scan.servers != servers || servers[scan.passes % shards].is_none() {
            (scan.servers, scan.passes, scan.cursor, scan.has_skipped_a_shard) =
                (servers, 0, 0, false);
        }
        // A key that moves to a shard already scanned is missed once, so a Cluster gets two rounds.
        let (passes, mut has_failed) = (shards * shards.min(2), false);
        while let Some(suffix) = ["", MARKER_SUFFIX].get(scan.passes / passes) {
            let shard = scan.passes % shards;
            scan.cursor = match self
                .delete_page(client, shard, &mut scan, suffix, !take(&mut has_failed))
                .await
            {
                Some(next) => {
                    self.note_progress(true);
                    next
                }
                None if client.shards[shard].is_usable()
                    || client.usable_shards().next().is_none() =>
                {
                    has_failed = true;
                    sleep(RETRY_AFTER).await;
                    continue;
                }
                None => {
                    scan.has_skipped_a_shard = true;
                    0
                }
            };
            scan.passes += usize::from(scan.cursor == 0);
            self.journal.lock().note_position(&scan);
        }
        while !publish(client, self.notice(&[], &scan.prefixes)).await {
            sleep(RETRY_AFTER).await;
        }
    }

    /// Gives the next cursor.
    async fn delete_page(
        &self,
        client: &L2Client,
        shard: usize,
        scan: &mut Scan,
        suffix: &str,
        is_first_try: bool,
    ) -> Option<u64> {
        let page = client.session.scan(shard, scan.prefixes.stem(), suffix, scan.cursor);
        let (mut keys, next) = client.request(shard, page).await?;
        // A page and its deletes take a round trip each. A page that keeps failing is no progress.
        if is_first_try {
            self.note_progress(true);
        }
        keys.retain(|key| scan.prefixes.matches(key) && !key.contains(PROBE));
        // A key that is moving may belong to a shard that is away.
        scan.has_skipped_a_shard |= keys.extract_if(.., |key| !client.serves(key)).count() > 0;
        (!self.delete(client, &keys).await.contains(&false)).then_some(next)
    }
}

/// Any shard passes a notice on to all.
async fn publish(client: &L2Client, notice: Bytes) -> bool {
    for key in client.usable_shards().filter_map(|shard| client.session.key_on(shard, PROBE)) {
        let op = Op::Publish { key, notice: notice.clone() };
        if client.run_one(op).await == Reply::Done {
            return true;
        }
    }
    false
}
