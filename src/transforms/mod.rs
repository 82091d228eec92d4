//! Decoding and augmenting. [`Encoded`] reads an image file's header. [`ImagePlan`] settles what the [`Step`]s of a
//! [`Transform`] do to an image of that size, as a list of [`Op`]s. The kernels do those to a [`Raster`], and
//! [`Output`] writes it as a tensor.

mod arguments;
mod augmenting;
mod boxes;
mod check;
mod colour;
mod decode;
mod decoder;
mod draw;
mod floats;
mod follow;
mod generator;
mod gif;
mod ifd;
mod image_crate;
mod jpeg;
mod kernels;
mod lazy;
#[allow(missing_docs, reason = "the fields of a variant are described with it")]
mod op;
mod options;
mod orientation;
mod output;
mod parse;
mod plan;
mod pnm;
mod policies;
mod raster;
#[allow(missing_docs, reason = "the fields of a variant are described with it")]
mod step;
mod tiff;
mod transform;

pub use boxes::BoxFormat;
pub use decode::Encoded;
pub use generator::TorchGenerator;
pub use jpeg::PlainJpeg;
pub use lazy::LazyPixels;
pub use op::{Backend, Op, Warp};
pub use options::{Affine, AugMix, ColorJitter, Erasing, Rotation};
pub use output::Output;
pub use plan::{Fidelity, Holder, ImagePlan};
pub use policies::AutoAugmentPolicy;
pub use raster::{Raster, Region, SampleLayout, Size};
pub use step::{Border, Filter, Sampling, Step};
pub use transform::Transform;
