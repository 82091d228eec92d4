//! The header of a `.npy` array whose bytes can be used as they lie.

use npyz::{Endianness, NpyHeader, Order, TypeChar};

use super::store::Kind;
use crate::tensor::{DType, byte_size};

pub(super) const MAGIC: &[u8] = b"\x93NUMPY";

pub(super) struct Npy {
    pub kind: Kind,
    pub shape: Vec<usize>,
    /// Of the elements, in bytes.
    pub start: usize,
    pub len: usize,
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
            _ if plain.endianness() == Endianness::Big => return Err("a big-endian array".into()),
            _ if header.order() == Order::Fortran => return Err("an array in Fortran order".into()),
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
            shape,
            start: bytes.len() - rest.len(),
        })
    }
}
