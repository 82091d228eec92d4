//! NumPy's `.npy` files and `.npz` archives.

use std::io::{Cursor, Read};

use npyz::{DType, Endianness, NpyHeader, Order, TypeChar};
use zip::ZipArchive;

use super::array::{Array, Header, Number};
use super::input::{Bytes, Input, read_body};
use super::table::{Names, Values};
use crate::error::Result;

/// NumPy itself refuses longer headers.
const MAX_HEADER: u64 = 10_000;
/// In characters.
const MAX_NAME: usize = 4096;

enum Content {
    Numbers(Header),
    /// One name a row. The header describes their code points.
    Text(Header),
}

/// Returns the header and its length in bytes.
fn read_header(reader: impl Read) -> Result<(Content, usize), String> {
    let mut reader = reader.take(MAX_HEADER);
    let found = NpyHeader::from_reader(&mut reader).map_err(|cause| {
        format!("the .npy header is damaged ({})", cause.to_string().lines().next().unwrap_or_default())
    })?;
    let DType::Plain(dtype) = found.dtype() else {
        return Err("it is a structured array; save the features and the labels as plain arrays".into());
    };
    let size = dtype.size_field() as usize;
    let header = |number, shape| Header {
        number,
        is_big_endian: dtype.endianness() == Endianness::Big,
        is_fortran: found.order() == Order::Fortran,
        shape,
    };
    let shape: Vec<_> = found.shape().iter().map(|&extent| extent as usize).collect();
    let content = match (dtype.type_char(), size, shape.as_slice()) {
        (TypeChar::Bool, 1, _) => Content::Numbers(header(Number::Bool, shape)),
        (TypeChar::Uint, 1 | 2 | 4 | 8, _) => Content::Numbers(header(Number::Unsigned(size), shape)),
        (TypeChar::Int, 1 | 2 | 4 | 8, _) => Content::Numbers(header(Number::Signed(size), shape)),
        (TypeChar::Float, 2 | 4 | 8 | 16, _) => Content::Numbers(header(Number::Float(size), shape)),
        (kind @ (TypeChar::UnicodeStr | TypeChar::ByteStr), 1..=MAX_NAME, &[rows] | &[rows, 1]) => {
            let unit = Number::Unsigned(if kind == TypeChar::ByteStr { 1 } else { 4 });
            Content::Text(Header { is_fortran: false, ..header(unit, vec![rows, size]) })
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
    Ok((content, (MAX_HEADER - reader.limit()) as usize))
}

fn assemble(content: Content, body: impl FnOnce(usize) -> Result<Bytes, String>) -> Result<Values, String> {
    let (Content::Numbers(header) | Content::Text(header)) = &content;
    let array = Array::new(header.clone(), body(header.data_len()?)?);
    if matches!(content, Content::Numbers(_)) {
        return Ok(Values::Numbers(array));
    }
    let (mut names, mut points) = (Names::default(), vec![0.0; array.width()]);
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
        let problem =
            "this archive holds no NumPy arrays; unpack it or, if it is a spreadsheet, save it as CSV";
        Some(names.collect::<Vec<_>>())
            .filter(|names| !names.is_empty())
            .ok_or_else(|| self.input.error(problem))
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
