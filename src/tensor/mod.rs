//! Element types, batch layouts, and ndarray views tied to the memory's lease.

mod batch;
mod dtype;
mod layout;
mod owned;
mod sample;
mod shared;

pub use batch::Batch;
pub(crate) use batch::Origin;
pub(crate) use dtype::byte_size;
pub use dtype::{DType, Element};
pub use layout::Layout;
pub(crate) use layout::Placement;
pub use owned::Tensor;
pub use sample::Sample;
pub use shared::SharedTensor;
