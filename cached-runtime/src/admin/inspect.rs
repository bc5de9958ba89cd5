//! What operators can ask about single keys.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::cache::Cache;
use crate::codec::{Body, MAGIC, marker_of};
use crate::function::Instantiation;
use crate::key::{Key, Name, parts_of};
use crate::l2::{L2Client, Op, Reply};

/// One of [`Cache::hot_keys`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct HotKey {
    /// The rendered key.
    pub key: String,
    /// The template that it came from.
    pub template: String,
    /// The text of each placeholder, unescaped. A part over 128 bytes shows only its hash.
    pub parts: Vec<String>,
    /// Its share of the recent L1 hits, from 0 to 1, estimated from a sample.
    pub share: f64,
}

/// Where one key is, and for how long. It never shows the value.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Inspection {
    /// How long this instance's L1 will keep it, if it has it.
    pub l1: Option<Duration>,
    /// What L2 holds.
    pub l2: L2State,
    /// Whether this instance has invalidated it, and L2 has yet to confirm that.
    pub invalidation_queued: bool,
}

/// What L2 holds under a key.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum L2State {
    /// L2 did not answer.
    Unavailable,
    /// Nothing.
    Absent,
    /// A string that this library did not write.
    Foreign,
    /// No value that this release can read: a load is running, or has just ended without storing
    /// one, as the first load does that learns a new name.
    NoValue,
    /// An entry.
    #[non_exhaustive]
    Entry {
        /// How long it stays fresh. Zero if it is stale.
        fresh_for: Duration,
        /// Its size in L2.
        bytes: usize,
        /// Whether it remembers "nothing".
        is_null: bool,
        /// The names that it was built from.
        dependencies: Vec<String>,
        /// Whether one of those has been invalidated since, which makes it a miss.
        is_outdated: bool,
    },
}

impl Cache {
    /// The `count` keys with the most L1 hits lately, hottest first.
    pub fn hot_keys(&self, count: usize) -> Vec<HotKey> {
        let describe = |(name, function, share): (Name, &Instantiation, f64)| HotKey {
            parts: (parts_of(&name, &function.texts).into_iter().flatten())
                .map(|part| percent_encoding::percent_decode_str(part).decode_utf8_lossy().into())
                .collect(),
            key: name.to_string(),
            template: function.definition.template.into(),
            share,
        };
        self.l1().lock().hot_keys(count).into_iter().map(describe).collect()
    }

    /// Says where `key` is and for how long. It changes nothing, and counts as no hit. It first
    /// waits for this instance's fills to reach L2.
    pub async fn inspect(&self, key: impl Into<Key>) -> Inspection {
        let instance = self.running_instance();
        let key = key.into();
        instance.finish_fills().await;
        let l1 = instance.l1.lock().time_left(&key.0);
        let invalidation_queued = instance.invalidator.is_pending(&key.0);
        let l2 = async { l2_state(&*instance.l2.client()?, key).await }.await;
        Inspection { l1, l2: l2.unwrap_or(L2State::Unavailable), invalidation_queued }
    }
}

async fn l2_state(client: &L2Client, key: Key) -> Option<L2State> {
    let entry = match client.run([Op::Get(key.0)].into()).await.pop()? {
        Reply::Found(entry) if entry.starts_with(&MAGIC) => entry,
        Reply::Found(_) => return Some(L2State::Foreign),
        Reply::Absent => return Some(L2State::Absent),
        _ => return None,
    };
    let Some(body) = Body::read(&entry, None) else { return Some(L2State::NoValue) };
    let reads = body.dependencies.iter().map(|(name, _)| Op::Get(marker_of(name))).collect();
    let markers = Some(client.run(reads).await).filter(|all| !all.iter().any(Reply::is_failure))?;
    let recorded = body.dependencies.iter().map(|(_, token)| Some(*token));
    Some(L2State::Entry {
        fresh_for: Duration::from_millis(body.fresh_until.saturating_sub(client.clock.now())),
        bytes: entry.len(),
        is_null: body.is_null,
        is_outdated: !markers.iter().map(Reply::token).eq(recorded),
        dependencies: body.dependencies.iter().map(|(name, _)| name.to_string()).collect(),
    })
}
