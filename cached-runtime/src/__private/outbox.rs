//! What `cached-sqlx` calls.

use super::AGAIN_AFTER;
use crate::cache::Cache;
use crate::invalidation::{Owed, Targets};
use crate::key::Key;

/// True once L2 has confirmed them.
pub async fn invalidate_rendered(cache: &Cache, keys: Vec<Key>, prefixes: Vec<Key>) -> bool {
    let [keys, prefixes] = [keys, prefixes].map(|keys| keys.into_iter().map(|key| key.0).collect());
    let mut targets = Targets { keys, prefixes };
    targets.dedup();
    let invalidator = &cache.running_instance().invalidator;
    let is_confirmed = invalidator.confirmed(invalidator.submit(&targets, Owed::default())).await;
    if is_confirmed {
        invalidator.repeat(&targets, Owed { again_after: AGAIN_AFTER, ..Owed::default() });
    }
    is_confirmed
}

/// Returns once this instance has acted on the notices that were published before the call.
pub async fn hear_all_notices(cache: &Cache) {
    cache.running_instance().invalidator.hear_all_notices().await;
}

pub fn namespace_of(cache: &Cache) -> &str {
    cache.prefix()
}
