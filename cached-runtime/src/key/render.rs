//! Renders key parts as text. `%` and `,` are escaped in values, which frees them to show
//! structure, so that no two values of a type give one text.

use std::borrow::Cow;
use std::cell::Cell;
use std::fmt::Write;
use std::ops::Range;

use percent_encoding::percent_encode_byte;
use serde::Serialize;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{Key, KeyPart, Part, PartVisitor, Parts};
use crate::walk::{Atom, Group, Sink, Walked, walk};

/// A longer part is replaced by its hash.
pub(super) const LONGEST_PART: usize = 128;

thread_local! {
    /// The last builder's buffer, so that a key takes one allocation.
    static SPARE_TEXT: Cell<String> = const { Cell::new(String::new()) };
}

/// Builds a key from a template's text and parts, in order.
#[doc(hidden)]
pub struct KeyBuilder {
    text: String,
    /// A hash of what the text leaves out, such as whether `1` was a number or a string.
    /// It goes into each entry's checksum.
    kinds: u64,
    depth: usize,
    /// The `Some`s that the next value stands in. Only a `None` shows them.
    somes: usize,
    /// Whether the latest part is a list or a set.
    is_list: bool,
    /// Where the first list from `part_or_list` stands, and the text of each of its items.
    list: Option<(Range<usize>, Vec<String>)>,
}

impl Default for KeyBuilder {
    fn default() -> Self {
        Self { text: SPARE_TEXT.take(), kinds: 0, depth: 0, somes: 0, is_list: false, list: None }
    }
}

impl KeyBuilder {
    pub fn text(mut self, text: &str) -> Self {
        self.text.push_str(text);
        self
    }

    pub fn part<T: KeyPart + ?Sized>(mut self, part: &T) -> Self {
        // No entry is ever stored under a part that fails, so the text that is left names none.
        let _ = self.push_part(part);
        self
    }

    pub fn finish(mut self) -> Key {
        let key = Key::from(&self.text);
        self.text.clear();
        self.text.shrink_to(LONGEST_PART);
        SPARE_TEXT.set(self.text);
        key
    }

    /// Like [`part`](Self::part), and remembers the items of a list.
    pub fn part_or_list<T: KeyPart + ?Sized>(self, part: &T) -> Self {
        let mut alone = Self::default();
        if walk(part, &mut alone).is_err() {
            return self.part(part);
        }
        // Only a list of plain values can be meant as its items.
        let has_items = alone.is_list && !alone.text.contains("%(");
        let items = has_items
            .then(|| alone.text.split(',').map(|item| shortened(item).into_owned()).collect());
        alone.text = shortened(&alone.text).into_owned();
        alone.list = items.map(|items| (0..alone.text.len(), items));
        self.then(&alone)
    }

    /// Appends what `next` has rendered.
    pub fn then(mut self, next: &Self) -> Self {
        let moved = |(at, items): (Range<usize>, _)| {
            (self.text.len() + at.start..self.text.len() + at.end, items)
        };
        self.list = self.list.take().or_else(|| next.list.clone().map(moved));
        self.text(&next.text)
    }

    /// The key, and one with each remembered item in its list's place.
    pub fn finish_all(mut self) -> Vec<Key> {
        let (at, items) = self.list.take().unwrap_or_default();
        let with =
            |item: &String| [&self.text[..at.start], item, &self.text[at.end..]].concat().into();
        let mut keys = Vec::from_iter(items.iter().map(with));
        keys.push(self.finish());
        keys
    }

    /// Renders `parts` between `texts`. Returns the key and its `kinds`.
    pub(crate) fn fill(texts: &[&str], parts: &impl Parts) -> Option<(Key, u64)> {
        let (first, texts) = texts.split_first()?;
        let builder = Self::default().text(first);
        let mut filler = Filler { builder, texts: texts.iter() };
        parts.visit(&mut filler).ok()?;
        let kinds = filler.builder.kinds;
        Some((filler.builder.finish(), kinds))
    }

    fn push_part<T: Serialize + ?Sized>(&mut self, part: &T) -> Walked {
        let start = self.text.len();
        if let Err(error) = walk(part, self) {
            self.text.truncate(start);
            self.text.push_str("%error");
            self.depth = 0;
            return Err(error);
        }
        if let Cow::Owned(hash) = shortened(&self.text[start..]) {
            self.text.replace_range(start.., &hash);
        }
        Ok(())
    }

    fn push_escaped(&mut self, text: &str) {
        for c in text.chars() {
            if needs_escaping(c) {
                self.text.push_str(percent_encode_byte(c as u8));
            } else {
                self.text.push(c);
            }
        }
    }

    fn note_kind(&mut self, kind: &'static str) {
        self.kinds = xxh3_64_with_seed(kind.as_bytes(), self.kinds);
    }
}

fn shortened(part: &str) -> Cow<'_, str> {
    match part.len() {
        ..=LONGEST_PART => part.into(),
        _ => format!("%#{}", blake3::hash(part.as_bytes()).to_hex()).into(),
    }
}

pub(super) fn needs_escaping(c: char) -> bool {
    matches!(c, ':' | '%' | ',' | '{' | '}' | '\0'..=' ' | '\x7f')
}

struct Filler<'t> {
    builder: KeyBuilder,
    texts: std::slice::Iter<'t, &'t str>,
}

impl PartVisitor for Filler<'_> {
    fn part(&mut self, part: &impl Part) -> Walked {
        self.builder.push_part(part.value())?;
        self.builder.note_kind(":");
        self.builder.text.extend(self.texts.next().copied());
        Ok(())
    }
}

pub(crate) struct OpenGroup {
    start: usize,
    /// For a group that has to be sorted: where each item ends, and the sum of their kinds.
    ends: Option<Vec<usize>>,
    kinds: u64,
}

impl Sink for KeyBuilder {
    const READABLE: bool = true;
    const SORTS: bool = true;
    type Frame = OpenGroup;

    fn atom(&mut self, atom: Atom<'_>) {
        match atom {
            Atom::Some => return self.somes += 1,
            Atom::Type(name) | Atom::Field(name) => return self.note_kind(name),
            Atom::Natural(value, _) => self.text.push_str(itoa::Buffer::new().format(value)),
            Atom::Wide(negative, value, _) => {
                if negative {
                    self.text.push('-');
                }
                self.text.push_str(itoa::Buffer::new().format(value));
            }
            Atom::Bool(value) => self.text.push_str(if value { "true" } else { "false" }),
            Atom::Float(value) => _ = write!(self.text, "{value:?}"),
            Atom::Text(text) => {
                self.note_kind("text");
                self.push_escaped(text);
            }
            Atom::Bytes(bytes) => {
                self.note_kind("bytes");
                bytes.iter().for_each(|byte| _ = write!(self.text, "{byte:02x}"));
            }
            Atom::Variant(name) => {
                self.note_kind("variant");
                self.push_escaped(name);
            }
            Atom::Unit => self.text.push_str("%unit"),
            Atom::Skipped => self.text.push_str("%skip"),
            Atom::None => {
                // The outermost group has no brackets, so `[None]` must not look like `None`.
                let none = if self.depth == 0 { "%none" } else { "%null" };
                self.text.extend(std::iter::repeat_n("%some", self.somes).chain([none]));
            }
        }
        self.somes = 0;
    }

    fn open(&mut self, group: Group) -> OpenGroup {
        self.somes = 0;
        self.note_kind(if group == Group::Map { "map" } else { "list" });
        if self.depth > 0 {
            self.text.push_str("%(");
        } else {
            self.is_list = matches!(group, Group::List | Group::Set);
        }
        self.depth += 1;
        let unordered = matches!(group, Group::Set | Group::Map);
        let kinds = if unordered { std::mem::take(&mut self.kinds) } else { 0 };
        OpenGroup { start: self.text.len(), ends: unordered.then(Vec::new), kinds }
    }

    fn end_item(&mut self, group: &mut OpenGroup) {
        self.text.push(',');
        self.note_kind(",");
        if let Some(ends) = &mut group.ends {
            let item = &self.text[group.start + ends.last().unwrap_or(&0)..];
            let kinds = xxh3_64_with_seed(item.as_bytes(), std::mem::take(&mut self.kinds));
            group.kinds = group.kinds.wrapping_add(kinds);
            ends.push(self.text.len() - group.start);
        }
    }

    fn close(&mut self, group: OpenGroup) {
        if let Some(ends) = group.ends {
            let all = self.text.split_off(group.start);
            let starts = [0].iter().chain(&ends);
            let mut items: Vec<&str> =
                starts.zip(&ends).map(|(from, to)| &all[*from..*to]).collect();
            items.sort_unstable();
            self.text.extend(items);
            self.kinds = group.kinds;
        }
        if self.text.len() == group.start {
            self.text.push_str("%empty");
        } else {
            self.text.pop();
        }
        self.depth -= 1;
        if self.depth > 0 {
            self.text.push_str("%)");
        }
    }
}

/// The parts of `key`, still escaped, given the texts round its template's placeholders.
pub(crate) fn parts_of<'k>(key: &'k str, texts: &[impl AsRef<str>]) -> Option<Vec<&'k str>> {
    let (first, texts) = texts.split_first()?;
    let mut rest = key.strip_prefix(first.as_ref())?;
    let mut parts = Vec::new();
    for text in texts.iter().map(AsRef::as_ref) {
        // A part holds no colon, so the next one belongs to the text after it.
        let end = match text.find(':') {
            Some(colon) => rest.find(':')?.checked_sub(colon)?,
            None => rest.len().checked_sub(text.len())?,
        };
        parts.push(rest.get(..end)?);
        rest = rest[end..].strip_prefix(text)?;
    }
    rest.is_empty().then_some(parts)
}
