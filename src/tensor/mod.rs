//! Element types, batch layouts, and ndarray views tied to the memory's lease.

mod batch;
mod dtype;
mod layout;
mod owned;
mod placement;
mod sample;
mod shared;

pub(crate) use batch::Origin;
pub use batch::{Batch, FieldView};
pub(crate) use dtype::byte_size;
pub use dtype::{DType, Element};
pub use layout::Layout;
pub use owned::Tensor;
pub(crate) use placement::Placement;
pub use sample::Sample;
pub use shared::SharedTensor;
