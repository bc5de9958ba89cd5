//! Learns how a value lies in memory by deserializing it, which shows the real type of each field
//! and item. That finds a `#[serde(skip)]` field, since its struct is larger than the fields that
//! serde reads. It also gives the size of an item that serializes to little, such as `None`.
//!
//! The same reader gives serde_json's `RawValue` what it expects, which no binary format does.

use std::any::type_name;
use std::cell::Cell;
use std::collections::BTreeMap;
use std::fmt;
use std::sync::LazyLock;

use serde::de::value::MapDeserializer;
use serde::de::{
    Deserialize, DeserializeSeed, Deserializer, EnumAccess, Error, MapAccess, SeqAccess,
    VariantAccess, Visitor,
};

/// `RawValue` writes a map with this one key, but asks for a newtype of this name to read it.
const RAW_JSON: &str = "$serde_json::private::RawValue";

/// By the name of the type.
static SIZES: LazyLock<papaya::HashMap<&str, usize, foldhash::fast::RandomState>> =
    LazyLock::new(Default::default);

/// The size of the type that `name` is or refers to, once it has been recorded.
pub(super) fn size_of_type(name: &str) -> Option<usize> {
    let name = name.trim_start_matches('&');
    // A number's size shows when it is serialized.
    if name.len() <= "usize".len() { Some(0) } else { SIZES.pin().get(name).copied() }
}

pub(super) fn record_size(name: &'static str, size: usize) {
    if size_of_type(name).is_none_or(|known| known < size && name.len() > "usize".len()) {
        SIZES.pin().insert(name.trim_start_matches('&'), size);
    }
}

/// Whether the `T` in `input` has a struct with a skipped field, at any depth. It also records
/// the sizes of the items that it meets.
pub(super) fn has_hidden_field<'de, T: Deserialize<'de>>(input: impl Deserializer<'de>) -> bool {
    let found = Cell::new(false);
    let _ = T::deserialize(Watched::new(input, &found));
    found.get()
}

/// Slower than `T::deserialize`, but it also reads a `RawValue`, at any depth.
pub(super) fn read_with_raw_json<'de, T: Deserialize<'de>>(
    input: impl Deserializer<'de>,
) -> Option<T> {
    T::deserialize(Watched::new(input, &Cell::default())).ok()
}

/// Stands in for each of serde's reading traits, to see the sizes that pass through them.
struct Watched<'a, T> {
    inner: T,
    found: &'a Cell<bool>,
    /// In a struct: its fields that have not come yet, and the bytes of those that have.
    unread: Option<usize>,
    bytes: usize,
}

impl<'a, T> Watched<'a, T> {
    fn new(inner: T, found: &'a Cell<bool>) -> Self {
        Self { inner, found, unread: None, bytes: 0 }
    }

    fn count<Field>(&mut self) {
        self.unread = self.unread.and_then(|unread| unread.checked_sub(1));
        if self.bytes == 0 && self.unread.is_none() {
            record_size(type_name::<Field>(), size_of::<Field>());
        }
        self.bytes += size_of::<Field>();
    }

    fn judge<Struct>(&self) {
        let explained = self.bytes.next_multiple_of(align_of::<Struct>());
        if self.unread == Some(0) && explained < size_of::<Struct>() {
            self.found.set(true);
        }
    }
}

/// Methods that take a visitor last. `=> count` gives the number of a struct's fields.
macro_rules! with_visitor {
    ($($method:ident($($arg:ident: $type:ty),*) $(=> $count:expr)?;)*) => {$(
        fn $method<V: Visitor<'de>>(self, $($arg: $type,)* visitor: V) -> Result<V::Value, Self::Error> {
            let unread = None $(.or(Some($count)))?;
            self.inner.$method($($arg,)* Watched { unread, ..Watched::new(visitor, self.found) })
        }
    )*};
}

type Name = &'static str;

impl<'de, D: Deserializer<'de>> Deserializer<'de> for Watched<'_, D> {
    type Error = D::Error;

    with_visitor! {
        deserialize_any();
        deserialize_option();
        deserialize_unit_struct(name: Name);
        deserialize_tuple_struct(name: Name, len: usize) => len;
        deserialize_struct(name: Name, fields: &'static [Name]) => fields.len();
        deserialize_enum(name: Name, variants: &'static [Name]);
        deserialize_i128();
        deserialize_u128();
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        name: Name,
        visitor: V,
    ) -> Result<V::Value, D::Error> {
        if name == RAW_JSON {
            let pairs = BTreeMap::<String, String>::deserialize(self.inner)?;
            return visitor.visit_map(MapDeserializer::new(pairs.into_iter()));
        }
        self.inner.deserialize_newtype_struct(name, Watched::new(visitor, self.found))
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf
        unit seq tuple map identifier ignored_any
    }
}

macro_rules! plain_values {
    ($($method:ident($($value:ident: $type:ty)?);)*) => {$(
        fn $method<E: Error>(self $(, $value: $type)?) -> Result<V::Value, E> {
            self.inner.$method($($value)?)
        }
    )*};
}

impl<'de, V: Visitor<'de>> Visitor<'de> for Watched<'_, V> {
    type Value = V::Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.expecting(f)
    }

    // serde widens the other kinds to these.
    plain_values! {
        visit_none(); visit_unit(); visit_bool(value: bool); visit_f64(value: f64);
        visit_i64(value: i64); visit_i128(value: i128); visit_str(value: &str);
        visit_u64(value: u64); visit_u128(value: u128); visit_bytes(value: &[u8]);
    }

    fn visit_some<D: Deserializer<'de>>(self, input: D) -> Result<V::Value, D::Error> {
        self.inner.visit_some(Watched::new(input, self.found))
    }

    fn visit_newtype_struct<D: Deserializer<'de>>(self, input: D) -> Result<V::Value, D::Error> {
        self.inner.visit_newtype_struct(Watched::new(input, self.found))
    }

    fn visit_enum<A: EnumAccess<'de>>(self, data: A) -> Result<V::Value, A::Error> {
        self.inner.visit_enum(Watched::new(data, self.found))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<V::Value, A::Error> {
        let mut items = Watched { unread: self.unread, ..Watched::new(items, self.found) };
        self.inner.visit_seq(&mut items).inspect(|_| items.judge::<V::Value>())
    }

    fn visit_map<A: MapAccess<'de>>(self, pairs: A) -> Result<V::Value, A::Error> {
        let mut pairs = Watched { unread: self.unread, ..Watched::new(pairs, self.found) };
        self.inner.visit_map(&mut pairs).inspect(|_| pairs.judge::<V::Value>())
    }
}

impl<'de, S: DeserializeSeed<'de>> DeserializeSeed<'de> for Watched<'_, S> {
    type Value = S::Value;

    fn deserialize<D: Deserializer<'de>>(self, input: D) -> Result<S::Value, D::Error> {
        self.inner.deserialize(Watched::new(input, self.found))
    }
}

impl<'de, A: SeqAccess<'de>> SeqAccess<'de> for Watched<'_, A> {
    type Error = A::Error;

    fn next_element_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, A::Error> {
        self.count::<S::Value>();
        self.inner.next_element_seed(Watched::new(seed, self.found))
    }
}

impl<'de, A: MapAccess<'de>> MapAccess<'de> for Watched<'_, A> {
    type Error = A::Error;

    fn next_key_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, A::Error> {
        self.inner.next_key_seed(Watched::new(seed, self.found))
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, A::Error> {
        self.count::<S::Value>();
        self.inner.next_value_seed(Watched::new(seed, self.found))
    }
}

impl<'a, 'de, A: EnumAccess<'de>> EnumAccess<'de> for Watched<'a, A> {
    type Error = A::Error;
    type Variant = Watched<'a, A::Variant>;

    fn variant_seed<S: DeserializeSeed<'de>>(
        self,
        seed: S,
    ) -> Result<(S::Value, Self::Variant), A::Error> {
        let (name, variant) = self.inner.variant_seed(seed)?;
        Ok((name, Watched::new(variant, self.found)))
    }
}

/// An enum is as large as its largest variant, so only the structs inside one can be judged.
impl<'de, A: VariantAccess<'de>> VariantAccess<'de> for Watched<'_, A> {
    type Error = A::Error;

    fn unit_variant(self) -> Result<(), A::Error> {
        self.inner.unit_variant()
    }

    fn newtype_variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value, A::Error> {
        self.inner.newtype_variant_seed(Watched::new(seed, self.found))
    }

    with_visitor! {
        tuple_variant(len: usize);
        struct_variant(fields: &'static [Name]);
    }
}
