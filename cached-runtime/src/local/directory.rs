//! Every entry and flight of L1, by id and by name.

use std::collections::HashMap;
use std::hash::BuildHasher;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio::time::Instant;

use super::eviction::Eviction;
use super::graves::Graves;
use super::holders::{Entry, HEAVY, Holder, Holders, Stage};
use super::hot::Hot;
use super::index::SAMPLES;
use super::log::Log;
use super::names::Names;
use super::sweep::Sweep;
use super::{Answer, Flight, Hasher, Id, Index};
use crate::clock::Deadline;
use crate::entry::Value;
use crate::family::{Rules, Site};
use crate::key::{Name, Packed};

/// An estimate of what the index, this directory and mini-moka spend on one entry. The
/// benchmark's memory section checks it against resident memory.
const ENTRY_OVERHEAD: usize = 560;
const DEPENDENCY_OVERHEAD: usize = 96;

/// Enough to tell the eviction policy of nearly every hit, up to a hit ratio of 90%.
const SAMPLES_PER_MISS: usize = 8;

/// A value for L1.
pub(crate) struct Keep {
    pub value: Value,
    pub is_null: bool,
    pub bytes: usize,
    pub deadline: Deadline,
    /// The deadline if the key is hot, where that differs.
    pub hot_deadline: Option<Deadline>,
}

pub(crate) struct Directory {
    index: Arc<Index>,
    /// A flight that is no longer here is detached: nobody can join it, and it cannot write L1.
    holders: Holders,
    names: Names,
    /// By the hash of a packed key and a lane.
    joinable: HashMap<u64, Id, Hasher>,
    sweep: Sweep,
    eviction: Eviction,
    graves: Graves,
    log: Log,
    pub hot: Hot,
    hasher: Hasher,
    max_entry: u32,
    keeps_entries: bool,
}

impl Directory {
    pub(super) fn new(index: Arc<Index>, capacity: u64, max_entry: u64) -> Self {
        Self {
            index,
            holders: Holders::default(),
            names: Names::default(),
            joinable: HashMap::default(),
            sweep: Sweep::default(),
            eviction: Eviction::new(capacity),
            graves: Graves::default(),
            log: Log::default(),
            hot: Hot::new(),
            hasher: Hasher::default(),
            max_entry: max_entry.min(capacity).try_into().unwrap_or(u32::MAX),
            keeps_entries: true,
        }
    }

    /// Counts the invalidations that this instance has seen.
    pub fn position(&self) -> u64 {
        self.log.position
    }

    pub fn entry(&self, site: &Site, key: &Packed, rules: &Rules) -> Option<Answer> {
        let (id, value) = self.index.table(site)?.get(key, rules)?;
        self.index.count(&id);
        let Holder { dependencies, stage: Stage::Entry(entry), .. } = self.holders.get(id)? else {
            return None;
        };
        let dependencies = dependencies.iter().map(|name| (name.clone(), None)).collect();
        Some(Answer { value, dependencies, fresh_until: entry.expires })
    }

    /// The flight to wait for. Flights in different lanes run side by side.
    pub fn flight(
        &self,
        site: &Site,
        key: &Packed,
        lane: usize,
        now: Instant,
    ) -> Option<&Arc<Flight>> {
        let holder = self.holders.get(*self.joinable.get(&self.hasher.hash_one((key, lane)))?)?;
        match &holder.stage {
            Stage::Flight(flight, _)
                if holder.site.id == site.id && holder.key == *key && !flight.is_overdue(now) =>
            {
                Some(flight)
            }
            _ => None,
        }
    }

    pub fn lead(
        &mut self,
        site: &'static Site,
        key: &Packed,
        name: &Name,
        lane: usize,
        deadline: Instant,
    ) -> Arc<Flight> {
        let (hash, seat) = (self.hasher.hash_one(&**name), self.hasher.hash_one((key, lane)));
        let id = self.holders.next_id();
        let flight = Arc::new(Flight::new(id, name.clone(), self.log.position, deadline));
        let (stage, key, name) = (Stage::Flight(flight.clone(), seat), key.clone(), name.clone());
        self.holders.insert(Holder { id, stage, key, name, hash, site, dependencies: Vec::new() });
        self.names.link(hash, id);
        self.joinable.insert(seat, id);
        flight
    }

    /// Makes an invalidation of `name` detach `flight`, also one that has already happened.
    pub fn depend(&mut self, flight: &Flight, name: &Name) {
        let hash = self.hasher.hash_one(&**name);
        if self.log.has_since(flight.began, name, hash) {
            self.outdate(flight);
        } else if let Some(holder) = self.holders.get_mut(flight.id)
            && self.names.link(hash, flight.id)
        {
            holder.dependencies.push(name.clone());
        }
    }

    /// Detaches `flight`, and denies its value to callers that came after an invalidation.
    pub fn outdate(&mut self, flight: &Flight) {
        flight.outdated.store(true, Ordering::Release);
        self.remove(flight.id);
    }

    pub fn is_attached(&self, flight: &Flight) -> bool {
        self.holders.get(flight.id).is_some()
    }

    /// Ends `flight`. If it is still attached, its value becomes an entry.
    pub fn land(&mut self, flight: &Flight, keep: Option<Keep>) {
        let kept = keep.filter(|_| self.keeps_entries).and_then(|keep| self.keep(flight.id, keep));
        if kept.is_none() {
            self.remove(flight.id);
        }
    }

    fn keep(&mut self, id: Id, keep: Keep) -> Option<()> {
        let holder = self.holders.get_mut(id)?;
        let deadline =
            keep.hot_deadline.filter(|_| self.hot.is_hot(holder.hash)).unwrap_or(keep.deadline);
        let names: usize =
            holder.dependencies.iter().map(|name| DEPENDENCY_OVERHEAD + name.len()).sum();
        let weight =
            ENTRY_OVERHEAD + 2 * holder.key.heap_bytes() + holder.name.len() + names + keep.bytes;
        let weight = u32::try_from(weight).ok().filter(|weight| *weight <= self.max_entry)?;
        let table = self.index.table(holder.site)?;
        let replaced = table.insert(holder.key.clone(), id, keep.value, keep.is_null, deadline);
        table.counters().entries.add(1);
        table.counters().bytes.add(weight.into());
        let entry = Stage::Entry(Entry { expires: deadline.expires, weight, is_offered: false });
        if let Stage::Flight(_, seat) = std::mem::replace(&mut holder.stage, entry) {
            self.vacate(seat, id);
        }
        replaced.into_iter().for_each(|replaced| self.remove(replaced));
        self.sweep.not_after(deadline.expires);
        self.read_samples(SAMPLES_PER_MISS);
        self.eviction.add(id, &mut self.holders);
        if weight >= HEAVY {
            self.eviction.settle();
        }
        self.drop_evicted();
        Some(())
    }

    fn vacate(&mut self, seat: u64, id: Id) {
        if self.joinable.get(&seat) == Some(&id) {
            self.joinable.remove(&seat);
        }
    }

    fn remove(&mut self, id: Id) {
        if let Some(holder) = self.take(id) {
            self.index.bury(holder);
        }
    }

    /// Takes a flight or an entry off the books. An entry is returned, and is still in its table.
    fn take(&mut self, id: Id) -> Option<Holder> {
        let holder = self.holders.remove(id)?;
        self.names.unlink(holder.hash, id);
        for name in &holder.dependencies {
            self.names.unlink(self.hasher.hash_one(&**name), id);
        }
        match &holder.stage {
            Stage::Flight(_, seat) => {
                self.vacate(*seat, id);
                None
            }
            Stage::Entry(entry) => {
                self.eviction.withdraw(holder.hash, id, entry);
                let counters = self.index.table(holder.site)?.counters();
                counters.entries.sub(1);
                counters.bytes.sub(entry.weight.into());
                Some(holder)
            }
        }
    }

    /// Drops the entries, and detaches the flights, that have this key or depend on it.
    pub fn forget(&mut self, name: &str) {
        let hash = self.hasher.hash_one(name);
        self.log.add_name(hash);
        for id in self.names.linked(hash) {
            if let Some(holder) = self.take(id) {
                self.graves.add(holder, &self.index);
            }
        }
    }

    /// The same for every name that starts with one of `prefixes`. It looks at every entry.
    pub fn forget_prefixes(&mut self, prefixes: &[Name]) {
        // In order, and with none that another covers, only the last one before a name can match it.
        let mut prefixes = prefixes.to_vec();
        prefixes.sort_unstable();
        prefixes.dedup_by(|longer, shorter| longer.starts_with(&**shorter));
        prefixes.iter().for_each(|prefix| self.log.add_prefix(prefix.clone()));
        let matches = |name: &Name| {
            let before = &prefixes[..prefixes.partition_point(|prefix| prefix <= name)];
            before.last().is_some_and(|prefix| name.starts_with(&**prefix))
        };
        let doomed =
            self.holders.iter().filter(|h| matches(&h.name) || h.dependencies.iter().any(matches));
        doomed
            .map(|holder| holder.id)
            .collect::<Vec<Id>>()
            .into_iter()
            .for_each(|id| self.remove(id));
    }

    pub fn clear(&mut self) {
        self.forget_prefixes(&["".into()]);
    }

    pub fn set_keeps_entries(&mut self, keeps: bool) {
        self.keeps_entries = keeps;
        if !keeps {
            self.clear();
        }
    }

    /// How long the entry with this key has left.
    pub fn time_left(&self, name: &str) -> Option<Duration> {
        let left = |id: Id| match self.holders.get(id)? {
            Holder { name: own, stage: Stage::Entry(Entry { expires, .. }), .. }
                if **own == *name =>
            {
                Some(*expires - Instant::now()).filter(|left| !left.is_zero())
            }
            _ => None,
        };
        self.names.linked(self.hasher.hash_one(name)).into_iter().filter_map(left).max()
    }

    /// Frees expired entries and catches up on the samples. True if there is more to do.
    pub fn tidy(&mut self) -> bool {
        self.sweep.step(&mut self.holders).into_iter().for_each(|id| self.remove(id));
        if self.sweep.is_running() {
            return true;
        }
        self.read_samples(SAMPLES);
        self.hot.age();
        self.graves.empty(&self.index);
        self.eviction.settle();
        self.drop_evicted();
        self.index.reclaim();
        false
    }

    pub fn read_samples(&mut self, then_want: usize) {
        for id in std::iter::from_fn(|| self.index.next_sample()).take(SAMPLES) {
            if let Some(holder) = self.holders.get(id) {
                self.eviction.touch(holder.hash, id);
                self.hot.record(holder.hash, &holder.name, holder.site);
            }
        }
        self.index.want_samples(then_want);
    }

    fn drop_evicted(&mut self) {
        while let Some(id) = self.eviction.next_dropped() {
            if let Some(table) =
                self.holders.get(id).and_then(|holder| self.index.table(holder.site))
            {
                table.counters().evictions.add(1);
                self.remove(id);
            }
        }
    }
}
