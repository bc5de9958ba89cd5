//! A value's `Debug` output, which shows fields that serde skips.

use std::fmt::{self, Debug};
use std::hash::{DefaultHasher, Hasher};

use crate::walk::Unwalkable;

/// `Debug` has no notion of depth, so the stack that it takes is limited instead.
const MAX_STACK: usize = 256 << 10;

pub(crate) struct DebugText {
    pub text: String,
    /// Whether it shows an `Err(…)`.
    pub has_error: bool,
    limit: usize,
    stack_at_start: usize,
    is_too_deep: bool,
}

impl DebugText {
    /// Stops after `limit` bytes.
    pub fn of(value: &dyn Debug, limit: usize) -> Result<Self, Unwalkable> {
        Self::with_capacity(value, limit, 0)
    }

    pub fn with_capacity(
        value: &dyn Debug,
        limit: usize,
        expected_len: usize,
    ) -> Result<Self, Unwalkable> {
        let mut out = Self {
            text: String::with_capacity(expected_len),
            has_error: false,
            limit,
            stack_at_start: stack_position(),
            is_too_deep: false,
        };
        match fmt::write(&mut out, format_args!("{value:?}")) {
            Ok(()) => Ok(out),
            Err(_) if out.is_too_deep => Err(Unwalkable::TooDeep),
            Err(_) => Err(Unwalkable::TooLarge),
        }
    }

    /// Ignores the order of items in braces, where hash sets and maps list theirs.
    pub fn digest(&self) -> u64 {
        let mut outer: Vec<Group> = Vec::new();
        let mut group = Group::default();
        let mut rest = self.text.as_str();
        while let Some(token) = next_token(&mut rest) {
            match token {
                "{" | "[" | "(" => {
                    let inner = Group { is_unordered: token == "{", ..Group::default() };
                    outer.push(std::mem::replace(&mut group, inner));
                    continue;
                }
                "}" | "]" | ")" if !outer.is_empty() => {
                    let inner = std::mem::replace(&mut group, outer.pop().unwrap_or_default());
                    group.item.write_u64(inner.finish());
                }
                ", " if group.is_unordered => {
                    group.earlier_items = group.finish();
                    group.item = DefaultHasher::new();
                    continue;
                }
                _ => {}
            }
            group.item.write(token.as_bytes());
        }
        outer.iter().fold(group.finish(), |sum, unclosed| sum.rotate_left(1) ^ unclosed.finish())
    }
}

#[derive(Default)]
struct Group {
    is_unordered: bool,
    earlier_items: u64,
    item: DefaultHasher,
}

impl Group {
    fn finish(&self) -> u64 {
        self.earlier_items.wrapping_add(self.item.finish())
    }
}

/// Takes a quoted string, a separator or one character off `rest`.
fn next_token<'a>(rest: &mut &'a str) -> Option<&'a str> {
    let len = match rest.as_bytes() {
        [b'\'', b'"', b'\'', ..] => 3,
        [b',', b' ', ..] => 2,
        [b'"', inside @ ..] => {
            let mut is_escaped = false;
            let is_end = |byte: &u8| {
                let was_escaped = is_escaped;
                is_escaped = !was_escaped && *byte == b'\\';
                !was_escaped && *byte == b'"'
            };
            inside.iter().position(is_end).map_or(rest.len(), |end| end + 2)
        }
        _ => rest.chars().next()?.len_utf8(),
    };
    let (token, after) = rest.split_at(len);
    *rest = after;
    Some(token)
}

impl fmt::Write for DebugText {
    fn write_str(&mut self, piece: &str) -> fmt::Result {
        self.is_too_deep |= self.stack_at_start.abs_diff(stack_position()) > MAX_STACK;
        if self.is_too_deep || self.text.len() + piece.len() > self.limit {
            return Err(fmt::Error);
        }
        self.has_error |= piece == "(" && self.text.ends_with("Err");
        self.text.push_str(piece);
        Ok(())
    }
}

fn stack_position() -> usize {
    let local = 0_u8;
    std::ptr::from_ref(&local).addr()
}
