//! Where the read path and invalidation meet the filters of `known_keys`.

use std::sync::Arc;

use parking_lot::RwLock;

use crate::key::Name;

/// Knows which keys of one template exist.
pub(crate) trait KeyFilter: Send + Sync {
    fn pattern(&self) -> &'static str;
    /// True only if the key surely does not exist.
    fn rules_out(&self, key: &str) -> bool;
    /// These keys, and any that start with these prefixes, may exist from now on.
    fn announce(&self, keys: &[Name], prefixes: &[Name]);
}

#[derive(Default)]
pub(crate) struct Filters(RwLock<Vec<Arc<dyn KeyFilter>>>);

impl Filters {
    /// Replaces any other filter of the same template.
    #[cfg(feature = "known-keys")]
    pub fn set(&self, filter: Arc<dyn KeyFilter>) {
        let mut filters = self.0.write();
        filters.retain(|other| other.pattern() != filter.pattern());
        filters.push(filter);
    }

    pub fn of(&self, pattern: &str) -> Option<Arc<dyn KeyFilter>> {
        self.0.read().iter().find(|filter| filter.pattern() == pattern).cloned()
    }

    pub fn announce(&self, keys: &[Name], prefixes: &[Name]) {
        self.0.read().iter().for_each(|filter| filter.announce(keys, prefixes));
    }
}
