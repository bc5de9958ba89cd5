//! L1.
//!
//! A hit reads only the lock-free [`index`]. Everything else happens in the [`Directory`], under
//! one lock, so that "is this flight still attached?" and "keep its value" are a single step.

mod directory;
mod eviction;
mod flight;
mod hot;
mod index;
mod log;
mod names;

use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};

pub(crate) use directory::{Directory, Keep};
pub(crate) use flight::{Answer, Flight, Outcome};
pub(crate) use hot::Heat;
pub(crate) use index::Index;

slotmap::new_key_type! {
    /// Names a flight, and then the entry that it leaves. No two ever share one.
    pub(crate) struct Id;
}

type Hasher = foldhash::fast::RandomState;

pub(crate) struct Local {
    pub index: Arc<Index>,
    directory: Mutex<Directory>,
}

impl Local {
    pub fn new(capacity: u64, max_entry: u64) -> Self {
        let index = Arc::new(Index::new());
        Self { directory: Mutex::new(Directory::new(index.clone(), capacity, max_entry)), index }
    }

    pub fn lock(&self) -> MutexGuard<'_, Directory> {
        self.directory.lock()
    }
}
