//! The serde formats, behind function pointers so that the miss path is not generic.
//!
//! bincode cannot read `flatten`, `untagged` and others, so a writer decodes its own bytes first.

use std::any::Any;
use std::sync::Arc;

use super::{Storable, Value};

/// A format that values of one type can be written in.
#[derive(Clone, Copy)]
pub(super) struct Format {
    /// As stored in the entry. 0 and 1 are the two kinds of "nothing".
    pub id: u8,
    pub encode: fn(&dyn Any, &mut Vec<u8>) -> Option<()>,
    pub decode: fn(&[u8]) -> Option<Value>,
}

/// The formats to try for one type, best first.
#[derive(Clone, Copy)]
#[doc(hidden)]
pub struct Codec {
    pub(super) formats: &'static [Format],
    pub(super) compresses: bool,
}

impl Codec {
    pub const fn automatic<T: Storable>() -> Self {
        let formats = const {
            &[
                #[cfg(feature = "bincode")]
                Format { id: 2, encode: compact::encode::<T>, decode: compact::decode::<T> },
                Format { id: 3, encode: named::encode::<T>, decode: named::decode::<T> },
            ]
        };
        Self { formats, compresses: true }
    }

    /// Left uncompressed, since the point is to be read by people.
    #[cfg(feature = "json")]
    pub const fn json<T: Storable>() -> Self {
        let formats = const {
            &[Format {
                id: 4,
                encode: |value, out| serde_json::to_writer(out, value.downcast_ref::<T>()?).ok(),
                decode: |bytes| Some(Arc::new(serde_json::from_slice::<T>(bytes).ok()?)),
            }]
        };
        Self { formats, compresses: false }
    }
}

#[cfg(feature = "bincode")]
mod compact {
    use bincode::config::{Config, standard};

    use super::{Any, Arc, Storable, Value};

    /// bincode counts an integer at its full width, so this is eight times the largest payload.
    fn config() -> impl Config {
        standard().with_limit::<{ 64 << 20 }>()
    }

    pub fn encode<T: Storable>(value: &dyn Any, out: &mut Vec<u8>) -> Option<()> {
        bincode::serde::encode_into_std_write(value.downcast_ref::<T>()?, out, config())
            .ok()
            .map(drop)
    }

    pub fn decode<T: Storable>(bytes: &[u8]) -> Option<Value> {
        let (value, read) =
            bincode::serde::borrow_decode_from_slice::<T, _>(bytes, config()).ok()?;
        (read == bytes.len()).then(|| Arc::new(value) as Value)
    }
}

/// MessagePack with field names, in the mode that the most serde attributes survive.
pub(super) mod named {
    use rmp_serde::config::SerializerConfig;
    use rmp_serde::decode::{Deserializer, ReadRefReader};

    use super::{Any, Arc, Storable, Value};
    use crate::codec::layout;

    pub fn encode<T: Storable>(value: &dyn Any, out: &mut Vec<u8>) -> Option<()> {
        let mut out = rmp_serde::Serializer::new(out).with_struct_map().with_human_readable();
        value.downcast_ref::<T>()?.serialize(&mut out).ok()
    }

    pub fn decode<T: Storable>(bytes: &[u8]) -> Option<Value> {
        let value = T::deserialize(&mut reader(bytes))
            .ok()
            .or_else(|| layout::read_with_raw_json(&mut reader(bytes)))?;
        Some(Arc::new(value))
    }

    pub fn has_hidden_field<T: Storable>(value: &dyn Any) -> bool {
        let mut bytes = Vec::new();
        encode::<T>(value, &mut bytes);
        layout::has_hidden_field::<T>(&mut reader(&bytes))
    }

    /// One type for every use, so that each value's `Deserialize` is compiled for no other.
    fn reader(bytes: &[u8]) -> Deserializer<ReadRefReader<'_, [u8]>, impl SerializerConfig> {
        Deserializer::from_read_ref(bytes).with_human_readable()
    }
}
