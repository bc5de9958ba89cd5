//! What keeps load off the database, besides caching.

mod filters;
mod limits;

pub(crate) use filters::{Filters, KeyFilter};
pub(crate) use limits::Limits;
pub use limits::Overloaded;
