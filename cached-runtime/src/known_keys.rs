//! Bloom filters of the keys that exist, which answer "nothing" for the others with no I/O.

#[cfg(feature = "known-keys")]
pub(crate) use enabled::{Filter, Filters};

#[cfg(not(feature = "known-keys"))]
#[derive(Default)]
pub(crate) struct Filters {}

#[cfg(not(feature = "known-keys"))]
impl Filters {
    pub fn rule_out(&self, _pattern: &str, _key: &str) -> bool {
        false
    }

    pub fn announce(&self, _keys: &[crate::key::Name], _prefixes: &[crate::key::Name]) {}
}

#[cfg(feature = "known-keys")]
mod enabled {
    use std::hash::BuildHasher;
    use std::sync::Arc;

    use fastbloom::BloomFilter;
    use parking_lot::RwLock;

    use crate::key::Name;

    /// More invalidations than this during one build spoil it.
    const MAX_ANNOUNCED: usize = 1_000_000;

    #[derive(Default)]
    pub(crate) struct Filters(RwLock<Vec<Arc<Filter>>>);

    impl Filters {
        /// Replaces any other filter of the same template.
        pub fn add(&self, pattern: &'static str) -> Arc<Filter> {
            let filter = Arc::new(Filter { pattern, ..Filter::default() });
            let mut filters = self.0.write();
            filters.retain(|other| other.pattern != pattern);
            filters.push(filter.clone());
            filter
        }

        /// True only if the key surely does not exist.
        pub fn rule_out(&self, pattern: &str, key: &str) -> bool {
            let filters = self.0.read();
            let Some(filter) = filters.iter().find(|filter| filter.pattern == pattern) else {
                return false;
            };
            let state = filter.state.read();
            state.bloom.as_ref().is_some_and(|bloom| !bloom.contains_hash(filter.hash(key)))
        }

        /// These keys, and any that start with these prefixes, may exist from now on.
        pub fn announce(&self, keys: &[Name], prefixes: &[Name]) {
            for filter in self.0.read().iter() {
                let start = filter.pattern.split('<').next().unwrap_or_default();
                let state = &mut *filter.state.write();
                if prefixes
                    .iter()
                    .any(|prefix| prefix.starts_with(start) || start.starts_with(&**prefix))
                {
                    *state = State::default();
                }
                for hash in
                    keys.iter().filter(|key| key.starts_with(start)).map(|key| filter.hash(key))
                {
                    if let Some(bloom) = &mut state.bloom {
                        bloom.insert_hash(hash);
                    }
                    if let Some(announced) = &mut state.announced {
                        announced.push(hash);
                    }
                }
                state.announced.take_if(|announced| announced.len() > MAX_ANNOUNCED);
            }
        }
    }

    #[derive(Default)]
    struct State {
        /// `None` lets everything through.
        bloom: Option<BloomFilter>,
        /// The keys announced since the running build began. `None` if there is none, or it is spoilt.
        announced: Option<Vec<u64>>,
    }

    #[derive(Default)]
    pub(crate) struct Filter {
        pub pattern: &'static str,
        hasher: foldhash::quality::RandomState,
        state: RwLock<State>,
    }

    impl Filter {
        pub fn hash(&self, key: &str) -> u64 {
            self.hasher.hash_one(key)
        }

        /// Comes before the query starts, so that a row that is inserted meanwhile is either
        /// listed or announced.
        pub fn begin_build(&self) {
            self.state.write().announced = Some(Vec::new());
        }

        pub async fn finish_build(&self, hashes: &[u64], error_rate: f64) {
            // With room for the rows that are inserted until the next build.
            let mut bloom = BloomFilter::with_false_pos(error_rate)
                .expected_items(hashes.len() * 5 / 4 + 1_024);
            for chunk in hashes.chunks(16_384) {
                chunk.iter().for_each(|hash| _ = bloom.insert_hash(*hash));
                tokio::task::yield_now().await;
            }
            let mut state = self.state.write();
            if let Some(announced) = state.announced.take() {
                announced.into_iter().for_each(|hash| _ = bloom.insert_hash(hash));
                state.bloom = Some(bloom);
            }
        }
    }
}
