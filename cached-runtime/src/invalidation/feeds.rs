//! The names that feeds are responsible for, and which of them may not be served for now.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use futures_util::future::BoxFuture;
use parking_lot::RwLock;

use crate::key::{Key, Name, Prefixes};
use crate::stats::Throttle;

/// Describes the names that a [`Feed`](crate::feed::Feed) invalidates.
pub trait Coverage: Send + Sync + 'static {
    /// How they start.
    fn prefixes(&self) -> Vec<Key>;

    /// The names that the feed would invalidate in place of a reader's `name`, if it spells that
    /// otherwise. The reader's entry then depends on them. It is called on every miss.
    ///
    /// # Errors
    /// If the feed should cover `name` and cannot. The call is then not cached.
    fn aliases(&self, name: &str) -> Result<Vec<Key>, Unreachable>;

    /// Ends once the feed has invalidated for all changes so far. `assert_invalidates` waits for it.
    fn catch_up(&self) -> BoxFuture<'_, ()>;
}

/// A reader has a name that its feed would never invalidate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Unreachable;

pub(crate) struct FeedState {
    pub id: u128,
    pub name: String,
    pub coverage: Arc<dyn Coverage>,
    pub suspended: Prefixes,
    pub is_closed: bool,
}

impl FeedState {
    pub fn prefixes(&self) -> Prefixes {
        self.coverage.prefixes().into_iter().map(|key| key.0).collect()
    }
}

#[derive(Default)]
pub(crate) struct Feeds {
    all: RwLock<Vec<FeedState>>,
    /// These spare most misses the lock.
    has_any: AtomicBool,
    has_suspended: AtomicBool,
    warning: Throttle,
}

impl Feeds {
    pub fn add(&self, feed: FeedState) {
        self.all.write().push(feed);
        self.has_any.store(true, SeqCst);
    }

    /// Changes one feed, unless it is closed. Gives what that leaves it suspending.
    pub fn change(&self, id: u128, change: impl FnOnce(&mut FeedState)) -> Prefixes {
        let mut all = self.all.write();
        let Some(own) = all.iter_mut().find(|feed| feed.id == id && !feed.is_closed) else {
            return Prefixes::default();
        };
        change(own);
        let name = own.name.clone();
        let open = all.iter().filter(|feed| feed.name == name && !feed.is_closed);
        let covered = Prefixes::from_iter(open.flat_map(|feed| feed.prefixes().to_vec()));
        for feed in all.iter_mut().filter(|feed| feed.name == name && feed.is_closed) {
            feed.suspended =
                feed.suspended.iter().filter(|prefix| !covered.matches(prefix)).cloned().collect();
        }
        all.retain(|feed| !feed.is_closed || !feed.suspended.is_empty());
        self.has_suspended.store(all.iter().any(|feed| !feed.suspended.is_empty()), SeqCst);
        all.iter().find(|feed| feed.id == id).map(|own| own.suspended.clone()).unwrap_or_default()
    }

    #[cfg(feature = "verify")]
    pub async fn catch_up(&self) {
        let all = Vec::from_iter(self.all.read().iter().map(|feed| feed.coverage.clone()));
        futures_util::future::join_all(all.iter().map(|coverage| coverage.catch_up())).await;
    }

    /// Whether an entry that has this name may be outdated with nobody to say so.
    pub fn is_suspended(&self, name: &str) -> bool {
        if !self.has_suspended.load(SeqCst) {
            return false;
        }
        let all = self.all.read();
        let Some(feed) = all.iter().find(|feed| feed.suspended.matches(name)) else { return false };
        if self.warning.allows() {
            let state = if feed.is_closed { "has been dropped" } else { "is not working" };
            tracing::warn!("calls are not cached, because the follower of {} {state}", feed.name);
        }
        true
    }

    /// The further names that an entry with `names` has to depend on.
    pub fn aliases<'a>(
        &self,
        names: impl Iterator<Item = &'a Name> + Clone,
    ) -> Result<Vec<Name>, Unreachable> {
        let mut aliases = Vec::new();
        if self.has_any.load(SeqCst) {
            for feed in self.all.read().iter() {
                for name in names.clone() {
                    aliases.extend(feed.coverage.aliases(name)?.into_iter().map(|alias| alias.0));
                }
            }
            aliases.retain(|alias| !names.clone().any(|name| name == alias));
            aliases.sort_unstable();
            aliases.dedup();
        }
        Ok(aliases)
    }
}
