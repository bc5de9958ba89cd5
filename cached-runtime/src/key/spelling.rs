//! Finds the keys that a text means when its author has not escaped it, as `format!` and other
//! programs do not: `city:New York` means `city:New%20York`.

use percent_encoding::percent_encode_byte;

use super::render::{LONGEST_PART, needs_escaping};
use super::{KeyBuilder, Name};

/// A text with many colons could fill a template in very many ways.
const MAX_READINGS: usize = 32;
const MAX_STEPS: usize = 10_000;

/// The other keys that `text` may mean. Each of `templates` is the text round its placeholders.
pub(crate) fn other_spellings(text: &str, is_prefix: bool, templates: &[Vec<&str>]) -> Vec<Name> {
    let mut search = Search { is_prefix, allows_colons: false, steps: 0, found: Vec::new() };
    let trimmed = text.trim();
    let texts = if trimmed == text || is_prefix { vec![text] } else { vec![text, trimmed] };
    for text in texts {
        // A colon belongs to a value only if no template has a place for it.
        let fits = [false, true].into_iter().any(|allows_colons| {
            search.allows_colons = allows_colons;
            templates.iter().filter(|template| search.start(text, template)).count() > 0
        });
        // The reader may be in another program.
        if !fits && !text.split(':').all(is_rendered) {
            search.found.push(Vec::from_iter(text.split(':').map(as_one_value)).join(":"));
        }
        if text == trimmed {
            search.found.push(text.to_owned());
        }
    }
    search.found.retain(|key| key != text);
    search.found.sort_unstable();
    search.found.dedup();
    search.found.into_iter().map(Name::from).collect()
}

struct Search {
    is_prefix: bool,
    allows_colons: bool,
    steps: usize,
    found: Vec<String>,
}

impl Search {
    /// False if `text` does not fit `template`.
    fn start(&mut self, text: &str, template: &[&str]) -> bool {
        let Some((first, rest)) = template.split_first() else { return false };
        text.strip_prefix(first).is_some_and(|text| self.fill(first, text, rest))
    }

    /// Reads a value from the start of `text`, and then the first of `literals`.
    fn fill(&mut self, done: &str, text: &str, literals: &[&str]) -> bool {
        let Some((literal, literals)) = literals.split_first() else {
            if text.is_empty() {
                self.found.push(done.to_owned());
            }
            return text.is_empty();
        };
        let longest = match text.find(':') {
            Some(colon) if !self.allows_colons => colon,
            _ => text.len(),
        };
        let mut fits = false;
        for end in (0..=longest).rev() {
            let Some((value, after)) = text.split_at_checked(end) else { continue };
            let ends_here = self.is_prefix && literal.starts_with(after);
            let rest = after.strip_prefix(literal).filter(|r| r.is_empty() || !literals.is_empty());
            if !ends_here && rest.is_none() {
                continue;
            }
            self.steps += 1;
            if self.steps > MAX_STEPS || self.found.len() > MAX_READINGS {
                break;
            }
            for value in readings(value) {
                if ends_here {
                    self.found.push([done, &value, after].concat());
                    fits = true;
                } else if let Some(rest) = rest {
                    fits |= self.fill(&[done, &value, literal].concat(), rest, literals);
                }
            }
        }
        fits
    }
}

fn is_rendered(value: &str) -> bool {
    value.len() <= LONGEST_PART && !value.contains(needs_escaping)
}

/// The texts that a reader could have made of `value`.
fn readings(value: &str) -> Vec<String> {
    let mut all = vec![as_one_value(value)];
    if value.contains([',', '%']) {
        // It may be a list, or partly escaped.
        let escaped = |c: char| {
            if needs_escaping(c) && !",%".contains(c) {
                percent_encode_byte(c as u8).to_owned()
            } else {
                c.to_string()
            }
        };
        all.push(value.chars().map(escaped).collect());
    }
    if value.len() == uuid::fmt::Hyphenated::LENGTH && uuid::Uuid::try_parse(value).is_ok() {
        all.push(value.to_ascii_lowercase());
    }
    all
}

fn as_one_value(value: &str) -> String {
    KeyBuilder::default().part(value).finish().to_string()
}
