//! Everything that changes L1: flights, new entries, invalidation, eviction and expiry.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::hash::BuildHasher;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::MutexGuard;
use seize::{Guard, LocalGuard};
use smallvec::SmallVec;
use tokio::time::Instant;

use super::eviction::{Change, Policy};
use super::hot::HotKeys;
use super::log::Log;
use super::table::Entry;
use super::{Answer, Flight, Hasher, L1, Leader, Lifetime, SAMPLES};
use crate::codec::{Stamp, Value};
use crate::function::Instantiation;
use crate::key::{EntryId, MissedKey, Name, Prefixes};
use crate::liveness::Liveness;

/// Enough to tell the eviction policy of nearly every hit, up to a hit ratio of 90%.
const SAMPLES_PER_MISS: usize = 8;

/// An entry this heavy is freed at once, and not in a batch that could overshoot the capacity.
const HEAVY: u32 = 16 << 10;
const MAX_TOMBSTONES: usize = 128;

/// The links that a sweep looks at for each hold of the lock.
const SWEEP_STEP: usize = 256;

/// A name's hash, and an entry that the name's invalidation drops. If two names collide, an
/// entry is dropped that could have stayed.
type Link = (u64, EntryId);

#[derive(Default)]
pub(super) struct Registry {
    links: BTreeSet<Link>,
    /// The attached flights, by their name's hash. Invalidating the name detaches them. Nobody
    /// can join a detached flight, and L1 does not keep its value.
    flights: HashMap<u64, SmallVec<[Arc<Flight>; 1]>, Hasher>,
    log: Log,
    /// Invalidated entries that stay in their table for a moment, dead, to be replaced. papaya
    /// never reuses the place of a removed key, so removing a busy key at each write would have
    /// the whole table rebuilt every eighty writes or so. Among 100,000 entries, a write
    /// and a reload take 3 µs with these, and 57 µs without.
    tombstones: VecDeque<EntryId>,
    policy: Option<Policy>,
    hot: HotKeys,
    /// No entry expires before this.
    next_expiry: Option<Instant>,
    hasher: Hasher,
}

pub(crate) struct Locked<'a> {
    l1: &'a L1,
    registry: MutexGuard<'a, Registry>,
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

    fn hash(&self, name: &str) -> u64 {
        self.registry.hasher.hash_one(name)
    }

    /// Whether any of `names` may have been invalidated after the first `count` invalidations.
    pub fn has_invalidated<'n>(
        &self,
        count: u64,
        mut names: impl Iterator<Item = &'n Name>,
    ) -> bool {
        names.any(|name| self.registry.log.has_since(count, name, self.hash(name)))
    }

    /// Joins the flight of `key`, if there is one. No other follower gets the same number.
    pub fn follow(
        &self,
        key: &MissedKey,
        retry_slot: usize,
        now: Instant,
        holds_a_slot: bool,
    ) -> Option<(Arc<Flight>, usize)> {
        let flight = self.registry.flights.get(&self.hash(&key.name))?.iter().rfind(|flight| {
            flight.retry_slot == retry_slot
                && flight.key.packed == key.packed
                && !(holds_a_slot && flight.is_queued.load(Relaxed))
        })?;
        let is_of_use = *flight.deadline.lock() > now
            && !self.has_invalidated(flight.began, flight.key.declared.iter());
        is_of_use.then(|| (flight.clone(), flight.followers.fetch_add(1, Relaxed)))
    }

    pub fn lead(
        &mut self,
        l1: &Arc<L1>,
        key: &Arc<MissedKey>,
        retry_slot: usize,
        deadline: Instant,
        leader: &Arc<Liveness>,
    ) -> Leader {
        let ((is_queued, followers, outcome), began) = (Default::default(), self.invalidations());
        let (key, deadline, hash) = (key.clone(), deadline.into(), self.hash(&key.name));
        let flight = Arc::new(Flight {
            key,
            retry_slot,
            began,
            deadline,
            leader: leader.clone(),
            is_queued,
            followers,
            outcome,
        });
        self.registry.flights.entry(hash).or_default().push(flight.clone());
        Leader { l1: l1.clone(), flight, has_ended: false }
    }

    /// False if it was detached already.
    pub(super) fn detach(&mut self, flight: &Arc<Flight>) -> bool {
        let hash = self.hash(&flight.key.name);
        let Some(mut flights) = self.registry.flights.remove(&hash) else { return false };
        let at = flights.iter().position(|other| Arc::ptr_eq(other, flight));
        let was_attached = at.map(|at| flights.remove(at)).is_some();
        self.registry.flights.extend((!flights.is_empty()).then_some((hash, flights)));
        was_attached
    }

    /// Takes `copy` and keeps it, if no invalidation has overtaken `flight`. Returns whether
    /// one of the answer's dependencies was invalidated meanwhile.
    pub(super) fn end_flight(
        &mut self,
        flight: &Arc<Flight>,
        answer: &Answer,
        copy: &mut Option<(Entry, Value, Lifetime)>,
    ) -> bool {
        let (id, is_outdated) =
            (flight.key.packed.id, self.has_invalidated(flight.began, answer.names()));
        let may_keep = self.detach(flight) && !is_outdated && self.l1.is_enabled();
        // The miss counts towards the key's popularity too.
        self.tell_policy(Change::Used(id));
        self.read_samples(SAMPLES_PER_MISS);
        if let Some((mut entry, value, lifetime)) = copy.take_if(|_| may_keep) {
            let ttl = if self.registry.hot.is_hot(id) { lifetime.if_hot } else { lifetime.normal };
            let now = Instant::now();
            let ttl = ttl.min(answer.fresh_until - now);
            entry.start(now, ttl, answer.fresh_in_l2_until);
            self.expect_expiry(now + ttl);
            self.insert(id, entry, value);
        }
        self.evict(false);
        is_outdated
    }

    fn entry(&self, id: EntryId) -> Option<&Entry> {
        self.l1.table(id)?.entry(id, &self.guard)
    }

    /// Those of an entry that has just been invalidated or has expired, if it is not freed yet.
    pub fn former_dependencies(&self, id: EntryId) -> Vec<Name> {
        self.entry(id).map(|entry| entry.dependencies().to_vec()).unwrap_or_default()
    }

    /// For a value whose dependencies were proven only after it had entered L1.
    pub fn restamp(&self, id: EntryId, old: Stamp, new: Stamp) {
        if let Some(entry) = self.entry(id) {
            entry.restamp(old, new);
        }
    }

    fn insert(&mut self, id: EntryId, entry: Entry, value: Value) {
        let Some(table) = self.l1.table(id) else { return };
        self.kill(id);
        let Registry { links, hasher, .. } = &mut *self.registry;
        links.extend(entry.names().map(|name| (hasher.hash_one(name), id)));
        table.owner().1.entries.add(1);
        table.owner().1.bytes.add(entry.weight.into());
        self.l1.admission.used.fetch_add(entry.weight.into(), Relaxed);
        self.tell_policy(Change::Inserted(id, entry.weight));
        table.insert(id, entry, value, &self.guard);
    }

    /// Makes an entry a miss and stops counting it. Gives its weight, unless it was dead.
    fn kill(&mut self, id: EntryId) -> Option<u32> {
        let table = self.l1.table(id)?;
        let entry = table.entry(id, &self.guard).filter(|entry| entry.kill())?;
        let (Registry { links, hasher, .. }, weight) = (&mut *self.registry, entry.weight);
        entry.names().for_each(|name| _ = links.remove(&(hasher.hash_one(name), id)));
        table.owner().1.entries.sub(1);
        table.owner().1.bytes.sub(weight.into());
        self.l1.admission.used.fetch_sub(weight.into(), Relaxed);
        self.tell_policy(Change::Removed(id));
        Some(weight)
    }

    /// Takes an entry out of its table, unless a live one has replaced it.
    fn free_if_dead(&self, id: EntryId) {
        if let Some(weight) =
            self.entry(id).filter(|entry| entry.is_dead()).map(|entry| entry.weight)
        {
            self.l1.table(id).inspect(|table| table.remove(id, &self.guard));
            if weight >= HEAVY {
                self.guard.flush();
            }
        }
    }

    /// False if there was no such entry.
    pub fn remove(&mut self, id: EntryId) -> bool {
        self.kill(id).inspect(|_| self.free_if_dead(id)).is_some()
    }

    fn linked(&self, hash: u64) -> SmallVec<[EntryId; 2]> {
        self.registry.links.range((hash, 0)..=(hash, EntryId::MAX)).map(|link| link.1).collect()
    }

    /// Drops the entries that have this key or depend on it, and detaches its flights.
    pub fn invalidate(&mut self, name: &str) {
        let hash = self.hash(name);
        self.registry.log.add_name(hash);
        self.registry.flights.remove(&hash);
        for id in self.linked(hash) {
            match self.kill(id) {
                Some(..HEAVY) if self.registry.tombstones.contains(&id) => {}
                Some(..HEAVY) => self.registry.tombstones.push_back(id),
                _ => self.free_if_dead(id),
            }
            self.free_tombstones(MAX_TOMBSTONES);
        }
    }

    fn free_tombstones(&mut self, keep: usize) {
        while self.registry.tombstones.len() > keep {
            self.registry.tombstones.pop_front().inspect(|id| self.free_if_dead(*id));
        }
    }

    /// The same for every name that starts with one of `prefixes`. It looks at every entry.
    pub fn invalidate_prefixes(&mut self, prefixes: &[Name]) {
        let prefixes = Prefixes::from_iter(prefixes.iter().cloned());
        prefixes.iter().for_each(|prefix| self.registry.log.add_prefix(prefix.clone()));
        let matches = |name: &str| prefixes.matches(name);
        self.registry.flights.retain(|_, all| !all.iter().any(|flight| matches(&flight.key.name)));
        let is_named =
            |id: &EntryId| self.entry(*id).is_some_and(|entry| entry.names().any(matches));
        for id in Vec::from_iter(self.entry_ids().filter(is_named)) {
            self.remove(id);
        }
    }

    /// Drops the entries of the functions with these templates, and detaches their flights.
    pub fn remove_functions(&mut self, templates: &[&str]) {
        let l1 = self.l1;
        let is_named = |id: &EntryId| {
            l1.table(*id)
                .is_some_and(|table| templates.contains(&table.owner().0.definition.template))
        };
        self.registry
            .flights
            .retain(|_, all| !all.iter().any(|flight| is_named(&flight.key.packed.id)));
        self.entry_ids().filter(is_named).for_each(|id| _ = self.remove(id));
    }

    fn entry_ids(&self) -> impl Iterator<Item = EntryId> + use<> {
        let mut ids = Vec::from_iter(self.registry.links.iter().map(|link| link.1));
        ids.sort_unstable();
        ids.dedup();
        ids.into_iter()
    }

    /// A hit never looks at the mode: where L1 is off, it is simply empty.
    pub fn set_enabled(&mut self, is_enabled: bool) {
        self.l1.is_enabled.store(is_enabled, Relaxed);
        if !is_enabled {
            self.invalidate_prefixes(&["".into()]);
        }
    }

    /// How long the entry with this key has left.
    pub fn time_left(&self, name: &str) -> Option<Duration> {
        let entries = self.linked(self.hash(name)).into_iter().filter_map(|id| self.entry(id));
        let own = entries.filter(|entry| entry.name() == name);
        own.map(|entry| entry.time_left(Instant::now())).max().filter(|left| !left.is_zero())
    }

    fn tell_policy(&mut self, change: Change) {
        self.registry.policy.iter_mut().for_each(|policy| policy.record(change));
    }

    /// Removes the entries that the policy has chosen, starting it if L1 is nearly half full.
    fn evict(&mut self, is_tick: bool) {
        if self.registry.policy.is_none() && self.l1.admission.needs_policy() {
            let entries = self.entry_ids().filter_map(|id| Some((id, self.entry(id)?.weight)));
            self.registry.policy = Some(Policy::start(self.l1.admission.capacity, entries));
        }
        let evicted = self.registry.policy.as_mut().map(|policy| policy.exchange(is_tick));
        for id in evicted.into_iter().flatten() {
            let was_there = self.remove(id);
            self.l1.table(id).inspect(|table| table.owner().1.evictions.add(was_there.into()));
        }
    }

    fn read_samples(&mut self, then_want: usize) {
        let l1 = self.l1;
        for id in std::iter::from_fn(|| l1.samples.pop()).take(SAMPLES) {
            self.tell_policy(Change::Used(id));
            self.registry.hot.record(id);
        }
        let wanted = l1.samples_wanted.load(Relaxed).max(0) as usize;
        if wanted < SAMPLES {
            l1.samples_wanted.store(SAMPLES.min(wanted + then_want) as isize, Relaxed);
        }
    }

    /// The upkeep of every tick.
    pub fn tidy(&mut self) {
        self.read_samples(SAMPLES);
        let name_of = |id| Some(self.l1.table(id)?.entry(id, &self.guard)?.name().into());
        self.registry.hot.tidy(name_of);
        self.free_tombstones(0);
        self.evict(true);
        self.guard.flush();
    }

    /// The `count` hottest keys, each with its function and its share of the samples.
    pub fn hot_keys(&mut self, count: usize) -> Vec<(Name, &'static Instantiation, f64)> {
        self.tidy();
        let describe = |(id, name, share)| Some((name, self.l1.table(id)?.owner().0, share));
        self.registry.hot.top(count).into_iter().filter_map(describe).collect()
    }

    fn expect_expiry(&mut self, at: Instant) {
        self.registry.next_expiry =
            Some(self.registry.next_expiry.map_or(at, |other| other.min(at)));
    }

    pub(super) fn start_sweep(&mut self, now: Instant) -> Option<Link> {
        self.registry.next_expiry.take_if(|at| *at <= now).map(|_| (0, 0))
    }

    /// Returns where to go on.
    pub(super) fn sweep_from(&mut self, from: Link, now: Instant) -> Option<Link> {
        let mut links =
            Vec::from_iter(self.registry.links.range(from..).take(SWEEP_STEP + 1).copied());
        let next = (links.len() > SWEEP_STEP).then(|| links.pop()).flatten();
        for (_, id) in links {
            match self.entry(id).map(|entry| entry.time_left(now)) {
                Some(Duration::ZERO) | None => _ = self.remove(id),
                Some(left) => self.expect_expiry(now + left),
            }
        }
        next
    }
}
