//! L1.
//!
//! A hit reads only the lock-free [`index`]. Everything else happens in the [`Directory`], under
//! one lock, so that "is this flight still attached?" and "keep its value" are a single step.

mod detour;
mod directory;
mod eviction;
mod flight;
mod graves;
mod holders;
mod hot;
mod index;
mod log;
mod names;
mod sweep;
mod table;

use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};

pub(crate) use detour::Detour;
pub(crate) use directory::{Directory, Keep};
pub(crate) use flight::{Answer, Flight, Outcome};
use holders::Id;
pub(crate) use hot::Heat;
pub(crate) use index::Index;

type Hasher = foldhash::fast::RandomState;

pub(crate) struct Local {
    pub index: Arc<Index>,
    pub max_entry: u64,
    directory: Mutex<Directory>,
}

impl Local {
    pub fn new(capacity: u64, max_entry: u64) -> Self {
        let index = Arc::new(Index::new());
        Self {
            directory: Mutex::new(Directory::new(index.clone(), capacity, max_entry)),
            index,
            max_entry,
        }
    }

    pub fn lock(&self) -> MutexGuard<'_, Directory> {
        self.directory.lock()
    }
}
