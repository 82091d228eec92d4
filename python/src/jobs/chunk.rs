//! The results of a chunk of `Pool.map`. Each is saved in the slot as its call ends, so a death loses none.
//!
//! A record is a result's fields and pickle, followed by its arrays.

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyIterator};
use ringfeed::Error;
use ringfeed::internals::{Attempted, Output, decode_prefix, encode};
use serde_bytes::Bytes;

use super::Answer;
use crate::batch::array::Array;
use crate::batch::structure::Field;
use crate::loader::worker::broken;
use crate::raised;

/// One call's result: a pickle and its arrays.
pub type Record<'py> = (Bound<'py, PyBytes>, Vec<Array<'py>>);

/// Writes a record for each of `answers`, whose iteration makes the calls.
pub fn write(answers: &Bound<'_, PyIterator>, output: &mut dyn Output) -> Result<Attempted, Error> {
    let (mut written, mut head) = (Attempted { len: 0, has_failed: false }, Vec::new());
    for answer in answers {
        let Answer { has_failed, pickle, writer } =
            answer.and_then(|answer| Answer::of(&answer)).map_err(broken)?;
        encode(&(&writer.fields, Bytes::new(pickle.as_bytes())), &mut head)?;
        let end = written.len + head.len() + writer.len();
        let (start, arrays) = output.bytes_mut(end)?[written.len..].split_at_mut(head.len());
        start.copy_from_slice(&head);
        writer.write(answers.py(), arrays).map_err(broken)?;
        output.save(end);
        written = Attempted { len: end, has_failed: written.has_failed || has_failed };
    }
    Ok(written)
}

/// Copies out the records that `write` left in `bytes`.
pub fn read<'py>(py: Python<'py>, mut bytes: &[u8]) -> PyResult<Vec<Record<'py>>> {
    let mut records = Vec::new();
    while !bytes.is_empty() {
        let ((fields, pickle), rest) = decode_prefix::<(Vec<Field>, &[u8])>(bytes).map_err(raised)?;
        let arrays = fields.iter().map(|field| field.copied(py, rest)).collect::<PyResult<_>>()?;
        records.push((PyBytes::new(py, pickle), arrays));
        bytes = &rest[fields.last().map_or(0, |field| field.range().end)..];
    }
    Ok(records)
}
