//! The element types that a tensor can have.

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

mod sealed {
    /// Conversions from bytes. Each gives `None` if the bytes are not valid elements, or are borrowed and
    /// misaligned.
    pub trait Sealed: Sized {
        fn elements_in(bytes: &[u8]) -> Option<&[Self]>;
        fn elements_in_mut(bytes: &mut [u8]) -> Option<&mut [Self]>;
        fn elements_copied_from(bytes: &[u8]) -> Option<Vec<Self>>;
    }
}

/// A Rust type that can be a tensor's element: the integers up to 64 bits, `f32`, `f64`, the
/// `half` crate's `f16` and `bf16`, and `bool`.
pub trait Element: bytemuck::NoUninit + bytemuck::Zeroable + Send + Sync + sealed::Sealed {
    /// The type's tag.
    const DTYPE: DType;
}

macro_rules! dtypes {
    ($($variant:ident $name:literal $type:ty,)*) => {
        /// The type of a tensor's elements.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[non_exhaustive]
        pub enum DType {
            $(#[doc = concat!("`", $name, "`")] $variant,)*
            /// `bool`, as one byte that is 0 or 1
            Bool,
        }

        impl DType {
            /// The size of one element in bytes.
            pub fn size(self) -> usize {
                match self {
                    $(Self::$variant => size_of::<$type>(),)*
                    Self::Bool => size_of::<bool>(),
                }
            }

            /// The value of an element that is a number.
            #[cfg(feature = "images")]
            pub(crate) fn number(self, element: &[u8]) -> f64 {
                self.text(element).parse().expect("an element's text is a number")
            }

            /// The bytes of the element that has this value, or the nearest if it is a float.
            #[cfg(feature = "images")]
            pub(crate) fn element(self, number: f64) -> Option<Vec<u8>> {
                let text = number.to_string();
                match self {
                    $(Self::$variant => Some(bytemuck::bytes_of(&text.parse::<$type>().ok()?).to_vec()),)*
                    Self::Bool => None,
                }
            }

            pub(super) fn text(self, element: &[u8]) -> String {
                match self {
                    $(Self::$variant => bytemuck::pod_read_unaligned::<$type>(element).to_string(),)*
                    Self::Bool => (element[0] != 0).to_string(),
                }
            }
        }

        impl std::fmt::Display for DType {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str(match self {
                    $(Self::$variant => $name,)*
                    Self::Bool => "bool",
                })
            }
        }

        $(
            impl sealed::Sealed for $type {
                #[inline]
                fn elements_in(bytes: &[u8]) -> Option<&[Self]> {
                    bytemuck::try_cast_slice(bytes).ok()
                }

                #[inline]
                fn elements_in_mut(bytes: &mut [u8]) -> Option<&mut [Self]> {
                    bytemuck::try_cast_slice_mut(bytes).ok()
                }

                fn elements_copied_from(bytes: &[u8]) -> Option<Vec<Self>> {
                    Some(bytemuck::pod_collect_to_vec(bytes))
                }
            }

            impl Element for $type {
                const DTYPE: DType = DType::$variant;
            }
        )*
    };
}

dtypes! {
    U8 "u8" u8,
    U16 "u16" u16,
    U32 "u32" u32,
    U64 "u64" u64,
    I8 "i8" i8,
    I16 "i16" i16,
    I32 "i32" i32,
    I64 "i64" i64,
    F16 "f16" half::f16,
    Bf16 "bf16" half::bf16,
    F32 "f32" f32,
    F64 "f64" f64,
}

impl sealed::Sealed for bool {
    fn elements_in(bytes: &[u8]) -> Option<&[Self]> {
        bytemuck::checked::try_cast_slice(bytes).ok()
    }

    fn elements_in_mut(bytes: &mut [u8]) -> Option<&mut [Self]> {
        bytemuck::checked::try_cast_slice_mut(bytes).ok()
    }

    fn elements_copied_from(bytes: &[u8]) -> Option<Vec<Self>> {
        Self::elements_in(bytes).map(<[Self]>::to_vec)
    }
}

impl Element for bool {
    const DTYPE: DType = DType::Bool;
}

/// Views bytes as elements. Every field is aligned and was written as `T`, so this fails only on a bug.
#[inline]
pub(super) fn cast<T: Element>(bytes: &[u8]) -> Result<&[T]> {
    T::elements_in(bytes).ok_or_else(|| not_elements(T::DTYPE))
}

/// Views bytes as elements that can be written. As with [`cast`], this fails only on a bug.
#[inline]
pub(super) fn cast_mut<T: Element>(bytes: &mut [u8]) -> Result<&mut [T]> {
    T::elements_in_mut(bytes).ok_or_else(|| not_elements(T::DTYPE))
}

/// Copies bytes of any alignment to elements.
pub(super) fn to_vec<T: Element>(bytes: &[u8]) -> Result<Vec<T>> {
    T::elements_copied_from(bytes).ok_or_else(|| not_elements(T::DTYPE))
}

fn not_elements(dtype: DType) -> Error {
    Error::invalid(format_args!("the bytes are not valid {dtype} elements"))
}

/// The bytes of a tensor with this type and shape, unless they exceed what can be addressed.
pub(crate) fn byte_size(dtype: DType, shape: &[usize]) -> Option<usize> {
    let size = shape.iter().try_fold(dtype.size(), |size, &extent| size.checked_mul(extent))?;
    if size <= 1 << 47 { Some(size) } else { None }
}
