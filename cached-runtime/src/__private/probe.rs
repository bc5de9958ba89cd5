//! Asks the compiler what a type is and which traits it has, through any alias.
//!
//! An expansion calls a method on `&&&Probe<T>`. Method lookup takes references off one at a
//! time, so the impl with the most of them that applies is chosen.

use std::fmt::Debug;
use std::hash::Hash;
use std::marker::PhantomData;
use std::ops::Deref;

use serde::Serialize;

use crate::call::{Outcome, Shape};
use crate::codec::{Codec, Storable, ValueType};
use crate::key::{ByDebug, ByHash, BySerde, KeyPart, Transparent};

/// Brings the methods into scope, and no name that could hide one of the user's.
pub mod traits {
    pub use super::{
        Debugged as _, Hashable as _, Indistinct as _, Plain as _, Unserializable as _,
    };
    pub use super::{Ends as _, MayBeEmpty as _, MayCompare as _, MaySerialize as _, Returns as _};
    pub use super::{MayBeOpen as _, MayInherit as _, Referred as _};
}

pub struct Probe<T: ?Sized>(PhantomData<fn(&T)>);

impl<T: ?Sized> Probe<T> {
    pub const NEW: Self = Self(PhantomData);

    #[inline(always)]
    pub fn of(_: &T) -> Self {
        Self::NEW
    }
}

impl<T> Clone for Probe<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Probe<T> {}

impl<R, V> Shape<R, V> {
    #[inline]
    pub fn value(self) -> Probe<V> {
        Probe::NEW
    }
}

/// Each takes what `MayCompare` has found.
impl<V> Probe<V> {
    pub fn automatic<C: Comparable<V>>(self, (value_type, _): (ValueType, C)) -> ValueType
    where
        V: Storable,
    {
        value_type.with_codec::<V>(Codec::automatic::<V>())
    }

    #[cfg(feature = "json")]
    pub fn json<C: Comparable<V>>(self, (value_type, _): (ValueType, C)) -> ValueType
    where
        V: Storable,
    {
        value_type.with_codec::<V>(Codec::json::<V>())
    }
}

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

/// Defines, for each row, the way to a `Part` for types with its bounds.
macro_rules! parts {
    ($($probe:ident for $receiver:ty, ($($bounds:tt)*) => $part:ident;)*) => {$(
        pub trait $probe<T: ?Sized> {
            #[inline(always)]
            fn __part<'a>(&self, value: &'a T) -> $part<'a, T> {
                $part(value)
            }
        }

        impl<T: Serialize + $($bounds)* + ?Sized> $probe<T> for $receiver {}
    )*};
}

parts! {
    Plain for &&&&&Probe<T>, (Transparent) => BySerde;
    Hashable for &&&&Probe<T>, (Hash) => ByHash;
    Debugged for &&Probe<T>, (Debug) => ByDebug;
}

/// Looks through a reference, since a mask is told from text by where the text lies.
pub trait Referred<T: ?Sized> {
    fn __part<'a>(&self, value: &&'a T) -> ByDebug<'a, T> {
        ByDebug(*value)
    }
}

impl<T: Serialize + Debug + ?Sized> Referred<T> for &&&Probe<&T> {}

/// Defines the rows that only report a missing trait. Their part is valid, so that no second
/// error follows.
macro_rules! unusable_parts {
    ($($probe:ident for $receiver:ty, ($($bounds:tt)*) => $missing:ident;)*) => {$(
        pub trait $probe<T: ?Sized> {
            fn __part(&self, _: &T) -> BySerde<'static, ()> where T: $missing {
                BySerde(&())
            }
        }

        impl<T: ?Sized + $($bounds)*> $probe<T> for $receiver {}
    )*};
}

unusable_parts! {
    Indistinct for &Probe<T>, (Serialize) => Transparent;
    Unserializable for Probe<T>, () => KeyPart;
}

pub trait MaySerialize {
    fn __serialize(&self, so_far: ValueType) -> ValueType {
        so_far
    }
}

impl<V: Storable> MaySerialize for &&Probe<V> {
    fn __serialize(&self, so_far: ValueType) -> ValueType {
        so_far.with_layout::<V>()
    }
}

impl<V: Serialize + 'static> MaySerialize for &Probe<V> {
    fn __serialize(&self, so_far: ValueType) -> ValueType {
        so_far.with_serialize::<V>()
    }
}

impl<V> MaySerialize for Probe<V> {}

pub trait MayCompare {
    type Verdict;
    fn __compare(&self) -> (ValueType, Self::Verdict);
}

macro_rules! comparisons {
    ($($receiver:ty, ($($bounds:tt)*) => $verdict:ident $(, $add:ident)*;)*) => {$(
        impl<V: $($bounds)*> MayCompare for $receiver {
            type Verdict = $verdict;
            fn __compare(&self) -> (ValueType, $verdict) {
                (ValueType::of::<V>()$(.$add::<V>())*, $verdict)
            }
        }
    )*};
}

comparisons! {
    &&&&Probe<V>, (PartialEq + Debug + 'static) => Yes, with_eq, with_debug;
    &&&Probe<V>, (PartialEq + 'static) => Yes, with_eq;
    &&Probe<V>, (Debug + 'static) => Yes, with_debug;
    &Probe<V>, (Storable) => No;
    // It is not `Storable` either, and that one error is enough.
    Probe<V>, () => Yes;
}

#[diagnostic::on_unimplemented(
    message = "`{V}` cannot be stored in Redis, because it is neither `PartialEq` nor `Debug`",
    label = "the cache must check that this value comes back unchanged",
    note = "derive `PartialEq` or `Debug` for it, and in a generic function name it as a bound"
)]
pub trait Comparable<V> {}

#[diagnostic::do_not_recommend]
impl<V> Comparable<V> for Yes {}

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

/// Whether a value whose type is named as a connection is in a transaction, if it can tell.
pub trait MayBeOpen<T: ?Sized> {
    fn __is_open(&self, _: &T) -> Option<bool> {
        None
    }
}

#[cfg(feature = "sqlx")]
mod sqlx_connections {
    use sqlx_core::connection::Connection;
    use sqlx_core::database::Database;
    use sqlx_core::pool::PoolConnection;
    use sqlx_core::transaction::Transaction;

    use super::{MayBeOpen, Probe};

    /// Defines, for a type and for `&mut` to it, how to ask it.
    macro_rules! ask {
        ($($receiver:ty, [$($bounds:tt)*] $type:ty;)*) => {$(
            impl<$($bounds)*> MayBeOpen<$type> for $receiver {
                fn __is_open(&self, connection: &$type) -> Option<bool> {
                    Some(connection.is_in_transaction())
                }
            }
        )*};
    }

    ask! {
        &&&&Probe<PoolConnection<D>>, [D: Database] PoolConnection<D>;
        &&&&Probe<&'a mut PoolConnection<D>>, ['a, D: Database] &'a mut PoolConnection<D>;
        &&&&Probe<Transaction<'t, D>>, ['t, D: Database] Transaction<'t, D>;
        &&&&Probe<&'a mut Transaction<'t, D>>, ['a, 't, D: Database] &'a mut Transaction<'t, D>;
        &&&Probe<&'a mut C>, ['a, C: Connection] &'a mut C;
        &&Probe<C>, [C: Connection] C;
    }
}

/// What can be serialized is data, such as a payment that is called `Transaction`.
impl<T: Serialize + ?Sized> MayBeOpen<T> for &Probe<T> {
    fn __is_open(&self, _: &T) -> Option<bool> {
        Some(false)
    }
}

impl<T: ?Sized> MayBeOpen<T> for Probe<T> {}

/// Chooses what to do with the first argument of a function called `spawn`, in a loader.
pub trait MayInherit {
    type Choice;
    fn __inherits(&self) -> Self::Choice;
}

impl<F: Future> MayInherit for &Probe<F> {
    type Choice = Yes;
    fn __inherits(&self) -> Yes {
        Yes
    }
}

impl<T> MayInherit for Probe<T> {
    type Choice = No;
    fn __inherits(&self) -> No {
        No
    }
}

impl Yes {
    pub fn inherit<F: Future>(self, future: F) -> impl Future<Output = F::Output> {
        crate::inherit(future)
    }
}

impl No {
    pub fn inherit<T>(self, argument: T) -> T {
        argument
    }
}
