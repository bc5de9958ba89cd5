//! Asks the compiler what a type is and which traits it has, through any alias.
//!
//! An expansion calls a method on `&&&Probe<T>`. Method lookup takes references off one at a
//! time, so the impl with the most of them that applies is chosen.

use std::fmt::Debug;
use std::marker::PhantomData;
use std::ops::Deref;

use serde::Serialize;

use super::{Outcome, Shape};
use crate::entry::{Storable, ValueType};

/// Brings the methods into scope, and no name that could hide one of the user's.
pub mod traits {
    pub use super::{Ends as _, MayBeEmpty as _, MayCompare as _, MaySerialize as _, Returns as _};
}

pub struct Probe<T>(PhantomData<fn() -> T>);

impl<T> Probe<T> {
    pub const NEW: Self = Self(PhantomData);
}

impl<T> Clone for Probe<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Probe<T> {}

pub struct Yes;
pub struct No;

pub trait Returns<R, V> {
    /// Whether there is an `Option`.
    type Optional;
    fn __shape(&self) -> Shape<R, V>;
    fn __optional(&self) -> PhantomData<Self::Optional> {
        PhantomData
    }
}

impl<V, E> Returns<Result<Option<V>, E>, V> for &&Probe<Result<Option<V>, E>> {
    type Optional = Yes;
    #[inline]
    fn __shape(&self) -> Shape<Result<Option<V>, E>, V> {
        Shape::new(|value| Ok(Some(value)), |result| result.map_err(Err), Some(|| Ok(None)))
    }
}

impl<V, E> Returns<Result<V, E>, V> for &Probe<Result<V, E>> {
    type Optional = No;
    #[inline]
    fn __shape(&self) -> Shape<Result<V, E>, V> {
        Shape::new(Ok, |result| result.map(Some).map_err(Err), None)
    }
}

impl<V> Returns<Option<V>, V> for &Probe<Option<V>> {
    type Optional = Yes;
    #[inline]
    fn __shape(&self) -> Shape<Option<V>, V> {
        Shape::new(Some, Ok, Some(|| None))
    }
}

impl<V> Returns<V, V> for Probe<V> {
    type Optional = No;
    #[inline]
    fn __shape(&self) -> Shape<V, V> {
        Shape::new(|value| value, |value| Ok(Some(value)), None)
    }
}

pub trait Ends<R, T> {
    fn __outcome(&self) -> Outcome<R, T>;
}

impl<T, E> Ends<Result<T, E>, T> for &Probe<Result<T, E>> {
    fn __outcome(&self) -> Outcome<Result<T, E>, T> {
        Outcome { wrap: Ok, split: |result| result.map_err(Err) }
    }
}

impl<T> Ends<T, T> for Probe<T> {
    fn __outcome(&self) -> Outcome<T, T> {
        Outcome { wrap: |value| value, split: Ok }
    }
}

/// Defines a probe that adds to a `ValueType` the parts of the first row whose bounds hold.
macro_rules! optional_traits {
    ($probe:ident :: $method:ident { $($receiver:ty, ($($bounds:tt)*) => $($add:ident),*;)* }) => {
        pub trait $probe {
            fn $method(&self, so_far: ValueType) -> ValueType {
                so_far
            }
        }

        $(impl<V: $($bounds)* + 'static> $probe for $receiver {
            fn $method(&self, so_far: ValueType) -> ValueType {
                so_far$(.$add::<V>())*
            }
        })*

        impl<V> $probe for Probe<V> {}
    };
}

optional_traits!(MaySerialize::__serialize { &Probe<V>, (Serialize) => with_serialize; });
optional_traits!(MayCompare::__compare {
    &&&&Probe<V>, (PartialEq + Debug) => with_eq, with_debug;
    &&&Probe<V>, (PartialEq) => with_eq;
    &&Probe<V>, (Debug) => with_debug;
    &Probe<V>, (Storable) => with_size_check;
});

type IsEmpty<V> = Option<fn(&V) -> bool>;

pub trait MayBeEmpty<V> {
    type Collection;
    fn __is_empty(&self) -> (IsEmpty<V>, PhantomData<Self::Collection>);
}

impl<V> MayBeEmpty<V> for &&Probe<V>
where
    for<'a> &'a V: IntoIterator,
{
    type Collection = Yes;
    fn __is_empty(&self) -> (IsEmpty<V>, PhantomData<Yes>) {
        (Some(|value| value.into_iter().next().is_none()), PhantomData)
    }
}

impl<V: Deref> MayBeEmpty<V> for &Probe<V>
where
    for<'a> &'a V::Target: IntoIterator,
{
    type Collection = Yes;
    fn __is_empty(&self) -> (IsEmpty<V>, PhantomData<Yes>) {
        (Some(|value| (&**value).into_iter().next().is_none()), PhantomData)
    }
}

impl<V> MayBeEmpty<V> for Probe<V> {
    type Collection = No;
    fn __is_empty(&self) -> (IsEmpty<V>, PhantomData<No>) {
        (None, PhantomData)
    }
}

#[diagnostic::on_unimplemented(
    message = "`null_ttl` has nothing to apply to: `{V}` is not in an `Option`, and is no collection",
    label = "this function never returns \"nothing\"",
    note = "remove `null_ttl`, or name the error that means \"nothing\" with `not_found(Error::Missing)`"
)]
pub trait HasNothing<V> {}

#[diagnostic::do_not_recommend]
impl<V, Collection> HasNothing<V> for (PhantomData<Yes>, Collection) {}
#[diagnostic::do_not_recommend]
impl<V> HasNothing<V> for (PhantomData<No>, PhantomData<Yes>) {}

pub fn require_nothing<V>(_: Probe<V>, _: impl HasNothing<V>) {}
