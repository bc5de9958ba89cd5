//! The program's templates, collected at link time, and the checks that need all of them.

use std::time::Duration;

use serde::Serialize;

use super::{Family, PLACEHOLDER};

#[doc(hidden)]
pub struct Registered(pub &'static Family);
inventory::collect!(Registered);

/// One template of a `#[cache_evict]`.
#[doc(hidden)]
pub struct Evicts {
    pub template: &'static str,
    pub pattern: &'static str,
    pub is_prefix: bool,
    pub file: &'static str,
    pub line: u32,
}
inventory::collect!(Evicts);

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
    let describe = |family: &Family| {
        let fixed = |at: usize, ttl: Duration| (!family.computed[at]).then_some(ttl);
        CatalogEntry {
            template: family.template,
            function: family.function,
            file: family.file,
            line: family.line,
            l1_ttl: fixed(0, family.rules.l1_ttl),
            l2_ttl: fixed(1, family.rules.l2_ttl),
            null_ttl: fixed(2, family.rules.null_ttl),
        }
    };
    families().into_iter().map(describe).collect()
}

fn families() -> Vec<&'static Family> {
    let mut all: Vec<&Family> = inventory::iter::<Registered>().map(|family| family.0).collect();
    all.sort_by_key(|family| (family.pattern, family.file, family.line));
    all
}

/// Describes two functions that have one template without both saying `shared`.
pub(crate) fn find_clash() -> Option<String> {
    let place = |f: &Family| format!("`{}` ({}:{})", f.function, f.file, f.line);
    let all = families();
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

/// Warns of each evict template that matches nothing but looks like a typo of something.
/// One that resembles nothing may be meant for another service, or for a `depends_on` call.
pub(crate) fn warn_of_near_misses() {
    let known: Vec<(&str, &str)> = families()
        .into_iter()
        .flat_map(|f| f.dependencies.iter().map(|d| (*d, *d)).chain([(f.pattern, f.template)]))
        .collect();
    for evicts in inventory::iter::<Evicts> {
        let distances = known.iter().map(|(pattern, shown)| (distance(evicts, pattern), shown));
        if let Some((1..=2, nearest)) = distances.min() {
            tracing::warn!(
                "#[cache_evict] at {}:{} names \"{}\", which no cached function uses; did you mean \
                 \"{nearest}\"?",
                evicts.file,
                evicts.line,
                evicts.template,
            );
        }
    }
}

/// The edits that would make `evicts` name keys of `pattern`.
fn distance(evicts: &Evicts, pattern: &str) -> usize {
    let (ours, theirs) = (evicts.pattern.split(':'), pattern.split(':'));
    let count = ours.clone().count();
    if count > theirs.clone().count() || (count < theirs.clone().count() && !evicts.is_prefix) {
        return strsim::osa_distance(evicts.pattern, pattern);
    }
    let segment = |(at, (ours, theirs)): (usize, (&str, &str))| {
        let unfinished = evicts.is_prefix && at + 1 == count && theirs.starts_with(ours);
        let either_fits = ours == PLACEHOLDER || theirs == PLACEHOLDER;
        if unfinished || either_fits { 0 } else { strsim::osa_distance(ours, theirs) }
    };
    ours.zip(theirs).enumerate().map(segment).sum()
}

/// The pattern of the function that has this template.
#[cfg(feature = "known-keys")]
pub(crate) fn pattern_of(template: &str) -> Option<&'static str> {
    families().into_iter().find(|family| family.template == template).map(|family| family.pattern)
}
