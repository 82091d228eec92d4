//! Digests that tell whether a resumed loader has the same items or indices as before.
//!
//! In an item, the order within a map or a list does not count, because a `HashMap` or a `HashSet` has another in
//! each process, and serde presents a set as a list. Stored states rely on the results never changing.

use std::fmt::Error;

use serde::ser::{self, Serialize, Serializer};

/// 63 bits that depend on the items and on their order. `None` if one cannot be serialised.
pub(super) fn digest_items<T: Serialize>(items: &[T]) -> Option<u64> {
    let mut parts = CompoundDigest::default();
    for item in items {
        parts.append(item).ok()?;
    }
    Some(parts.0 >> 1)
}

/// 63 bits that depend on the words and on their order.
pub(super) fn digest_words(words: impl IntoIterator<Item = u64>) -> u64 {
    words.into_iter().fold(0, mix) >> 1
}

/// SplitMix64's output function, applied to a combination of both words.
fn mix(state: u64, word: u64) -> u64 {
    let mixed = state.wrapping_mul(0xD6E8_FEB8_6659_FD93).wrapping_add(0x9E37_79B9_7F4A_7C15) ^ word;
    let mixed = (mixed ^ (mixed >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    mixed ^ (mixed >> 31)
}

/// Serialises a value to its digest.
struct ValueDigest;

/// The digest of a compound value so far, and the digest of a map's latest key.
#[derive(Default)]
struct CompoundDigest(u64, u64);

impl CompoundDigest {
    fn append<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<(), Error> {
        self.0 = mix(self.0, value.serialize(ValueDigest)?);
        Ok(())
    }

    fn add_in_any_order<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<(), Error> {
        self.0 = self.0.wrapping_add(mix(self.1, value.serialize(ValueDigest)?));
        Ok(())
    }
}

/// Defines methods of a `Serializer`, each by its arguments and its result.
macro_rules! methods {
    ($($name:ident$(<$generic:ident>)?($($argument:tt: $type:ty),*) -> $result:ty = $value:expr;)*) => {$(
        fn $name$(<$generic: Serialize + ?Sized>)?(self, $($argument: $type),*) -> Result<$result, Error> {
            Ok($value)
        }
    )*};
}

impl Serializer for ValueDigest {
    type Ok = u64;
    type Error = Error;
    type SerializeSeq = CompoundDigest;
    type SerializeTuple = CompoundDigest;
    type SerializeTupleStruct = CompoundDigest;
    type SerializeTupleVariant = CompoundDigest;
    type SerializeMap = CompoundDigest;
    type SerializeStruct = CompoundDigest;
    type SerializeStructVariant = CompoundDigest;

    methods! {
        serialize_bool(value: bool) -> u64 = value.into();
        serialize_i8(value: i8) -> u64 = value as u64;
        serialize_i16(value: i16) -> u64 = value as u64;
        serialize_i32(value: i32) -> u64 = value as u64;
        serialize_i64(value: i64) -> u64 = value as u64;
        serialize_i128(value: i128) -> u64 = mix((value >> 64) as u64, value as u64);
        serialize_u8(value: u8) -> u64 = value.into();
        serialize_u16(value: u16) -> u64 = value.into();
        serialize_u32(value: u32) -> u64 = value.into();
        serialize_u64(value: u64) -> u64 = value;
        serialize_u128(value: u128) -> u64 = mix((value >> 64) as u64, value as u64);
        serialize_f32(value: f32) -> u64 = value.to_bits().into();
        serialize_f64(value: f64) -> u64 = value.to_bits();
        serialize_char(value: char) -> u64 = value.into();
        serialize_str(text: &str) -> u64 = Self.serialize_bytes(text.as_bytes())?;
        serialize_bytes(bytes: &[u8]) -> u64 = mix(bytes.len() as u64, crc32c::crc32c(bytes).into());
        serialize_none() -> u64 = 0;
        serialize_some<T>(value: &T) -> u64 = mix(1, value.serialize(Self)?);
        serialize_unit() -> u64 = 0;
        serialize_unit_struct(_: &str) -> u64 = 0;
        serialize_unit_variant(_: &str, variant: u32, _: &str) -> u64 = variant.into();
        serialize_newtype_struct<T>(_: &str, value: &T) -> u64 = value.serialize(Self)?;
        serialize_newtype_variant<T>(_: &str, variant: u32, _: &str, value: &T) -> u64 =
            mix(variant.into(), value.serialize(Self)?);
        serialize_seq(_: Option<usize>) -> CompoundDigest = CompoundDigest::default();
        serialize_map(_: Option<usize>) -> CompoundDigest = CompoundDigest::default();
        serialize_tuple(_: usize) -> CompoundDigest = CompoundDigest::default();
        serialize_tuple_struct(_: &str, _: usize) -> CompoundDigest = CompoundDigest::default();
        serialize_struct(_: &str, _: usize) -> CompoundDigest = CompoundDigest::default();
        serialize_tuple_variant(_: &str, variant: u32, _: &str, _: usize) -> CompoundDigest = CompoundDigest(variant.into(), 0);
        serialize_struct_variant(_: &str, variant: u32, _: &str, _: usize) -> CompoundDigest = CompoundDigest(variant.into(), 0);
    }

    fn is_human_readable(&self) -> bool {
        false
    }
}

/// Implements the traits for compound values, each by its method and the way that it adds a part.
macro_rules! compounds {
    ($($trait:ident::$method:ident($($name:ty)?) => $add:ident;)*) => {$(
        impl ser::$trait for CompoundDigest {
            type Ok = u64;
            type Error = Error;

            fn $method<T: Serialize + ?Sized>(&mut self, $(_: $name,)? value: &T) -> Result<(), Error> {
                self.$add(value)
            }

            fn end(self) -> Result<u64, Error> {
                Ok(self.0)
            }
        }
    )*};
}

compounds! {
    SerializeSeq::serialize_element() => add_in_any_order;
    SerializeTuple::serialize_element() => append;
    SerializeTupleStruct::serialize_field() => append;
    SerializeTupleVariant::serialize_field() => append;
    SerializeStruct::serialize_field(&str) => append;
    SerializeStructVariant::serialize_field(&str) => append;
}

impl ser::SerializeMap for CompoundDigest {
    type Ok = u64;
    type Error = Error;

    fn serialize_key<T: Serialize + ?Sized>(&mut self, key: &T) -> Result<(), Error> {
        self.1 = key.serialize(ValueDigest)?;
        Ok(())
    }

    fn serialize_value<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<(), Error> {
        self.add_in_any_order(value)
    }

    fn end(self) -> Result<u64, Error> {
        Ok(self.0)
    }
}
