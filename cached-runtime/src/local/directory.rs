//! Every entry and flight of L1, by id, by name and by deadline.

use std::collections::{BTreeSet, HashMap};
use std::hash::BuildHasher;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use slotmap::SlotMap;
use tokio::time::Instant;

use super::eviction::Eviction;
use super::hot::Hot;
use super::index::{SAMPLES, Slot};
use super::log::Log;
use super::names::Names;
use super::{Answer, Flight, Hasher, Id, Index};
use crate::clock::Deadline;
use crate::entry::Value;
use crate::family::Site;
use crate::key::{Name, Packed};
use crate::stats::Counters;

/// What the index, this directory and mini-moka spend on one entry, as measured on 64-bit Linux.
const ENTRY_OVERHEAD: usize = 560;
const DEPENDENCY_OVERHEAD: usize = 96;

/// An entry this heavy is admitted and freed at once, not in a batch that could overshoot.
const HEAVY: u32 = 16 << 10;

/// Enough to tell the eviction policy of nearly every hit, up to a hit ratio of 90%.
const SAMPLES_PER_MISS: usize = 8;

/// Expired entries that one hold of the lock frees.
const SWEEP: usize = 1_024;

/// A value for L1.
pub(crate) struct Keep {
    pub value: Value,
    pub is_null: bool,
    pub bytes: usize,
    pub ttl: Duration,
    /// The TTL if the key is hot.
    pub hot_ttl: Duration,
    pub counters: Arc<Counters>,
}

struct Holder {
    key: Packed,
    name: Name,
    hash: u64,
    site: &'static Site,
    dependencies: Vec<Name>,
    stage: Stage,
}

enum Stage {
    /// With its key in `joinable`.
    Flight(Arc<Flight>, u64),
    Entry {
        expires: Instant,
        weight: u32,
        counters: Arc<Counters>,
    },
}

pub(crate) struct Directory {
    index: Arc<Index>,
    /// A flight that is no longer here is detached: nobody can join it, and it cannot write L1.
    holders: SlotMap<Id, Holder>,
    names: Names,
    /// By the hash of a packed key and a lane.
    joinable: HashMap<u64, Id, Hasher>,
    expiries: BTreeSet<(Instant, Id)>,
    eviction: Eviction,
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
            holders: SlotMap::default(),
            names: Names::default(),
            joinable: HashMap::default(),
            expiries: BTreeSet::new(),
            eviction: Eviction::new(capacity),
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

    pub fn entry(&self, key: &Packed) -> Option<Answer> {
        let (id, value) = self.index.get(key)?;
        let dependencies =
            self.holders.get(id)?.dependencies.iter().map(|name| (name.clone(), None));
        Some(Answer { value, dependencies: dependencies.collect() })
    }

    /// The flight to wait for. Flights in different lanes run side by side.
    pub fn flight(&self, key: &Packed, lane: usize, now: Instant) -> Option<&Arc<Flight>> {
        let holder = self.holders.get(*self.joinable.get(&self.hasher.hash_one((key, lane)))?)?;
        match &holder.stage {
            Stage::Flight(flight, _) if holder.key == *key && !flight.is_overdue(now) => {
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
        let mut led = None;
        let id = self.holders.insert_with_key(|id| {
            let flight =
                led.insert(Arc::new(Flight::new(id, name.clone(), self.log.position, deadline)));
            let stage = Stage::Flight(flight.clone(), seat);
            Holder {
                key: key.clone(),
                name: name.clone(),
                hash,
                site,
                dependencies: Vec::new(),
                stage,
            }
        });
        self.names.link(hash, id);
        self.joinable.insert(seat, id);
        led.expect("the closure has run")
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
        self.holders.contains_key(flight.id)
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
        let ttl = if keep.hot_ttl != keep.ttl && self.hot.is_hot(holder.hash) {
            keep.hot_ttl
        } else {
            keep.ttl
        };
        let names: usize =
            holder.dependencies.iter().map(|name| DEPENDENCY_OVERHEAD + name.len()).sum();
        let weight =
            ENTRY_OVERHEAD + 2 * holder.key.heap_bytes() + holder.name.len() + names + keep.bytes;
        let weight = u32::try_from(weight)
            .ok()
            .filter(|weight| *weight <= self.max_entry && !ttl.is_zero())?;
        let (deadline, hash, key) = (Deadline::after(ttl), holder.hash, holder.key.clone());
        let entry =
            Stage::Entry { expires: deadline.exact, weight, counters: keep.counters.clone() };
        if let Stage::Flight(_, seat) = std::mem::replace(&mut holder.stage, entry) {
            self.vacate(seat, id);
        }
        keep.counters.entries.add(1);
        keep.counters.bytes.add(weight.into());
        self.expiries.insert((deadline.exact, id));
        let slot = Slot {
            value: keep.value,
            deadline,
            counters: keep.counters,
            id,
            is_null: keep.is_null,
        };
        if let Some(replaced) = self.index.insert(key, slot) {
            self.remove(replaced);
        }
        self.read_samples(SAMPLES_PER_MISS);
        self.eviction.offer(hash, id, weight);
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
        let Some(holder) = self.holders.remove(id) else { return };
        self.names.unlink(holder.hash, id);
        for name in &holder.dependencies {
            self.names.unlink(self.hasher.hash_one(&**name), id);
        }
        match holder.stage {
            Stage::Flight(_, seat) => self.vacate(seat, id),
            Stage::Entry { expires, weight, counters } => {
                self.index.remove(&holder.key, id);
                self.expiries.remove(&(expires, id));
                self.eviction.withdraw(holder.hash, id);
                counters.entries.sub(1);
                counters.bytes.sub(weight.into());
                if weight >= HEAVY {
                    self.index.reclaim();
                }
            }
        }
    }

    /// Drops the entries, and detaches the flights, that have this key or depend on it.
    pub fn forget(&mut self, name: &str) {
        let hash = self.hasher.hash_one(name);
        self.log.add_name(hash);
        self.names.linked(hash).into_iter().for_each(|id| self.remove(id));
    }

    /// The same for every name that starts with one of `prefixes`. It looks at every entry.
    pub fn forget_prefixes(&mut self, prefixes: &[Name]) {
        prefixes.iter().for_each(|prefix| self.log.add_prefix(prefix.clone()));
        let matches = |name: &Name| prefixes.iter().any(|prefix| name.starts_with(&**prefix));
        let doomed = self
            .holders
            .iter()
            .filter(|(_, h)| matches(&h.name) || h.dependencies.iter().any(matches));
        doomed.map(|(id, _)| id).collect::<Vec<Id>>().into_iter().for_each(|id| self.remove(id));
    }

    pub fn set_keeps_entries(&mut self, keeps: bool) {
        self.keeps_entries = keeps;
        if !keeps {
            self.forget_prefixes(&["".into()]);
        }
    }

    /// How long the entry with this key has left.
    pub fn time_left(&self, name: &str) -> Option<Duration> {
        let left = |id: Id| match &self.holders[id] {
            Holder { name: own, stage: Stage::Entry { expires, .. }, .. } if **own == *name => {
                Some(*expires - Instant::now()).filter(|left| !left.is_zero())
            }
            _ => None,
        };
        self.names.linked(self.hasher.hash_one(name)).into_iter().filter_map(left).max()
    }

    /// Frees expired entries and catches up on the samples. True if there is more to do.
    pub fn tidy(&mut self) -> bool {
        let now = Instant::now();
        let expired = self.expiries.iter().take(SWEEP).take_while(|(expires, _)| *expires <= now);
        let expired: Vec<Id> = expired.map(|(_, id)| *id).collect();
        expired.iter().for_each(|id| self.remove(*id));
        self.read_samples(SAMPLES);
        self.hot.age();
        self.eviction.settle();
        self.drop_evicted();
        self.index.reclaim();
        expired.len() == SWEEP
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
            if let Some(Holder { stage: Stage::Entry { counters, .. }, .. }) = self.holders.get(id)
            {
                counters.evictions.add(1);
                self.remove(id);
            }
        }
    }
}
