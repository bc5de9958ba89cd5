//! What has to look at every entry. It reads the tables without the lock, and takes that only to
//! remove a few entries at a time.

use std::time::Duration;

use seize::OwnedGuard;
use tokio::task::yield_now;
use tokio::time::Instant;

use super::L1;
use super::registry::Attached;
use super::table::Entry;
use crate::key::{EntryId, Name, Prefixes};

/// The entries that are removed for each hold of the lock.
pub(super) const STEP: usize = 256;

impl L1 {
    pub(super) fn entries<'g>(
        &'g self,
        guard: &'g OwnedGuard<'_>,
    ) -> impl Iterator<Item = (EntryId, &'g Entry)> {
        let all = self.tables.iter().flat_map(|table| table.entries(guard));
        all.filter(|(_, entry)| !entry.is_dead())
    }

    /// Frees expired entries. It looks only if there can be any.
    pub async fn sweep(&self) {
        let now = Instant::now();
        if self.lock().registry.next_expiry.take_if(|at| *at <= now).is_none() {
            return;
        }
        let guard = self.collector.enter_owned();
        let mut expired = Vec::new();
        let mut least_left = crate::function::FOREVER;
        let mut entries: Box<dyn Iterator<Item = (EntryId, &Entry)> + Send> =
            Box::new(self.entries(&guard));
        for count in 1_usize.. {
            let Some((id, entry)) = entries.next() else { break };
            match entry.time_left(now) {
                Duration::ZERO => expired.push(id),
                left => least_left = least_left.min(left),
            }
            if count % (8 * STEP) == 0 {
                yield_now().await;
            }
        }
        drop(entries);
        drop(guard);
        self.lock().expect_expiry(now + least_left);
        for ids in expired.chunks(STEP) {
            self.remove_if(ids, |_, entry| entry.time_left(now).is_zero());
            yield_now().await;
        }
    }

    /// Asks again under the lock, since a newer entry may have taken an id's place.
    fn remove_if(&self, ids: &[EntryId], must_go: impl Fn(EntryId, &Entry) -> bool) {
        let mut locked = self.lock();
        for id in ids {
            if locked.entry(*id).is_some_and(|entry| must_go(*id, entry)) {
                locked.remove(*id);
            }
        }
    }

    /// Like [`invalidate`](super::Locked::invalidate), for every name that starts with one of `prefixes`.
    pub fn invalidate_prefixes(&self, prefixes: &[Name]) {
        let prefixes = Prefixes::from_iter(prefixes.iter().cloned());
        self.remove_matching(&prefixes, &|_, name| prefixes.matches(name));
    }

    /// Drops the entries of the functions with these templates, and detaches their flights.
    #[cfg(feature = "admin")]
    pub fn remove_functions(&self, templates: &[&str]) {
        let template_of = |id| Some(self.table(id)?.function().definition.template);
        self.remove_matching(&[], &|id, _| {
            template_of(id).is_some_and(|own| templates.contains(&own))
        });
    }

    /// A flight that begins during the pass may read an entry that has yet to go. So flights are
    /// detached, and `prefixes` are logged, after the pass as well as before it.
    fn remove_matching(&self, prefixes: &[Name], matches: &dyn Fn(EntryId, &str) -> bool) {
        let detach_flights = || {
            let mut locked = self.lock();
            prefixes.iter().for_each(|prefix| locked.registry.log.add_prefix(prefix.clone()));
            let is_named = |Attached { flights, at, .. }: &Attached| {
                matches(flights.key(*at).packed.id, &flights.key(*at).name)
            };
            locked.registry.flights.retain(|_, all| !all.iter().any(is_named));
            locked
        };
        detach_flights().registry.passes += 1;
        let must_go = |id, entry: &Entry| entry.names().any(|name| matches(id, name));
        let guard = self.collector.enter_owned();
        let ids = Vec::from_iter(
            self.entries(&guard).filter(|(id, entry)| must_go(*id, entry)).map(|(id, _)| id),
        );
        drop(guard);
        ids.chunks(STEP).for_each(|ids| self.remove_if(ids, must_go));
        detach_flights().registry.passes -= 1;
    }
}
