//! Values with their type erased, and the guarded way from a value to a payload and back.

use std::any::{Any, type_name};
use std::fmt::Debug;
use std::mem::needs_drop;
use std::sync::Arc;

use bytes::{Buf, Bytes};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::formats::named;
use super::layout::record_size;
use super::outline::Outline;
use super::{Codec, Limits, Summary, summarize};
use crate::debug_text::DebugText;
use crate::walk::Unwalkable;

/// A larger value is not stored.
const MAX_PAYLOAD: usize = 8 << 20;

/// Encoding, decoding and cloning all recurse, and must fit a thread's stack.
const MAX_DEPTH: usize = 256;

/// What a value is taken to weigh if it shows nothing of itself. Too much is the safe error.
const UNKNOWN_WEIGHT: usize = 64 << 10;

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

/// What `value` holds: moved out if nobody shares it. `None` if it is of another type.
pub(crate) fn downcast_value<V: Cacheable>(value: Value) -> Option<Result<V, Nothing>> {
    match value.downcast::<V>() {
        Ok(value) => Some(Ok(Arc::unwrap_or_clone(value))),
        Err(other) => other.downcast_ref().copied().map(Err),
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

impl Payload {
    /// Only if that saves an eighth.
    fn compress(&mut self) {
        if self.bytes.len() < COMPRESS_FROM {
            return;
        }
        let smaller = lz4_flex::block::compress_prepend_size(&self.bytes);
        if smaller.len() < self.bytes.len() / 8 * 7 {
            self.bytes = smaller.into();
            self.compressed = true;
        }
    }
}

/// Why a value is kept out of L2.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Unstorable {
    #[error("it is larger than 8 MiB")]
    TooLarge,
    #[error(
        "it may not survive serialization unchanged; look for a `#[serde(skip)]` field, and \
         derive `PartialEq` if that field is empty"
    )]
    Lossy,
}

/// Why a value is kept at neither level.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub(crate) enum Uncacheable {
    #[error("it holds an error")]
    HoldsError,
    #[error("it may hold an error, and shows that by neither `Serialize` nor `Debug`")]
    MayHoldError,
    #[error(transparent)]
    PastLimit(#[from] Unwalkable),
}

impl Uncacheable {
    /// Then those who wait for the value may have it, although it is not kept.
    pub fn is_safe_to_clone(self) -> bool {
        self == Self::PastLimit(Unwalkable::TooLarge)
    }
}

type Weigh = Arc<dyn Fn(&dyn Any) -> Option<usize> + Send + Sync>;
type Summarize = fn(&dyn Any, Limits, Option<&mut Outline>) -> Result<Summary, Unwalkable>;
type Equal = fn(&dyn Any, &dyn Any) -> bool;
type AsDebug = fn(&dyn Any) -> Option<&dyn Debug>;

/// What the runtime can do with one type of value. Each trait that the type has adds a part.
#[derive(Clone, Default)]
#[doc(hidden)]
pub struct ValueType {
    pub(crate) name: &'static str,
    size: usize,
    /// Whether it may own memory elsewhere.
    needs_drop: bool,
    weigh: Option<Weigh>,
    codec: Option<Codec>,
    summarize: Option<Summarize>,
    equal: Option<Equal>,
    debug: Option<AsDebug>,
    has_hidden_field: Option<fn(&dyn Any) -> bool>,
}

impl ValueType {
    pub fn of<T>() -> Self {
        Self {
            name: type_name::<T>(),
            size: size_of::<T>(),
            needs_drop: needs_drop::<T>(),
            ..Self::default()
        }
    }

    pub fn with_codec<T: Storable>(self, codec: Codec) -> Self {
        Self { codec: Some(codec), ..self.with_layout::<T>() }
    }

    pub fn with_layout<T: Storable>(self) -> Self {
        Self { has_hidden_field: Some(named::has_hidden_field::<T>), ..self.with_serialize::<T>() }
    }

    pub(crate) fn set_weight<T: 'static>(&mut self, weigh: fn(&T) -> usize) {
        self.weigh = Some(Arc::new(move |value| value.downcast_ref().map(weigh)));
    }

    pub fn with_serialize<T: Serialize + 'static>(self) -> Self {
        let summarize: Summarize = |value, limits, outline| {
            summarize(value.downcast_ref::<T>().ok_or(Unwalkable::Refused)?, limits, outline)
        };
        Self { summarize: Some(summarize), ..self }
    }

    pub fn with_eq<T: PartialEq + 'static>(self) -> Self {
        Self { equal: Some(|a, b| a.downcast_ref::<T>() == b.downcast_ref::<T>()), ..self }
    }

    pub fn with_debug<T: Debug + 'static>(self) -> Self {
        Self { debug: Some(|value| Some(value.downcast_ref::<T>()?)), ..self }
    }

    /// The digest, and the best estimate of the size that the type's traits allow. It takes a
    /// bounded time and stack, so it comes before anything else is done with a loaded value.
    pub(crate) fn examine(
        &self,
        value: &dyn Any,
        l1_max_entry: usize,
    ) -> Result<Summary, Uncacheable> {
        if value.is::<Nothing>() {
            return Ok(Summary::default());
        }
        let weight = self.weigh.as_ref().and_then(|weigh| weigh(value));
        if let Some(bytes) = weight
            && self.codec.is_none()
            && !self.wraps_a_result()
        {
            return Ok(Summary { bytes, ..Summary::default() });
        }
        let work =
            if self.codec.is_some() { l1_max_entry.max(2 * MAX_PAYLOAD) } else { l1_max_entry };
        let summary =
            match (self.summary(value, Limits { depth: MAX_DEPTH, work }), self.as_debug(value)) {
                (Err(Unwalkable::Refused), Some(value)) => {
                    let DebugText { text, has_error, .. } = DebugText::of(value, l1_max_entry)?;
                    // A small number prints as three bytes, and may take eight.
                    Summary { bytes: 2 * text.len(), has_error, ..Summary::default() }
                }
                (Err(Unwalkable::Refused), None) if self.wraps_a_result() => {
                    return Err(Uncacheable::MayHoldError);
                }
                (Err(Unwalkable::Refused), None) => {
                    Summary { bytes: UNKNOWN_WEIGHT.min(l1_max_entry / 2), ..Summary::default() }
                }
                (summary, _) => summary?,
            };
        if summary.has_error && self.wraps_a_result() {
            return Err(Uncacheable::HoldsError);
        }
        Ok(Summary { bytes: weight.unwrap_or_else(|| self.estimate(value, summary)), ..summary })
    }

    /// The bytes that `value` takes. The first value with a new type of item is measured twice.
    fn estimate(&self, value: &dyn Any, mut summary: Summary) -> usize {
        if let Some(name) = summary.unmeasured {
            record_size(name, 0);
            self.has_hidden_field.map(|records_sizes| records_sizes(value));
            summary = self.summary(value, Limits::NONE).unwrap_or(summary);
        }
        if self.needs_drop { summary.bytes.max(self.size) } else { self.size }
    }

    /// As `Option<Result<T, E>>` and `Vec<Result<T, E>>` do. One in a struct's field is data.
    fn wraps_a_result(&self) -> bool {
        self.name.contains("core::result::Result<")
    }

    fn summary(&self, value: &dyn Any, limits: Limits) -> Result<Summary, Unwalkable> {
        self.summarize.ok_or(Unwalkable::Refused)?(value, limits, None)
    }

    fn as_debug<'a>(&self, value: &'a dyn Any) -> Option<&'a dyn Debug> {
        self.debug?(value)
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
            let mut bytes = Vec::with_capacity(summary.work + 64);
            let Some(()) = (format.encode)(value, &mut bytes) else { continue };
            if bytes.len() > MAX_PAYLOAD {
                return Err(Unstorable::TooLarge);
            }
            let Some(copy) = (format.decode)(&bytes) else { continue };
            let copied = self.summary(&*copy, Limits::NONE);
            if copied.is_ok_and(|copied| copied.digest == digest)
                && self.is_same(value, &*copy, summary)
            {
                let mut payload =
                    Payload { format: format.id, compressed: false, digest, bytes: bytes.into() };
                if codec.compresses {
                    payload.compress();
                }
                return Ok(payload);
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
        let summary = self.summary(&*value, Limits::NONE).ok()?;
        let is_sound =
            summary.digest == payload.digest && !(summary.has_error && self.wraps_a_result());
        let weight = self.weigh.as_ref().and_then(|weigh| weigh(&*value));
        let bytes = weight.unwrap_or_else(|| self.estimate(&*value, summary));
        is_sound.then_some((value, bytes))
    }

    /// Whether two examined values hold the same, in any order. `None` if their type cannot tell.
    #[cfg(feature = "verify")]
    pub(crate) fn are_alike(&self, a: &dyn Any, b: &dyn Any) -> Option<bool> {
        if a.is::<Nothing>() || b.is::<Nothing>() {
            return Some(a.is::<Nothing>() && b.is::<Nothing>());
        }
        let limits = Limits { depth: MAX_DEPTH, work: 2 * MAX_PAYLOAD };
        let digest = |value| match self.summary(value, limits) {
            Err(Unwalkable::Refused) => {
                Some(DebugText::of(self.as_debug(value)?, limits.work).ok()?.digest())
            }
            summary => Some(summary.ok()?.digest),
        };
        digest(a).zip(digest(b)).map(|(a, b)| a == b).or_else(|| Some(self.equal?(a, b)))
    }

    /// The path of the first field in which they differ, if there is such a field.
    #[cfg(feature = "verify")]
    pub(crate) fn first_difference(&self, a: &dyn Any, b: &dyn Any) -> Option<String> {
        let outline = |value| {
            let mut outline = Outline::default();
            self.summarize?(
                value,
                Limits { depth: MAX_DEPTH, work: MAX_PAYLOAD },
                Some(&mut outline),
            )
            .ok()?;
            Some(outline)
        };
        Some(outline(a)?.first_difference(&outline(b)?)).filter(|path| !path.is_empty())
    }

    /// Compares what serde cannot see, such as a skipped field. `==` may be written by hand and
    /// `Debug` may mask a secret, so every check that the type offers must pass.
    fn is_same(&self, value: &dyn Any, copy: &dyn Any, summary: Summary) -> bool {
        // Names and punctuation make the output longer than the data, but not by more than this.
        let limit = 128 * summary.work + (64 << 10);
        let print =
            |value| Some(DebugText::with_capacity(self.as_debug(value)?, limit, summary.bytes));
        let prints_same = match print(value).zip(print(copy)) {
            Some((Ok(a), Ok(b))) => a.text == b.text || a.digest() == b.digest(),
            Some(_) => false,
            None => true,
        };
        let has_no_hidden_field = || !self.has_hidden_field.is_some_and(|has_one| has_one(value));
        prints_same
            && match self.equal {
                Some(equal) if equal(value, copy) => true,
                // A NaN makes a value differ from itself, and then `==` says nothing.
                Some(_) => summary.has_nan && has_no_hidden_field(),
                None => has_no_hidden_field(),
            }
    }
}
