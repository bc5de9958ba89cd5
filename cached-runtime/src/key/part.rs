//! The values that fill placeholders, and how two of them are told apart.
//!
//! A key's text is what its parts serialize to, and serde may hide something: a skipped field,
//! a masked secret, an untagged variant. So a part whose type could do that is also identified
//! by its `Hash`, or else by its `Debug` output. Two such parts may share a key's text, and so
//! an invalidation, but never a value.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet, VecDeque};
use std::fmt::Debug;
use std::hash::{Hash, Hasher};
use std::num::NonZero;
use std::rc::Rc;
use std::sync::Arc;

use serde::Serialize;

use super::masks::is_masked;
use super::{Hashed, TypeName};
use crate::debug_text::DebugText;
use crate::walk::{Unwalkable, Walked};

/// A call whose part prints as more than this is not cached.
const LONGEST_DEBUG_TEXT: usize = 4 << 20;

/// A type that can fill a placeholder: any that implements `Serialize`.
///
/// In the key of a cached function, a type of your own also needs `Hash` or `Debug`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be part of a cache key, because it is not `Serialize`",
    label = "this goes into the key",
    note = "derive `serde::Serialize` and `Hash` for it, name one of its fields as in `<arg.id>`, \
            or compute the part with `with(arg = arg.to_string())`"
)]
pub trait KeyPart: Serialize {}

#[diagnostic::do_not_recommend]
impl<T: Serialize + ?Sized> KeyPart for T {}

/// A type that serializes all that it holds.
#[diagnostic::on_unimplemented(
    message = "the cache cannot tell two values of `{Self}` apart, because it is neither `Hash` nor `Debug`",
    label = "this goes into the key",
    note = "`Serialize` may skip or mask a field; derive `Hash` or `Debug` too, and in a generic \
            function name it as a bound"
)]
pub trait Transparent {}

macro_rules! transparent {
    ($([$($generics:tt)*] $type:ty;)*) => {
        $(#[diagnostic::do_not_recommend] impl<$($generics)*> Transparent for $type {})*
    };
    (integers: $($type:ty),*) => { transparent!($([] $type; [] NonZero<$type>;)*); };
    (pointers: $($type:ty),*) => { transparent!($([T: Transparent + ?Sized] $type;)*); };
    (containers: $($type:ty),*) => { transparent!($([T: Transparent] $type;)*); };
    ($($type:ty),*) => { transparent!($([] $type;)*); };
}

transparent!(integers: u8, u16, u32, u64, u128, usize, i8, i16, i32, i64, i128, isize);
transparent!(pointers: &T, &mut T, Box<T>, Rc<T>, Arc<T>);
transparent!(containers: Option<T>, [T], Vec<T>, VecDeque<T>, BTreeSet<T>, (T,));
transparent!((), bool, char, f32, f64, str, String, uuid::Uuid, Hashed);
transparent! {
    [T: Transparent + ToOwned + ?Sized] Cow<'_, T>;
    [T: Transparent, const N: usize] [T; N];
    [T: Transparent, S] HashSet<T, S>;
    [K: Transparent, V: Transparent, S] HashMap<K, V, S>;
    [K: Transparent, V: Transparent] BTreeMap<K, V>;
    [A: Transparent, B: Transparent] (A, B);
    [A: Transparent, B: Transparent, C: Transparent] (A, B, C);
    [A: Transparent, B: Transparent, C: Transparent, D: Transparent] (A, B, C, D);
}

/// One placeholder's value.
#[doc(hidden)]
pub trait Part {
    const IS_TRANSPARENT: bool = false;
    type Value: Serialize + ?Sized;

    fn value(&self) -> &Self::Value;

    /// Writes what tells it from another value that serializes alike.
    #[inline(always)]
    fn identify(&self, _: &mut impl Hasher) -> Walked {
        Ok(())
    }
}

pub struct BySerde<'a, T: ?Sized>(pub &'a T);
pub struct ByHash<'a, T: ?Sized>(pub &'a T);
pub struct ByDebug<'a, T: ?Sized>(pub &'a T);

impl<T: Serialize + ?Sized> Part for BySerde<'_, T> {
    const IS_TRANSPARENT: bool = true;
    type Value = T;

    #[inline(always)]
    fn value(&self) -> &T {
        self.0
    }
}

impl<T: Serialize + Hash + ?Sized> Part for ByHash<'_, T> {
    type Value = T;

    #[inline(always)]
    fn value(&self) -> &T {
        self.0
    }

    #[inline(always)]
    fn identify(&self, out: &mut impl Hasher) -> Walked {
        self.0.hash(out);
        Ok(())
    }
}

impl<T: Serialize + Debug + ?Sized> Part for ByDebug<'_, T> {
    type Value = T;

    fn value(&self) -> &T {
        self.0
    }

    fn identify(&self, out: &mut impl Hasher) -> Walked {
        let shown = DebugText::of(&self.0, LONGEST_DEBUG_TEXT)?;
        // With `Debug` masked as well, nothing tells two secrets apart.
        if is_masked(self.0, &shown.text) {
            return Err(Unwalkable::Refused);
        }
        out.write_u64(shown.digest());
        Ok(())
    }
}

impl Part for TypeName {
    const IS_TRANSPARENT: bool = true;
    type Value = Self;

    fn value(&self) -> &Self {
        self
    }
}

/// The values of a template's placeholders, as a nested list: `(a, (b, ()))`.
pub trait Parts {
    const ARE_TRANSPARENT: bool;

    fn visit(&self, visitor: &mut impl PartVisitor) -> Walked;
}

pub trait PartVisitor {
    fn part(&mut self, part: &impl Part) -> Walked;
}

impl Parts for () {
    const ARE_TRANSPARENT: bool = true;

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn visit(&self, _: &mut impl PartVisitor) -> Walked {
        Ok(())
    }
}

impl<First: Part, Rest: Parts> Parts for (First, Rest) {
    const ARE_TRANSPARENT: bool = First::IS_TRANSPARENT && Rest::ARE_TRANSPARENT;

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn visit(&self, visitor: &mut impl PartVisitor) -> Walked {
        visitor.part(&self.0)?;
        self.1.visit(visitor)
    }
}
