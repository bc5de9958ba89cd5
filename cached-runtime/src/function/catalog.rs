//! The program's templates, collected at link time, and the checks that need all of them.

use std::any::TypeId;
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::LazyLock;
use std::time::Duration;

use parking_lot::Mutex;
use serde::Serialize;

use super::{Definition, Evicts, PLACEHOLDER};
use crate::key::Name;

#[doc(hidden)]
pub struct Registered(pub &'static Definition);
inventory::collect!(Registered);

/// The pattern of a `key!`.
#[doc(hidden)]
pub struct Named(pub &'static str);
inventory::collect!(Named);

/// One cached function. A TTL is zero when it is off, and `None` when it is an expression.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct CatalogEntry {
    /// The `key` option.
    pub template: &'static str,
    /// The function's name.
    pub function: &'static str,
    /// Its source file.
    pub file: &'static str,
    /// The line of its attribute.
    pub line: u32,
    /// The `l1_ttl` option.
    pub l1_ttl: Option<Duration>,
    /// The `l2_ttl` option.
    pub l2_ttl: Option<Duration>,
    /// The `null_ttl` option.
    pub null_ttl: Option<Duration>,
}

/// Every function in the program that has `#[two_level_cached]`, ordered by template.
pub fn catalog() -> Vec<CatalogEntry> {
    let describe = |definition: &Definition| {
        let fixed = |at: usize, ttl: Duration| (!definition.computed[at]).then_some(ttl);
        CatalogEntry {
            template: definition.template,
            function: definition.function,
            file: definition.file,
            line: definition.line,
            l1_ttl: fixed(0, definition.options.l1_ttl),
            l2_ttl: fixed(1, definition.options.l2_ttl),
            null_ttl: fixed(2, definition.options.null_ttl),
        }
    };
    definitions().into_iter().map(describe).collect()
}

pub(super) fn definitions() -> Vec<&'static Definition> {
    let mut all: Vec<&Definition> =
        inventory::iter::<Registered>().map(|definition| definition.0).collect();
    all.sort_by_key(|definition| {
        (definition.pattern, definition.line, definition.source_hash, definition.file)
    });
    // A module that both `main.rs` and `lib.rs` declare is linked twice.
    let identity =
        |f: &Definition| (f.pattern, f.line, f.source_hash, Path::new(f.file).file_name());
    all.dedup_by_key(|definition| identity(definition));
    all
}

/// The definitions of `Policy`s, by name, version and type.
pub(crate) static POLICIES: Mutex<BTreeMap<(&str, u32, TypeId), &Definition>> =
    Mutex::new(BTreeMap::new());

/// Whether a function with this template can use L2. The error says that there is none.
#[cfg(feature = "admin")]
pub(crate) fn template_has_l2(template: &str) -> Result<bool, String> {
    let all = Vec::from_iter(definitions().into_iter().chain(POLICIES.lock().values().copied()));
    let own = all.iter().filter(|function| function.template == template);
    let has_l2 =
        |function: &&Definition| function.computed[1] || !function.options.l2_ttl.is_zero();
    if let Some(all_have_l2) = own.map(has_l2).min() {
        return Ok(all_have_l2);
    }
    let mut message = format!("no cached function has the template \"{template}\"");
    if let Some(nearest) =
        all.iter().min_by_key(|function| strsim::levenshtein(function.template, template))
    {
        message += &format!("; the nearest is \"{}\"", nearest.template);
    }
    Err(message)
}

/// Describes two functions that have one template without both saying `shared`.
pub(crate) fn find_clash() -> Option<String> {
    let place = |f: &Definition| format!("`{}` ({}:{})", f.function, f.file, f.line);
    let all = definitions();
    let mut pairs = all.iter().zip(all.iter().skip(1));
    let (a, b) = pairs.find(|(a, b)| a.pattern == b.pattern && !(a.shared && b.shared))?;
    Some(format!(
        "{} and {} both use the key template \"{}\"; give one a template of its own, or add \
         `shared` to both if they return the same value",
        place(a),
        place(b),
        a.template
    ))
}

/// The other keys that `text` may mean, by the program's templates.
pub(crate) fn other_spellings(text: &str, is_prefix: bool) -> Vec<Name> {
    static TEMPLATES: LazyLock<Vec<Vec<&str>>> = LazyLock::new(|| {
        let readers = definitions().into_iter().flat_map(|definition| definition.names);
        let writers = inventory::iter::<Evicts>().filter(|e| !e.is_prefix).map(|e| &e.template);
        let patterns = readers.chain(writers).map(|template| template.pattern);
        let patterns = patterns.chain(inventory::iter::<Named>().map(|named| named.0));
        BTreeSet::from_iter(patterns).into_iter().map(|p| p.split(PLACEHOLDER).collect()).collect()
    });
    crate::key::other_spellings(text, is_prefix, &TEMPLATES)
}

/// The pattern of the function that has this template.
#[cfg(feature = "known-keys")]
pub(crate) fn pattern_of(template: &str) -> Option<&'static str> {
    definitions()
        .into_iter()
        .find(|definition| definition.template == template)
        .map(|definition| definition.pattern)
}
