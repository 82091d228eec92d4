//! What columns take in memory. It decides the order of a shuffle, so stored states rely on all of this
//! module.

use std::collections::HashSet;

use parquet::basic::{ConvertedType, LogicalType, Repetition, Type};
use parquet::file::metadata::{ColumnChunkMetaData, FileMetaData};
use parquet::schema::types::{self, ColumnDescriptor};

use super::scalar::Leaf;
use crate::formats::ColumnKind;

/// The size of a block, roughly. A larger row group is cut into blocks.
pub(super) const BLOCK_BYTES: usize = 16 << 20;
/// The most bytes, roughly, in the stripes whose rows are shuffled together.
pub(super) const WINDOW_BYTES: usize = 112 << 20;
/// The bytes, roughly, in the blocks whose rows a local shuffle brings together.
pub(super) const LOCAL_WINDOW_BYTES: usize = 128 << 20;
/// What a process keeps at most. Data within it needs no windows.
pub(super) const CACHE_BYTES: usize = 256 << 20;

/// A size from a footer, within bounds. In a damaged footer it may be anything.
fn bounded(size: i64) -> usize {
    size.clamp(0, 1 << 40) as usize
}

/// What a chunk's values take in memory, roughly.
pub(super) fn value_bytes(chunk: &ColumnChunkMetaData) -> usize {
    let width = if matches!(chunk.column_type(), Type::INT32 | Type::FLOAT | Type::BOOLEAN) { 4 } else { 8 };
    // A dictionary stores a repeated text once. Older writers do not say what the texts come to.
    let texts = chunk.unencoded_byte_array_data_bytes().unwrap_or(0);
    bounded(chunk.num_values().saturating_mul(width).max(chunk.uncompressed_size()).max(texts))
}

/// What a chunk of so many `rows` takes in a column of this `kind`, with what tells its values and rows
/// apart.
pub(super) fn decoded_bytes(
    chunk: &ColumnChunkMetaData,
    leaf: &Leaf,
    kind: &ColumnKind,
    rows: usize,
) -> usize {
    let (values, width) = (bounded(chunk.num_values()), leaf.read_as.width());
    let contents = if width == 0 { value_bytes(chunk) + 8 * values } else { width * values };
    match chunk.column_descr().max_rep_level() as usize {
        _ if *kind == ColumnKind::Nested => contents + 4 * values + 8 * rows,
        0 => contents,
        depth => contents + (8 + 4 * depth) * rows,
    }
}

/// What a leaf counts for in [`Mixing::Local`](crate::formats::Mixing::Local).
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum LocalShare {
    Nothing,
    /// The leaf counts for the number of blocks in a row group.
    Blocks,
    /// The leaf counts for the blocks in a row group and, if it is chosen, for the blocks in a window.
    Windows,
}

/// The names of the first file's leaves, which are the only ones that count for a local shuffle.
#[derive(Default)]
pub(super) struct LocalLeaves(Option<HashSet<String>>);

impl LocalLeaves {
    /// The share of each of the next file's leaves.
    pub fn shares(&mut self, file: &FileMetaData) -> Vec<LocalShare> {
        let mut names = Vec::new();
        for field in file.schema().get_fields() {
            name_leaves(field, field.name(), &mut names);
        }
        let counted = self.0.get_or_insert_with(|| names.iter().flatten().cloned().collect());
        let share = |(name, leaf): (&Option<String>, &types::ColumnDescPtr)| match name {
            Some(name) if name.starts_with("__index_level_") || !counted.contains(name) => {
                LocalShare::Nothing
            }
            Some(_) if is_simple(leaf) => LocalShare::Windows,
            Some(_) => LocalShare::Blocks,
            None => LocalShare::Nothing,
        };
        names.iter().zip(file.schema_descr().columns()).map(share).collect()
    }
}

/// Whether a leaf is of a type that could be read when format version 1 was written.
fn is_simple(leaf: &ColumnDescriptor) -> bool {
    let is_string = matches!(leaf.physical_type(), Type::BYTE_ARRAY | Type::FIXED_LEN_BYTE_ARRAY)
        && leaf.logical_type_ref() != Some(&LogicalType::Float16);
    leaf.logical_type_ref() != Some(&LogicalType::Unknown)
        && leaf.converted_type() != ConvertedType::DECIMAL
        && leaf.physical_type() != Type::INT96
        && !(is_string && leaf.max_rep_level() > 0)
}

/// Adds the name of each of a node's leaves. Lists add nothing to a name, and the `path` beside a file's
/// `bytes` has none.
fn name_leaves(node: &types::Type, name: &str, names: &mut Vec<Option<String>>) {
    if node.is_primitive() {
        return names.push(Some(name.to_owned()));
    }
    let (fields, info) = (node.get_fields(), node.get_basic_info());
    let is_repeated = info.has_repetition() && info.repetition() == Repetition::REPEATED;
    let is_list = fields.len() == 1 && (is_repeated || info.converted_type() == ConvertedType::LIST);
    let has = |wanted| fields.iter().any(|field| field.is_primitive() && field.name() == wanted);
    let is_file = fields.len() == 2 && has("bytes") && has("path");
    for field in fields {
        match field.name() {
            "path" if is_file => names.push(None),
            _ if is_list || is_file => name_leaves(field, name, names),
            inner => name_leaves(field, &format!("{name}.{inner}"), names),
        }
    }
}
