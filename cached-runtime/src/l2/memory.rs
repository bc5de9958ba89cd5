//! The embedded L2.

use std::fmt;
use std::future::ready;
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use hashlink::LinkedHashMap;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{Answered, Backend, Event, ITEM_LEN, Listener, Op, PROBE, Pong, Reply, Session};
use crate::clock::millis;
use crate::codec::{HEAD_LEN, LEASE_AT, MAGIC};
use crate::key::Name;

/// The table's node and the allocations of the key and the value.
const ITEM_OVERHEAD: usize = 208;

/// An L2 in this process's memory, which drops the least recently used entries when it is full.
///
/// Clones share their data and their notices, so several [`Cache`](crate::Cache)s can meet in
/// one test as instances of a service meet in Redis. Its clock is tokio's.
#[derive(Clone)]
pub struct MemoryStore(Arc<Mutex<Data>>);

impl MemoryStore {
    /// A store that holds up to 256 MiB.
    pub fn new() -> Self {
        Self::with_capacity(256 << 20)
    }

    /// A store that holds up to this many bytes.
    pub fn with_capacity(bytes: u64) -> Self {
        Self(Arc::new(Mutex::new(Data {
            items: LinkedHashMap::default(),
            bytes: 0,
            capacity: usize::try_from(bytes).unwrap_or(usize::MAX),
            started: Instant::now(),
            subscribers: Vec::new(),
        })))
    }
}

impl Default for MemoryStore {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for MemoryStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryStore").field("bytes", &self.0.lock().bytes).finish_non_exhaustive()
    }
}

/// The namespace, and the key in it.
type Place = (Name, Name);

struct Item {
    value: Bytes,
    born: Instant,
    expires: Instant,
}

struct Data {
    /// The least recently used come first.
    items: LinkedHashMap<Place, Item, foldhash::fast::RandomState>,
    bytes: usize,
    capacity: usize,
    started: Instant,
    subscribers: Vec<Weak<Subscriber>>,
}

fn weight(place: &Place, item: &Item) -> usize {
    ITEM_OVERHEAD + place.1.len() + item.value.len()
}

impl Data {
    fn apply(&mut self, place: Place, op: Op, now: Instant) -> Reply {
        let found = self.items.to_back(&place).filter(|item| item.expires > now);
        let item = match (op, found) {
            (Op::GetIfChanged { expect, .. }, Some(item)) if item.value.starts_with(&expect) => {
                return Reply::Done;
            }
            (Op::Get(_) | Op::GetIfChanged { .. } | Op::GetOrCreate { .. }, Some(item)) => {
                return Reply::Found(item.value.clone());
            }
            (Op::Create { value, ttl, .. } | Op::GetOrCreate { value, ttl, .. }, None) => {
                Item { value, born: now, expires: now + ttl }
            }
            (Op::Replace { expect, value, ttl, .. }, Some(item))
                if item.value.starts_with(&expect) =>
            {
                Item { value, born: now, expires: now + ttl }
            }
            (Op::Patch { expect, value, ttl, .. }, Some(item))
                if item.value.starts_with(&expect) =>
            {
                let after = item.value.get(LEASE_AT + value.len()..).unwrap_or_default();
                let value = [&item.value[..LEASE_AT], &value, after].concat().into();
                Item { value, born: item.born, expires: item.expires.max(now + ttl) }
            }
            (Op::SetItem { expect, value, ttl, .. }, held)
                if held.as_ref().is_none_or(|item| item.value.starts_with(&MAGIC)) =>
            {
                let items = held.iter().flat_map(|item| item.value[MAGIC.len()..].chunks(ITEM_LEN));
                let kept = items.filter(|item| !item.starts_with(&expect));
                let value =
                    Vec::from_iter([&MAGIC[..], &value].into_iter().chain(kept)).concat().into();
                Item { value, born: now, expires: now + ttl }
            }
            (Op::Publish { .. }, _) => return Reply::Done,
            (Op::Delete(_), held) => {
                if held.is_some_and(|item| item.value.starts_with(&MAGIC)) {
                    self.remove(&place);
                }
                return Reply::Done;
            }
            (Op::Mark { value, ttl, .. }, None) => {
                self.insert(place, Item { value: value.clone(), born: now, expires: now + ttl });
                return Reply::Marked(value, Duration::ZERO);
            }
            (Op::Mark { ttl, .. }, Some(item)) if item.value.starts_with(&MAGIC) => {
                item.expires = item.expires.max(now + ttl);
                return Reply::Marked(item.value.clone(), now - item.born);
            }
            (_, Some(item)) => {
                return Reply::Found(item.value.slice(..HEAD_LEN.min(item.value.len())));
            }
            (_, None) => return Reply::Absent,
        };
        self.insert(place, item);
        Reply::Done
    }

    fn insert(&mut self, place: Place, item: Item) {
        self.remove(&place);
        self.bytes += weight(&place, &item);
        self.items.insert(place, item);
        self.trim(|data, _| data.bytes > data.capacity);
    }

    fn remove(&mut self, place: &Place) {
        self.bytes -= self.items.remove(place).map_or(0, |item| weight(place, &item));
    }

    /// Drops the least recently used items while `must_go` says so.
    fn trim(&mut self, must_go: impl Fn(&Self, &Item) -> bool) {
        while let Some((place, _)) = self.items.front().filter(|(_, item)| must_go(self, item)) {
            self.remove(&place.clone());
        }
    }
}

struct Subscriber {
    namespace: Name,
    listener: Listener,
}

struct MemorySession {
    data: Arc<Mutex<Data>>,
    own: Arc<Subscriber>,
}

impl Backend for MemoryStore {
    fn connect<'a>(
        &'a self,
        prefix: &'a str,
        listener: Listener,
    ) -> Answered<'a, Box<dyn Session>> {
        let own = Arc::new(Subscriber { namespace: prefix.into(), listener });
        let subscribers = &mut self.0.lock().subscribers;
        subscribers.retain(|subscriber| subscriber.strong_count() > 0);
        subscribers.push(Arc::downgrade(&own));
        Box::pin(ready(Ok(Box::new(MemorySession { data: self.0.clone(), own }) as _)))
    }
}

impl MemorySession {
    fn place(&self, key: &Name) -> Place {
        (self.own.namespace.clone(), key.clone())
    }

    fn publish(&self, notice: &Bytes) {
        let subscribers =
            Vec::from_iter(self.data.lock().subscribers.iter().filter_map(Weak::upgrade));
        for subscriber in subscribers.iter().filter(|s| s.namespace == self.own.namespace) {
            (subscriber.listener)(Event::Notice(notice.clone()));
        }
    }
}

impl Session for MemorySession {
    fn run<'a>(&'a self, ops: &'a [Op]) -> BoxFuture<'a, Vec<Reply>> {
        let mut data = self.data.lock();
        let now = Instant::now();
        let replies =
            ops.iter().map(|op| data.apply(self.place(op.key()), op.clone(), now)).collect();
        drop(data);
        for op in ops {
            if let Op::Publish { notice, .. } = op {
                self.publish(notice);
            }
        }
        Box::pin(ready(replies))
    }

    fn delete<'a>(
        &'a self,
        keys: &'a [Name],
        markers: &'a [Name],
        notice: Bytes,
    ) -> Answered<'a, bool> {
        let deletes = keys.iter().chain(markers).cloned().map(Op::Delete);
        let publish = Op::Publish { key: PROBE.into(), notice };
        let ops = Vec::from_iter(deletes.chain([publish]));
        Box::pin(async move {
            self.run(&ops).await;
            Ok(true)
        })
    }

    fn scan<'a>(
        &'a self,
        _: usize,
        prefix: &'a str,
        suffix: &'a str,
        _: u64,
    ) -> Answered<'a, (Vec<Name>, u64)> {
        let data = self.data.lock();
        let ours = data.items.keys().filter(|place| place.0 == self.own.namespace);
        let matching = ours.filter(|(_, key)| key.starts_with(prefix) && key.ends_with(suffix));
        Box::pin(ready(Ok((matching.map(|(_, key)| key.clone()).collect(), 0))))
    }

    fn is_in_process(&self) -> bool {
        true
    }

    fn ping(&self, _: usize) -> Answered<'_, Pong> {
        let mut data = self.data.lock();
        let now = Instant::now();
        data.trim(|_, item| item.expires <= now);
        Box::pin(ready(Ok(Pong {
            now: millis(now - data.started),
            replication_id: Some(String::new()),
        })))
    }
}
