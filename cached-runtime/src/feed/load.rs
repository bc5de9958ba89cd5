//! Lets a database driver tell the running load what it is about to read.

use std::sync::Arc;

use percent_encoding::percent_decode_str;

use crate::cache::Cache;
use crate::function::PLACEHOLDER;
use crate::key::{Key, Name, parts_of};
use crate::miss::LoadContext;

/// The run of a cached function's body.
pub struct Load(Arc<LoadContext>);

impl Load {
    /// The innermost one that this task is in.
    pub fn current() -> Option<Self> {
        LoadContext::current().map(Self)
    }

    /// Whether its value goes to `cache`.
    pub fn is_on(&self, cache: &Cache) -> bool {
        Arc::ptr_eq(&self.0.function.instance, cache.instance())
    }

    /// Its function's key template.
    pub fn template(&self) -> &'static str {
        self.0.function.template()
    }

    /// The same, and then those of the loads round it, which depend on what it reads.
    pub fn templates(&self) -> Vec<&'static str> {
        self.0.and_enclosing().map(|load| load.function.template()).collect()
    }

    /// How many entries it loads. Only a batch has more than one.
    pub fn entries(&self) -> usize {
        self.0.keys.len()
    }

    /// For each entry, the text of each part of its key.
    pub fn key_parts(&self) -> Vec<Vec<String>> {
        let literals = Vec::from_iter(self.0.function.definition.pattern.split(PLACEHOLDER));
        let decode = |part: &str| percent_decode_str(part).decode_utf8_lossy().into_owned();
        let parts =
            |key: &Name| parts_of(key, &literals).into_iter().flatten().map(decode).collect();
        self.0.keys.iter().map(parts).collect()
    }

    /// Whether it has come to depend on anything since it began.
    pub fn has_read(&self) -> bool {
        self.0.has_read()
    }

    /// Like [`depends_on`](crate::depends_on), for data that is read only after this has returned.
    /// The value can then go to L2 on its key's first load, at the cost of a round trip at most.
    /// All entries depend on `shared`, and on each of `own` only the one in that place.
    pub async fn will_read(&self, shared: Vec<Key>, own: Vec<(usize, Key)>) {
        let shared = shared.into_iter().map(|Key(name)| (name, None));
        let own = own.into_iter().map(|(at, Key(name))| (name, self.0.keys.get(at).cloned()));
        self.0.mark_and_depend_on(shared.chain(own).collect()).await;
    }

    /// Gives its value, and those of the loads round it, only to their own callers.
    pub fn keep_out_of_cache(&self) {
        self.0.function.counters.unstorable.add(1);
        self.0.make_private();
    }
}
