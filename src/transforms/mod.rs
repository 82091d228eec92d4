//! Encoded images, and the transforms that make tensors of them.

mod colour;
mod common;
mod decode;
mod decoder;
mod follow;
mod gif;
mod ifd;
mod jpeg;
mod orientation;
mod output;
mod parse;
mod pnm;
mod random;
mod raster;
mod tiff;
mod transform;

pub use decode::Encoded;
pub use output::Output;
pub use random::{Plan, checked_plan, plan};
pub use raster::{Raster, Size};
pub use transform::{Border, Filter, Step, Transform};
