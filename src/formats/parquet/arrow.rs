//! What only the Arrow schema in a file's footer says: the units of durations, and the shapes of tensors.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use polars_arrow_format::ipc::planus::ReadAsRoot;
use polars_arrow_format::ipc::{FieldRef, MessageHeaderRef, MessageRef, TimeUnit, TypeRef};
use serde::Deserialize;

use super::scalar::{MICROSECOND, MILLISECOND, SECOND};
use crate::formats::panic_guard::catch_decoder_panic;
use crate::storage::Cell;

/// The deepest nesting that is followed, since a damaged schema can contain itself.
const MAX_DEPTH: usize = 100;

/// What Arrow says of one leaf.
#[derive(Clone, Default)]
pub(super) struct ArrowHint {
    /// The nanoseconds in the leaf's unit, if it holds durations.
    pub duration: Option<i64>,
    pub tensor: Option<TensorType>,
}

/// The type `arrow.fixed_shape_tensor`, which is stored as a flat list.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
pub(super) struct TensorType {
    /// The shape in which the elements are stored.
    shape: Vec<usize>,
    /// The stored axis that each axis of the tensor is.
    permutation: Option<Vec<usize>>,
}

impl TensorType {
    /// Turns the last axis of `cell`, whose elements take `width` bytes, into this tensor's axes.
    pub fn unfold(&self, cell: &mut Cell, width: usize) -> Result<(), String> {
        let in_order: Vec<_> = (0..self.shape.len()).collect();
        let axes = self.permutation.as_ref().unwrap_or(&in_order);
        let size = self.shape.iter().try_fold(1usize, |size, &extent| size.checked_mul(extent));
        let len = cell.shape.pop();
        if len != size && !cell.shape.contains(&0) {
            return Err(format!("does not have the shape {:?} that the file states", self.shape));
        }
        if axes.len() != in_order.len() || !in_order.iter().all(|axis| axes.contains(axis)) {
            return Err(format!("has the permutation {axes:?}, which does not fit its shape"));
        }
        cell.shape.extend(axes.iter().map(|&axis| self.shape[axis]));
        if *axes == in_order || cell.bytes.is_empty() {
            return Ok(());
        }
        let mut offsets = vec![0];
        for &axis in axes {
            let stride = width * self.shape[axis + 1..].iter().product::<usize>();
            let along = |offset: usize| (0..self.shape[axis]).map(move |step| offset + step * stride);
            offsets = offsets.into_iter().flat_map(along).collect();
        }
        let stored = std::mem::take(&mut cell.bytes);
        for tensor in stored.chunks(width * offsets.len()) {
            for &offset in &offsets {
                cell.bytes.extend_from_slice(&tensor[offset..][..width]);
            }
        }
        Ok(())
    }
}

/// A hint for each of a file's `leaves`. Like pyarrow, it passes over a schema that does not fit the file.
pub(super) fn hints(schema: Option<&str>, leaves: usize) -> Vec<ArrowHint> {
    let found = schema.and_then(|schema| catch_decoder_panic(|| parse(schema, leaves)).ok().flatten());
    found.filter(|hints| hints.len() == leaves).unwrap_or_else(|| vec![ArrowHint::default(); leaves])
}

fn parse(schema: &str, leaves: usize) -> Option<Vec<ArrowHint>> {
    let bytes = BASE64_STANDARD.decode(schema).ok()?;
    // The message follows its length, before which all but the oldest writers put a mark.
    let message = bytes.strip_prefix(&[0xFF; 4]).unwrap_or(&bytes).get(4..)?;
    let MessageHeaderRef::Schema(schema) = MessageRef::read_as_root(message).ok()?.header().ok()?? else {
        return None;
    };
    let mut hints = Vec::new();
    // The fields that are still to be looked at, with their depths and the tensors that they belong to.
    let mut waiting = Vec::new();
    for field in schema.fields().ok()??.iter().rev() {
        waiting.push((field.ok()?, 0, None));
    }
    while let Some((field, depth, tensor)) = waiting.pop() {
        if depth > MAX_DEPTH || hints.len() + waiting.len() >= leaves {
            return None;
        }
        let Some(children) = field.children().ok()?.filter(|children| !children.is_empty()) else {
            hints.push(ArrowHint { duration: duration_of(field), tensor });
            continue;
        };
        for child in children.iter().rev() {
            waiting.push((child.ok()?, depth + 1, tensor_of(field)));
        }
    }
    Some(hints)
}

fn duration_of(field: FieldRef<'_>) -> Option<i64> {
    let TypeRef::Duration(duration) = field.type_().ok()?? else { return None };
    Some(match duration.unit().ok()? {
        TimeUnit::Second => SECOND,
        TimeUnit::Millisecond => MILLISECOND,
        TimeUnit::Microsecond => MICROSECOND,
        TimeUnit::Nanosecond => 1,
    })
}

fn tensor_of(field: FieldRef<'_>) -> Option<TensorType> {
    let pairs = field.custom_metadata().ok()??;
    let value = |key| pairs.iter().flatten().find(|pair| pair.key().ok() == Some(Some(key)))?.value().ok()?;
    if value("ARROW:extension:name")? != "arrow.fixed_shape_tensor" {
        return None;
    }
    serde_json::from_str(value("ARROW:extension:metadata")?).ok()
}
