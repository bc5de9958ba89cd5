//! From a name to the entries and flights that its invalidation must reach.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};

use super::{Hasher, Id};

enum Ids {
    One(Id),
    #[expect(clippy::box_collection, reason = "it keeps the usual case small")]
    Many(Box<HashSet<Id, Hasher>>),
}

/// Keyed by a name's hash. A collision could only drop an entry that might have stayed.
#[derive(Default)]
pub(super) struct Names(HashMap<u64, Ids, Hasher>);

impl Names {
    /// False if they were linked already.
    pub fn link(&mut self, hash: u64, id: Id) -> bool {
        match self.0.entry(hash) {
            Entry::Vacant(vacant) => _ = vacant.insert(Ids::One(id)),
            Entry::Occupied(mut occupied) => match occupied.get_mut() {
                Ids::Many(ids) => return ids.insert(id),
                &mut Ids::One(other) if other == id => return false,
                &mut Ids::One(other) => {
                    _ = occupied.insert(Ids::Many(Box::new([other, id].into_iter().collect())))
                }
            },
        }
        true
    }

    pub fn unlink(&mut self, hash: u64, id: Id) {
        let Entry::Occupied(mut occupied) = self.0.entry(hash) else { return };
        let is_last = match occupied.get_mut() {
            Ids::One(only) => *only == id,
            Ids::Many(ids) => ids.remove(&id) && ids.is_empty(),
        };
        if is_last {
            occupied.remove();
        }
    }

    pub fn linked(&self, hash: u64) -> smallvec::SmallVec<[Id; 2]> {
        match self.0.get(&hash) {
            None => Default::default(),
            Some(Ids::One(id)) => smallvec::smallvec![*id],
            Some(Ids::Many(ids)) => ids.iter().copied().collect(),
        }
    }
}
