//! The shape of a value, with a digest for each part, to find where two values differ.

use std::collections::HashMap;
use std::mem::take;

use crate::walk::Group;

#[derive(Default)]
struct Part {
    field: Option<&'static str>,
    /// For a field, it also covers the fields before it.
    digest: u64,
    group: Option<Group>,
    parts: Vec<Part>,
}

/// The part that is being walked, and those round it.
#[derive(Default)]
pub(crate) struct Outline {
    current: Part,
    outer: Vec<Part>,
}

impl Outline {
    pub fn field(&mut self, name: &'static str) {
        self.current.field = Some(name);
    }

    pub fn open(&mut self, group: Group) {
        self.outer.push(Part { group: Some(group), ..take(&mut self.current) });
    }

    pub fn end_item(&mut self, digest: u64) {
        let part = Part { digest, ..take(&mut self.current) };
        if let Some(outer) = self.outer.last_mut() {
            outer.parts.push(part);
        }
    }

    pub fn close(&mut self) {
        self.current = self.outer.pop().unwrap_or_default();
    }

    /// A path such as `lines[2].price`, or nothing if they differ as a whole.
    pub fn first_difference(&self, other: &Self) -> String {
        let mut ours = &self.current;
        let mut theirs = &other.current;
        let mut path = String::new();
        while let Some((at, next)) = ours.differing_part(theirs) {
            match (ours.parts[at].field, ours.group) {
                (Some(field), _) => path.extend([".", field]),
                (None, Some(Group::Tuple)) => path += &format!(".{at}"),
                (None, _) => path += &format!("[{at}]"),
            }
            ours = &ours.parts[at];
            theirs = next;
        }
        path.trim_start_matches('.').into()
    }
}

impl Part {
    /// The place of ours, and its counterpart. Items of lists and maps match in any order.
    fn differing_part<'a>(&self, other: &'a Self) -> Option<(usize, &'a Self)> {
        if self.group != other.group || self.parts.len() != other.parts.len() {
            return None;
        }
        let at = match self.group? {
            Group::Tuple => {
                let at =
                    self.parts.iter().zip(&other.parts).position(|(a, b)| a.digest != b.digest)?;
                [at, at]
            }
            _ => [self.first_unmatched(other)?, other.first_unmatched(self)?],
        };
        Some((at[0], &other.parts[at[1]]))
    }

    fn first_unmatched(&self, other: &Self) -> Option<usize> {
        let mut counts = HashMap::<u64, isize>::new();
        other.parts.iter().for_each(|part| *counts.entry(part.digest).or_default() += 1);
        self.parts.iter().position(|part| {
            *counts.entry(part.digest).and_modify(|count| *count -= 1).or_insert(-1) < 0
        })
    }
}
