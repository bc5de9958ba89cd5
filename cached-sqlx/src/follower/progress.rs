//! How far a mapping's changes have been invalidated in L2. Its followers share that there, so that
//! a change is delivered once, and a new instance goes on where the last one has stopped.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use cached_runtime::feed::{Delivery, Feed};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep};

use crate::cursor::Cursor;
use crate::followed::Followed;
use crate::schema::number_of;

/// Without it, a follower starts by invalidating all that it covers.
const KEEP_FOR: Duration = Duration::from_secs(7 * 24 * 3600);
/// An idle cursor is saved too, so that pruning does not overtake it.
const SAVE_EVERY: Duration = Duration::from_secs(10);
const RETRY_AFTER: Duration = Duration::from_millis(500);

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Progress {
    pub cursor: Cursor,
    /// Of the tables as they were when it was read, by their numbers.
    pub fingerprints: BTreeMap<u64, u64>,
}

impl Progress {
    /// A follower that had an older schema may have made other names of a change, or none.
    pub fn knows(&self, table: &Followed) -> bool {
        self.fingerprints.get(&table.source) == Some(&table.fingerprint)
    }
}

/// Progress, with the number of the round that has made it.
#[derive(Clone, Default)]
pub(super) struct Mark {
    pub round: u64,
    pub progress: Progress,
}

#[derive(Default)]
struct Unconfirmed {
    deliveries: Vec<Delivery>,
    /// Whether an earlier one has failed.
    has_failed: bool,
    has_news: bool,
    mark: Option<Mark>,
}

/// Saves progress once L2 has confirmed what came before it.
pub(super) struct Recorder {
    mapping: u64,
    unconfirmed: Mutex<Unconfirmed>,
    has_work: Notify,
    is_stuck: AtomicBool,
    pub confirmed: watch::Sender<Mark>,
}

impl Recorder {
    pub fn new(mapping: u64) -> Self {
        Self {
            mapping,
            unconfirmed: Mutex::default(),
            has_work: Notify::new(),
            is_stuck: false.into(),
            confirmed: watch::Sender::default(),
        }
    }

    pub fn name(&self, epoch: &str) -> String {
        format!("{:x}:{:x}", self.mapping, number_of(epoch))
    }

    pub async fn load(&self, feed: &Feed, epoch: &str) -> Option<Progress> {
        serde_json::from_slice(&feed.load(&self.name(epoch)).await?).ok()
    }

    pub fn add(&self, delivery: Delivery) {
        let mut unconfirmed = self.unconfirmed.lock();
        unconfirmed.deliveries.push(delivery);
        unconfirmed.has_news = true;
    }

    /// Like [`add`](Self::add), and waits until L2 has taken it or is away.
    pub async fn wait_for(&self, delivery: Delivery) {
        let is_confirmed = delivery.confirmed().await;
        let mut unconfirmed = self.unconfirmed.lock();
        unconfirmed.has_failed |= !is_confirmed;
        unconfirmed.has_news = true;
    }

    pub fn reach(&self, mark: Mark) {
        self.unconfirmed.lock().mark = Some(mark);
        self.has_work.notify_one();
    }

    pub fn is_stuck(&self) -> bool {
        self.is_stuck.load(Relaxed)
    }

    pub async fn run(&self, feed: &Feed) {
        let mut saved_at = Instant::now();
        loop {
            self.has_work.notified().await;
            let mut taken = std::mem::take(&mut *self.unconfirmed.lock());
            let is_confirmed = confirm(feed, &mut taken).await;
            self.is_stuck.store(!is_confirmed, Relaxed);
            if !is_confirmed {
                let mut unconfirmed = self.unconfirmed.lock();
                unconfirmed.has_failed = true;
                unconfirmed.has_news = true;
                unconfirmed.mark = unconfirmed.mark.take().or(taken.mark);
                self.has_work.notify_one();
                continue;
            }
            let Some(mark) = taken.mark else { continue };
            if taken.has_news || saved_at.elapsed() > SAVE_EVERY {
                let bytes = serde_json::to_vec(&mark.progress).unwrap_or_default();
                feed.store(&self.name(&mark.progress.cursor.epoch), &bytes, KEEP_FOR).await;
                saved_at = Instant::now();
            }
            self.confirmed.send_replace(mark);
        }
    }
}

async fn confirm(feed: &Feed, taken: &mut Unconfirmed) -> bool {
    if taken.has_failed {
        sleep(RETRY_AFTER).await;
        return feed.redeliver().confirmed().await;
    }
    for delivery in taken.deliveries.drain(..) {
        if !delivery.confirmed().await {
            return false;
        }
    }
    true
}
