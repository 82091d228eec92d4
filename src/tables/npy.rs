//! NumPy's `.npy` files and `.npz` archives.

use std::io::{Cursor, Read};

use bytes::Bytes;
use npyz::TypeChar;
use zip::ZipArchive;

use super::array::{Array, Header};
use super::input::{Input, read_body};
use super::table::{TextLabels, Values};
use crate::error::Result;
use crate::formats::{NpyHeader, NumberType};
use crate::tensor::DType;

/// The most characters in a label's name.
const MAX_NAME: usize = 4096;

enum Content {
    Numbers(Header),
    /// One name a row. The header describes their code points.
    Text(Header),
}

/// What the array holds, and the length of its header in bytes.
fn read_header(reader: impl Read) -> Result<(Content, usize), String> {
    let npy = NpyHeader::read(reader).map_err(|cause| format!("the .npy header is damaged ({cause})"))?;
    let (number, NpyHeader { dtype, shape, is_big_endian, is_fortran, len }) = (npy.number(), npy);
    if let Some(number) = number {
        return Ok((Content::Numbers(Header { number, is_big_endian, is_fortran, shape }), len));
    }
    let dtype = dtype.ok_or("it is a structured array; save the features and the labels as plain arrays")?;
    let header = match (dtype.type_char(), dtype.size_field() as usize, shape.as_slice()) {
        (kind @ (TypeChar::UnicodeStr | TypeChar::ByteStr), size @ 1..=MAX_NAME, &[rows] | &[rows, 1]) => {
            let number = NumberType::Plain(if kind == TypeChar::ByteStr { DType::U8 } else { DType::U32 });
            Header { number, is_big_endian, is_fortran: false, shape: vec![rows, size] }
        }
        (TypeChar::Object, ..) => {
            return Err("it holds pickled objects; save it with `.astype(float)` or `.astype(str)`".into());
        }
        (TypeChar::Complex, ..) => {
            return Err("it holds complex numbers; save `.view(float)` for their two parts".into());
        }
        _ => {
            return Err(format!(
                "an array of dtype {dtype} and shape {shape:?} is neither numbers nor one name a row"
            ));
        }
    };
    Ok((Content::Text(header), len))
}

fn assemble(content: Content, body: impl FnOnce(usize) -> Result<Bytes, String>) -> Result<Values, String> {
    let (Content::Numbers(header) | Content::Text(header)) = &content;
    let array = Array::new(header.clone(), body(header.data_len()?)?);
    if matches!(content, Content::Numbers(_)) {
        return Ok(Values::Numbers(array));
    }
    let (mut names, mut points) = (TextLabels::default(), vec![0.0; array.width()]);
    for row in 0..array.rows() {
        array.read(row, 0, &mut points);
        let name: String = match array.byte_row(row) {
            Some(bytes) => String::from_utf8_lossy(bytes).into_owned(),
            None => points.iter().filter_map(|&point| char::from_u32(point as u32)).collect(),
        };
        names.push(name.trim_end_matches('\0').trim(), row as u64)?;
    }
    names.finish("row", None)
}

pub(super) fn read(input: &Input) -> Result<Values> {
    let read = || {
        let (content, header) = read_header(input.reader())?;
        assemble(content, |len| input.body(header, len))
    };
    read().map_err(|problem| input.error(problem))
}

/// An `.npz` file.
pub(super) struct Archive<'a> {
    input: &'a Input,
    zip: ZipArchive<Cursor<&'a [u8]>>,
}

impl<'a> Archive<'a> {
    pub fn open(input: &'a Input) -> Result<Self> {
        let zip = ZipArchive::new(Cursor::new(&*input.bytes));
        Ok(Self {
            input,
            zip: zip.map_err(|cause| input.error(format_args!("the archive is damaged ({cause})")))?,
        })
    }

    /// The arrays' names.
    pub fn names(&self) -> Result<Vec<String>> {
        let names =
            self.zip.file_names().filter_map(|name| Some(name.ok()?.strip_suffix(".npy")?.to_owned()));
        let names: Vec<_> = names.collect();
        if names.is_empty() {
            let remedy = "unpack it or, if it is a spreadsheet, save it as CSV";
            return Err(self.input.error(format_args!("this archive holds no NumPy arrays; {remedy}")));
        }
        Ok(names)
    }

    pub fn read(&mut self, name: &str) -> Result<Values> {
        let mut read = || {
            let mut entry = self.zip.by_name(&format!("{name}.npy")).map_err(|cause| cause.to_string())?;
            let (content, _) = read_header(&mut entry)?;
            assemble(content, |len| read_body(entry, len))
        };
        read().map_err(|problem| self.input.error(format_args!("array `{name}`: {problem}")))
    }
}
