//! Encoded images, and the transforms that make tensors of them.

mod colour;
mod common;
mod decode;
mod decoder;
mod draw;
mod follow;
mod format;
mod gif;
mod ifd;
mod jpeg;
mod orientation;
mod output;
mod pnm;
mod raster;
mod recipe;
mod tiff;
mod transform;

pub use decode::Encoded;
pub use draw::{Plan, checked_plan, plan};
pub use format::Format;
pub use output::Output;
pub use raster::{Raster, Size};
pub use transform::{Border, Filter, Step, Transform};
