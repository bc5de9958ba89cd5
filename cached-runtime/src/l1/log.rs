//! The latest invalidations, so that a flight can tell whether a name has changed since it began.

use std::collections::VecDeque;

use hashlink::LinkedHashMap;

use super::Hasher;
use super::links::{NameHash, hash_name};
use crate::key::Name;

/// Stands for the dependencies that were too many to list, so every invalidation matches it.
pub(crate) const ANY_NAME: &str = "%any";

const NAMES: usize = 16_384;
const PREFIXES: usize = 128;

#[derive(Default)]
pub(super) struct Log {
    /// Counts the invalidations so far.
    pub position: u64,
    /// The hash of a name and its latest invalidation, oldest first.
    names: LinkedHashMap<NameHash, u64, Hasher>,
    prefixes: VecDeque<(Name, u64)>,
    /// Invalidations up to this position have been forgotten, and so match every name.
    forgotten: u64,
}

impl Log {
    pub fn add_name(&mut self, hash: NameHash) {
        self.position += 1;
        self.names.insert(hash, self.position);
        if self.names.len() > NAMES {
            self.forgotten =
                self.forgotten.max(self.names.pop_front().map_or(0, |oldest| oldest.1));
        }
    }

    pub fn add_prefix(&mut self, prefix: Name) {
        self.position += 1;
        self.prefixes.push_back((prefix, self.position));
        if self.prefixes.len() > PREFIXES {
            self.forgotten =
                self.forgotten.max(self.prefixes.pop_front().map_or(0, |oldest| oldest.1));
        }
    }

    pub fn has_since(&self, since: u64, name: &str) -> bool {
        if self.position == since {
            return false;
        }
        let mut prefixes = self.prefixes.iter().rev().take_while(|(_, at)| *at > since);
        self.forgotten > since
            || name == ANY_NAME
            || self.names.get(&hash_name(name)).is_some_and(|at| *at > since)
            || prefixes.any(|(prefix, _)| name.starts_with(&**prefix))
    }
}
