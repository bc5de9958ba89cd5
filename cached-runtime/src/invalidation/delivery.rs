//! Carries the journal to the store.

use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use super::Invalidator;
use super::journal::Kind;
use crate::codec::{MARKER_SUFFIX, marker_of};
use crate::key::Name;
use crate::l2::{Answered, Cursor, L2Client, Unavailable};

/// Names in one script, which Redis runs in about a millisecond.
const BATCH: usize = 256;
const RETRY_AFTER: Duration = Duration::from_millis(50);

impl Invalidator {
    pub fn start_delivery(self: &Arc<Self>, client: &Arc<L2Client>, tasks: &mut JoinSet<()>) {
        tasks.extend(
            [Kind::Keys, Kind::Prefixes].map(|kind| self.clone().deliver(client.clone(), kind)),
        );
    }

    /// Delivers one queue for as long as `client` lasts.
    async fn deliver(self: Arc<Self>, client: Arc<L2Client>, kind: Kind) {
        loop {
            let (names, end) = self.journal.lock().queue(kind).next_batch(BATCH);
            match kind {
                _ if names.is_empty() => {
                    self.has_work[kind as usize].notified().await;
                    continue;
                }
                Kind::Keys => self.deliver_keys(&client, &names).await,
                Kind::Prefixes => self.deliver_prefixes(&client, &names).await,
            }
            let mut journal = self.journal.lock();
            journal.queue(kind).confirm(end);
            journal.queue(kind).progressed = Some(Instant::now());
            drop(journal);
            self.has_news.notify_waiters();
        }
    }

    /// Keeps those who wait for a scan waiting.
    fn note_scan_progress(&self) {
        self.journal.lock().prefixes.progressed = Some(Instant::now());
    }

    async fn deliver_keys(&self, client: &L2Client, keys: &[Name]) {
        let markers: Vec<Name> = keys.iter().map(|key| marker_of(key)).collect();
        retry_forever(client, || client.session.delete(keys, &markers, self.notice(keys, &[])))
            .await;
    }

    /// Entries go before markers: a load that makes a new marker must find no old entry.
    async fn deliver_prefixes(&self, client: &L2Client, prefixes: &[Name]) {
        let stem = prefixes.iter().map(|prefix| &**prefix).reduce(common_start).unwrap_or_default();
        for suffix in ["", MARKER_SUFFIX] {
            let mut cursor = Some(Cursor::default());
            while let Some(from) = cursor {
                let mut page =
                    retry_forever(client, || client.session.scan(stem, suffix, from)).await;
                page.keys.retain(|key| prefixes.iter().any(|prefix| key.starts_with(&**prefix)));
                self.note_scan_progress();
                for keys in page.keys.chunks(BATCH) {
                    retry_forever(client, || client.session.delete(keys, &[], None)).await;
                    self.note_scan_progress();
                }
                cursor = page.next;
            }
        }
        retry_forever(client, || client.session.delete(&[], &[], self.notice(&[], prefixes))).await;
    }
}

/// Repeats one step until it succeeds, so that a long scan need not start over.
async fn retry_forever<'a, T>(client: &L2Client, request: impl Fn() -> Answered<'a, T>) -> T {
    loop {
        if client.is_usable() {
            match client.with_deadline(request()).await {
                Ok(Ok(answer)) => return answer,
                Ok(Err(error)) => client.warn_of(&error),
                Err(Unavailable) => {}
            }
        }
        sleep(RETRY_AFTER).await;
    }
}

fn common_start<'a>(a: &'a str, b: &'a str) -> &'a str {
    let same = a.chars().zip(b.chars()).take_while(|(a, b)| a == b);
    &a[..same.map(|(c, _)| c.len_utf8()).sum()]
}
