//! How values are laid out between two processes of one program. Nothing stored on disk uses it.

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

/// Replaces the contents of `buffer` with `value`, keeping its allocation.
pub fn encode<T: Serialize + ?Sized>(value: &T, buffer: &mut Vec<u8>) -> Result<()> {
    buffer.clear();
    *buffer = postcard::to_extend(value, std::mem::take(buffer))
        .map_err(|cause| Error::invalid(format_args!("cannot serialise a value for a worker: {cause}")))?;
    Ok(())
}

/// Reads what `encode` wrote, ignoring anything after it.
pub fn decode<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<T> {
    decode_prefix(bytes).map(|(value, _)| value)
}

/// Reads what `encode` wrote, and returns the bytes after it too.
pub fn decode_prefix<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<(T, &'a [u8])> {
    postcard::take_from_bytes(bytes).map_err(|cause| {
        Error::invalid(format_args!(
            "cannot deserialise a value from another process: {cause}; serde's `untagged`, \
             `flatten` and `skip_serializing_if` are not supported"
        ))
    })
}
