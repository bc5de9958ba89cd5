//! The bytes of an entry in L2, and the values that they stand for.
//! `docs/entry-format.md` has the layout.

mod body;
mod digest;
mod formats;
mod header;
mod layout;
#[cfg_attr(
    not(feature = "verify"),
    expect(dead_code, reason = "only verification compares outlines")
)]
mod outline;
mod stamp;
mod value;

pub(crate) use body::{Body, CLOCK_ERROR, MAX_DEPENDENCIES, checksum_seed};
pub(crate) use digest::{Limits, Summary, summarize};
pub use formats::Codec;
pub(crate) use header::{Header, LEASE_AT, RELEASED, Token};
pub(crate) use stamp::Stamp;
pub use value::{Cacheable, Storable, ValueType};
pub(crate) use value::{Nothing, Payload, Uncacheable, Unstorable, Value, downcast_value};

/// Starts everything that this library writes. 0xF5 starts no UTF-8 text.
pub(crate) const MAGIC: [u8; 4] = *b"\xF5tlc";

/// Enough of an entry to tell it from any other fill: up to the end of its checksum.
pub(crate) const HEAD_LEN: usize = header::LEN + 9;

/// A name's marker is stored under the name and this. No key part renders to it.
pub(crate) const MARKER_SUFFIX: &str = "%dep";

pub(crate) fn marker_of(name: &str) -> crate::key::Name {
    [name, MARKER_SUFFIX].concat().into()
}
