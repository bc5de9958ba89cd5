//! Tells apart the instantiations of a generic function, which all share one `static`.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering};

use foldhash::quality::RandomState;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{Family, PLACEHOLDER};
use crate::key::{Packed, Parts, Unpacked};

/// One instantiation of a family's function.
#[doc(hidden)]
pub struct Site {
    /// The type name of a closure in the function, which spells out every type argument.
    name: &'static str,
    /// The place of its table in L1.
    pub(crate) id: u32,
    /// Keeps callers from choosing keys that collide in L1.
    seed: RandomState,
    /// Seals the entries in L2. It is the same in every process.
    pub(crate) hash: u64,
    /// The text before, between and after the placeholders.
    pub(crate) texts: Vec<&'static str>,
    pub(crate) family: &'static Family,
    /// Whether the loader is given a connection, and so may be inside a transaction.
    pub(crate) takes_connection: bool,
    next: OnceLock<Box<Site>>,
}

impl Family {
    #[inline]
    pub fn site(
        &'static self,
        name: &'static str,
        takes_connection: impl FnOnce() -> bool,
    ) -> &'static Site {
        match self.sites.get() {
            Some(first) if std::ptr::eq(first.name, name) => first,
            _ => self.known_site(name).unwrap_or_else(|| self.add_site(name, takes_connection())),
        }
    }

    fn all_sites(&'static self) -> impl Iterator<Item = &'static Site> {
        std::iter::successors(self.sites.get(), |site| Some(site.next.get()?))
    }

    fn known_site(&'static self, name: &'static str) -> Option<&'static Site> {
        self.all_sites().find(|site| std::ptr::eq(site.name, name))
    }

    /// The compiler may give one name several addresses. Their sites share an id.
    #[cold]
    fn add_site(&'static self, name: &'static str, takes_connection: bool) -> &'static Site {
        let new = || {
            let twin = self.all_sites().find(|site| site.name == name);
            Site { takes_connection, ..Site::new(self, name, twin) }
        };
        let mut site = self.sites.get_or_init(new);
        while !std::ptr::eq(site.name, name) {
            site = site.next.get_or_init(|| Box::new(new()));
        }
        site
    }
}

impl Site {
    fn new(family: &'static Family, name: &'static str, twin: Option<&Self>) -> Self {
        static NEXT_ID: AtomicU32 = AtomicU32::new(0);
        let owner = if family.shared { String::new() } else { owner(name, family.function) };
        let template = xxh3_64_with_seed(family.pattern.as_bytes(), family.version.into());
        Self {
            name,
            id: twin.map_or_else(|| NEXT_ID.fetch_add(1, Ordering::Relaxed), |twin| twin.id),
            seed: twin.map(|twin| twin.seed.clone()).unwrap_or_default(),
            hash: xxh3_64_with_seed(owner.as_bytes(), template),
            texts: family.pattern.split(PLACEHOLDER).collect(),
            family,
            takes_connection: false,
            next: OnceLock::new(),
        }
    }

    #[inline(always)]
    pub(crate) fn key<'a, P: Parts>(&self, parts: &'a P) -> Option<Unpacked<'a, P>> {
        Unpacked::new(&self.seed, parts)
    }

    pub fn pack(&self, parts: &impl Parts) -> Option<Packed> {
        self.key(parts)?.pack()
    }

    /// The hash for a call whose key parts have these generic types. Those of the standard
    /// library do not count, so that `&str` and `String` share an entry.
    pub(crate) fn hash_with(&self, generic_parts: &str) -> u64 {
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
    let (mut depth, mut previous) = (0_usize, ' ');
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
