//! The header of a `.npy` array, and how its elements are brought into the usual order.

use ndarray::{ArrayViewD, Axis, IxDyn, ShapeBuilder};
use npyz::{Endianness, NpyHeader, Order, TypeChar};

use super::store::Kind;
use crate::error::ReadError;
use crate::storage::Cell;
use crate::tensor::{DType, byte_size};

pub(crate) const MAGIC: &[u8] = b"\x93NUMPY";

pub(crate) struct Npy {
    pub kind: Kind,
    pub shape: Vec<usize>,
    /// Of the elements, in bytes.
    pub start: usize,
    pub len: usize,
    pub is_big_endian: bool,
    /// Whether the elements lie in another order than C's, with the first axis varying fastest.
    pub is_fortran: bool,
    element_size: usize,
}

impl Npy {
    /// A failure says what the bytes are instead.
    pub fn read(bytes: &[u8]) -> Result<Self, String> {
        const DAMAGED: &str = "a damaged .npy file";
        // The library would allocate whatever length a later version's header declares.
        if !bytes.starts_with(MAGIC) || bytes.get(6) != Some(&1) && bytes.get(10..12) != Some(&[0, 0]) {
            return Err(DAMAGED.into());
        }
        let mut rest = bytes;
        let header = NpyHeader::from_reader(&mut rest).map_err(|_| DAMAGED)?;
        let npyz::DType::Plain(plain) = header.dtype() else { return Err("a structured array".into()) };
        let dtype = match (plain.type_char(), plain.size_field()) {
            (TypeChar::Bool | TypeChar::Uint, 1) => DType::U8,
            (TypeChar::Uint, 2) => DType::U16,
            (TypeChar::Uint, 4) => DType::U32,
            (TypeChar::Uint, 8) => DType::U64,
            (TypeChar::Int, 1) => DType::I8,
            (TypeChar::Int, 2) => DType::I16,
            (TypeChar::Int, 4) => DType::I32,
            (TypeChar::Int, 8) => DType::I64,
            (TypeChar::Float, 2) => DType::F16,
            (TypeChar::Float, 4) => DType::F32,
            (TypeChar::Float, 8) => DType::F64,
            _ => return Err(format!("an array of dtype {plain}")),
        };
        let shape: Vec<_> = header.shape().iter().map(|&extent| extent as usize).collect();
        let kind = if plain.type_char() == TypeChar::Bool { Kind::Flags } else { Kind::Numbers(dtype) };
        Ok(Self {
            kind,
            len: byte_size(dtype, &shape).ok_or(DAMAGED)?,
            is_big_endian: plain.endianness() == Endianness::Big,
            is_fortran: header.order() == Order::Fortran
                && shape.iter().filter(|&&extent| extent > 1).count() > 1,
            element_size: dtype.size(),
            shape,
            start: bytes.len() - rest.len(),
        })
    }

    /// Turns the whole file in `cell` into its array, little-endian and in C's order.
    pub fn unpack(self, cell: &mut Cell) -> Result<(), ReadError> {
        if self.is_fortran && self.len > 0 {
            cell.bytes = self.transposed(&cell.bytes[self.start..])?;
        } else {
            cell.bytes.drain(..self.start);
        }
        if self.is_big_endian {
            swap_bytes(&mut cell.bytes, self.element_size);
        }
        cell.shape = self.shape;
        Ok(())
    }

    fn transposed(&self, elements: &[u8]) -> Result<Vec<u8>, ReadError> {
        // To NumPy's axes, which vary from the fastest to the slowest, comes one for an element's bytes.
        let mut shape = vec![self.element_size];
        shape.extend(self.shape.iter().filter(|&&extent| extent > 1));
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
pub(crate) fn swap_bytes(numbers: &mut [u8], size: usize) {
    numbers.chunks_exact_mut(size).for_each(<[u8]>::reverse);
}
