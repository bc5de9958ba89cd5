//! What the expansions call. None of it is public API, and all of it may change in any release.

mod batch;
mod call;
mod evict;
mod load;
pub(crate) mod policy;
pub mod probe;
mod shape;

pub use inventory::submit;

pub use crate::__if_json as if_json;

pub use crate::entry::{Cacheable, Codec, Storable, ValueType};
pub use crate::family::{Evicts, Family, Registered, Rules, Site};
pub use crate::key::{KeyBuilder, KeyPart, TypeName};
pub use batch::Batch;
pub use call::{Call, hit, hit_or};
pub use evict::Evict;
pub use load::{Load, Missing};
pub use shape::{Fallible, Outcome, Shape, Sheddable};

/// Has the compiler report a missing trait at the placeholder's argument, and only there.
#[inline(always)]
pub fn part<T: KeyPart + ?Sized>(part: &T) -> impl serde::Serialize {
    part
}

#[diagnostic::on_unimplemented(
    message = "`stale_while_revalidate` reloads from a copy of `{Self}`, which is not `Clone`",
    label = "the background reload needs its own",
    note = "derive `Clone` for it, or take it as `&Arc<{Self}>`"
)]
pub trait Copied {
    type Copy: std::borrow::Borrow<Self>;
    fn copied(&self) -> Self::Copy;
}

#[diagnostic::do_not_recommend]
impl<T: ToOwned + ?Sized> Copied for T {
    type Copy = T::Owned;

    fn copied(&self) -> T::Owned {
        self.to_owned()
    }
}

/// Lets the `cache` option be a `Cache`, a reference to one, or anything that derefs to one.
#[inline(always)]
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
