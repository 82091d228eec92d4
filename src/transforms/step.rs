//! The steps of a transform, before their random choices are settled.

use serde::{Deserialize, Serialize};

use super::Size;
use super::draw::Augment;

/// How pixels are interpolated.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Filter {
    /// The nearest pixel.
    Nearest,
    /// A straight line between the neighbours.
    Bilinear,
    /// A cubic curve through the neighbours.
    Bicubic,
    /// A windowed sinc of three lobes. Only resizing has it.
    Lanczos,
}

/// What lies outside an image. The names are NumPy's.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Border {
    /// This red, green and blue.
    Constant([u8; 3]),
    /// The nearest pixel of the edge.
    Edge,
    /// The image's mirror image, without the edge's pixels.
    Reflect,
    /// The image's mirror image, which repeats the edge's pixels.
    Symmetric,
}

/// The lowest and the highest value that may be drawn.
pub type Bounds = [f64; 2];

/// Whose steps these are. Each library draws its random numbers in its own order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Library {
    Ringfeed,
    TorchvisionV1,
    TorchvisionV2,
}

/// How a warp finds its pixels.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sampling {
    /// The interpolation, which must not be Lanczos.
    pub filter: Filter,
    /// The colour outside the image, which is black without one.
    pub fill: Option<[u8; 3]>,
}

/// One step, with torchvision's meaning. Pickled transforms hold these names.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Step {
    /// The shorter side becomes `side`, or less if the longer would exceed `limit`.
    Scale {
        side: usize,
        limit: Option<usize>,
        filter: Filter,
    },
    Resize {
        size: Size,
        filter: Filter,
    },
    CenterCrop {
        size: Size,
    },
    RandomResizedCrop {
        size: Size,
        scale: Bounds,
        ratio: Bounds,
        filter: Filter,
    },
    /// A random part of the padded image. `padding` is left, top, right and bottom.
    RandomCrop {
        size: Size,
        padding: [usize; 4],
        pads_if_needed: bool,
        border: Border,
    },
    /// `padding` is left, top, right and bottom.
    Pad {
        padding: [usize; 4],
        border: Border,
    },
    HorizontalFlip {
        probability: f64,
    },
    VerticalFlip {
        probability: f64,
    },
    /// A turn against the clock, about `center` or the middle. With `expands`, the result holds the whole image.
    Rotation {
        degrees: Bounds,
        expands: bool,
        center: Option<[f64; 2]>,
        sampling: Sampling,
    },
    /// `translate` has the largest shifts across and down as shares of the sides. `shear` has the degrees along
    /// none, one or both of these axes.
    Affine {
        degrees: Bounds,
        translate: Option<[f64; 2]>,
        scale: Option<Bounds>,
        shear: Vec<Bounds>,
        center: Option<[f64; 2]>,
        sampling: Sampling,
    },
    /// Moves each corner inwards, by up to `distortion` of the way to the middle.
    Perspective {
        distortion: f64,
        sampling: Sampling,
    },
    Grayscale {
        channels: usize,
    },
    /// Turns the image grey, and keeps its number of channels.
    Desaturate {},
    /// Changes each of the four that has bounds, in a random order.
    ColorJitter {
        brightness: Option<Bounds>,
        contrast: Option<Bounds>,
        saturation: Option<Bounds>,
        hue: Option<Bounds>,
    },
    GaussianBlur {
        kernel: Size,
        sigma: Bounds,
    },
    Sharpness {
        factor: f64,
    },
    Solarize {
        threshold: f64,
    },
    Posterize {
        bits: u8,
    },
    Equalize {},
    Autocontrast {},
    Invert {},
    /// Steps that a policy chooses.
    Augment {
        policy: Augment,
        sampling: Sampling,
    },
    /// Sets a random rectangle of the tensor to each channel's value, or without `values` to normal noise.
    Erase {
        scale: Bounds,
        ratio: Bounds,
        values: Option<[f32; 3]>,
    },
    /// All of `steps` in turn.
    Compose {
        steps: Vec<Step>,
    },
    /// All of `steps` with this probability, and otherwise none.
    Apply {
        probability: f64,
        steps: Vec<Step>,
    },
    /// One of `steps`, each as likely as its weight.
    Choice {
        weights: Vec<f64>,
        steps: Vec<Step>,
    },
    /// All of `steps` in a random order.
    Order {
        steps: Vec<Step>,
    },
    /// A step of another library, which holds its images in several ways.
    Foreign {
        library: Library,
        /// Whether the library keeps the channels last in memory when it resizes a crop of bytes. That
        /// depends on torch's release.
        interleaves_resized_crops: bool,
        step: Box<Step>,
    },
    /// A step whose kernel here is right only for a Pillow image.
    OnPillow {
        step: Box<Step>,
    },
    Convert(Conversion),
}

/// A step of another library that changes how an image is held, or the scale of its values.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Conversion {
    /// From a Pillow image to a tensor, whose values `divides` by 255. `passes_tensors` lets a tensor through.
    FromPillow {
        divides: bool,
        passes_tensors: bool,
    },
    /// To torchvision's class of tensors that are images.
    ToImage {},
    /// To a plain tensor.
    ToPureTensor {},
    /// From a Pillow image to a NumPy array, with the channels first.
    ToArray {},
    /// To a tensor of bytes, which it must be already.
    ToBytes {},
    /// To a tensor of `f32`, with values up to 1 if it `scales`.
    ToFloats {
        scales: bool,
    },
    /// To three channels.
    ToRgb {},
    /// Changes nothing, and fails for a grey image.
    InColour {},
    Normalize {
        mean: [f32; 3],
        std: [f32; 3],
    },
}

impl Step {
    /// The steps that this one holds.
    pub(super) fn inner(&self) -> &[Step] {
        match self {
            Self::Compose { steps }
            | Self::Apply { steps, .. }
            | Self::Choice { steps, .. }
            | Self::Order { steps } => steps,
            Self::Foreign { step, .. } | Self::OnPillow { step } => std::slice::from_ref(step),
            _ => &[],
        }
    }

    /// Whether `test` holds for this step or for one inside it.
    pub(super) fn any(&self, test: &impl Fn(&Step) -> bool) -> bool {
        test(self) || self.inner().iter().any(|step| step.any(test))
    }

    /// Whether the step draws a random number.
    pub fn is_random(&self) -> bool {
        self.any(&|step| match step {
            Self::RandomResizedCrop { .. }
            | Self::RandomCrop { .. }
            | Self::HorizontalFlip { .. }
            | Self::VerticalFlip { .. }
            | Self::Rotation { .. }
            | Self::Affine { .. }
            | Self::Perspective { .. }
            | Self::ColorJitter { .. }
            | Self::GaussianBlur { .. }
            | Self::Augment { .. }
            | Self::Erase { .. }
            | Self::Apply { .. }
            | Self::Choice { .. }
            | Self::Order { .. } => true,
            Self::Scale { .. }
            | Self::Resize { .. }
            | Self::CenterCrop { .. }
            | Self::Pad { .. }
            | Self::Grayscale { .. }
            | Self::Desaturate {}
            | Self::Sharpness { .. }
            | Self::Solarize { .. }
            | Self::Posterize { .. }
            | Self::Equalize {}
            | Self::Autocontrast {}
            | Self::Invert {}
            | Self::Compose { .. }
            | Self::Foreign { .. }
            | Self::OnPillow { .. }
            | Self::Convert(_) => false,
        })
    }

    /// Whether the step may crop, flip, scale or warp.
    pub fn moves_pixels(&self) -> bool {
        self.any(&|step| match step {
            Self::Scale { .. }
            | Self::Resize { .. }
            | Self::CenterCrop { .. }
            | Self::RandomResizedCrop { .. }
            | Self::RandomCrop { .. }
            | Self::Pad { .. }
            | Self::HorizontalFlip { .. }
            | Self::VerticalFlip { .. }
            | Self::Rotation { .. }
            | Self::Affine { .. }
            | Self::Perspective { .. }
            | Self::Augment { .. } => true,
            Self::Grayscale { .. }
            | Self::Desaturate {}
            | Self::ColorJitter { .. }
            | Self::GaussianBlur { .. }
            | Self::Sharpness { .. }
            | Self::Solarize { .. }
            | Self::Posterize { .. }
            | Self::Equalize {}
            | Self::Autocontrast {}
            | Self::Invert {}
            | Self::Erase { .. }
            | Self::Compose { .. }
            | Self::Apply { .. }
            | Self::Choice { .. }
            | Self::Order { .. }
            | Self::Foreign { .. }
            | Self::OnPillow { .. }
            | Self::Convert(_) => false,
        })
    }

    /// The size of every result, if there is one. `before` is that of every input, if there is one.
    pub(super) fn fixed_size(&self, before: Option<Size>) -> Option<Size> {
        let in_turn = || self.inner().iter().fold(before, |size, step| step.fixed_size(size));
        match *self {
            Self::Resize { size, .. }
            | Self::CenterCrop { size }
            | Self::RandomResizedCrop { size, .. }
            | Self::RandomCrop { size, .. } => Some(size),
            Self::Scale { .. } | Self::Rotation { expands: true, .. } => None,
            Self::Pad { padding: [left, top, right, bottom], .. } => {
                before.map(|size| Size::new(top + size.height + bottom, left + size.width + right))
            }
            Self::Apply { .. } => in_turn().filter(|&size| Some(size) == before),
            Self::Choice { .. } => {
                let first = self.inner().first()?.fixed_size(before);
                first.filter(|_| self.inner().iter().all(|step| step.fixed_size(before) == first))
            }
            Self::Order { .. } => {
                before.filter(|_| self.inner().iter().all(|step| step.fixed_size(before) == before))
            }
            _ => in_turn(),
        }
    }
}
