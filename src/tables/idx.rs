//! IDX, the format of MNIST: two zero bytes, a type, a count of axes, their big-endian extents.

use std::io::Read;

use super::array::{Array, Header};
use super::input::Input;
use crate::error::Result;
use crate::formats::NumberType;
use crate::tensor::DType;

pub(super) fn read(input: &Input) -> Result<Array> {
    let mut reader = input.reader();
    let mut word = || {
        let mut word = [0; 4];
        reader
            .read_exact(&mut word)
            .map(|()| word)
            .map_err(|cause| input.error(format_args!("the IDX header is damaged ({cause})")))
    };
    let [_, _, code, axes] = word()?;
    let dtype = match code {
        0x08 => DType::U8,
        0x09 => DType::I8,
        0x0b => DType::I16,
        0x0c => DType::I32,
        0x0d => DType::F32,
        0x0e => DType::F64,
        _ => return Err(input.error(format_args!("{code:#04x} is not an IDX element type"))),
    };
    let shape =
        (0..axes).map(|_| word().map(|word| u32::from_be_bytes(word) as usize)).collect::<Result<_>>()?;
    let header = Header { number: NumberType::Plain(dtype), is_big_endian: true, is_fortran: false, shape };
    let bytes = header.data_len().and_then(|len| input.body(4 + 4 * usize::from(axes), len));
    Ok(Array::new(header, bytes.map_err(|problem| input.error(problem))?))
}
