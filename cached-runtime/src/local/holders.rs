//! The records of L1's flights and entries.

use std::sync::Arc;

use slab::Slab;
use tokio::time::Instant;

use super::Flight;
use crate::family::Site;
use crate::key::{Name, Packed};

/// An entry this heavy is admitted and freed at once, not in a batch that could overshoot.
pub(super) const HEAVY: u32 = 16 << 10;

/// Names a flight, and then the entry that it leaves. A later one in its place has another.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Id {
    place: u32,
    serial: u32,
}

impl Id {
    pub const NOBODY: Self = Self { place: u32::MAX, serial: 0 };

    pub fn place(self) -> usize {
        self.place as usize
    }
}

pub(super) struct Holder {
    pub id: Id,
    pub stage: Stage,
    pub key: Packed,
    pub name: Name,
    /// Of `name`.
    pub hash: u64,
    pub site: &'static Site,
    pub dependencies: Vec<Name>,
}

impl Holder {
    pub fn is_heavy(&self) -> bool {
        matches!(&self.stage, Stage::Entry(entry) if entry.weight >= HEAVY)
    }
}

pub(super) enum Stage {
    /// With the seat under which others can join it.
    Flight(Arc<Flight>, u64),
    Entry(Entry),
}

pub(super) struct Entry {
    pub expires: Instant,
    pub weight: u32,
    /// Whether the eviction policy knows of it.
    pub is_offered: bool,
}

#[derive(Default)]
pub(super) struct Holders {
    slab: Slab<Holder>,
    serial: u32,
    /// One past the last place that has been used.
    places: usize,
}

impl Holders {
    /// The id for the next `insert`.
    pub fn next_id(&mut self) -> Id {
        self.serial = self.serial.wrapping_add(1);
        Id { place: self.slab.vacant_key() as u32, serial: self.serial }
    }

    pub fn insert(&mut self, holder: Holder) {
        self.places = self.places.max(self.slab.insert(holder) + 1);
    }

    pub fn get(&self, id: Id) -> Option<&Holder> {
        self.slab.get(id.place()).filter(|holder| holder.id == id)
    }

    pub fn get_mut(&mut self, id: Id) -> Option<&mut Holder> {
        self.slab.get_mut(id.place()).filter(|holder| holder.id == id)
    }

    pub fn remove(&mut self, id: Id) -> Option<Holder> {
        self.get(id)?;
        self.slab.try_remove(id.place())
    }

    pub fn iter(&self) -> impl Iterator<Item = &Holder> {
        self.slab.iter().map(|(_, holder)| holder)
    }

    pub fn places(&self) -> usize {
        self.places
    }

    /// For a walk that lets go of the lock in between: the id, hash and entry at `place`.
    pub fn entry_at(&mut self, place: usize) -> Option<(Id, u64, &mut Entry)> {
        match self.slab.get_mut(place)? {
            Holder { id, hash, stage: Stage::Entry(entry), .. } => Some((*id, *hash, entry)),
            _ => None,
        }
    }
}
