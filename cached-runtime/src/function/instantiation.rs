//! Tells apart the instantiations of a generic function, which all share one `static`.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering};

use foldhash::quality::RandomState;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::connections::is_connection;
use super::{Definition, PLACEHOLDER};
use crate::key::{EntryId, Packed, Parts, entry_id};

/// A cached function with one choice of type arguments.
#[doc(hidden)]
pub struct Instantiation {
    /// The type name of a closure in the function, which spells out every type argument.
    name: &'static str,
    /// The number of its table in L1.
    pub(crate) id: u32,
    /// Keeps callers from choosing keys that collide in L1.
    seed: RandomState,
    /// Goes into the checksum of its entries in L2. It is the same in every process.
    pub(crate) hash: u64,
    /// The text before, between and after the placeholders.
    pub(crate) texts: Vec<&'static str>,
    pub(crate) definition: &'static Definition,
    /// The places of those of the loader's inputs whose types are named as connections are.
    connections: Vec<usize>,
    next: OnceLock<Box<Instantiation>>,
}

impl Definition {
    /// `inputs` gives the type names of what the loader is given besides its key.
    #[inline]
    pub fn function<const N: usize>(
        &'static self,
        name: &'static str,
        inputs: impl FnOnce() -> [&'static str; N],
    ) -> &'static Instantiation {
        match self.instantiations.get() {
            Some(first) if std::ptr::eq(first.name, name) => first,
            _ => self
                .known_instantiation(name)
                .unwrap_or_else(|| self.add_instantiation(name, &inputs())),
        }
    }

    fn instantiations(&'static self) -> impl Iterator<Item = &'static Instantiation> {
        std::iter::successors(self.instantiations.get(), |function| Some(function.next.get()?))
    }

    fn known_instantiation(&'static self, name: &'static str) -> Option<&'static Instantiation> {
        self.instantiations().find(|function| std::ptr::eq(function.name, name))
    }

    /// The compiler may give one name several addresses. Their instantiations share an id.
    #[cold]
    fn add_instantiation(
        &'static self,
        name: &'static str,
        inputs: &[&str],
    ) -> &'static Instantiation {
        let new = || {
            let twin = self.instantiations().find(|function| function.name == name);
            let connections = (0..inputs.len()).filter(|at| is_connection(inputs[*at])).collect();
            Instantiation { connections, ..Instantiation::new(self, name, twin) }
        };
        let mut function = self.instantiations.get_or_init(new);
        while !std::ptr::eq(function.name, name) {
            function = function.next.get_or_init(|| Box::new(new()));
        }
        function
    }
}

impl Instantiation {
    fn new(definition: &'static Definition, name: &'static str, twin: Option<&Self>) -> Self {
        static NEXT_ID: AtomicU32 = AtomicU32::new(0);
        let owner =
            if definition.shared { String::new() } else { owner(name, definition.function) };
        let template = xxh3_64_with_seed(definition.pattern.as_bytes(), definition.version.into());
        Self {
            name,
            id: twin.map_or_else(|| NEXT_ID.fetch_add(1, Ordering::Relaxed), |twin| twin.id),
            seed: twin.map(|twin| twin.seed.clone()).unwrap_or_default(),
            hash: xxh3_64_with_seed(owner.as_bytes(), template),
            texts: definition.pattern.split(PLACEHOLDER).collect(),
            definition,
            connections: Vec::new(),
            next: OnceLock::new(),
        }
    }

    /// `are_open` says for each input whether it is in a transaction, if its type can tell.
    #[inline(always)]
    pub fn is_in_transaction<const N: usize>(
        &self,
        if_unknown: bool,
        are_open: impl FnOnce() -> [Option<bool>; N],
    ) -> bool {
        if N == 0 || self.connections.is_empty() {
            return false;
        }
        let are_open = are_open();
        self.connections.iter().any(|at| are_open[*at].unwrap_or(if_unknown))
    }

    #[inline(always)]
    pub(crate) fn entry_id(&self, parts: &impl Parts) -> Option<EntryId> {
        entry_id(&self.seed, self.id, parts)
    }

    pub fn pack(&self, parts: &impl Parts) -> Option<Packed> {
        Packed::new(self.entry_id(parts)?, parts)
    }

    /// The hash for a call whose key parts have these generic types. Those of the standard
    /// library do not count, so that `&str` and `String` share an entry.
    pub(crate) fn hash_with(&self, generic_parts: &str) -> u64 {
        if generic_parts.is_empty() {
            return self.hash;
        }
        let is_std =
            |path: &str| ["core::", "alloc::", "std::"].iter().any(|s| path.starts_with(s));
        generic_parts
            .split(|c: char| !c.is_alphanumeric() && !"_:".contains(c))
            .filter(|path| path.contains("::") && !is_std(path))
            .fold(self.hash, |hash, path| xxh3_64_with_seed(path.as_bytes(), hash))
    }
}

/// The name of `Self` in the path of a closure in `function`, or nothing for a free function.
/// Modules count only inside `<…>`, so moving or renaming a function keeps its entries.
fn owner(closure: &str, function: &str) -> String {
    let mut segments = vec![String::new()];
    let mut depth = 0_usize;
    let mut previous = ' ';
    for c in closure.chars() {
        match c {
            '<' => depth += 1,
            '>' if previous != '-' => depth = depth.saturating_sub(1),
            _ => {}
        }
        match segments.last_mut() {
            Some(segment) if c != ':' || depth > 0 => segment.push(c),
            _ => segments.push(String::new()),
        }
        previous = c;
    }
    let own = segments.iter().rposition(|segment| segment.split('<').next() == Some(function));
    segments.truncate(own.unwrap_or(segments.len()));
    segments.retain(|segment| segment.contains('<') || segment.starts_with(char::is_uppercase));
    segments.concat()
}

#[cfg(test)]
mod tests {
    use super::owner;

    #[test]
    fn the_owner_is_self_with_its_type_arguments() {
        for (closure, expected) in [
            ("app::db::find::{{closure}}::{{closure}}", ""),
            ("app::find<&sqlx::Pool>::{{closure}}", ""),
            ("app::db::Repo::find::{{closure}}", "Repo"),
            ("app::Repo<app::a::Row>::find<u8>::{{closure}}", "Repo<app::a::Row>"),
            ("<app::a::Row as app::Table>::find::{{closure}}", "<app::a::Row as app::Table>"),
            ("app::Repo<fn() -> a::B>::find::{{closure}}", "Repo<fn() -> a::B>"),
        ] {
            assert_eq!(owner(closure, "find"), expected);
        }
    }
}
