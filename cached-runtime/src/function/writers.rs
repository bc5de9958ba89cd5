//! Compares the templates of `#[cache_evict]` with those of the readers.

use std::sync::LazyLock;

use super::catalog::{Named, definitions};
use super::{Definition, PLACEHOLDER};

#[doc(hidden)]
pub struct Template {
    pub text: &'static str,
    /// The text with the names of its placeholders left out.
    pub pattern: &'static str,
    pub parts: &'static [Recipe],
}

/// How one placeholder is filled.
#[doc(hidden)]
pub struct Recipe {
    pub name: &'static str,
    /// The calls in its `with` expression.
    pub calls: &'static [&'static str],
    /// Those of them that the other side must make too.
    pub needs: &'static [&'static str],
    /// `None` if the signature does not show it.
    pub is_list: Option<bool>,
    /// Set by the `matches_reader` option.
    pub is_exempt: bool,
}

/// One template of a `#[cache_evict]`.
#[doc(hidden)]
pub struct Evicts {
    pub template: Template,
    pub is_prefix: bool,
    pub function: &'static str,
    pub file: &'static str,
    pub line: u32,
}
inventory::collect!(Evicts);

/// Describes each writer that has a reader's template, but would render other keys from it.
pub(crate) fn find_mismatched_writers() -> Option<String> {
    let readers = definitions();
    let describe = |writer| readers.iter().find_map(|reader| mismatch(writer, reader));
    let mut all: Vec<String> = inventory::iter::<Evicts>().filter_map(describe).collect();
    all.sort();
    Some(all.join("\n")).filter(|all| !all.is_empty())
}

fn mismatch(writer: &Evicts, reader: &Definition) -> Option<String> {
    let Template { text, pattern, parts } = writer.template;
    let is_meant = |name: &&Template| {
        name.pattern == pattern || (writer.is_prefix && name.pattern.starts_with(pattern))
    };
    let mut pairs =
        reader.names.iter().filter(is_meant).flat_map(|name| parts.iter().zip(name.parts));
    let (name, difference) =
        pairs.find_map(|(ours, theirs)| Some((ours.name, difference(ours, theirs)?)))?;
    Some(format!(
        "`{}` ({}:{}) would not invalidate what `{}` ({}:{}) stores: for `<{name}>` in \"{text}\", \
         {difference}; if both do give the same text, add `matches_reader({})` to the writer",
        writer.function,
        writer.file,
        writer.line,
        reader.function,
        reader.file,
        reader.line,
        name.split('.').next().unwrap_or(name),
    ))
}

fn difference(writer: &Recipe, reader: &Recipe) -> Option<String> {
    let only_in = |a: &Recipe, b: &Recipe| a.needs.iter().find(|call| !b.calls.contains(call));
    match (only_in(reader, writer), only_in(writer, reader), writer.is_list, reader.is_list) {
        _ if writer.is_exempt => None,
        (Some(call), ..) => {
            Some(format!("only the reader calls `{call}`, so give both the same `with`"))
        }
        (_, Some(call), ..) => {
            Some(format!("only the writer calls `{call}`, so give both the same `with`"))
        }
        // `<tags>` and `<query.tags>` are most likely the same list.
        (.., Some(true), None)
            if reader.name.rsplit_once('.').is_some_and(|(_, field)| field == writer.name) =>
        {
            None
        }
        (.., Some(true), Some(false) | None) => Some(format!(
            "the writer has a list where the reader has one value, so add `each = {}`",
            writer.name
        )),
        (.., Some(false), Some(true)) => {
            Some("the reader has a list where the writer has one value".into())
        }
        _ => None,
    }
}

/// Such a template may be meant for another service, so it is not an error.
pub(crate) fn warn_of_unmatched_writers() {
    for Evicts { file, line, template, is_prefix, .. } in inventory::iter::<Evicts> {
        let Some(advice) = advice_on_writer(template.pattern, *is_prefix) else { continue };
        tracing::warn!(
            "#[cache_evict] at {file}:{line} names \"{}\", which no cached function uses; {advice}",
            template.text,
        );
    }
}

/// The pattern of each reader and each `key!`, and how to show it.
static KNOWN: LazyLock<Vec<(&str, &str)>> = LazyLock::new(|| {
    let readers = definitions().into_iter().flat_map(|definition| definition.names);
    let by_hand = inventory::iter::<Named>().map(|named| (named.0, named.0));
    readers.map(|name| (name.pattern, name.text)).chain(by_hand).collect()
});

/// `None` if some reader, or some `key!`, has keys of `pattern`.
pub(crate) fn advice_on_writer(pattern: &str, is_prefix: bool) -> Option<String> {
    match KNOWN.iter().map(|(theirs, shown)| (distance(pattern, is_prefix, theirs), shown)).min() {
        Some((0, _)) => None,
        Some((1..=2, nearest)) => Some(format!("did you mean \"{nearest}\"?")),
        _ => Some("it invalidates nothing unless another program does".into()),
    }
}

pub(crate) fn readers_of(pattern: &str) -> Vec<&'static str> {
    let is_meant = |name: &Template| distance(pattern, false, name.pattern) == 0;
    let readers = definitions().into_iter().filter(|reader| reader.names.iter().any(is_meant));
    readers.map(|reader| reader.template).collect()
}

pub(crate) fn overlaps_another(pattern: &str) -> bool {
    KNOWN.iter().any(|(theirs, _)| *theirs != pattern && distance(pattern, false, theirs) == 0)
}

/// Describes a reader whose keys of `pattern` are not just filled with single values.
pub(crate) fn find_computing_reader(pattern: &str, harmless: &[&str]) -> Option<String> {
    let matters = |call: &&&str| !harmless.iter().any(|start| call.starts_with(start));
    let difference = |part: &Recipe| match part.needs.iter().find(matters) {
        Some(call) => Some(format!("it calls `{call}` for `<{}>`", part.name)),
        None if part.is_list == Some(true) => Some(format!("it has a list for `<{}>`", part.name)),
        None => None,
    };
    definitions().into_iter().find_map(|Definition { names, function, file, line, .. }| {
        let mut parts =
            names.iter().filter(|name| name.pattern == pattern).flat_map(|name| name.parts);
        Some(format!("what `{function}` ({file}:{line}) stores: {}", parts.find_map(difference)?))
    })
}

/// The edits that would make `writer` name keys of `pattern`.
fn distance(writer: &str, is_prefix: bool, pattern: &str) -> usize {
    let ours = writer.split(':');
    let theirs = pattern.split(':');
    let count = ours.clone().count();
    if count > theirs.clone().count() || (count < theirs.clone().count() && !is_prefix) {
        return strsim::osa_distance(writer, pattern);
    }
    let segment = |(at, (ours, theirs)): (usize, (&str, &str))| {
        let unfinished = is_prefix && at + 1 == count && theirs.starts_with(ours);
        let either_fits = ours == PLACEHOLDER || theirs == PLACEHOLDER;
        if unfinished || either_fits { 0 } else { strsim::osa_distance(ours, theirs) }
    };
    ours.zip(theirs).enumerate().map(segment).sum()
}
