//! What an invalidation names.

use crate::key::{Name, group_by_prefix};

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) enum Target {
    Key(Name),
    Prefix(Name),
}

impl Target {
    pub fn name(&self) -> &Name {
        let (Self::Key(name) | Self::Prefix(name)) = self;
        name
    }
}

#[derive(Clone, Default)]
pub(crate) struct Targets {
    pub keys: Vec<Name>,
    pub prefixes: Vec<Name>,
}

impl Targets {
    pub fn keys(keys: Vec<Name>) -> Self {
        Self { keys, prefixes: Vec::new() }
    }

    pub fn everything() -> Self {
        Self { keys: Vec::new(), prefixes: vec!["".into()] }
    }

    pub fn iter(&self) -> impl Iterator<Item = Target> {
        let keys = self.keys.iter().cloned().map(Target::Key);
        keys.chain(self.prefixes.iter().cloned().map(Target::Prefix))
    }

    pub fn push(&mut self, target: Target) {
        match target {
            Target::Key(key) => self.keys.push(key),
            Target::Prefix(prefix) => self.prefixes.push(prefix),
        }
    }

    pub fn extend(&mut self, more: Self) {
        self.keys.extend(more.keys);
        self.prefixes.extend(more.prefixes);
    }

    pub fn len(&self) -> usize {
        self.keys.len() + self.prefixes.len()
    }

    pub fn dedup(&mut self) {
        for names in [&mut self.keys, &mut self.prefixes] {
            names.sort_unstable();
            names.dedup();
        }
    }

    /// Covers the same names with a few hundred, by their longest common prefixes.
    pub fn widened(self) -> Self {
        let mut wide = Self::default();
        for (name, count) in group_by_prefix(self.keys) {
            wide.push(if count == 1 { Target::Key(name) } else { Target::Prefix(name) });
        }
        wide.prefixes.extend(group_by_prefix(self.prefixes).into_iter().map(|(prefix, _)| prefix));
        wide
    }
}
