//! The header of a `.npy` array, and how its elements are brought into the usual order.

use std::io::{self, Read};

use ndarray::{ArrayViewD, Axis, IxDyn, ShapeBuilder};
use npyz::{Endianness, Order, TypeStr};

use super::{ColumnKind, NumberType};
use crate::error::ReadError;
use crate::storage::Cell;
use crate::tensor::{DType, byte_size};

pub const NPY_MAGIC: &[u8] = b"\x93NUMPY";
/// The bytes that every header starts with: the magic, the version, and the low half of the text's length.
const PREAMBLE: usize = 10;

/// What the header of a `.npy` file says.
pub struct NpyHeader {
    /// The type of the elements. A structured array has none.
    pub dtype: Option<TypeStr>,
    pub shape: Vec<usize>,
    pub is_big_endian: bool,
    /// Whether the first axis varies fastest.
    pub is_fortran: bool,
    /// The length of the header in bytes.
    pub len: usize,
}

impl NpyHeader {
    /// Reads the header, and leaves `reader` at the first element. A failure says how the header is damaged.
    pub fn read(mut reader: impl Read) -> Result<Self, String> {
        let bytes = header_bytes(&mut reader).map_err(|cause| cause.to_string())?;
        // The library's time doubles with each nested bracket, and only a structured array has more than three.
        if bytes[PREAMBLE..].iter().filter(|byte| b"([{".contains(byte)).count() > 3 {
            if memchr::memmem::find(&bytes, b"'descr': [").is_none() {
                return Err("it has too many brackets".into());
            }
            return Ok(Self {
                dtype: None,
                shape: Vec::new(),
                is_big_endian: false,
                is_fortran: false,
                len: bytes.len(),
            });
        }
        let header = npyz::NpyHeader::from_reader(&bytes[..])
            .map_err(|cause| cause.to_string().lines().next().unwrap_or_default().to_owned())?;
        let dtype = if let npyz::DType::Plain(dtype) = header.dtype() { Some(dtype) } else { None };
        Ok(Self {
            is_big_endian: dtype.as_ref().is_some_and(|dtype| dtype.endianness() == Endianness::Big),
            dtype,
            shape: header.shape().iter().map(|&extent| extent as usize).collect(),
            is_fortran: header.order() == Order::Fortran,
            len: bytes.len(),
        })
    }

    /// The type of the elements, if they are numbers.
    pub fn number(&self) -> Option<NumberType> {
        // The first character is the byte order.
        NumberType::named(&self.dtype.as_ref()?.to_string()[1..])
    }
}

/// Reads all of a header.
fn header_bytes(reader: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; PREAMBLE];
    reader.read_exact(&mut bytes)?;
    if !bytes.starts_with(NPY_MAGIC) {
        return Err(io::Error::other("it does not start as one"));
    }
    // In later versions the length has two more bytes.
    let more = if bytes[6] == 1 { 0 } else { 2 };
    bytes.resize(PREAMBLE + more + usize::from(u16::from_le_bytes([bytes[8], bytes[9]])), 0);
    reader.read_exact(&mut bytes[PREAMBLE..])?;
    if bytes[PREAMBLE..][..more].iter().any(|&byte| byte != 0) {
        return Err(io::Error::other("it is too long"));
    }
    Ok(bytes)
}

/// A `.npy` file whose elements a tensor can hold.
pub(super) struct NpyArray {
    pub header: NpyHeader,
    pub kind: ColumnKind,
    /// The length of all elements in bytes.
    pub len: usize,
    element_size: usize,
}

impl NpyArray {
    /// Reads the header that `bytes` start with. A failure says what the bytes are instead.
    pub fn read(bytes: &[u8]) -> Result<Self, String> {
        const DAMAGED: &str = "a damaged .npy file";
        let header = NpyHeader::read(bytes).map_err(|_| DAMAGED)?;
        let dtype = header.dtype.as_ref().ok_or("a structured array")?;
        let kind = header.number().and_then(NumberType::column_kind);
        let kind = kind.ok_or_else(|| format!("an array of dtype {dtype}"))?;
        let dtype = if let ColumnKind::Numbers(dtype) = kind { dtype } else { DType::Bool };
        let len = byte_size(dtype, &header.shape).ok_or(DAMAGED)?;
        Ok(Self { header, kind, len, element_size: dtype.size() })
    }

    /// Whether the elements lie in another order than C's.
    pub fn is_transposed(&self) -> bool {
        self.header.is_fortran && self.header.shape.iter().filter(|&&extent| extent > 1).count() > 1
    }

    /// Turns the whole file in `cell` into its array, little-endian and in C's order.
    pub fn unpack(self, cell: &mut Cell) -> Result<(), ReadError> {
        if self.is_transposed() && self.len > 0 {
            cell.bytes = self.transposed(&cell.bytes[self.header.len..])?;
        } else {
            cell.bytes.drain(..self.header.len);
        }
        if self.header.is_big_endian {
            swap_bytes(&mut cell.bytes, self.element_size);
        }
        cell.shape = self.header.shape;
        Ok(())
    }

    fn transposed(&self, elements: &[u8]) -> Result<Vec<u8>, ReadError> {
        // To NumPy's axes, which vary from the fastest to the slowest, comes one for an element's bytes.
        let mut shape = vec![self.element_size];
        shape.extend(self.header.shape.iter().filter(|&&extent| extent > 1));
        let stored =
            ArrayViewD::from_shape(IxDyn(&shape).f(), elements).map_err(|cause| cause.to_string())?;
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(elements.len())?;
        for element in stored.lanes(Axis(0)) {
            bytes.extend(element);
        }
        Ok(bytes)
    }
}

/// Turns big-endian numbers of `size` bytes into little-endian ones.
pub(super) fn swap_bytes(numbers: &mut [u8], size: usize) {
    numbers.chunks_exact_mut(size).for_each(<[u8]>::reverse);
}
