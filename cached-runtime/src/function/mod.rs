//! What the attribute knows about a function at compile time.

mod catalog;
mod connections;
mod instantiation;
mod writers;

use std::sync::OnceLock;
use std::time::Duration;

#[cfg(feature = "known-keys")]
pub(crate) use catalog::pattern_of;
#[cfg(feature = "admin")]
pub(crate) use catalog::template_has_l2;
pub use catalog::{CatalogEntry, Named, Registered, catalog};
pub(crate) use catalog::{POLICIES, find_clash, other_spellings};
pub use connections::may_commit_later;
pub use instantiation::Instantiation;
pub use writers::{Evicts, Recipe, Template};
pub(crate) use writers::{
    advice_on_writer, find_computing_reader, find_mismatched_writers, overlaps_another, readers_of,
    warn_of_unmatched_writers,
};

/// Stands for any placeholder in a template's `pattern`.
pub(crate) const PLACEHOLDER: &str = "<>";

/// Ten years. Longer times are cut to it, so that no deadline overflows.
pub(crate) const FOREVER: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

/// One annotated function. Each expansion holds one in a `static`.
#[doc(hidden)]
pub struct Definition {
    pub template: &'static str,
    /// The template with the names of its placeholders left out.
    pub pattern: &'static str,
    /// The key's template, then those of the `depends_on` option.
    pub names: &'static [Template],
    /// Of the function's source text. It is the same for one function that is linked twice.
    pub source_hash: u64,
    pub function: &'static str,
    pub file: &'static str,
    pub line: u32,
    pub shared: bool,
    pub version: u32,
    /// Whether `l1_ttl`, `l2_ttl` and `null_ttl` are expressions, which each call evaluates.
    pub computed: [bool; 3],
    pub options: Options,
    pub instantiations: OnceLock<Instantiation>,
}

/// A function's times and limits. Zero means off.
#[derive(Clone, Copy)]
#[doc(hidden)]
pub struct Options {
    pub l1_ttl: Duration,
    pub l2_ttl: Duration,
    pub null_ttl: Duration,
    pub hot_l1_ttl: Duration,
    pub stale_while_revalidate: Duration,
    pub stale_if_error: Duration,
    pub max_wait: Duration,
    pub shed_after: Duration,
    /// The time between loads that `load_rate` comes to.
    pub load_interval: Duration,
    pub max_loads: usize,
}

impl Options {
    pub const DEFAULT: Self = Self {
        l1_ttl: Duration::ZERO,
        l2_ttl: Duration::ZERO,
        null_ttl: Duration::ZERO,
        hot_l1_ttl: Duration::ZERO,
        stale_while_revalidate: Duration::ZERO,
        stale_if_error: Duration::ZERO,
        max_wait: Duration::from_secs(10),
        shed_after: Duration::ZERO,
        load_interval: Duration::ZERO,
        max_loads: 0,
    };

    /// The `load_interval` for that many loads a second. Zero is no limit.
    #[inline]
    pub fn interval_at(rate: u32) -> Duration {
        Duration::from_secs(1).checked_div(rate).unwrap_or_default()
    }

    /// Cuts the times that are given at run time. The macro has checked the others.
    pub(crate) fn bounded(mut self) -> Self {
        let Self {
            l1_ttl,
            l2_ttl,
            hot_l1_ttl,
            max_wait,
            stale_while_revalidate,
            stale_if_error,
            ..
        } = &mut self;
        for time in [l1_ttl, l2_ttl, hot_l1_ttl, max_wait, stale_while_revalidate, stale_if_error] {
            *time = FOREVER.min(*time);
        }
        self
    }

    /// How long an entry outlasts its freshness in L2.
    pub(crate) fn stale_window(&self) -> Duration {
        self.stale_while_revalidate.max(self.stale_if_error)
    }

    /// The greatest age at which an entry that someone else has stored is fresh to this function.
    pub(crate) fn max_age(&self, is_null: bool) -> Duration {
        self.lifetime(if is_null { Expiry::Null } else { Expiry::Normal })
    }

    /// The same for an entry's time in L1.
    pub(crate) fn max_age_in_l1(&self, is_null: bool) -> Duration {
        self.max_age(is_null).min(self.l1_ttl.max(self.hot_l1_ttl))
    }

    /// How long a value counts as fresh, or zero if it is not to be stored.
    pub(crate) fn lifetime(&self, expiry: Expiry) -> Duration {
        let longest =
            if self.l2_ttl.is_zero() { self.l1_ttl.max(self.hot_l1_ttl) } else { self.l2_ttl };
        match expiry {
            Expiry::Normal => longest,
            Expiry::Null => longest.min(self.null_ttl),
            Expiry::After(ttl) => longest.min(ttl),
            Expiry::DontStore => Duration::ZERO,
        }
    }
}

/// Says that all values of a type read the same data, as repositories on one database do. Its
/// cached methods then need no word of `self` in their keys.
///
/// ```
/// struct Products;
///
/// impl cached_runtime::SingleSource for Products {}
/// ```
///
/// Do not implement it if two values can stand for different tenants, users or databases.
#[diagnostic::on_unimplemented(
    message = "the key says nothing of `self`, so all values of `{Self}` would share their entries",
    label = "whose data is this?",
    note = "if they all read the same data, add this line: `impl cached_runtime::SingleSource for {Self} {{}}`",
    note = "if not, put `<self.field>` in the key, or give each its own cache with `cache = self.cache`",
    note = "if only this method's value is the same for all, add `skip(self)`"
)]
pub trait SingleSource {}

macro_rules! single_source_behind {
    ($($pointer:ty),*) => {$(
        #[diagnostic::do_not_recommend]
        impl<T: SingleSource + ?Sized> SingleSource for $pointer {}
    )*};
}

single_source_behind!(&T, &mut T, Box<T>, std::rc::Rc<T>, std::sync::Arc<T>);

/// How long a loaded value is kept. The function in the `expiry` option returns it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Expiry {
    /// For `l1_ttl` and `l2_ttl`.
    Normal,
    /// The value means "nothing": keep it for `null_ttl`, or not at all without one.
    Null,
    /// For this long at most, also as a stale answer. `l1_ttl` and `l2_ttl` remain upper bounds.
    After(Duration),
    /// Answer the callers that are waiting, and keep nothing.
    DontStore,
}
