//! What can be done to an image's pixels, with every random choice settled.

use super::{Border, Filter, Size};

/// Whose arithmetic an [`Op`] follows. Torchvision has one set of kernels for Pillow images and another for
/// tensors, and the two round differently.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backend {
    Pillow,
    Tensor,
}

/// An affine or a perspective map.
#[derive(Clone, Debug, PartialEq)]
pub struct Warp {
    /// The size of the result.
    pub size: Size,
    /// `[a, b, c, d, e, f, g, h]`. The point `(x, y)` of the result shows the point
    /// `(ax + by + c, dx + ey + f) / (gx + hy + 1)` of the input. A pixel's centre is at a half.
    pub matrix: [f64; 8],
    pub filter: Filter,
    /// The colour wherever that point lies outside the input. Without one it is black, and a bilinear warp of a
    /// tensor fades less at its edges, as in torchvision.
    pub fill: Option<[u8; 3]>,
}

/// A change to an RGB image. A grey image has three equal channels.
#[derive(Clone, Debug, PartialEq)]
pub enum Op {
    /// The part of `size` from `corner`, which is its top and left, with `border` wherever that lies outside.
    Crop {
        corner: (isize, isize),
        size: Size,
        border: Border,
    },
    /// Scales the image as Pillow does, with antialiasing.
    Resize {
        size: Size,
        filter: Filter,
    },
    FlipHorizontally,
    FlipVertically,
    /// Swaps rows and columns.
    Transpose,
    Warp(Warp, Backend),
    /// Puts the luma of ITU-R 601 into all three channels.
    Grey(Backend),
    /// Moves each value away from black by this factor.
    Brightness(f64, Backend),
    /// Moves each value away from the image's mean grey by this factor. A tensor whose three channels are equal
    /// counts as having one.
    Contrast(f64, Backend),
    /// Moves each pixel away from its grey by this factor.
    Saturation(f64, Backend),
    /// Turns each hue by this share of the circle, from -0.5 to 0.5.
    Hue(f64, Backend),
    /// Moves each pixel away from the mean of its neighbourhood by this factor.
    Sharpness(f64, Backend),
    /// Keeps this many of each value's highest bits, from 0 to 8.
    Posterize(u8),
    /// Inverts the values from this one up.
    Solarize(f64),
    Invert,
    /// Stretches each channel to the whole range.
    Autocontrast(Backend),
    /// Flattens each channel's histogram.
    Equalize,
    /// Replaces each value from its channel's table.
    Lookup(Box<[[u8; 256]; 3]>),
    /// A Gaussian blur with a kernel whose sides are odd, and whose halves are shorter than the image's sides.
    /// The image is reflected at its edges.
    Blur {
        kernel: Size,
        sigma: f32,
    },
    /// The weighted sum of what each chain makes of the image, rounded down. The chains keep the size.
    Mix(Vec<(f32, Vec<Op>)>),
}

impl Op {
    /// The size of the result for an image of `input` pixels.
    pub fn size_after(&self, input: Size) -> Size {
        match self {
            Self::Crop { size, .. } | Self::Resize { size, .. } | Self::Warp(Warp { size, .. }, _) => *size,
            Self::Transpose => Size::new(input.width, input.height),
            _ => input,
        }
    }
}
