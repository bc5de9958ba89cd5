//! What keeps load off the database, besides caching.

mod filters;
mod limits;

pub(crate) use filters::Filters;
#[cfg(feature = "known-keys")]
pub(crate) use filters::KeyFilter;
pub(crate) use limits::Limits;
pub use limits::Overloaded;
