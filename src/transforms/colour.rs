//! From other ways to store a colour to red, green and blue, as Pillow's `convert("RGB")` goes.

use super::decoder::{Channel, mapped};
use super::raster::{Pixel, Raster};
use crate::tensor::DType;

/// The colour of each index.
pub(super) type Palette = [Pixel; 256];

/// Makes a palette. Indices past the given colours are black.
pub(super) fn palette(colours: impl Iterator<Item = [u8; 3]>) -> Palette {
    let mut palette = [[0; 4]; 256];
    for (entry, [red, green, blue]) in palette.iter_mut().zip(colours) {
        *entry = [red, green, blue, 0];
    }
    palette
}

pub(super) fn from_indices(indices: Raster, palette: &Palette) -> Raster {
    mapped(indices, |[index, ..]| palette[usize::from(index)])
}

/// Converts grey values to pixels. Unsigned 16-bit values are scaled. Signed and floating-point ones have no
/// white, and are clipped.
pub(super) fn from_grey(values: Raster, channel: Channel) -> Raster {
    mapped(values, |value| {
        let grey = match channel {
            Channel::Bits => 255 * value[0],
            Channel::Grey(DType::U16) => ((u32::from_le_bytes(value) + 128) / 257) as u8,
            Channel::Grey(DType::I16) => i16::from_le_bytes([value[0], value[1]]).clamp(0, 255) as u8,
            Channel::Grey(DType::I32) => i32::from_le_bytes(value).clamp(0, 255) as u8,
            Channel::Grey(DType::F32) => f32::from_le_bytes(value) as u8,
            _ => value[0],
        };
        [grey, grey, grey, 0]
    })
}

/// Converts four amounts of ink to a pixel.
pub(super) fn from_cmyk([cyan, magenta, yellow, black]: [u8; 4]) -> Pixel {
    let left = |ink: u8| ((u32::from(255 - ink) * u32::from(255 - black) + 127) / 255) as u8;
    [left(cyan), left(magenta), left(yellow), 0]
}

/// Converts YCbCr to a pixel. The differences are centred on zero, and `weights` are the shares of red, green
/// and blue in the luma.
pub(super) fn from_ycbcr([luma, to_blue, to_red]: [f32; 3], weights: [f32; 3]) -> Pixel {
    let red = luma + to_red * (2.0 - 2.0 * weights[0]);
    let blue = luma + to_blue * (2.0 - 2.0 * weights[2]);
    let green = (luma - weights[0] * red - weights[2] * blue) / weights[1];
    [red, green, blue, 0.0].map(|value| (value + 0.5) as u8)
}

/// Converts CIELAB under the illuminant D50 to sRGB. The second and third bytes are signed.
pub(super) fn from_lab([lightness, a, b]: [u8; 3]) -> Pixel {
    const WHITE: [f32; 3] = [0.9642, 1.0, 0.8249];
    const FROM_XYZ: [[f32; 3]; 3] =
        [[3.1339, -1.6169, -0.4906], [-0.9788, 1.9161, 0.0335], [0.0719, -0.2290, 1.4052]];
    let middle = (f32::from(lightness) / 2.55 + 16.0) / 116.0;
    let roots = [middle + f32::from(a as i8) / 500.0, middle, middle - f32::from(b as i8) / 200.0];
    let xyz =
        roots.map(|root| if root > 6.0 / 29.0 { root.powi(3) } else { (root - 4.0 / 29.0) * 108.0 / 841.0 });
    let [red, green, blue] = FROM_XYZ.map(|row| {
        let linear: f32 = (0..3).map(|axis| row[axis] * xyz[axis] * WHITE[axis]).sum();
        let value =
            if linear > 0.003_130_8 { 1.055 * linear.powf(1.0 / 2.4) - 0.055 } else { 12.92 * linear };
        (255.0 * value + 0.5) as u8
    });
    [red, green, blue, 0]
}
