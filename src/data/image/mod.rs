//! Encoded images, and the transforms that make tensors of them.

mod decode;
mod draw;
mod jpeg;
mod output;
mod raster;
mod recipe;
mod transform;

pub use decode::{Encoded, Format};
pub use draw::plan;
pub use output::Output;
pub use raster::{Raster, Size};
pub use transform::{Border, Filter, Step, Transform};
