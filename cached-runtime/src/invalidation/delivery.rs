//! The loop that carries the ledger to L2, and the delivery of keys.

use std::pin::pin;
use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::{Instant, sleep};

use super::Invalidator;
use super::ledger::{Achieved, Batch};
use super::records::RENEW_EVERY;
use super::rollback::Look;
use crate::codec::marker_of;
use crate::jobs::{Jobs, TICK};
use crate::key::Name;
use crate::l2::{L2Client, Op, PROBE, Reply};

pub(super) const RETRY_AFTER: Duration = Duration::from_millis(50);
/// Looking for retries holds the ledger's lock, so with many keys it is done less often.
const RETRY_AFTER_EACH_KEY: Duration = Duration::from_micros(10);
const LOOK_EVERY: Duration = Duration::from_millis(500);

/// A batch in flight. However it ends, the ledger hears of it.
struct Sent<'a> {
    invalidator: &'a Invalidator,
    batch: Batch,
    achieved: Vec<Achieved>,
}

impl Drop for Sent<'_> {
    fn drop(&mut self) {
        self.invalidator.change(|ledger| ledger.finish_batch(&self.batch, &self.achieved));
    }
}

impl Invalidator {
    /// Runs for as long as the session lasts. No batch waits for another.
    pub(super) async fn deliver(&self, client: &L2Client) {
        let mut in_flight = FuturesUnordered::new();
        let mut jobs = Jobs::default();
        let mut tick = pin!(sleep(TICK));
        self.start_due_jobs(&mut jobs, client);
        loop {
            while let Some(sent) = self.next_batch() {
                in_flight.push(self.send(client, sent));
            }
            let count = in_flight.len();
            tokio::select! {
                biased;
                () = &mut tick => {
                    self.start_due_jobs(&mut jobs, client);
                    tick.as_mut().reset(Instant::now() + TICK);
                }
                () = jobs.next() => {}
                Some(()) = in_flight.next() => {}
                () = self.has_prefixes.notified() => jobs.start("scan", Duration::ZERO, self.scan_all(client)),
                () = async { self.has_keys.notified().await; client.gather(count).await } => {}
            }
        }
    }

    fn start_due_jobs<'a>(&'a self, jobs: &mut Jobs<'a>, client: &'a L2Client) {
        let can_advance = |key: &str, done: Achieved| {
            (!done.entry && client.serves(key)) || (!done.marker && client.serves(&marker_of(key)))
        };
        let retrying = async move { self.ledger.lock().retry(can_advance) };
        // Together these reads are one command.
        let looking = async {
            tokio::join!(
                self.take_over_records(client),
                self.look_for_loss(client),
                self.look_for_rollbacks(client, Look::Later)
            )
        };
        jobs.start("retry", RETRY_AFTER_EACH_KEY * self.unconfirmed_count() as u32, retrying);
        jobs.start("scan", Duration::ZERO, self.scan_all(client));
        if !client.session.is_in_process() {
            jobs.start("record", RENEW_EVERY - TICK / 2, self.renew_record(client));
            jobs.start("checkpoints", Duration::ZERO, self.write_checkpoints(client));
            jobs.start("look", self.l2.activity.interval(LOOK_EVERY), looking);
        }
    }

    /// For a store in this process, whose tasks may be on a runtime that nobody drives.
    pub(super) async fn deliver_now(&self, client: &L2Client) {
        while let Some(sent) = self.next_batch() {
            self.send(client, sent).await;
        }
        self.scan_all(client).await;
    }

    fn next_batch(&self) -> Option<Sent<'_>> {
        let batch = self.ledger.lock().next_batch()?;
        Some(Sent { invalidator: self, batch, achieved: Vec::new() })
    }

    /// Deletes the entries, then the markers, and then publishes: a load that makes a new marker must
    /// find no old entry. If one of the three steps fails for a key, the other two still run, so
    /// that living shards serve nothing stale, and all three are retried.
    async fn send(&self, client: &L2Client, mut sent: Sent<'_>) {
        let keys = &sent.batch.keys;
        let markers = Vec::from_iter(keys.iter().map(|key| marker_of(key)));
        let notice = self.notice(keys, &[]);
        if client.shards.len() == 1 {
            match client.request(0, client.session.delete(keys, &markers, notice.clone())).await {
                Some(true) => {
                    self.progress.lock().of_keys = Some(Instant::now());
                    sent.achieved = vec![Achieved::ALL; keys.len()];
                    return;
                }
                Some(false) => {}
                None => return,
            }
        }
        let step = async |keys| {
            let gone = delete(client, keys).await;
            if gone.contains(&true) {
                self.progress.lock().of_keys = Some(Instant::now());
            }
            gone
        };
        let entries = step(keys).await;
        let markers = step(&markers).await;
        if publish(client, notice).await {
            sent.achieved = entries
                .into_iter()
                .zip(markers)
                .map(|(entry, marker)| Achieved { entry, marker })
                .collect();
        }
    }
}

/// Whether each key is gone.
pub(super) async fn delete(client: &L2Client, keys: &[Name]) -> Vec<bool> {
    let replies = client.run(keys.iter().cloned().map(Op::Delete).collect()).await;
    replies.iter().map(|reply| *reply == Reply::Done).collect()
}

/// Any shard passes a notice on to all.
pub(super) async fn publish(client: &L2Client, notice: Bytes) -> bool {
    for key in client.usable_shards().filter_map(|shard| client.session.key_on(shard, PROBE)) {
        if client.run_one(Op::Publish { key, notice: notice.clone() }).await == Reply::Done {
            return true;
        }
    }
    false
}
