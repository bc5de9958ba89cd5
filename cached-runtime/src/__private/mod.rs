//! What the expansions call. None of it is public API, and all of it may change in any release.

mod evict;
pub mod probe;

pub use inventory::submit;

pub use crate::__if_json as if_json;
pub use crate::call::{Batch, Caching, Call, Context, Fallible, Load, Missing, hit, hit_or};
pub use crate::function::may_commit_later;
pub use crate::function::{Definition, Evicts, Named, Options, Recipe, Registered, Template};
pub use crate::key::{KeyBuilder, Part, TypeName};
pub use evict::{Evict, Writer};

/// By default a write is invalidated again after this long, for a replica that lags.
pub const AGAIN_AFTER: std::time::Duration = std::time::Duration::from_secs(1);

/// The name of the type that `place` refers to. It is never called.
pub fn type_name_of<'a, T: ?Sized + 'a>(_place: impl FnOnce() -> &'a T) -> &'static str {
    std::any::type_name::<T>()
}

pub fn require_single_source<T: crate::SingleSource + ?Sized>() {}

/// A background reload under `stale_while_revalidate` works on copies of the arguments. The
/// compiler shows this name when one cannot be copied.
pub fn copy_for_stale_while_revalidate<T: ToOwned + ?Sized>(argument: &T) -> T::Owned {
    argument.to_owned()
}

/// Lets the `cache` option be a `Cache`, a reference to one, or anything that derefs to one.
#[inline]
pub fn named(cache: &crate::Cache) -> Option<&crate::Cache> {
    Some(cache)
}

/// Expands to its input if `codec = "json"` can work, and to an error that says why if not.
#[cfg(feature = "json")]
#[doc(hidden)]
#[macro_export]
macro_rules! __if_json {
    ($($tokens:tt)*) => { $($tokens)* };
}

#[cfg(not(feature = "json"))]
#[doc(hidden)]
#[macro_export]
macro_rules! __if_json {
    ($($tokens:tt)*) => {
        compile_error!("`codec = \"json\"` needs the `json` feature of cached-runtime")
    };
}
