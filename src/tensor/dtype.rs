//! The element types that a tensor can have.

use serde::{Deserialize, Serialize};

mod sealed {
    pub trait Sealed {}
}

/// A Rust type that can be a tensor's element: the integers up to 64 bits, `f32`, `f64`, and the
/// `half` crate's `f16` and `bf16`.
pub trait Element: bytemuck::Pod + Send + Sync + sealed::Sealed {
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
        }

        impl DType {
            /// The size of one element in bytes.
            pub fn size(self) -> usize {
                match self {
                    $(Self::$variant => size_of::<$type>(),)*
                }
            }

            /// An element's value.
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
                }
            }

            pub(super) fn text(self, element: &[u8]) -> String {
                match self {
                    $(Self::$variant => bytemuck::pod_read_unaligned::<$type>(element).to_string(),)*
                }
            }
        }

        impl std::fmt::Display for DType {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str(match self {
                    $(Self::$variant => $name,)*
                })
            }
        }

        $(
            impl sealed::Sealed for $type {}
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

/// The bytes of a tensor with this type and shape, unless they exceed what can be addressed.
pub(crate) fn byte_size(dtype: DType, shape: &[usize]) -> Option<usize> {
    let size = shape.iter().try_fold(dtype.size(), |size, &extent| size.checked_mul(extent))?;
    (size <= 1 << 47).then_some(size)
}
