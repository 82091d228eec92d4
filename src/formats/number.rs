//! The types of number that an array in a file can have.

use super::ColumnKind;
use crate::tensor::DType;

/// How one number is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NumberType {
    /// A type that tensors have too.
    Plain(DType),
    /// NumPy's `longdouble`, in 16 bytes.
    LongDouble,
}

impl NumberType {
    pub const U8: Self = Self::Plain(DType::U8);
    pub const F32: Self = Self::Plain(DType::F32);
    pub const F64: Self = Self::Plain(DType::F64);

    /// The type that has this short name in NumPy, such as `f4`.
    pub fn named(name: &str) -> Option<Self> {
        Some(Self::Plain(match name {
            "f16" => return Some(Self::LongDouble),
            "b1" => DType::Bool,
            "u1" => DType::U8,
            "u2" => DType::U16,
            "u4" => DType::U32,
            "u8" => DType::U64,
            "i1" => DType::I8,
            "i2" => DType::I16,
            "i4" => DType::I32,
            "i8" => DType::I64,
            "f2" => DType::F16,
            "f4" => DType::F32,
            "f8" => DType::F64,
            _ => return None,
        }))
    }

    /// The letter that starts the type's short name in NumPy.
    pub fn letter(self) -> u8 {
        match self {
            Self::Plain(DType::Bool) => b'b',
            Self::Plain(DType::U8 | DType::U16 | DType::U32 | DType::U64) => b'u',
            Self::Plain(DType::I8 | DType::I16 | DType::I32 | DType::I64) => b'i',
            Self::Plain(DType::F16 | DType::Bf16 | DType::F32 | DType::F64) | Self::LongDouble => b'f',
        }
    }

    pub fn is_float(self) -> bool {
        self.letter() == b'f'
    }

    /// The number of bytes in one number.
    pub fn size(self) -> usize {
        match self {
            Self::Plain(dtype) => dtype.size(),
            Self::LongDouble => 16,
        }
    }

    /// The kind of a column of these numbers, if a tensor can hold them.
    pub fn column_kind(self) -> Option<ColumnKind> {
        match self {
            Self::Plain(DType::Bool) => Some(ColumnKind::Flags),
            Self::Plain(dtype) => Some(ColumnKind::Numbers(dtype)),
            Self::LongDouble => None,
        }
    }
}
