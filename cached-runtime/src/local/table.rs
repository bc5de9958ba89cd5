//! One site's entries, in a lock-free table. It is typed so that a key, its deadline and its
//! value lie together: in a large L1, each pointer to follow costs as much as the rest of a hit.

use std::any::Any;
use std::hash::{BuildHasherDefault, Hash, Hasher};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use papaya::{Equivalent, ResizeMode};
use seize::{Collector, Guard};
use tokio::time::Instant;

use super::Id;
use crate::clock::{Deadline, is_surely_ahead};
use crate::entry::{Cacheable, Nothing, Value};
use crate::family::Rules;
use crate::key::Packed;
use crate::stats::Counters;

/// What the miss path needs of a table, whatever its type.
pub(crate) trait AnyTable: Any + Send + Sync {
    fn counters(&self) -> &Counters;
    /// A copy for `insert` to take apart, made while no lock is held.
    fn copy(&self, value: &Value) -> Value;
    /// Counts as a hit.
    fn get(&self, key: &Packed, rules: &Rules) -> Option<(Id, Value)>;
    /// Returns the id of the entry that it replaces.
    fn insert(
        &self,
        key: Packed,
        id: Id,
        value: Value,
        is_null: bool,
        deadline: Deadline,
    ) -> Option<Id>;
    /// Makes the entry `id` a miss, and leaves its place for the key's next entry.
    fn kill(&self, key: &Packed, id: Id);
    /// Removes the entry `id`, and not one that has replaced it.
    fn remove(&self, key: &Packed, id: Id);
}

/// What a hit reads comes first, next to the key.
#[repr(C)]
struct Slot<V> {
    /// Zero once it is dead, so that a hit has one thing to check.
    surely_ahead: AtomicU64,
    is_dead: AtomicBool,
    is_null: bool,
    value: Result<V, Nothing>,
    id: Id,
    born: Instant,
    expires: Instant,
}

impl<V> Slot<V> {
    #[inline(always)]
    fn is_live(&self) -> bool {
        is_surely_ahead(self.surely_ahead.load(Ordering::Acquire)) || self.is_just_live()
    }

    /// Where TTLs are expressions, the call that stored it may have had longer ones.
    fn is_young_enough(&self, rules: &Rules) -> bool {
        let max_age = rules.max_age_in_l1(self.is_null);
        self.expires - self.born <= max_age || self.born.elapsed() < max_age
    }

    #[cold]
    fn is_just_live(&self) -> bool {
        !self.is_dead.load(Ordering::Acquire) && Instant::now() < self.expires
    }
}

/// Packed keys bring their hash along.
#[derive(Default)]
struct Prehashed(u64);

impl Hasher for Prehashed {
    fn write(&mut self, _: &[u8]) {
        unreachable!("a key writes only its hash");
    }

    #[inline(always)]
    fn write_u64(&mut self, hash: u64) {
        self.0 = hash;
    }

    #[inline(always)]
    fn finish(&self) -> u64 {
        self.0
    }
}

pub(super) struct Table<V> {
    slots: papaya::HashMap<Packed, Slot<V>, BuildHasherDefault<Prehashed>>,
    counters: Arc<Counters>,
}

impl<V: Cacheable> Table<V> {
    pub fn new(collector: Arc<Collector>, counters: Arc<Counters>) -> Self {
        // Writers take turns anyway, and an unfinished resize would slow every hit.
        let builder = papaya::HashMap::builder().resize_mode(ResizeMode::Blocking);
        let slots =
            builder.hasher(BuildHasherDefault::default()).shared_collector(collector).build();
        Self { slots, counters }
    }

    /// Counts the hit, and lends the entry to `read`.
    #[inline(always)]
    pub fn hit<R>(
        &self,
        key: &(impl Equivalent<Packed> + Hash),
        rules: Option<&Rules>,
        read: impl FnOnce(&Id, &Result<V, Nothing>) -> Option<R>,
    ) -> Option<R> {
        let guard = self.slots.guard();
        let slot = self.slots.get(key, &guard).filter(|slot| slot.is_live())?;
        if rules.is_some_and(|rules| !slot.is_young_enough(rules)) {
            return None;
        }
        self.counters.fast_hits.count(guard.thread_id(), slot.is_null);
        read(&slot.id, &slot.value)
    }
}

impl<V: Cacheable> AnyTable for Table<V> {
    fn counters(&self) -> &Counters {
        &self.counters
    }

    fn copy(&self, value: &Value) -> Value {
        value.downcast_ref::<V>().map_or_else(|| value.clone(), |value| Arc::new(value.clone()))
    }

    fn get(&self, key: &Packed, rules: &Rules) -> Option<(Id, Value)> {
        self.hit(key, Some(rules), |&id, value| match value {
            Ok(value) => Some((id, Arc::new(value.clone()) as Value)),
            Err(nothing) => Some((id, Arc::new(*nothing) as Value)),
        })
    }

    fn insert(
        &self,
        key: Packed,
        id: Id,
        value: Value,
        is_null: bool,
        deadline: Deadline,
    ) -> Option<Id> {
        let (value, Deadline { surely_ahead, born, expires }) = (Nothing::unless(value)?, deadline);
        let slot = Slot {
            is_dead: false.into(),
            is_null,
            surely_ahead: surely_ahead.into(),
            value,
            id,
            born,
            expires,
        };
        self.slots.pin().insert(key, slot).map(|replaced| replaced.id)
    }

    fn kill(&self, key: &Packed, id: Id) {
        if let Some(slot) = self.slots.pin().get(key).filter(|slot| slot.id == id) {
            slot.is_dead.store(true, Ordering::Release);
            slot.surely_ahead.store(0, Ordering::SeqCst);
        }
    }

    fn remove(&self, key: &Packed, id: Id) {
        let _ = self.slots.pin().remove_if(key, |_, slot| slot.id == id);
    }
}
