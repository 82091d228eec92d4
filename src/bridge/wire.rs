//! Messages as they lie in a channel, and the rules that the peer's must keep.

use std::hash::{DefaultHasher, Hash, Hasher};

use bytes::Bytes;
use prost::Message as _;
use serde::{Deserialize, Serialize};

use super::Side;
use super::proto::message::Body;
use super::proto::{self, Message, TensorPart};
use crate::error::{Error, Result};
use crate::shm::ChannelWriter;
use crate::tensor::{DType, byte_size};

pub(super) const MAX_PART: usize = 1 << 20;
pub(super) const MAX_NAME: usize = 256;
const MAX_AXES: usize = 32;
const MAX_BLOCK_ID: usize = 4096;
const MAX_IDS: usize = 100_000;

/// The dtypes, in the order of their numbers in the protocol, from 1.
const DTYPES: [DType; 12] = {
    use DType::*;
    [U8, U16, U32, U64, I8, I16, I32, I64, F16, Bf16, F32, F64]
};

pub(super) fn number_of(dtype: DType) -> i32 {
    DTYPES
        .iter()
        .position(|&known| known == dtype)
        .map_or(proto::DType::Unspecified as i32, |place| place as i32 + 1)
}

/// The tensor's type, shape and bytes.
pub(super) fn form_of(part: &TensorPart) -> Result<(DType, Vec<usize>, usize), String> {
    let dtype = (part.dtype as usize)
        .checked_sub(1)
        .and_then(|place| DTYPES.get(place))
        .ok_or("its dtype is unknown")?;
    let shape: Vec<_> = part.shape.iter().map(|&extent| extent as usize).collect();
    let size =
        byte_size(*dtype, &shape).filter(|_| shape.len() <= MAX_AXES).ok_or("its shape is impossible")?;
    Ok((*dtype, shape, size))
}

/// Writes a message, with a part's `data` after it so that neither side has to decode that.
pub(super) fn stage(writer: &mut ChannelWriter, body: Body, data: &[u8]) -> Result<()> {
    writer.stage(&[&Message { sequence: 0, body: Some(body) }.encode_length_delimited_to_vec(), data])
}

/// Reads a message and its data as `stage` wrote them.
pub(super) fn parse(mut block: &[u8]) -> Result<(Body, &[u8])> {
    let message = Message::decode_length_delimited(&mut block).map_err(Error::invalid)?;
    Ok((message.body.ok_or_else(|| Error::invalid("a message has no body"))?, block))
}

/// Takes a part's data out of it.
pub(super) fn split(mut body: Body) -> (Body, Bytes) {
    let data = if let Body::Part(part) = &mut body { std::mem::take(&mut part.data) } else { Bytes::new() };
    (body, data)
}

/// How far one party's messages have got, and so what may come next.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Cursor {
    /// The first iteration that is not committed.
    pub iteration: u64,
    /// A hash of the tensor that lacks parts, and the bytes that it has.
    partial: Option<(u64, u64)>,
    pub is_terminated: bool,
}

impl Cursor {
    pub fn at(iteration: u64) -> Self {
        Self { iteration, ..Self::default() }
    }

    /// The cursor after a message from `side` with `len` bytes of data, or what is wrong with that.
    pub fn after(mut self, body: &Body, len: usize, side: Side, max_bytes: usize) -> Result<Self, String> {
        let require = |holds: bool, problem: &dyn std::fmt::Display| {
            if holds { Ok(()) } else { Err(problem.to_string()) }
        };
        let is_due = |iteration| {
            require(
                iteration == self.iteration,
                &format_args!("it is of iteration {iteration}, not {}", self.iteration),
            )
        };
        require(!self.is_terminated, &"it follows a terminate")?;
        require(self.partial.is_none() || matches!(body, Body::Part(_)), &"a tensor still lacks parts")?;
        match body {
            Body::Part(part) => {
                is_due(part.iteration)?;
                require(
                    (1..=MAX_NAME).contains(&part.name.len()),
                    &format_args!("a name must have 1 to {MAX_NAME} bytes"),
                )?;
                let ((.., size), mut hasher) = (form_of(part)?, DefaultHasher::new());
                require(
                    size <= max_bytes,
                    &format_args!("its {size} bytes exceed the receiver's limit of {max_bytes}"),
                )?;
                (&part.name, part.dtype, &part.shape).hash(&mut hasher);
                let (hash, offset) = self.partial.unwrap_or((hasher.finish(), 0));
                require((hash, offset) == (hasher.finish(), part.offset), &"it is not the part that is due")?;
                let end = offset as usize + len;
                require(
                    len <= MAX_PART && end <= size && (len > 0 || size == 0),
                    &"its data does not fit its shape",
                )?;
                self.partial = (end < size).then_some((hash, end as u64));
            }
            Body::Commit(commit) => {
                is_due(commit.iteration)?;
                self.iteration = self.iteration.saturating_add(1);
            }
            Body::Block(block) => {
                require(side == Side::Leader, &"only the leader announces blocks")?;
                require(
                    (1..=MAX_BLOCK_ID).contains(&block.id.len()),
                    &format_args!("a block's id must have 1 to {MAX_BLOCK_ID} bytes"),
                )?;
            }
            Body::Prefetch(hint) => {
                require(side == Side::Leader, &"only the leader sends hints")?;
                require(
                    hint.sample_ids.len() <= MAX_IDS,
                    &format_args!("a hint can have {MAX_IDS} ids at most"),
                )?;
            }
            Body::Verdict(_) => require(side == Side::Follower, &"only the follower judges blocks")?,
            Body::Terminate(_) => self.is_terminated = true,
        }
        Ok(self)
    }
}
