//! Decoded rows of lists and structs that are no arrays. A row is put together when it is asked for.

use bytemuck::pod_read_unaligned as number;

use super::cells::{UNFIT, row_at};
use super::cursor::LeafRows;
use super::linked::read_image;
use super::node::{Node, StructForm};
use super::scalar::{Leaf, Scalar};
use crate::error::ReadError;
use crate::formats::{ColumnKind, Nested};
use crate::storage::{Cell, Location};
use crate::tensor::DType;

/// A place in one leaf's batch.
#[derive(Clone, Copy, Default)]
struct Position {
    level: u32,
    value: u32,
}

pub(super) struct Records {
    /// Each leaf's levels and values, and where each row starts in them.
    leaves: Vec<(LeafRows, Vec<Position>)>,
}

impl Records {
    /// Finds where the rows start. `batches` has the same rows of each of the leaves of `node`.
    pub fn new(node: &Node, batches: Vec<LeafRows>) -> Self {
        let index = |(leaf, mut batch): (&Leaf, LeafRows)| {
            let (mut starts, mut next) = (Vec::new(), Position::default());
            while (next.level as usize) < batch.defined.len() {
                starts.push(next);
                let levels = &batch.defined[row_at(&batch.repeated, next.level as usize)];
                next.level += levels.len() as u32;
                next.value += levels.iter().filter(|&&level| level == leaf.defined).count() as u32;
            }
            starts.shrink_to_fit();
            batch.defined.shrink_to_fit();
            batch.repeated.shrink_to_fit();
            (batch, starts)
        };
        Self { leaves: node.leaves().into_iter().zip(batches).map(index).collect() }
    }

    pub fn memory(&self) -> usize {
        let of_leaf = |(batch, starts): &(LeafRows, Vec<Position>)| {
            batch.values.memory() + 2 * size_of_val(&batch.defined[..]) + size_of_val(&starts[..])
        };
        self.leaves.iter().map(of_leaf).sum()
    }

    /// Puts a row together. `table` is the Parquet file, beside which images may lie.
    pub fn get(&self, node: &Node, row: usize, table: &Location) -> Result<Nested, ReadError> {
        let positions = self.leaves.iter().map(|(_, starts)| starts[row]).collect();
        RowAssembler { records: self, first: node.first_leaf().place, positions, table }.value(node)
    }
}

struct RowAssembler<'a> {
    records: &'a Records,
    /// The place of the column's first leaf in the file.
    first: usize,
    /// How far each leaf has been read.
    positions: Vec<Position>,
    table: &'a Location,
}

impl RowAssembler<'_> {
    /// The next definition and repetition levels of a node's first leaf, which speaks for them all.
    fn levels(&self, node: &Node) -> Option<(i16, i16)> {
        let leaf = node.first_leaf().place - self.first;
        let (batch, at) = (&self.records.leaves[leaf].0, self.positions[leaf].level as usize);
        Some((*batch.defined.get(at)?, batch.repeated[at]))
    }

    fn value(&mut self, node: &Node) -> Result<Nested, ReadError> {
        let (level, _) = self.levels(node).ok_or("is damaged")?;
        match node {
            Node::Leaf(leaf) if level == leaf.defined => self.scalar(leaf),
            Node::List { defined, repeated, item } if level > *defined => {
                let mut items = vec![self.value(item)?];
                while self.levels(item).is_some_and(|(_, level)| level == *repeated) {
                    items.push(self.value(item)?);
                }
                Ok(Nested::List(items))
            }
            Node::Struct { defined, form, fields } if level >= *defined => self.fields(*form, fields),
            // Each leaf has one level for what is null or empty.
            _ => {
                for leaf in node.leaves() {
                    self.positions[leaf.place - self.first].level += 1;
                }
                let is_empty = matches!(node, Node::List { defined, .. } if level == *defined);
                Ok(if is_empty { Nested::List(Vec::new()) } else { Nested::Null })
            }
        }
    }

    fn fields(&mut self, form: StructForm, fields: &[(String, Node)]) -> Result<Nested, ReadError> {
        let mut values = Vec::with_capacity(fields.len());
        for (name, field) in fields {
            values.push((name.clone(), self.value(field)?));
        }
        let is_image = |(_, field): &(String, Node)| field.kind() == ColumnKind::Image;
        match form {
            StructForm::Pair => Ok(Nested::List(values.into_iter().map(|(_, value)| value).collect())),
            StructForm::File if fields.iter().any(is_image) => self.image(values),
            _ => Ok(Nested::Struct(values)),
        }
    }

    /// The image that a file's `bytes` and `path` stand for.
    fn image(&self, fields: Vec<(String, Nested)>) -> Result<Nested, ReadError> {
        let mut path = None;
        for (_, value) in fields {
            match value {
                Nested::Image(_) => return Ok(value),
                Nested::Text(text) => path = Some(text),
                _ => {}
            }
        }
        let Some(path) = path else { return Ok(Nested::Null) };
        let mut cell = Cell::default();
        read_image(path.as_bytes(), self.table, &mut cell)?;
        Ok(Nested::Image(cell.bytes))
    }

    fn scalar(&mut self, leaf: &Leaf) -> Result<Nested, ReadError> {
        let values = &self.records.leaves[leaf.place - self.first].0.values;
        let position = &mut self.positions[leaf.place - self.first];
        let place = position.value as usize;
        *position = Position { level: position.level + 1, value: position.value + 1 };
        if leaf.stored == Scalar::Null {
            return Ok(Nested::Null);
        }
        if values.unfit.binary_search(&place).is_ok() {
            return Err(UNFIT.into());
        }
        let bytes = values.get(place, leaf.read_as.width());
        Ok(match leaf.read_as.kind() {
            ColumnKind::Numbers(dtype) => number_of(dtype, bytes),
            ColumnKind::Flags => Nested::Flag(bytes[0] != 0),
            ColumnKind::Text => Nested::Text(String::from_utf8_lossy(bytes).into_owned()),
            ColumnKind::Image => Nested::Image(bytes.to_vec()),
            _ => Nested::Bytes(bytes.to_vec()),
        })
    }
}

fn number_of(dtype: DType, bytes: &[u8]) -> Nested {
    match dtype {
        DType::F16 => Nested::Float(number::<half::f16>(bytes).into()),
        DType::F32 => Nested::Float(number::<f32>(bytes).into()),
        DType::F64 => Nested::Float(number(bytes)),
        DType::U8 => Nested::Integer(bytes[0].into()),
        DType::U16 => Nested::Integer(number::<u16>(bytes).into()),
        DType::U32 => Nested::Integer(number::<u32>(bytes).into()),
        DType::U64 => Nested::Integer(number::<u64>(bytes).into()),
        DType::I8 => Nested::Integer(number::<i8>(bytes).into()),
        DType::I16 => Nested::Integer(number::<i16>(bytes).into()),
        DType::I32 => Nested::Integer(number::<i32>(bytes).into()),
        _ => Nested::Integer(number::<i64>(bytes).into()),
    }
}
