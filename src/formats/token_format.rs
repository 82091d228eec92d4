//! How a file stores its tokens, as its header or the index beside it says.

use std::collections::HashSet;
use std::path::Path;

use super::npy::{NPY_MAGIC, NpyArray};
use super::store::ColumnKind;
use crate::error::{ReadError, Result};
use crate::storage::{Access, ByteSource, Cell, Location, is_sample_index};
use crate::tensor::DType;

/// The header of llm.c's shards, and the numbers that it starts with for 16 and 32 bits.
const LLM_C_BYTES: u64 = 1024;
const LLM_C: [(u32, DType); 2] = [(20240520, DType::U16), (20240801, DType::U32)];

/// The start of Megatron's index: its mark and its version, which is 1.
const MEGATRON: &[u8] = b"MMIDIDX\0\0\x01\0\0\0\0\0\0\0";
/// The types that the index's next byte stands for, from 1 on. The last two are fairseq's.
const MEGATRON_TYPES: [DType; 10] = {
    use DType::{F32, F64, I8, I16, I32, I64, U8, U16, U32, U64};
    [U8, I8, I16, I32, I64, F64, F32, U16, U32, U64]
};

const COMPRESSED: &str = "it is compressed, so it cannot be read in any order; decompress it";
const INDEX: &str =
    "it is an index, not tokens; give the file of tokens that it belongs to, such as the .bin";

/// Where a file's tokens are, and of what type.
#[derive(Clone, Copy)]
pub(super) struct TokenFormat {
    /// The place of the first token, in bytes.
    pub start: u64,
    pub dtype: DType,
    pub is_big_endian: bool,
    pub count: usize,
}

impl TokenFormat {
    /// Finds the format of the file at `location`, which is open and has `len` bytes. `given` is the type if it
    /// states none.
    pub fn of(
        location: &Location,
        file: &ByteSource,
        len: u64,
        given: Option<DType>,
    ) -> Result<Self, ReadError> {
        let (path, mut head) = (&location.path, Cell::default());
        head.fill(file, 0, len.min(1 << 16))?;
        let head = &head.bytes[..];
        if is_index(path, head) {
            return Err(INDEX.into());
        }
        let word = |at: usize| head.as_chunks().0.get(at).copied().map(u32::from_le_bytes);
        let mut is_big_endian = false;
        let (start, dtype, declared) = if head.starts_with(NPY_MAGIC) {
            let npy = NpyArray::read(head).map_err(|problem| format!("it is {problem}"))?;
            let ColumnKind::Numbers(dtype) = npy.kind else {
                return Err("it holds booleans, not tokens".into());
            };
            if npy.is_transposed() {
                return Err("its tokens lie in Fortran order; save `numpy.ascontiguousarray` of them".into());
            }
            is_big_endian = npy.header.is_big_endian;
            (npy.header.len as u64, dtype, Some(npy.len as u64))
        } else if let Some(&(_, dtype)) = LLM_C.iter().find(|(magic, _)| word(0) == Some(*magic)) {
            (LLM_C_BYTES, dtype, word(2).map(|count| u64::from(count) * dtype.size() as u64))
        } else if let Some(dtype) = indexed_type(location, len)? {
            (0, dtype, None)
        } else {
            (0, plain_type(path, head, given)?, None)
        };
        let (bytes, size) = (len.saturating_sub(start), dtype.size() as u64);
        if matches!(dtype, DType::F16 | DType::Bf16 | DType::F32 | DType::F64 | DType::Bool) {
            Err(format!("tokens must be whole numbers, not {dtype}").into())
        } else if let Some(declared) = declared.filter(|&declared| declared != bytes) {
            Err(format!("it declares {declared} bytes of tokens and has {bytes}").into())
        } else if bytes % size != 0 {
            Err(format!("its {bytes} bytes are not a whole number of {dtype} tokens").into())
        } else {
            Ok(Self { start, dtype, is_big_endian, count: (bytes / size) as usize })
        }
    }
}

fn has_extension(path: &Path, known: &[&str]) -> bool {
    path.extension().is_some_and(|extension| known.iter().any(|known| extension.eq_ignore_ascii_case(known)))
}

fn is_index(path: &Path, head: &[u8]) -> bool {
    head.starts_with(b"MMIDIDX\0")
        || head.starts_with(b"TNTIDX\0\0")
        || has_extension(path, &["idx", "index"])
        || is_sample_index(path.file_name().unwrap_or_default())
}

/// The type that Megatron's index beside a file states, if there is one.
fn indexed_type(file: &Location, len: u64) -> Result<Option<DType>, ReadError> {
    if !has_extension(&file.path, &["bin"]) {
        return Ok(None);
    }
    let index = file.path.with_extension("idx");
    let stated = match file.beside(Path::new(index.file_name().unwrap_or_default())) {
        Ok(None) => return Ok(None),
        // A store may refuse to say whether it has the file, and a URL's signature is for one file only.
        Err(failure) if file.is_remote() && failure.errno() == Some(libc::EACCES) => return Ok(None),
        Ok(Some(index)) => {
            index.try_open(Access::Exact).map_err(ReadError::from).and_then(|open| read_index(&open))
        }
        Err(failure) => Err(failure),
    };
    let index = index.display();
    match stated.map_err(|failure| failure.reworded(|problem| format!("its index {index}: {problem}")))? {
        Some((_, declared)) if declared != len => {
            Err(format!("its index {index} declares {declared} bytes of tokens, and it has {len}").into())
        }
        stated => Ok(stated.map(|(dtype, _)| dtype)),
    }
}

/// The type and the bytes of the tokens that an index describes, unless it is not Megatron's.
fn read_index(file: &ByteSource) -> Result<Option<(DType, u64)>, ReadError> {
    let (len, header, mut cell) = (file.len()?, MEGATRON.len() as u64, Cell::default());
    cell.fill(file, 0, len.min(header))?;
    if cell.bytes != MEGATRON {
        return Ok(None);
    }
    let mut number = |start: u64, size: u64| -> Result<u64, ReadError> {
        cell.fill(file, start, size)?;
        Ok(cell.bytes.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte)))
    };
    let (code, sequences) = (number(header, 1)?, number(header + 1, 8)?);
    let dtype = MEGATRON_TYPES.get((code as usize).wrapping_sub(1));
    let &dtype = dtype.ok_or_else(|| format!("its type code {code} is unknown"))?;
    if sequences == 0 {
        return Ok(Some((dtype, 0)));
    }
    if sequences > len / 12 {
        return Err("the file is cut short".into());
    }
    // Each sequence has a length of 4 bytes, and then each a place of 8. Megatron's count of documents
    // comes before them, and fairseq has none.
    let lengths = if len == header + 9 + 12 * sequences { header + 9 } else { header + 17 };
    let last_length = number(lengths + 4 * sequences - 4, 4)?;
    let last_place = number(lengths + 12 * sequences - 8, 8)?;
    Ok(Some((dtype, last_place.saturating_add(last_length * dtype.size() as u64))))
}

/// The `given` type, unless the file that starts with `head` holds something other than bare numbers.
fn plain_type(path: &Path, head: &[u8], given: Option<DType>) -> Result<DType, &'static str> {
    match head {
        // Tokens may start with gzip's two bytes, so its method, flags and system have to fit as well.
        [0x1f, 0x8b, 8, ..32, _, _, _, _, 0 | 2 | 4, ..20 | 255, ..]
        | [0x28, 0xb5, 0x2f, 0xfd, ..]
        | [0xfd, b'7', b'z', b'X', b'Z', 0, ..]
        | [b'B', b'Z', b'h', _, b'1', b'A', b'Y', ..]
        | [0x04, 0x22, 0x4d, 0x18, ..] => return Err(COMPRESSED),
        [b'P', b'K', 3, 4, ..] => {
            return Err("it is a compressed archive or a torch file; save the tokens with `numpy.save`");
        }
        _ if has_extension(path, &["gz", "zst", "xz", "bz2", "lz4", "lzma", "br"]) => return Err(COMPRESSED),
        _ if is_container(head) => {
            return Err("it is not a flat file of tokens; save them with `numpy.save`");
        }
        _ => {}
    }
    // A model of bytes takes text as it is.
    if given != Some(DType::U8) && (has_extension(path, &["txt", "json", "jsonl", "csv"]) || is_text(head)) {
        return Err("it is text, not tokens; tokenize it first, or give the type uint8 to read its bytes");
    }
    given.ok_or("it does not state its tokens' type; give it, such as uint16, with `dtype` or --token-type")
}

/// Whether a file starts as Parquet, Arrow, HDF5, safetensors or tar does.
fn is_container(head: &[u8]) -> bool {
    [&b"PAR1\x15"[..], b"ARROW1", b"\x89HDF\r\n"].iter().any(|magic| head.starts_with(magic))
        || matches!(head, [_, _, _, _, 0, 0, 0, 0, b'{', b'"', b' '..=b'~', ..])
        || head.get(257..262) == Some(b"ustar")
}

fn is_text(head: &[u8]) -> bool {
    let Some(chunk) = head.utf8_chunks().next() else { return false };
    // The head may end inside a letter.
    let (text, is_whole) = (chunk.valid(), head.len() - chunk.valid().len() < 4);
    // The bytes of one token that is repeated may happen to be letters.
    let is_varied = text.bytes().collect::<HashSet<_>>().len() > 4;
    is_whole && is_varied && text.chars().all(|letter| !letter.is_control() || letter.is_whitespace())
}
