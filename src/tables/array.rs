//! An array of numbers in whatever type, byte order and axis order it was saved in.

use bytes::Bytes;
use xxhash_rust::xxh3::Xxh3;

use crate::formats::NumberType;
use crate::tensor::DType;

/// The most values in one row.
pub(super) const MAX_WIDTH: usize = 1 << 24;

/// How an array is stored.
#[derive(Clone, Debug)]
pub(super) struct Header {
    pub number: NumberType,
    pub is_big_endian: bool,
    /// Whether the first axis varies fastest.
    pub is_fortran: bool,
    /// The extents of the axes, of which the first counts the rows.
    pub shape: Vec<usize>,
}

impl Header {
    pub fn native(number: NumberType, shape: Vec<usize>) -> Self {
        Self { number, is_big_endian: cfg!(target_endian = "big"), is_fortran: false, shape }
    }

    /// The number of bytes of data that the header calls for.
    pub fn data_len(&self) -> Result<usize, String> {
        let Some((&rows, row)) = self.shape.split_first() else {
            return Err("it holds one number, not an array".into());
        };
        if self.shape.contains(&0) {
            return Err(format!("the array is empty: its shape is {:?}", self.shape));
        }
        let width = row
            .iter()
            .try_fold(1usize, |width, &extent| width.checked_mul(extent))
            .filter(|&width| width <= MAX_WIDTH);
        let width =
            width.ok_or_else(|| format!("rows of shape {row:?} exceed the limit of {MAX_WIDTH} values"))?;
        let len = rows.checked_mul(width * self.number.size()).filter(|&len| len < 1 << 56);
        len.ok_or_else(|| format!("the shape {:?} is impossibly large", self.shape))
    }
}

/// Rows of equally many numbers. Any further axes are flattened in C order.
#[derive(Clone)]
pub(super) struct Array {
    header: Header,
    bytes: Bytes,
    /// How many elements after a row's first each of its values lies, if the order is Fortran's.
    offsets: Vec<usize>,
}

impl Array {
    /// Makes an array of `bytes`, which must have the header's `data_len`.
    pub fn new(header: Header, bytes: Bytes) -> Self {
        let mut offsets = Vec::new();
        if header.is_fortran {
            let mut stride = header.shape[0];
            offsets.push(0);
            for &extent in &header.shape[1..] {
                offsets = offsets
                    .iter()
                    .flat_map(|&start| (0..extent).map(move |at| start + at * stride))
                    .collect();
                stride *= extent;
            }
        }
        Self { header, bytes, offsets }
    }

    pub fn shape(&self) -> &[usize] {
        &self.header.shape
    }

    /// The whole array as one row.
    pub fn into_row(mut self) -> Self {
        self.header.shape.insert(0, 1);
        Self::new(self.header, self.bytes)
    }

    pub fn rows(&self) -> usize {
        self.header.shape[0]
    }

    pub fn width(&self) -> usize {
        self.header.shape[1..].iter().product()
    }

    pub fn number(&self) -> NumberType {
        self.header.number
    }

    /// A row of `u8` as it lies in memory, if it does.
    pub fn byte_row(&self, row: usize) -> Option<&[u8]> {
        let is_plain = self.header.number == NumberType::U8 && !self.header.is_fortran;
        is_plain.then(|| &self.bytes[row * self.width()..][..self.width()])
    }

    /// Fills `out` with `row`'s values from `column` on.
    pub fn read(&self, row: usize, column: usize, out: &mut [f64]) {
        macro_rules! convert {
            ($type:ty) => {
                self.convert(row, column, out, |bytes| <$type>::from_le_bytes(bytes) as f64)
            };
        }
        match self.header.number {
            NumberType::LongDouble => self.convert(row, column, out, long_double),
            NumberType::Plain(dtype) => match dtype {
                DType::Bool => self.convert(row, column, out, |[byte]| f64::from(byte != 0)),
                DType::U8 => convert!(u8),
                DType::U16 => convert!(u16),
                DType::U32 => convert!(u32),
                DType::U64 => convert!(u64),
                DType::I8 => convert!(i8),
                DType::I16 => convert!(i16),
                DType::I32 => convert!(i32),
                DType::I64 => convert!(i64),
                DType::F16 => self.convert(row, column, out, |bytes| half::f16::from_le_bytes(bytes).into()),
                DType::Bf16 => {
                    self.convert(row, column, out, |bytes| half::bf16::from_le_bytes(bytes).into())
                }
                DType::F32 => convert!(f32),
                DType::F64 => convert!(f64),
            },
        }
    }

    fn convert<const SIZE: usize>(
        &self,
        row: usize,
        column: usize,
        out: &mut [f64],
        value: impl Fn([u8; SIZE]) -> f64,
    ) {
        let cells = self.bytes.as_chunks::<SIZE>().0;
        let swapped = |mut cell: [u8; SIZE]| {
            cell.reverse();
            value(cell)
        };
        if self.header.is_fortran {
            for (out, offset) in out.iter_mut().zip(&self.offsets[column..]) {
                *out = if self.header.is_big_endian {
                    swapped(cells[row + offset])
                } else {
                    value(cells[row + offset])
                };
            }
        } else {
            let pairs = out.iter_mut().zip(&cells[row * self.width() + column..]);
            if self.header.is_big_endian {
                pairs.for_each(|(out, &cell)| *out = swapped(cell));
            } else {
                pairs.for_each(|(out, &cell)| *out = value(cell));
            }
        }
    }

    /// Adds the array to a hash. Checkpoints store the result, so what is hashed must never change.
    pub fn hash_into(&self, hasher: &mut Xxh3) {
        let Header { number, is_big_endian, is_fortran, .. } = self.header;
        hasher.update(&[number.letter(), is_big_endian.into(), is_fortran.into()]);
        hasher.update(&self.bytes);
    }
}

/// NumPy's `longdouble`, which is whatever the C compiler's is: x87's 80 bits, or IEEE's 128.
fn long_double(bytes: [u8; 16]) -> f64 {
    let bits = u128::from_le_bytes(bytes);
    let (head, fraction) = if cfg!(target_arch = "x86_64") {
        ((bits >> 64) as u16, bits as u64)
    } else {
        ((bits >> 112) as u16, 1 << 63 | (bits << 16 >> 65) as u64)
    };
    let magnitude = fraction as f64 / 2f64.powi(63) * 2f64.powi(i32::from(head & 0x7fff) - 16383);
    if head >> 15 == 0 { magnitude } else { -magnitude }
}
