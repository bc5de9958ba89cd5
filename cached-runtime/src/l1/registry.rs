//! Everything that changes L1 under its lock: flights, new entries and invalidation.

use std::collections::VecDeque;
use std::collections::hash_map::Entry as MapEntry;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::MutexGuard;
use seize::{Guard, LocalGuard};
use smallvec::SmallVec;
use tokio::time::Instant;

use super::eviction::{Change, Changes};
use super::hot::HotKeys;
use super::links::{ByName, Links, hash_name};
use super::log::Log;
use super::table::{Entry, Insert};
use super::{Answer, Flights, Follower, Keep, L1, SAMPLES};
use crate::codec::Stamp;
use crate::key::{EntryId, MissedKey, Name};

/// Enough to tell the eviction policy of nearly every hit, up to a hit ratio of 90%.
const SAMPLES_PER_MISS: usize = 8;

/// An entry this heavy is freed at once, and not in a batch that could overshoot the capacity.
const HEAVY: u32 = 16 << 10;
const MAX_TOMBSTONES: usize = 128;

/// A flight that callers can join, and whose value L1 may keep. Invalidating its key detaches it.
pub(super) struct Attached {
    pub flights: Arc<Flights>,
    pub at: usize,
    /// After failures, several flights of one key run side by side. This tells them apart.
    retry_slot: usize,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Ending {
    /// No invalidation has overtaken the flight.
    Current,
    /// Its key was invalidated.
    Detached,
    /// One of its answer's dependencies was.
    Outdated,
}

#[derive(Default)]
pub(super) struct Registry {
    pub links: Links,
    pub flights: ByName<SmallVec<Attached, 1>>,
    pub log: Log,
    /// How many passes over all entries are removing some. A value could be built on one that
    /// they have yet to reach.
    pub passes: usize,
    /// Invalidated entries that stay in their table for a moment, dead, to be replaced. papaya
    /// never reuses the place of a removed key, so removing a busy key at each write would have
    /// the whole table rebuilt every eighty writes or so. Among 100,000 entries, a write
    /// and a reload take 3 µs with these, and 57 µs without.
    tombstones: VecDeque<EntryId>,
    /// `None` until the eviction policy has started.
    pub changes: Option<Changes>,
    pub hot: HotKeys,
    /// No entry expires before this.
    pub next_expiry: Option<Instant>,
}

pub(crate) struct Locked<'a> {
    l1: &'a L1,
    pub(super) registry: MutexGuard<'a, Registry>,
    /// While this lives, the tables free nothing that is removed. It is dropped after the lock,
    /// so no user's `Drop` runs under that.
    guard: LocalGuard<'a>,
}

impl L1 {
    pub fn lock(&self) -> Locked<'_> {
        Locked { l1: self, guard: self.collector.enter(), registry: self.registry.lock() }
    }
}

impl Locked<'_> {
    /// How many invalidations this instance has seen.
    pub fn invalidations(&self) -> u64 {
        self.registry.log.position
    }

    /// Whether any of `names` may have been invalidated after the first `count` invalidations.
    pub fn has_invalidated<'n>(
        &self,
        count: u64,
        mut names: impl Iterator<Item = &'n Name>,
    ) -> bool {
        names.any(|name| self.registry.log.has_since(count, name))
    }

    /// Joins another call's flight of `own`'s key at `at`, if there is one that `is_wanted`.
    pub fn follow(
        &self,
        own: &Flights,
        at: usize,
        retry_slot: usize,
        is_wanted: impl Fn(&Flights) -> bool,
    ) -> Option<Follower> {
        let wanted = &own.all[at];
        let Attached { flights, at, .. } =
            self.registry.flights.get(&wanted.name_hash)?.iter().rfind(|other| {
                other.retry_slot == retry_slot
                    && other.flights.key(other.at).packed == wanted.key.packed
                    && is_wanted(&other.flights)
            })?;
        let flight = &flights.all[*at];
        if *flights.deadline.lock() <= Instant::now()
            || self.has_invalidated(flights.began.load(Relaxed), flight.key.declared.iter())
        {
            return None;
        }
        Some(Follower {
            flights: flights.clone(),
            at: *at,
            number: flight.followers.fetch_add(1, Relaxed),
        })
    }

    /// If the key has an entry that is not freed yet, even an expired or invalidated one, gives
    /// that entry's dependencies.
    pub fn lead(
        &mut self,
        flights: &Arc<Flights>,
        at: usize,
        retry_slot: usize,
    ) -> Option<Vec<Name>> {
        let flight = &flights.all[at];
        flights.began.store(self.invalidations(), Relaxed);
        let attached = Attached { flights: flights.clone(), at, retry_slot };
        self.registry.flights.entry(flight.name_hash).or_default().push(attached);
        Some(self.entry(flight.key.packed.id)?.dependencies().to_vec())
    }

    /// False if it was not attached.
    pub(super) fn detach(&mut self, flights: &Arc<Flights>, at: usize) -> bool {
        let MapEntry::Occupied(mut all) = self.registry.flights.entry(flights.all[at].name_hash)
        else {
            return false;
        };
        let is_it = |other: &Attached| Arc::ptr_eq(&other.flights, flights) && other.at == at;
        let Some(place) = all.get().iter().position(is_it) else { return false };
        all.get_mut().remove(place);
        if all.get().is_empty() {
            all.remove();
        }
        true
    }

    pub(super) fn end_flight(
        &mut self,
        flights: &Arc<Flights>,
        at: usize,
        answer: &Answer,
    ) -> Ending {
        // The miss counts towards the key's popularity too.
        self.tell_policy(Change::Used(flights.key(at).packed.id));
        self.read_samples(SAMPLES_PER_MISS);
        let was_attached = self.detach(flights, at);
        if self.has_invalidated(flights.began.load(Relaxed), answer.names())
            || (self.registry.passes > 0 && !answer.dependencies.is_empty())
        {
            Ending::Outdated
        } else if was_attached && self.l1.is_enabled() {
            Ending::Current
        } else {
            Ending::Detached
        }
    }

    pub(super) fn entry(&self, id: EntryId) -> Option<&Entry> {
        self.l1.table(id)?.entry(id, &self.guard)
    }

    pub(super) fn keep(
        &mut self,
        id: EntryId,
        mut entry: Entry,
        keep: Keep,
        answer: &Answer,
        insert: Insert<'_>,
    ) {
        let Some(table) = self.l1.table(id) else { return };
        let is_hot = keep.ttl_if_hot != keep.ttl && self.registry.hot.is_hot(id);
        let expires = entry.start(if is_hot { keep.ttl_if_hot } else { keep.ttl }, answer);
        self.expect_expiry(expires);
        self.kill(id);
        for name in entry.names() {
            self.registry.links.insert(hash_name(name), id);
        }
        table.counters().entries.add(1);
        table.counters().bytes.add(entry.weight.into());
        self.l1.admission.used.fetch_add(entry.weight.into(), Relaxed);
        self.tell_policy(Change::Inserted(id, entry.weight));
        insert(id, entry, &self.guard);
    }

    pub(super) fn expect_expiry(&mut self, at: Instant) {
        let next = &mut self.registry.next_expiry;
        *next = Some(next.map_or(at, |other| other.min(at)));
    }

    /// For a value whose dependencies were proven only after it had entered L1.
    pub fn restamp(&self, key: &MissedKey, old: Stamp, new: Stamp) {
        if let Some(entry) = self.entry(key.packed.id)
            && entry.stamp() == old
        {
            entry.set_stamp(new);
        }
    }

    /// Invalidates `key`, unless another value has taken the place of the one with this stamp.
    pub fn invalidate_stamped(&mut self, key: &MissedKey, stamp: Stamp) {
        if self.entry(key.packed.id).is_some_and(|entry| entry.stamp() == stamp && !entry.is_dead())
        {
            self.invalidate(&key.name);
        }
    }

    /// Makes an entry a miss and stops counting it. Gives its weight, unless it was dead.
    fn kill(&mut self, id: EntryId) -> Option<u32> {
        let table = self.l1.table(id)?;
        let entry = table.entry(id, &self.guard).filter(|entry| entry.kill())?;
        let weight = entry.weight;
        for name in entry.names() {
            self.registry.links.remove(hash_name(name), id);
        }
        table.counters().entries.sub(1);
        table.counters().bytes.sub(weight.into());
        self.l1.admission.used.fetch_sub(weight.into(), Relaxed);
        self.tell_policy(Change::Removed(id));
        Some(weight)
    }

    /// Takes an entry out of its table, unless a live one has replaced it.
    fn free_if_dead(&self, id: EntryId) {
        if let Some(table) = self.l1.table(id)
            && let Some(entry) = table.entry(id, &self.guard)
            && entry.is_dead()
        {
            table.remove(id, &self.guard);
            if entry.weight >= HEAVY {
                self.guard.flush();
            }
        }
    }

    /// False if there was no such entry.
    pub fn remove(&mut self, id: EntryId) -> bool {
        let was_there = self.kill(id).is_some();
        if was_there {
            self.free_if_dead(id);
        }
        was_there
    }

    /// Drops the entries that have this key or depend on it, and detaches its flights.
    pub fn invalidate(&mut self, name: &str) {
        let hash = hash_name(name);
        self.registry.log.add_name(hash);
        self.registry.flights.remove(&hash);
        for id in self.registry.links.of(hash) {
            match self.kill(id) {
                Some(..HEAVY) if self.registry.tombstones.contains(&id) => {}
                Some(..HEAVY) => self.registry.tombstones.push_back(id),
                _ => self.free_if_dead(id),
            }
            self.free_tombstones(MAX_TOMBSTONES);
        }
    }

    fn free_tombstones(&mut self, keep: usize) {
        while self.registry.tombstones.len() > keep
            && let Some(id) = self.registry.tombstones.pop_front()
        {
            self.free_if_dead(id);
        }
    }

    fn tell_policy(&mut self, change: Change) {
        if let Some(changes) = &mut self.registry.changes {
            changes.record(change, &self.l1.admission);
        } else if self.l1.admission.needs_policy() {
            self.l1.admission.is_eviction_due.store(true, Relaxed);
        }
    }

    fn read_samples(&mut self, then_want: usize) {
        let l1 = self.l1;
        let wanted = l1.samples_wanted.load(Relaxed).max(0) as usize;
        if wanted == SAMPLES {
            return;
        }
        for id in std::iter::from_fn(|| l1.samples.pop()).take(SAMPLES) {
            self.tell_policy(Change::Used(id));
            self.registry.hot.record(id);
        }
        l1.samples_wanted.store(SAMPLES.min(wanted + then_want) as isize, Relaxed);
    }

    pub(super) fn tidy(&mut self) {
        self.read_samples(SAMPLES);
        let name_of = |id| Some(self.l1.table(id)?.entry(id, &self.guard)?.name().into());
        self.registry.hot.tidy(name_of);
        self.free_tombstones(0);
        self.guard.flush();
    }
}

#[cfg(feature = "admin")]
impl Locked<'_> {
    /// How long the entry with this key has left.
    pub fn time_left(&self, name: &str) -> Option<std::time::Duration> {
        let entries =
            self.registry.links.of(hash_name(name)).into_iter().filter_map(|id| self.entry(id));
        let own = entries.filter(|entry| entry.name() == name);
        own.map(|entry| entry.time_left(Instant::now())).max().filter(|left| !left.is_zero())
    }

    /// The `count` hottest keys, each with its function and its share of the samples.
    pub fn hot_keys(
        &mut self,
        count: usize,
    ) -> Vec<(Name, &'static crate::function::Instantiation, f64)> {
        self.tidy();
        let describe = |(id, name, share)| Some((name, self.l1.table(id)?.function(), share));
        self.registry.hot.top(count).into_iter().filter_map(describe).collect()
    }
}
