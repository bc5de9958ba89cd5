//! One function's entries, in a lock-free table. It is typed so that a key, its deadline and its
//! value lie together: in a large L1, each pointer to follow costs as much as the rest of a hit.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, AtomicU64, Ordering};
use std::time::Duration;

use nohash_hasher::BuildNoHashHasher;
use papaya::ResizeMode;
use seize::{Collector, Guard, LocalGuard, OwnedGuard};
use tokio::time::Instant;

use super::{Answer, Level};
use crate::clock::{coarse_deadline, coarse_now, millis, nanos, time_until};
use crate::codec::{Cacheable, Nothing, Stamp, Value};
use crate::function::{Instantiation, Options};
use crate::key::{EntryId, MissedKey, Name, Packed, PackedBytes};
use crate::stats::Counters;

/// What the table, the registry and mini-moka spend on an entry, besides its `Entry` and value.
/// The benchmark's memory section compares the sum with resident memory.
pub(super) const ENTRY_OVERHEAD: usize = 200;
const NAME_OVERHEAD: usize = 72;

const DEAD: i64 = i64::MIN;

/// Puts a copy that has been made beforehand into its table.
pub(super) type Insert<'a> = &'a mut dyn FnMut(EntryId, Entry, &LocalGuard<'_>);

/// All of an entry but its value. What a hit reads comes first.
#[repr(C)]
pub(super) struct Entry {
    /// Until the coarse clock shows this, the entry has surely not expired.
    coarse_deadline: AtomicU64,
    is_null: bool,
    key_len: u32,
    /// The packed key, and then the name if it fits without an allocation.
    bytes: PackedBytes,
    expires: AtomicI64,
    ttl_secs: f32,
    pub weight: u32,
    stamp: AtomicU64,
    /// For how many milliseconds after `expires` the value is still fresh in L2.
    longer_in_l2: u32,
    /// The `l2_ttl` that this was reckoned with.
    max_age_secs: f32,
    /// The name and then the dependencies, unless there is only a name, and it is in `bytes`.
    #[expect(clippy::box_collection, reason = "it keeps the usual entry small")]
    names: Option<Box<Vec<Name>>>,
}

impl Entry {
    /// It is dead until [`start`](Self::start).
    pub fn new(key: &MissedKey, answer: &Answer, value_bytes: usize) -> Self {
        let mut bytes = key.packed.bytes.clone();
        let mut names = None;
        if answer.dependencies.is_empty() && bytes.len() + key.name.len() <= bytes.capacity() {
            bytes.extend(key.name.as_bytes());
        } else {
            names = Some(Box::new(Vec::from_iter(
                [&key.name].into_iter().chain(answer.names()).cloned(),
            )));
        }
        let name_bytes =
            names.iter().flat_map(|all| all.iter()).map(|name: &Name| NAME_OVERHEAD + name.len());
        let key_bytes = if bytes.spilled() { bytes.capacity() } else { 0 };
        let weight = ENTRY_OVERHEAD + size_of::<Self>() + key_bytes + name_bytes.sum::<usize>();
        Self {
            coarse_deadline: 0.into(),
            is_null: answer.is_null,
            key_len: key.packed.bytes.len() as u32,
            bytes,
            expires: DEAD.into(),
            ttl_secs: 0.0,
            weight: weight.saturating_add(value_bytes).try_into().unwrap_or(u32::MAX),
            stamp: answer.stamp.0.into(),
            longer_in_l2: 0,
            max_age_secs: answer.max_age.as_secs_f32(),
            names,
        }
    }

    /// Gives when it expires.
    pub fn start(&mut self, ttl: Duration, answer: &Answer) -> Instant {
        let now = Instant::now();
        let ttl = ttl.min(answer.fresh_until - now);
        let expires = now + ttl;
        self.coarse_deadline = coarse_deadline(ttl).into();
        self.expires = nanos(expires).into();
        self.ttl_secs = ttl.as_secs_f32();
        self.longer_in_l2 =
            millis(answer.fresh_in_l2_until - expires).try_into().unwrap_or(u32::MAX);
        expires
    }

    pub fn stamp(&self) -> Stamp {
        Stamp(self.stamp.load(Ordering::Relaxed))
    }

    pub fn set_stamp(&self, stamp: Stamp) {
        self.stamp.store(stamp.0, Ordering::Relaxed);
    }

    /// Makes it a miss. False if it was dead already.
    pub fn kill(&self) -> bool {
        let was_alive = self.expires.swap(DEAD, Ordering::SeqCst) != DEAD;
        self.coarse_deadline.store(0, Ordering::SeqCst);
        was_alive
    }

    pub fn is_dead(&self) -> bool {
        self.expires.load(Ordering::Acquire) == DEAD
    }

    #[cold]
    pub fn time_left(&self, now: Instant) -> Duration {
        time_until(self.expires.load(Ordering::Acquire), now)
    }

    #[inline(always)]
    fn is_fresh(&self) -> bool {
        coarse_now() < self.coarse_deadline.load(Ordering::Acquire)
            || !self.time_left(Instant::now()).is_zero()
    }

    /// Where TTLs are expressions, the call that stored it may have had longer ones.
    fn is_young_enough(&self, options: &Options) -> bool {
        let excess = self.ttl_secs - options.max_age_in_l1(self.is_null).as_secs_f32();
        excess <= 0.0 || excess < self.time_left(Instant::now()).as_secs_f32()
    }

    pub fn name(&self) -> &str {
        let inline = || str::from_utf8(&self.bytes[self.key_len as usize..]).unwrap_or_default();
        self.names.as_ref().map_or_else(inline, |names| &names[0])
    }

    pub fn dependencies(&self) -> &[Name] {
        self.names.as_ref().map_or(&[], |names| &names[1..])
    }

    fn answer(&self, value: Value, options: &Options) -> Answer {
        let now = Instant::now();
        let left = self.time_left(now);
        let max_age = options.max_age(self.is_null);
        // Where TTLs are expressions, the call that stored it may have had a longer one.
        let excess = Duration::from_secs_f32((self.max_age_secs - max_age.as_secs_f32()).max(0.0));
        let left_in_l2 = left + Duration::from_millis(self.longer_in_l2.into());
        Answer {
            value,
            is_null: self.is_null,
            dependencies: self.dependencies().iter().map(|name| (name.clone(), None)).collect(),
            stamp: self.stamp(),
            fresh_until: now + left,
            fresh_in_l2_until: now + left_in_l2.saturating_sub(excess),
            max_age,
            origin: Some((
                Level::L1,
                Some(Duration::from_secs_f32(self.ttl_secs).saturating_sub(left)),
            )),
        }
    }

    /// The names whose invalidation drops it.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.dependencies().iter().map(|name| &**name).chain([self.name()])
    }
}

type Entries<'g> = Box<dyn Iterator<Item = (EntryId, &'g Entry)> + Send + 'g>;

/// A table, whatever the type of its values.
pub(super) trait AnyTable: Any + Send + Sync {
    #[cfg_attr(not(feature = "admin"), expect(dead_code, reason = "only operators ask"))]
    fn function(&self) -> &'static Instantiation;
    fn counters(&self) -> &Counters;
    fn len(&self) -> usize;
    /// Counts as a hit.
    fn get(&self, key: &Packed, options: &Options) -> Option<Answer>;
    fn entry<'g>(&self, id: EntryId, guard: &'g LocalGuard<'_>) -> Option<&'g Entry>;
    fn entries<'g>(&'g self, guard: &'g OwnedGuard<'_>) -> Entries<'g>;
    /// Clones `value` before it calls `then`, so that no user's `Clone` runs under a lock.
    fn with_copy(&self, value: &Value, then: &mut dyn FnMut(Insert<'_>));
    fn remove(&self, id: EntryId, guard: &LocalGuard<'_>);
}

#[repr(C)]
struct Slot<V> {
    value: Result<V, Nothing>,
    entry: Entry,
}

pub(super) struct Table<V> {
    slots: papaya::HashMap<EntryId, Slot<V>, BuildNoHashHasher<EntryId>>,
    function: &'static Instantiation,
    counters: Arc<Counters>,
}

impl<V: Cacheable> Table<V> {
    pub fn new(
        function: &'static Instantiation,
        collector: Arc<Collector>,
        counters: Arc<Counters>,
    ) -> Self {
        // Writers take turns anyway, and an unfinished resize would slow every hit.
        let builder = papaya::HashMap::builder().resize_mode(ResizeMode::Blocking);
        let slots = builder.hasher(Default::default()).shared_collector(collector).build();
        Self { slots, function, counters }
    }

    /// Counts the hit, and lends the entry to `read`.
    #[inline(always)]
    pub fn hit<R>(
        &self,
        id: EntryId,
        is_key: impl FnOnce(&[u8]) -> bool,
        options: Option<&Options>,
        read: impl FnOnce(&Entry, &Result<V, Nothing>) -> Option<R>,
    ) -> Option<R> {
        let guard = self.slots.guard();
        let Slot { value, entry } = self.slots.get(&id, &guard)?;
        let is_hit = is_key(entry.bytes.get(..entry.key_len as usize)?)
            && entry.is_fresh()
            && options.is_none_or(|options| entry.is_young_enough(options));
        if !is_hit {
            return None;
        }
        self.counters.fast_hits.count(guard.thread_id(), entry.is_null);
        read(entry, value)
    }
}

impl<V: Cacheable> AnyTable for Table<V> {
    fn function(&self) -> &'static Instantiation {
        self.function
    }

    fn counters(&self) -> &Counters {
        &self.counters
    }

    fn len(&self) -> usize {
        self.slots.len()
    }

    fn get(&self, key: &Packed, options: &Options) -> Option<Answer> {
        self.hit(
            key.id,
            |bytes| *bytes == *key.bytes,
            Some(options),
            |entry, value| {
                let value: Value = match value {
                    Ok(value) => Arc::new(value.clone()),
                    Err(nothing) => Arc::new(*nothing),
                };
                Some(entry.answer(value, options))
            },
        )
    }

    fn entry<'g>(&self, id: EntryId, guard: &'g LocalGuard<'_>) -> Option<&'g Entry> {
        self.slots.get(&id, guard).map(|slot| &slot.entry)
    }

    fn entries<'g>(&'g self, guard: &'g OwnedGuard<'_>) -> Entries<'g> {
        Box::new(self.slots.iter(guard).map(|(id, slot)| (*id, &slot.entry)))
    }

    fn with_copy(&self, value: &Value, then: &mut dyn FnMut(Insert<'_>)) {
        let nothing = value.downcast_ref::<Nothing>().copied();
        let mut copy = value.downcast_ref::<V>().cloned().map(Ok).or(nothing.map(Err));
        then(&mut |id, entry, guard| {
            if let Some(value) = copy.take() {
                self.slots.insert(id, Slot { value, entry }, guard);
            }
        });
    }

    fn remove(&self, id: EntryId, guard: &LocalGuard<'_>) {
        self.slots.remove(&id, guard);
    }
}
