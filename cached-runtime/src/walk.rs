//! The one serde `Serializer`. It flattens any value into atoms and groups for a [`Sink`]:
//! packed keys, text keys and digests are all sinks.

use std::any::type_name;
use std::fmt::{self, Display};

use serde::ser::{self, Serialize};

#[derive(Clone, Copy)]
pub(crate) enum Atom<'a> {
    Bool(bool),
    /// The value, whatever its type, and that type's size.
    Natural(u64, usize),
    /// An integer below zero or above `u64::MAX`, as sign and magnitude, and its type's size.
    Wide(bool, u128, usize),
    Float(f64),
    Text(&'a str),
    Bytes(&'a [u8]),
    Unit,
    None,
    /// Comes before the value in a `Some`.
    Some,
    /// Comes before the contents of a named type.
    Type(&'static str),
    Variant(&'static str),
    /// Comes before a field's value.
    Field(&'static str),
    /// Stands for a field that `skip_serializing_if` left out.
    Skipped,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Group {
    List,
    /// A hash set: equal sets may list their items in different orders.
    Set,
    /// Each item is a key and its value, as a `Tuple`.
    Map,
    /// Also a struct, or a variant with its data.
    Tuple,
}

pub(crate) trait Sink: Sized {
    /// Whether types with two forms, such as a UUID, should take the one made for people.
    const READABLE: bool = false;
    /// Whether it wants to know a `Set` from a `List`.
    const SORTS: bool = false;
    /// What the sink remembers while a group is open.
    type Frame;

    fn atom(&mut self, atom: Atom<'_>);
    fn open(&mut self, group: Group) -> Self::Frame;
    fn end_item(&mut self, frame: &mut Self::Frame);
    fn close(&mut self, frame: Self::Frame);

    /// Called before each value, so that a sink can limit depth and work. `leave` gets the result.
    #[inline(always)]
    fn enter<T: ?Sized>(&mut self, _value: &T) -> Result<usize, Unwalkable> {
        Ok(0)
    }

    /// `size` is that of the value's own type.
    #[inline(always)]
    fn leave(&mut self, _entered: usize, _size: usize) {}

    /// Names the type of a list's items or a map's values. serde passes them by reference, so
    /// their size does not show.
    #[inline(always)]
    fn item_type(&mut self, _: &mut Self::Frame, _name: &'static str) {}

    /// A whole hash set or hash map, for a sink that has to see all its items at once.
    fn unordered(&mut self, group: Group, items: impl Iterator<Item: Serialize>) -> Walked {
        Walker(self).collect::<()>(group, items)
    }
}

/// Why a walk has stopped.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum Unwalkable {
    #[error("it refused to be serialized")]
    Refused,
    #[error("it is cyclic, or nested too deeply")]
    TooDeep,
    #[error("it is too large")]
    TooLarge,
}

impl ser::Error for Unwalkable {
    fn custom<T: Display>(_: T) -> Self {
        Self::Refused
    }
}

pub(crate) type Walked = Result<(), Unwalkable>;

#[inline]
pub(crate) fn walk<T: Serialize + ?Sized>(value: &T, sink: &mut impl Sink) -> Walked {
    let entered = sink.enter(value)?;
    value.serialize(Walker(&mut *sink))?;
    sink.leave(entered, size_of_val(value));
    Ok(())
}

struct Walker<'s, S>(&'s mut S);

impl<'s, S: Sink> Walker<'s, S> {
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn emit(self, atom: Atom<'_>) -> Walked {
        self.0.atom(atom);
        Ok(())
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn integer(self, negative: bool, magnitude: u128, size: usize) -> Walked {
        match u64::try_from(magnitude) {
            Ok(natural) if !negative => self.emit(Atom::Natural(natural, size)),
            _ => self.emit(Atom::Wide(negative, magnitude, size)),
        }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn named(self, name: &'static str) -> Self {
        self.0.atom(Atom::Type(name));
        self
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn group(self, group: Group) -> Items<'s, S> {
        Items { frame: self.0.open(group), pair: None, sink: self.0 }
    }

    fn collect<T>(self, group: Group, mut values: impl Iterator<Item: Serialize>) -> Walked {
        let mut items = self.group(group);
        items.sink.item_type(&mut items.frame, type_name::<T>());
        values.try_for_each(|value| items.item(&value))?;
        items.finish()
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn variant(self, name: &'static str, variant: &'static str) -> Items<'s, S> {
        let mut items = self.named(name).group(Group::Tuple);
        items.sink.atom(Atom::Variant(variant));
        items.sink.end_item(&mut items.frame);
        items
    }
}

macro_rules! integers {
    ($($unsigned:ident $u:ty, $signed:ident $i:ty;)*) => {$(
        #[cfg_attr(not(debug_assertions), inline(always))]
        fn $unsigned(self, value: $u) -> Walked {
            self.integer(false, value.into(), size_of::<$u>())
        }

        #[cfg_attr(not(debug_assertions), inline(always))]
        fn $signed(self, value: $i) -> Walked {
            self.integer(value < 0, value.unsigned_abs().into(), size_of::<$i>())
        }
    )*};
}

/// Defines methods of the `Serializer`, all inlined so that a sink's `match` folds away.
macro_rules! inlined {
    ($($method:item)*) => { $(#[cfg_attr(not(debug_assertions), inline(always))] $method)* };
}

type Name = &'static str;
type Opened<'s, S> = Result<Items<'s, S>, Unwalkable>;

impl<'s, S: Sink> ser::Serializer for Walker<'s, S> {
    type Ok = ();
    type Error = Unwalkable;
    type SerializeSeq = Items<'s, S>;
    type SerializeTuple = Items<'s, S>;
    type SerializeTupleStruct = Items<'s, S>;
    type SerializeTupleVariant = Items<'s, S>;
    type SerializeMap = Items<'s, S>;
    type SerializeStruct = Items<'s, S>;
    type SerializeStructVariant = Items<'s, S>;

    integers! {
        serialize_u8 u8, serialize_i8 i8;
        serialize_u16 u16, serialize_i16 i16;
        serialize_u32 u32, serialize_i32 i32;
        serialize_u64 u64, serialize_i64 i64;
        serialize_u128 u128, serialize_i128 i128;
    }

    inlined! {
        fn is_human_readable(&self) -> bool { S::READABLE }
        fn serialize_bool(self, value: bool) -> Walked { self.emit(Atom::Bool(value)) }
        fn serialize_f32(self, value: f32) -> Walked { self.emit(Atom::Float(value.into())) }
        fn serialize_f64(self, value: f64) -> Walked { self.emit(Atom::Float(value)) }
        fn serialize_str(self, value: &str) -> Walked { self.emit(Atom::Text(value)) }
        fn serialize_bytes(self, value: &[u8]) -> Walked { self.emit(Atom::Bytes(value)) }
        fn serialize_none(self) -> Walked { self.emit(Atom::None) }
        fn serialize_unit(self) -> Walked { self.emit(Atom::Unit) }
        fn serialize_unit_struct(self, name: Name) -> Walked { self.emit(Atom::Variant(name)) }
        fn serialize_seq(self, _: Option<usize>) -> Opened<'s, S> { Ok(self.group(Group::List)) }
        fn serialize_map(self, _: Option<usize>) -> Opened<'s, S> { Ok(self.group(Group::Map)) }
        fn serialize_tuple(self, _: usize) -> Opened<'s, S> { Ok(self.group(Group::Tuple)) }

        fn serialize_char(self, value: char) -> Walked {
            self.emit(Atom::Text(value.encode_utf8(&mut [0; 4])))
        }

        fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Walked {
            self.0.atom(Atom::Some);
            walk(value, self.0)
        }

        fn serialize_newtype_struct<T: Serialize + ?Sized>(self, name: Name, value: &T) -> Walked {
            walk(value, self.named(name).0)
        }

        fn serialize_tuple_struct(self, name: Name, _: usize) -> Opened<'s, S> {
            Ok(self.named(name).group(Group::Tuple))
        }

        fn serialize_struct(self, name: Name, _: usize) -> Opened<'s, S> {
            Ok(self.named(name).group(Group::Tuple))
        }

        fn serialize_unit_variant(self, name: Name, _: u32, variant: Name) -> Walked {
            self.named(name).emit(Atom::Variant(variant))
        }

        fn serialize_newtype_variant<T: Serialize + ?Sized>(
            self, name: Name, _: u32, variant: Name, value: &T,
        ) -> Walked {
            let mut items = self.variant(name, variant);
            items.item(value)?;
            items.finish()
        }

        fn serialize_tuple_variant(self, name: Name, _: u32, variant: Name, _: usize) -> Opened<'s, S> {
            Ok(self.variant(name, variant))
        }

        fn serialize_struct_variant(self, name: Name, _: u32, variant: Name, _: usize) -> Opened<'s, S> {
            Ok(self.variant(name, variant))
        }
    }

    fn collect_seq<I: IntoIterator<Item: Serialize>>(self, values: I) -> Walked {
        if S::SORTS && is_hashed::<I>() {
            return self.0.unordered(Group::Set, values.into_iter());
        }
        self.collect::<I::Item>(Group::List, values.into_iter())
    }

    fn collect_map<K: Serialize, V: Serialize, I: IntoIterator<Item = (K, V)>>(
        self,
        pairs: I,
    ) -> Walked {
        if S::SORTS && is_hashed::<I>() {
            return self.0.unordered(Group::Map, pairs.into_iter());
        }
        self.collect::<V>(Group::Map, pairs.into_iter())
    }

    fn collect_str<T: Display + ?Sized>(self, value: &T) -> Walked {
        // Dates and the like come this way, and a hit must not allocate for them.
        let mut text = smallvec::SmallVec::<u8, 64>::new();
        let mut buffer = Chunks(|chunk: &str| text.extend(chunk.as_bytes()));
        fmt::write(&mut buffer, format_args!("{value}")).map_err(|_| Unwalkable::Refused)?;
        self.emit(Atom::Text(str::from_utf8(&text).map_err(|_| Unwalkable::Refused)?))
    }
}

/// serde does not say whether a collection has an order of its own, so its name has to tell.
fn is_hashed<Collection>() -> bool {
    let outer = type_name::<Collection>().split('<').next().unwrap_or_default();
    outer.ends_with("HashSet") || outer.ends_with("HashMap")
}

/// Hands formatted output to a closure, piece by piece.
struct Chunks<F>(F);

impl<F: FnMut(&str)> fmt::Write for Chunks<F> {
    fn write_str(&mut self, chunk: &str) -> fmt::Result {
        self.0(chunk);
        Ok(())
    }
}

struct Items<'s, S: Sink> {
    sink: &'s mut S,
    frame: S::Frame,
    /// Open between a map's key and its value.
    pair: Option<S::Frame>,
}

impl<S: Sink> Items<'_, S> {
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn item<T: Serialize + ?Sized>(&mut self, value: &T) -> Walked {
        walk(value, self.sink)?;
        self.sink.end_item(&mut self.frame);
        Ok(())
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn finish(self) -> Walked {
        self.sink.close(self.frame);
        Ok(())
    }
}

macro_rules! items {
    ($($trait:ident { $($method:item)* })*) => {$(
        impl<S: Sink> ser::$trait for Items<'_, S> {
            type Ok = ();
            type Error = Unwalkable;

            inlined! {
                $($method)*
                fn end(self) -> Walked { self.finish() }
            }
        }
    )*};
    ($($trait:ident :: $method:ident),*) => {
        items! {$($trait {
            fn $method<T: Serialize + ?Sized>(&mut self, value: &T) -> Walked { self.item(value) }
        })*}
    };
    (with fields: $($trait:ident),*) => {
        items! {$($trait {
            fn serialize_field<T: Serialize + ?Sized>(&mut self, name: Name, value: &T) -> Walked {
                self.sink.atom(Atom::Field(name));
                self.item(value)
            }

            fn skip_field(&mut self, name: Name) -> Walked {
                self.sink.atom(Atom::Field(name));
                self.sink.atom(Atom::Skipped);
                self.sink.end_item(&mut self.frame);
                Ok(())
            }
        })*}
    };
}

items!(SerializeSeq::serialize_element, SerializeTuple::serialize_element);
items!(SerializeTupleStruct::serialize_field, SerializeTupleVariant::serialize_field);
items!(with fields: SerializeStruct, SerializeStructVariant);
items! {
    SerializeMap {
        fn serialize_key<T: Serialize + ?Sized>(&mut self, key: &T) -> Walked {
            let pair = self.pair.insert(self.sink.open(Group::Tuple));
            walk(key, self.sink)?;
            self.sink.end_item(pair);
            Ok(())
        }

        fn serialize_value<T: Serialize + ?Sized>(&mut self, value: &T) -> Walked {
            let mut pair = self.pair.take().ok_or(Unwalkable::Refused)?;
            walk(value, self.sink)?;
            self.sink.end_item(&mut pair);
            self.sink.close(pair);
            self.sink.end_item(&mut self.frame);
            Ok(())
        }
    }
}

/// A stable hash of a name from the source, simple enough for the compiler to fold: FNV-1a.
#[cfg_attr(not(debug_assertions), inline(always))]
pub(crate) fn name_hash(name: &'static str) -> u64 {
    let step = |hash: u64, byte: u8| (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3);
    name.bytes().fold(0xcbf2_9ce4_8422_2325, step)
}
