//! Carries the journal to the store.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::Invalidator;
use super::journal::Kind;
use crate::entry::{MARKER_SUFFIX, marker_of};
use crate::key::Name;
use crate::store::{Answered, Cursor, Line, Unavailable};

/// Names in one script, which Redis runs in about a millisecond.
const BATCH: usize = 256;
const RETRY_AFTER: Duration = Duration::from_millis(50);

impl Invalidator {
    /// Delivers one lane for as long as `line` lasts.
    pub(super) async fn deliver(self: Arc<Self>, line: Arc<Line>, kind: Kind) {
        loop {
            let (names, end) = self.journal.lock().lane(kind).next_batch(BATCH);
            match kind {
                _ if names.is_empty() => {
                    self.work[kind as usize].notified().await;
                    continue;
                }
                Kind::Keys => self.deliver_keys(&line, &names).await,
                Kind::Prefixes => self.deliver_prefixes(&line, &names).await,
            }
            let _woken = {
                let mut journal = self.journal.lock();
                let lane = journal.lane(kind);
                lane.confirm(end);
                lane.progressed = Some(Instant::now());
                lane.waiters.take_up_to(end)
            };
        }
    }

    /// Keeps those who wait for a scan waiting.
    fn note_scan_progress(&self) {
        self.journal.lock().prefixes.progressed = Some(Instant::now());
    }

    async fn deliver_keys(&self, line: &Line, keys: &[Name]) {
        let markers: Vec<Name> = keys.iter().map(|key| marker_of(key)).collect();
        insist(line, || line.session.delete(keys, &markers, self.notice(keys, &[]))).await;
    }

    /// Entries go before markers: a load that makes a new marker must find no old entry.
    async fn deliver_prefixes(&self, line: &Line, prefixes: &[Name]) {
        let stem = prefixes.iter().map(|prefix| &**prefix).reduce(common_start).unwrap_or_default();
        for suffix in ["", MARKER_SUFFIX] {
            let mut cursor = Some(Cursor::default());
            while let Some(from) = cursor {
                let mut page = insist(line, || line.session.scan(stem, suffix, from)).await;
                page.keys.retain(|key| prefixes.iter().any(|prefix| key.starts_with(&**prefix)));
                self.note_scan_progress();
                for keys in page.keys.chunks(BATCH) {
                    insist(line, || line.session.delete(keys, &[], None)).await;
                    self.note_scan_progress();
                }
                cursor = page.next;
            }
        }
        insist(line, || line.session.delete(&[], &[], self.notice(&[], prefixes))).await;
    }
}

/// Repeats one step until it succeeds, so that a long scan need not start over.
async fn insist<'a, T>(line: &Line, request: impl Fn() -> Answered<'a, T>) -> T {
    loop {
        if line.is_usable() {
            match line.in_time(request()).await {
                Ok(Ok(answer)) => return answer,
                Ok(Err(error)) => line.warn_of(&error),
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
