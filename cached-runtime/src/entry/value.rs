//! Values with their type erased, and the guarded way from a value to a payload and back.

use std::any::{Any, type_name};
use std::fmt::{self, Debug};
use std::sync::Arc;

use bytes::{Buf, Bytes};
use serde::Serialize;
use serde::de::DeserializeOwned;
use xxhash_rust::xxh3::xxh3_64;

use super::codec::named;
use super::{Codec, Summary, summarize};
use crate::walk::Chunks;

/// A larger value is not stored.
const MAX_PAYLOAD: usize = 8 << 20;

/// Below this, compressing costs more time than the network saves.
const COMPRESS_FROM: usize = 4 << 10;

/// What a loader returned, or a [`Nothing`].
pub(crate) type Value = Arc<dyn Any + Send + Sync>;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Nothing {
    None = 0,
    /// The error that the `not_found` option names.
    NotFound = 1,
}

impl Nothing {
    /// What `value` holds: moved out if nobody shares it. `None` if it is of another type.
    pub fn unless<V: Cacheable>(value: Value) -> Option<Result<V, Self>> {
        match value.downcast::<V>() {
            Ok(value) => Some(Ok(Arc::unwrap_or_clone(value))),
            Err(other) => other.downcast_ref().copied().map(Err),
        }
    }
}

/// A type that L1 can hold: any that is `Clone + Send + Sync + 'static`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be cached, because it is not `Clone + Send + Sync + 'static`",
    label = "the cache keeps a copy of this value",
    note = "derive `Clone` for it, or return it in an `Arc`"
)]
pub trait Cacheable: Clone + Send + Sync + 'static {}

#[diagnostic::do_not_recommend]
impl<T: Clone + Send + Sync + 'static> Cacheable for T {}

/// A type that L2 can hold: any that is `Serialize + DeserializeOwned + Send + Sync + 'static`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be stored in Redis, because it is not `Serialize + DeserializeOwned`",
    label = "this value goes to Redis",
    note = "derive `serde::Serialize` and `serde::Deserialize` for it, or keep it in memory only \
            with `l2_ttl = \"off\"`"
)]
pub trait Storable: Serialize + DeserializeOwned + Send + Sync + 'static {}

#[diagnostic::do_not_recommend]
impl<T: Serialize + DeserializeOwned + Send + Sync + 'static> Storable for T {}

pub(crate) struct Payload {
    pub format: u8,
    pub compressed: bool,
    pub digest: u64,
    pub bytes: Bytes,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum Unstorable {
    #[error("it is larger than 8 MiB")]
    TooLarge,
    #[error("it does not survive serialization unchanged; look for a `#[serde(skip)]` field")]
    Lossy,
}

type Summarize = fn(&dyn Any) -> Option<Summary>;
type Equal = fn(&dyn Any, &dyn Any) -> bool;
type AsDebug = fn(&dyn Any) -> Option<&dyn Debug>;

/// What the runtime can do with one type of value. Each trait that the type has adds a part.
#[derive(Clone, Copy)]
#[doc(hidden)]
pub struct ValueType {
    pub(crate) name: &'static str,
    size: usize,
    codec: Option<Codec>,
    summarize: Option<Summarize>,
    equal: Option<Equal>,
    debug: Option<AsDebug>,
    has_hidden_field: Option<fn(&dyn Any) -> bool>,
}

impl ValueType {
    pub fn of<T>() -> Self {
        let (name, size) = (type_name::<T>(), size_of::<T>());
        Self {
            name,
            size,
            codec: None,
            summarize: None,
            equal: None,
            debug: None,
            has_hidden_field: None,
        }
    }

    pub fn with_codec(self, codec: Codec) -> Self {
        Self { codec: Some(codec), ..self }
    }

    pub fn with_serialize<T: Serialize + 'static>(self) -> Self {
        Self { summarize: Some(|value| summarize(value.downcast_ref::<T>()?)), ..self }
    }

    pub fn with_eq<T: PartialEq + 'static>(self) -> Self {
        Self { equal: Some(|a, b| a.downcast_ref::<T>() == b.downcast_ref::<T>()), ..self }
    }

    pub fn with_debug<T: Debug + 'static>(self) -> Self {
        Self { debug: Some(|value| Some(value.downcast_ref::<T>()?)), ..self }
    }

    /// For a type that has neither `PartialEq` nor `Debug`.
    pub fn with_size_check<T: Storable>(self) -> Self {
        Self { has_hidden_field: Some(named::has_hidden_field::<T>), ..self }
    }

    /// Whether any field that serde skips would be noticed.
    pub(crate) fn is_comparable(&self) -> bool {
        self.equal.is_some() || self.debug.is_some()
    }

    /// The digest, and the best estimate of the size that the type's traits allow.
    pub(crate) fn summary(&self, value: &dyn Any) -> Summary {
        if value.is::<Nothing>() {
            return Summary::default();
        }
        let summary = self.summarize.and_then(|summarize| summarize(value));
        let summary = summary.or_else(|| self.debug_summary(value)).unwrap_or_default();
        Summary { bytes: summary.bytes.max(self.size), ..summary }
    }

    /// Encodes `value` in the first format from which it comes back unchanged.
    pub(crate) fn encode(&self, value: &dyn Any, summary: Summary) -> Result<Payload, Unstorable> {
        let digest = summary.digest;
        if let Some(nothing) = value.downcast_ref::<Nothing>() {
            return Ok(Payload {
                format: *nothing as u8,
                compressed: false,
                digest,
                bytes: Bytes::new(),
            });
        }
        let codec = self.codec.ok_or(Unstorable::Lossy)?;
        for format in codec.formats {
            let mut bytes = Vec::with_capacity(summary.bytes.min(MAX_PAYLOAD));
            let Some(()) = (format.encode)(value, &mut bytes) else { continue };
            if bytes.len() > MAX_PAYLOAD {
                return Err(Unstorable::TooLarge);
            }
            let Some(copy) = (format.decode)(&bytes) else { continue };
            if self.summary(&*copy).digest == digest && self.looks_same(value, &*copy) {
                let smaller = (codec.compresses && bytes.len() >= COMPRESS_FROM)
                    .then(|| lz4_flex::block::compress_prepend_size(&bytes))
                    .filter(|smaller| smaller.len() < bytes.len() / 8 * 7);
                let (compressed, bytes) = (smaller.is_some(), smaller.unwrap_or(bytes).into());
                return Ok(Payload { format: format.id, compressed, digest, bytes });
            }
        }
        Err(Unstorable::Lossy)
    }

    /// The value and its size, unless it would differ from what was written.
    pub(crate) fn decode(&self, payload: &Payload) -> Option<(Value, usize)> {
        if let Some(nothing) = [Nothing::None, Nothing::NotFound].get(usize::from(payload.format)) {
            return Some((Arc::new(*nothing), 0));
        }
        let format = self.codec?.formats.iter().find(|format| format.id == payload.format)?;
        let value = if payload.compressed {
            let mut bytes = &payload.bytes[..];
            let len =
                Some(bytes.try_get_u32_le().ok()? as usize).filter(|len| *len <= MAX_PAYLOAD)?;
            (format.decode)(&lz4_flex::block::decompress(bytes, len).ok()?)?
        } else {
            (format.decode)(&payload.bytes)?
        };
        let summary = self.summary(&*value);
        (summary.digest == payload.digest).then_some((value, summary.bytes))
    }

    /// Compares what serde cannot see, such as a skipped field.
    fn looks_same(&self, value: &dyn Any, copy: &dyn Any) -> bool {
        match self.equal {
            Some(equal) if equal(value, copy) => true,
            // A NaN makes a value differ from itself, and then `==` says nothing.
            Some(equal) if equal(value, value) => false,
            _ if self.has_hidden_field.is_some_and(|has_one| has_one(value)) => false,
            _ => {
                let digest = |value| self.debug_summary(value).map(|summary| summary.digest);
                digest(value) == digest(copy)
            }
        }
    }

    /// Sums up the pieces of the `Debug` output, so that a hash set's order does not count.
    fn debug_summary(&self, value: &dyn Any) -> Option<Summary> {
        let mut summary = Summary::default();
        let mut pieces = Chunks(|piece: &str| {
            summary.digest = summary.digest.wrapping_add(xxh3_64(piece.as_bytes()));
            summary.bytes += piece.len();
        });
        fmt::write(&mut pieces, format_args!("{:?}", self.debug?(value)?)).ok()?;
        Some(summary)
    }
}
