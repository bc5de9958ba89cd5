//! How a function's return type `R` wraps the value `V` that is cached, as function pointers.

use std::sync::Arc;

use crate::codec::{Cacheable, Nothing};
use crate::function::Expiry;
use crate::limits::Overloaded;
use crate::miss::Loaded;

pub struct Shape<R, V> {
    pub(crate) wrap: fn(V) -> R,
    /// Gives an error back whole.
    pub(crate) split: fn(R) -> Result<Option<V>, R>,
    pub(crate) none: Option<fn() -> R>,
    pub(crate) overloaded: Option<fn() -> R>,
    pub(crate) expiry: Option<fn(&V) -> Expiry>,
    pub(crate) is_empty: Option<fn(&V) -> bool>,
    pub(crate) weight: Option<fn(&V) -> usize>,
}

impl<R, V> Clone for Shape<R, V> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<R, V> Copy for Shape<R, V> {}

impl<R, V> Shape<R, V> {
    #[inline]
    pub(crate) fn new(
        wrap: fn(V) -> R,
        split: fn(R) -> Result<Option<V>, R>,
        none: Option<fn() -> R>,
    ) -> Self {
        Self { wrap, split, none, overloaded: None, expiry: None, is_empty: None, weight: None }
    }

    pub fn weight(self, weight: fn(&V) -> usize) -> Self {
        Self { weight: Some(weight), ..self }
    }

    pub fn expiry(self, expiry: fn(&V) -> Expiry) -> Self {
        Self { expiry: Some(expiry), ..self }
    }

    pub fn empty_is_null(self, is_empty: Option<fn(&V) -> bool>) -> Self {
        Self { is_empty, ..self }
    }

    pub fn sheds(self) -> Self
    where
        R: Fallible<Error: Sheddable>,
    {
        Self { overloaded: Some(|| R::fail(Sheddable::overloaded())), ..self }
    }

    /// Only has the compiler check that there is an error for `stale_if_error` to replace.
    pub fn can_fail(self) -> Self
    where
        R: Fallible,
    {
        self
    }
}

impl<R, V> Shape<R, V> {
    /// What the function returns for a cached value. `missing` makes the `not_found` error.
    #[inline]
    pub(crate) fn answer(
        self,
        value: Result<V, Nothing>,
        missing: impl FnOnce() -> Option<R>,
    ) -> Option<R> {
        // A function that shares the entry may have only the other way to say "nothing".
        match (value, self.none) {
            (Ok(value), _) => Some((self.wrap)(value)),
            (Err(Nothing::None), Some(none)) => Some(none()),
            (Err(_), none) => missing().or_else(|| none.map(|none| none())),
        }
    }

    pub(crate) fn loaded(&self, value: Option<V>) -> Loaded
    where
        V: Cacheable,
    {
        let Some(value) = value else { return nothing(Nothing::None) };
        let expiry = match self.expiry.map_or(Expiry::Normal, |expiry| expiry(&value)) {
            Expiry::Normal if self.is_empty.is_some_and(|is_empty| is_empty(&value)) => {
                Expiry::Null
            }
            chosen => chosen,
        };
        Loaded { value: Arc::new(value), expiry }
    }
}

pub(crate) fn nothing(kind: Nothing) -> Loaded {
    Loaded { value: Arc::new(kind), expiry: Expiry::Null }
}

/// How the return type `R` of a batch or a writer wraps its `Ok` value `T`.
pub struct Outcome<R, T> {
    pub wrap: fn(T) -> R,
    pub split: fn(R) -> Result<T, R>,
}

#[diagnostic::on_unimplemented(
    message = "this option needs a function that returns a `Result`, but it returns `{Self}`",
    label = "there is no error here",
    note = "return a `Result`, or remove `not_found`, `stale_if_error` or `shed_after`"
)]
pub trait Fallible {
    type Error;
    fn fail(error: Self::Error) -> Self;
    fn error(&self) -> Option<&Self::Error>;
}

#[diagnostic::do_not_recommend]
impl<T, E> Fallible for Result<T, E> {
    type Error = E;

    fn fail(error: E) -> Self {
        Err(error)
    }

    fn error(&self) -> Option<&E> {
        self.as_ref().err()
    }
}

#[diagnostic::on_unimplemented(
    message = "`shed_after` returns `Overloaded`, but `{Self}` is not `From<Overloaded>`",
    label = "a call that is shed needs an error",
    note = "implement `From<cached_runtime::Overloaded>` for it, or return an error type of your own"
)]
pub trait Sheddable {
    fn overloaded() -> Self;
}

#[diagnostic::do_not_recommend]
impl<E: From<Overloaded>> Sheddable for E {
    fn overloaded() -> Self {
        Overloaded.into()
    }
}
