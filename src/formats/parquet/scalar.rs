//! The types of a schema's leaves.

use parquet::basic::{ConvertedType, LogicalType, TimeUnit, Type};
use parquet::schema::types::ColumnDescriptor;

use super::arrow::{ArrowHint, TensorType};
use crate::formats::ColumnKind;
use crate::tensor::DType;

pub(super) const MICROSECOND: i64 = 1000;
pub(super) const MILLISECOND: i64 = 1000 * MICROSECOND;
pub(super) const SECOND: i64 = 1000 * MILLISECOND;
pub(super) const DAY: i64 = 86_400 * SECOND;

/// What a time measures.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Measure {
    /// A timestamp or a date, since 1970.
    Instant,
    TimeOfDay,
    Duration,
}

/// What one value is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Scalar {
    /// The type that a writer gives a column in which it saw no value.
    Null,
    Flag,
    Number(DType),
    /// A whole number that stands for itself divided by ten to the power of `scale`.
    Decimal {
        scale: i32,
    },
    /// A count of units of so many `nanoseconds`.
    Time {
        measure: Measure,
        nanoseconds: i64,
        dtype: DType,
    },
    Text,
    Bytes,
    /// An image file, which Hugging Face's `datasets` may turn upright.
    Image {
        is_upright: bool,
    },
}

impl Scalar {
    pub fn of(leaf: &ColumnDescriptor, hint: &ArrowHint) -> Self {
        use ConvertedType::{DECIMAL, ENUM, INT_8, INT_16, JSON, UINT_8, UINT_16, UINT_32, UINT_64, UTF8};
        if let Some((measure, nanoseconds)) = time_of(leaf, hint) {
            let dtype = if leaf.physical_type() == Type::INT32 { DType::I32 } else { DType::I64 };
            return Self::Time { measure, nanoseconds, dtype };
        }
        Self::Number(match (leaf.physical_type(), leaf.converted_type()) {
            _ if leaf.logical_type_ref() == Some(&LogicalType::Unknown) => return Self::Null,
            (_, DECIMAL) => return Self::Decimal { scale: leaf.type_scale().max(0) },
            (Type::BOOLEAN, _) => return Self::Flag,
            (Type::INT32, INT_8) => DType::I8,
            (Type::INT32, INT_16) => DType::I16,
            (Type::INT32, UINT_8) => DType::U8,
            (Type::INT32, UINT_16) => DType::U16,
            (Type::INT32, UINT_32) => DType::U32,
            (Type::INT32, _) => DType::I32,
            (Type::INT64, UINT_64) => DType::U64,
            (Type::INT64, _) => DType::I64,
            (Type::FLOAT, _) => DType::F32,
            (Type::DOUBLE, _) => DType::F64,
            _ if leaf.logical_type_ref() == Some(&LogicalType::Float16) => DType::F16,
            (_, UTF8 | ENUM | JSON) => return Self::Text,
            _ => return Self::Bytes,
        })
    }

    /// The type that holds the values of both, if they mean the same.
    pub fn merged(self, other: Self) -> Option<Self> {
        match (self, other) {
            _ if self == other => Some(self),
            (Self::Null, known) | (known, Self::Null) => Some(known),
            (Self::Decimal { scale }, Self::Decimal { scale: other }) => {
                Some(Self::Decimal { scale: scale.max(other) })
            }
            (
                Self::Time { measure, nanoseconds, .. },
                Self::Time { measure: other, nanoseconds: unit, .. },
            ) if measure == other => {
                Some(Self::Time { measure, nanoseconds: nanoseconds.min(unit), dtype: DType::I64 })
            }
            _ => None,
        }
    }

    /// The kind of a column of these values.
    pub fn kind(self) -> ColumnKind {
        match self {
            Self::Null => ColumnKind::Nested,
            Self::Flag => ColumnKind::Flags,
            Self::Number(dtype) | Self::Time { dtype, .. } => ColumnKind::Numbers(dtype),
            Self::Decimal { scale: 0 } => ColumnKind::Numbers(DType::I64),
            Self::Decimal { .. } => ColumnKind::Numbers(DType::F64),
            Self::Text => ColumnKind::Text,
            Self::Bytes => ColumnKind::Bytes,
            Self::Image { .. } => ColumnKind::Image,
        }
    }

    /// The number of bytes in a value, or 0 if that varies.
    pub fn width(self) -> usize {
        match self.kind() {
            ColumnKind::Numbers(dtype) => dtype.size(),
            other => usize::from(other == ColumnKind::Flags),
        }
    }
}

/// What stands for a null in a column of floats. pandas stores its NaNs as nulls.
pub(super) fn nan_of(kind: &ColumnKind) -> Option<Vec<u8>> {
    match kind {
        ColumnKind::Numbers(DType::F16) => Some(half::f16::NAN.to_ne_bytes().into()),
        ColumnKind::Numbers(DType::F32) => Some(f32::NAN.to_ne_bytes().into()),
        ColumnKind::Numbers(DType::F64) => Some(f64::NAN.to_ne_bytes().into()),
        _ => None,
    }
}

/// What a leaf's times measure and the nanoseconds in their unit, if it holds times.
fn time_of(leaf: &ColumnDescriptor, hint: &ArrowHint) -> Option<(Measure, i64)> {
    Some(match (leaf.logical_type_ref(), leaf.converted_type()) {
        _ if leaf.physical_type() == Type::INT96 => (Measure::Instant, 1),
        (Some(LogicalType::Timestamp(time)), _) if time.unit == TimeUnit::NANOS => (Measure::Instant, 1),
        (Some(LogicalType::Time(time)), _) if time.unit == TimeUnit::NANOS => (Measure::TimeOfDay, 1),
        (_, ConvertedType::DATE) => (Measure::Instant, DAY),
        (_, ConvertedType::TIMESTAMP_MILLIS) => (Measure::Instant, MILLISECOND),
        (_, ConvertedType::TIMESTAMP_MICROS) => (Measure::Instant, MICROSECOND),
        (_, ConvertedType::TIME_MILLIS) => (Measure::TimeOfDay, MILLISECOND),
        (_, ConvertedType::TIME_MICROS) => (Measure::TimeOfDay, MICROSECOND),
        _ if leaf.physical_type() == Type::INT64 => (Measure::Duration, hint.duration?),
        _ => return None,
    })
}

/// One of a file's leaves, each of which has a chunk in every row group.
#[derive(Clone, Debug)]
pub(super) struct Leaf {
    /// The leaf's index among the file's leaves.
    pub place: usize,
    /// The definition level of a value that is not null.
    pub defined: i16,
    /// The leaf's type in this file.
    pub stored: Scalar,
    /// The type that all files are brought to.
    pub read_as: Scalar,
    /// The tensor that its innermost list stands for.
    pub tensor: Option<Box<TensorType>>,
}
