//! Encoded images, and the transforms that make tensors of them.

mod common;
mod decode;
mod decoder;
mod draw;
mod format;
mod ifd;
mod jpeg;
mod markers;
mod orientation;
mod output;
mod raster;
mod recipe;
mod transform;

pub use decode::Encoded;
pub use draw::plan;
pub use format::Format;
pub use output::Output;
pub use raster::{Raster, Size};
pub use transform::{Border, Filter, Step, Transform};
