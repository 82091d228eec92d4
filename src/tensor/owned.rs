//! A tensor that has its own memory, and whose type is known only at run time.

use ndarray::{ArrayBase, ArrayD, Data, Dimension};
use serde::{Deserialize, Serialize};

use super::dtype::{cast, to_vec};
use super::{DType, Element, byte_size};
use crate::error::{Error, Result};

/// An array of any [`DType`], as pipelines and the bridge carry it. It converts from any ndarray.
///
/// ```
/// let tensor = ringfeed::Tensor::from(ringfeed::ndarray::arr2(&[[1.0f32, 2.0]]));
/// assert_eq!(tensor.to_array::<f32>()?.sum(), 3.0);
/// # Ok::<(), ringfeed::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "UncheckedTensor")]
pub struct Tensor {
    dtype: DType,
    shape: Vec<usize>,
    #[serde(with = "serde_bytes")]
    bytes: Vec<u8>,
}

#[derive(Deserialize)]
struct UncheckedTensor {
    dtype: DType,
    shape: Vec<usize>,
    #[serde(with = "serde_bytes")]
    bytes: Vec<u8>,
}

impl TryFrom<UncheckedTensor> for Tensor {
    type Error = Error;

    fn try_from(UncheckedTensor { dtype, shape, bytes }: UncheckedTensor) -> Result<Self> {
        Self::from_bytes(dtype, &shape, bytes)
    }
}

impl Tensor {
    /// Makes a tensor from its elements in row-major order. Fails unless they fill the shape.
    pub fn new<T: Element>(shape: &[usize], values: &[T]) -> Result<Self> {
        Self::from_bytes(T::DTYPE, shape, bytemuck::cast_slice(values).to_vec())
    }

    /// Makes a tensor from its elements' bytes, in row-major order and this machine's byte order.
    pub fn from_bytes(dtype: DType, shape: &[usize], bytes: Vec<u8>) -> Result<Self> {
        if byte_size(dtype, shape) != Some(bytes.len()) {
            return Err(Error::invalid(format_args!(
                "{} bytes do not make a tensor {dtype}{shape:?}",
                bytes.len()
            )));
        }
        if dtype == DType::Bool {
            cast::<bool>(&bytes)?;
        }
        Ok(Self { dtype, shape: shape.to_vec(), bytes })
    }

    /// The type of the tensor's elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The tensor's shape, which is empty for a single number.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The elements' bytes, in row-major order.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Takes the elements' bytes, without a copy.
    pub fn into_bytes(self) -> Vec<u8> {
        self.bytes
    }

    /// Copies the tensor to an array. Fails if it does not hold `T`.
    pub fn to_array<T: Element>(&self) -> Result<ArrayD<T>> {
        if self.dtype != T::DTYPE {
            return Err(Error::invalid(format_args!("the tensor holds {}, not {}", self.dtype, T::DTYPE)));
        }
        ArrayD::from_shape_vec(self.shape(), to_vec(&self.bytes)?).map_err(Error::invalid)
    }

    /// Element `index` in row-major order, as text.
    pub(crate) fn text(&self, index: usize) -> String {
        self.dtype.text(&self.bytes[index * self.dtype.size()..][..self.dtype.size()])
    }
}

impl<T: Element, S: Data<Elem = T>, D: Dimension> From<ArrayBase<S, D>> for Tensor {
    fn from(array: ArrayBase<S, D>) -> Self {
        let standard = array.as_standard_layout();
        let bytes = bytemuck::cast_slice(standard.as_slice().expect("the layout is standard")).to_vec();
        Self { dtype: T::DTYPE, shape: array.shape().to_vec(), bytes }
    }
}
