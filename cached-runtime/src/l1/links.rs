//! From a name to the entries that its invalidation drops.

use std::collections::{BTreeSet, HashMap};
use std::hash::BuildHasher;
use std::sync::LazyLock;

use nohash_hasher::BuildNoHashHasher;
use smallvec::SmallVec;

use crate::key::EntryId;

/// If two names collide, an entry is dropped that could have stayed.
pub(super) type NameHash = u64;
pub(super) type ByName<T> = HashMap<NameHash, T, BuildNoHashHasher<NameHash>>;

pub(super) fn hash_name(name: &str) -> NameHash {
    static HASHER: LazyLock<foldhash::quality::RandomState> = LazyLock::new(Default::default);
    HASHER.hash_one(name)
}

/// Most names have one entry, and a hash table is several times as fast as a tree.
#[derive(Default)]
pub(super) struct Links {
    first: ByName<EntryId>,
    further: BTreeSet<(NameHash, EntryId)>,
}

impl Links {
    pub fn insert(&mut self, name: NameHash, id: EntryId) {
        if *self.first.entry(name).or_insert(id) != id {
            self.further.insert((name, id));
        }
    }

    pub fn remove(&mut self, name: NameHash, id: EntryId) {
        if self.first.get(&name) == Some(&id) {
            self.first.remove(&name);
        } else {
            self.further.remove(&(name, id));
        }
    }

    pub fn of(&self, name: NameHash) -> SmallVec<EntryId, 2> {
        let further = self.further.range((name, 0)..=(name, EntryId::MAX)).map(|link| link.1);
        self.first.get(&name).copied().into_iter().chain(further).collect()
    }
}
