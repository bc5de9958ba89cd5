//! A key template that is given at run time.

use std::fmt;

use percent_encoding::percent_decode_str;

use crate::function::{
    PLACEHOLDER, advice_on_writer, find_computing_reader, overlaps_another, readers_of,
};
use crate::key::{Key, KeyBuilder, parts_of};

/// A template such as `product:<id>`, whose placeholders are filled with text.
#[derive(Clone, Debug)]
pub struct KeyTemplate {
    text: String,
    /// What stands round the placeholders.
    literals: Vec<String>,
}

impl KeyTemplate {
    /// `None` if it is empty, or its brackets do not pair up.
    pub fn parse(text: &str) -> Option<Self> {
        let literals = Vec::from_iter(text.split(['<', '>']).step_by(2).map(String::from));
        let brackets = String::from_iter(text.matches(['<', '>']));
        let is_sound = !text.is_empty() && brackets == PLACEHOLDER.repeat(literals.len() - 1);
        is_sound.then(|| Self { text: text.into(), literals })
    }

    /// Their names, in order.
    pub fn placeholders(&self) -> impl Iterator<Item = &str> {
        self.text.split(['<', '>']).skip(1).step_by(2).map(str::trim)
    }

    /// How all its keys start.
    pub fn stem(&self) -> &str {
        &self.literals[0]
    }

    /// The key of a reader that is given these values.
    pub fn fill(&self, values: &[Option<String>]) -> Key {
        let pieces = values.iter().zip(&self.literals[1..]);
        let start = KeyBuilder::default().text(self.stem());
        pieces.fold(start, |key, (value, literal)| key.part(value).text(literal)).finish()
    }

    /// The reverse of [`fill`](Self::fill). `None` if `name` does not fit, or has a part that is
    /// neither text nor `None`, such as the hash of a long one.
    pub fn values(&self, name: &str) -> Option<Vec<Option<String>>> {
        let is_escape =
            |rest: &str| rest.get(..2).is_some_and(|hex| u8::from_str_radix(hex, 16).is_ok());
        let value = |part: &str| match part {
            "%none" => Some(None),
            _ if part.contains(':') || !part.split('%').skip(1).all(is_escape) => None,
            _ => Some(Some(percent_decode_str(part).decode_utf8_lossy().into_owned())),
        };
        parts_of(name, &self.literals)?.into_iter().map(value).collect()
    }

    /// `None` if a cached function or a `key!` of this program has such keys.
    pub fn advice(&self) -> Option<String> {
        advice_on_writer(&self.pattern(), false)
    }

    /// The templates of the cached functions that have such keys, or declare that they depend on them.
    pub fn readers(&self) -> Vec<&'static str> {
        readers_of(&self.pattern())
    }

    /// Whether this program has another template whose keys may also fit this one.
    pub fn overlaps_another(&self) -> bool {
        overlaps_another(&self.pattern())
    }

    /// Describes a reader with this template that has a list for a placeholder, or computes one
    /// with a call whose name starts with none of `harmless`.
    pub fn mismatch(&self, harmless: &[&str]) -> Option<String> {
        find_computing_reader(&self.pattern(), harmless)
    }

    fn pattern(&self) -> String {
        self.literals.join(PLACEHOLDER)
    }
}

impl fmt::Display for KeyTemplate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.text.fmt(f)
    }
}
