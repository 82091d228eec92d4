//! What a process sends to the logger.

use serde::{Deserialize, Serialize};

use super::media::{Histogram, MediaContent, MediaRecord, Picture};
use super::shared::PROGRAM_RING_BYTES;
use super::{Metrics, RESERVED_NAMES, now};
use crate::error::{Error, Result};

/// The largest text or image. It leaves room in the ring for the name and the framing.
const MAX_CONTENT: usize = PROGRAM_RING_BYTES - (1 << 20);

/// One message in a sender's ring.
#[derive(Serialize, Deserialize)]
pub enum Record {
    /// A line for the text log.
    Line(String),
    /// Numbers for `metrics.jsonl` and TensorBoard.
    Metrics(Metrics),
    /// A text, an image or a histogram for TensorBoard.
    Media(MediaRecord),
}

impl Record {
    /// Named numbers of one step. It refuses the names that `metrics.jsonl` uses itself.
    pub fn scalars(step: u64, values: Vec<(String, f64)>) -> Result<Self> {
        if let Some((name, _)) = values.iter().find(|(name, _)| RESERVED_NAMES.contains(&name.as_str())) {
            let problem = format_args!("metrics.jsonl uses the name {name:?} itself");
            return Err(Error::invalid(format_args!("{problem}; choose another")));
        }
        Ok(Self::Metrics(Metrics { step, time: now(), values }))
    }

    /// A text, which goes to the text log too.
    pub fn text(name: String, step: u64, text: String) -> Result<Self> {
        check_size(&name, text.len())?;
        Ok(Self::media(name, step, MediaContent::Text(text)))
    }

    /// An image whose `shape` is its height, its width, and 1, 3 or 4 channels.
    pub fn image(name: String, step: u64, shape: [u32; 3], pixels: &[u8]) -> Result<Self> {
        check_size(&name, pixels.len())?;
        Ok(Self::media(name, step, MediaContent::Image(Picture { shape, pixels: pixels.to_vec() })))
    }

    /// A histogram of the finite ones among `values`.
    pub fn histogram<T: Copy + Into<f64>>(name: String, step: u64, values: &[T]) -> Self {
        Self::media(name, step, MediaContent::Histogram(Histogram::of(values)))
    }

    fn media(name: String, step: u64, content: MediaContent) -> Self {
        Self::Media(MediaRecord { step, time: now(), name, content })
    }
}

fn check_size(name: &str, len: usize) -> Result<()> {
    if len > MAX_CONTENT {
        return Err(Error::invalid(format_args!("{name:?} has {len} bytes, and the limit is {MAX_CONTENT}")));
    }
    Ok(())
}
