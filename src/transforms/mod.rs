//! Decoding and augmenting. [`Encoded`] reads an image file's header, [`ImagePlan`] settles what a
//! [`Transform`] does to an image of that size, and [`Output`] writes the resulting [`Raster`] as a tensor.

mod boxes;
mod colour;
mod decode;
mod decoder;
mod follow;
mod gif;
mod ifd;
mod image_crate;
mod jpeg;
mod kernels;
mod op;
mod orientation;
mod output;
mod parse;
mod pnm;
mod random;
mod raster;
mod tiff;
mod transform;

pub use boxes::BoxFormat;
pub use decode::Encoded;
pub use jpeg::PlainJpeg;
pub use kernels::{needed_region, render, render_from};
pub use op::{Backend, Op, Warp};
pub use output::Output;
pub use random::ImagePlan;
pub use raster::{Raster, Region, SampleLayout, Size};
pub use transform::{Border, Filter, Step, Transform};
