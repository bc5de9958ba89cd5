//! The bytes of an entry in L2, and the values that they stand for.
//! `docs/entry-format.md` has the layout.

mod body;
mod codec;
mod digest;
mod header;
mod hidden;
mod marker;
mod value;

pub(crate) use body::{Body, MAX_DEPENDENCIES, seal_for};
pub use codec::Codec;
pub(crate) use digest::{Limits, Summary, summarize};
pub(crate) use header::{Header, LEASE_AT, Token};
pub(crate) use marker::{MARKER_SUFFIX, marker_of};
pub use value::{Cacheable, Storable, ValueType};
pub(crate) use value::{Nothing, Payload, Uncacheable, Unstorable, Value};

/// Starts everything that this library writes. 0xF5 starts no UTF-8 text.
pub(crate) const MAGIC: [u8; 4] = *b"\xF5tlc";

/// Enough of an entry to tell it from any other fill: up to the end of its checksum.
pub(crate) const HEAD_LEN: usize = header::LEN + 9;
