//! Settles the random choices of steps, which turns them into [`Op`]s.
//!
//! A step of torchvision's draws the numbers that torchvision would have drawn, in the same order. Where its result
//! here could be another, it fails, and the caller leaves it to torchvision.

mod augment;
mod convert;
mod crop;
mod erase;
mod warp;

pub use augment::{Augment, Change};

use super::generator::Generator;
use super::kernels::scales_rows_first;
use super::output::Unit;
use super::plan::{Fidelity, Holder, ImagePlan};
use super::step::{Bounds, Library};
use super::{Backend, Border, Filter, Op, Size, Step};

/// Success, or the reason why a step cannot be done to an image.
type Drawn<T = ()> = Result<T, String>;

/// Adds steps to a plan.
pub(super) struct Drawing<'a> {
    plan: &'a mut ImagePlan,
    generator: &'a mut dyn Generator,
    fidelity: Fidelity,
    /// Whose step is being drawn.
    library: Library,
    /// What [`Step::Foreign`] says of that library.
    interleaves_resized_crops: bool,
}

impl<'a> Drawing<'a> {
    pub fn new(plan: &'a mut ImagePlan, generator: &'a mut dyn Generator, fidelity: Fidelity) -> Self {
        Self { plan, generator, fidelity, library: Library::Ringfeed, interleaves_resized_crops: false }
    }

    pub fn steps(&mut self, steps: &[Step]) -> Drawn {
        steps.iter().try_for_each(|step| self.step(step))
    }

    fn step(&mut self, step: &Step) -> Drawn {
        if self.plan.holder == Holder::Array {
            return Err("it gets a NumPy array".into());
        }
        let backend = self.backend();
        match *step {
            Step::Scale { side, limit, filter } => self.scale(side, limit, filter),
            Step::Resize { size, filter } => self.resize(size, filter),
            Step::CenterCrop { size } => self.center_crop(size),
            Step::RandomResizedCrop { size, scale, ratio, filter } => {
                self.random_part(scale, ratio)?;
                self.resize(size, filter)
            }
            Step::RandomCrop { size, padding, pads_if_needed, border } => {
                self.random_crop(size, padding, pads_if_needed, border)
            }
            Step::Pad { padding, border } => self.pad(padding, border),
            Step::HorizontalFlip { probability } => self.add_by_chance(probability, Op::FlipHorizontally),
            Step::VerticalFlip { probability } => self.add_by_chance(probability, Op::FlipVertically),
            Step::Rotation { degrees, expands, center, sampling } => {
                let angle = self.generator.between(degrees);
                self.rotate(angle, expands, center, sampling)
            }
            Step::Affine { degrees, translate, scale, ref shear, center, sampling } => {
                let affine = self.random_affine(degrees, translate, scale, shear);
                self.affine(&affine, center, sampling)
            }
            Step::Perspective { distortion, sampling } => self.perspective(distortion, sampling),
            // This library leaves a tensor of one channel as it is.
            Step::Grayscale { .. }
                if self.library == Library::TorchvisionV1
                    && backend == Backend::Tensor
                    && self.plan.output.channels == 1 =>
            {
                Ok(())
            }
            // ringfeed's own padding can have put a colour around a grey image.
            Step::Grayscale { channels } if self.library == Library::Ringfeed => {
                self.add(Op::Grey(backend))?;
                self.set_channels(channels)
            }
            Step::Grayscale { channels } => {
                self.add_for_colours(Op::Grey(backend))?;
                self.set_channels(channels)
            }
            Step::Desaturate {} => self.add_for_colours(Op::Grey(backend)),
            Step::ColorJitter { brightness, contrast, saturation, hue } => {
                self.jitter([brightness, contrast, saturation, hue])
            }
            Step::GaussianBlur { kernel, sigma } => {
                let (size, sigma) = (self.plan.size, self.generator.between(sigma) as f32);
                if kernel.height / 2 >= size.height || kernel.width / 2 >= size.width {
                    return Err(format!("an image of {size} is too small for a blur of {kernel}"));
                }
                self.add(Op::Blur { kernel, sigma })
            }
            Step::Sharpness { factor } => self.add(Op::Sharpness(factor, backend)),
            Step::Solarize { threshold } => self.add(Op::Solarize(threshold)),
            Step::Posterize { bits } => self.add(Op::Posterize(bits)),
            Step::Equalize {} => self.add(Op::Equalize),
            Step::Autocontrast {} => self.add(Op::Autocontrast(backend)),
            Step::Invert {} => self.add(Op::Invert),
            Step::Augment { ref policy, sampling } => self.augment(policy, sampling),
            Step::Erase { scale, ratio, values } => self.erase(scale, ratio, values),
            Step::Compose { ref steps } => self.steps(steps),
            Step::Apply { probability, ref steps } => {
                let happens = match self.library {
                    Library::TorchvisionV1 => self.generator.unit() <= self.generator.rounded(probability),
                    _ => self.generator.happens(probability),
                };
                if happens { self.steps(steps) } else { Ok(()) }
            }
            Step::Choice { ref weights, ref steps } => {
                let chosen = self.choose(weights);
                self.step(&steps[chosen])
            }
            Step::Order { ref steps } => {
                let mut order: Vec<_> = steps.iter().collect();
                self.generator.shuffle(&mut order);
                order.into_iter().try_for_each(|step| self.step(step))
            }
            // The first version gives back a plain tensor, unless it does nothing.
            Step::Foreign { library: Library::TorchvisionV1, .. }
                if self.plan.holder == Holder::ImageTensor =>
            {
                Err("it is of torchvision's first version, and gets a tensor of the second".into())
            }
            Step::Foreign { library, interleaves_resized_crops, ref step } => {
                self.interleaves_resized_crops = interleaves_resized_crops;
                let outer = std::mem::replace(&mut self.library, library);
                self.step(step)?;
                self.library = outer;
                Ok(())
            }
            Step::OnPillow { ref step } if self.plan.holder == Holder::Pillow => self.step(step),
            Step::OnPillow { .. } => Err("with these arguments, Rust has it only for Pillow images".into()),
            Step::Convert(conversion) => self.convert(conversion),
        }
    }

    fn backend(&self) -> Backend {
        if self.plan.holder == Holder::Pillow { Backend::Pillow } else { Backend::Tensor }
    }

    /// Adds `op` to the plan, if that gives what the step's library would.
    fn add(&mut self, op: Op) -> Drawn {
        if self.plan.output.scaling.is_some() && !self.commutes_with_scaling(&op) {
            return Err("it gets floats, and Rust has it only for bytes".into());
        }
        if self.fidelity == Fidelity::Exact && !self.is_exact(&op) {
            return Err("its pixels may differ by rounding".into());
        }
        self.plan.is_interleaved = self.is_interleaved_after(&op);
        self.plan.has_gaps = self.has_gaps_after(&op);
        self.plan.add(op)
    }

    /// Whether `op` may be done to the bytes, although they have been turned into floats before it.
    fn commutes_with_scaling(&self, op: &Op) -> bool {
        match *op {
            Op::Crop { corner, size, border: Border::Constant(fill) } => {
                let is_normalised = self.plan.output.scaling.is_some_and(|scaling| scaling.normal.is_some());
                self.plan.size.holds(corner, size) || (fill == [0; 3] && !is_normalised)
            }
            Op::Crop { .. } | Op::FlipHorizontally | Op::FlipVertically | Op::Transpose => true,
            // Rounding to whole levels would show in a mask, or in values that are not scaled.
            Op::Resize { filter, .. } => {
                let is_scaled = self.plan.output.scaling.is_some_and(|scaling| scaling.unit != Unit::Whole);
                filter == Filter::Bilinear && is_scaled && self.plan.output.channels == 3
            }
            _ => false,
        }
    }

    fn is_exact(&self, op: &Op) -> bool {
        match op {
            Op::Crop { .. } | Op::FlipHorizontally | Op::FlipVertically | Op::Transpose => true,
            Op::Resize { size, .. } => {
                let lost = |side: fn(Size) -> usize| side(self.plan.size) as isize - side(*size) as isize;
                let suits_any_pillow = !scales_rows_first(lost(|size| size.height), lost(|size| size.width));
                self.plan.holder == Holder::Pillow && suits_any_pillow
            }
            Op::Grey(_) => self.plan.holder == Holder::Pillow,
            _ => false,
        }
    }

    /// Whether torchvision's kernel for `op` would give a tensor with its channels last in memory.
    fn is_interleaved_after(&self, op: &Op) -> bool {
        let (plan, is_first) = (&self.plan, self.library == Library::TorchvisionV1);
        match *op {
            Op::Hue(_, backend) => is_first && backend == Backend::Tensor,
            Op::Crop { corner, size, .. } => plan.is_interleaved && plan.size.holds(corner, size),
            Op::Resize { .. } => {
                let is_bytes = plan.output.scaling.is_none();
                let keeps_order = !plan.has_gaps || (is_bytes && self.interleaves_resized_crops);
                plan.is_interleaved && !is_first && keeps_order
            }
            Op::Transpose | Op::Warp(..) | Op::Grey(_) | Op::Equalize | Op::Blur { .. } => false,
            _ => plan.is_interleaved,
        }
    }

    /// Whether `op` would give a view of a wider tensor. Only a crop makes no copy.
    fn has_gaps_after(&self, op: &Op) -> bool {
        let Op::Crop { corner, size, .. } = *op else { return false };
        let is_view = self.backend() == Backend::Tensor && self.plan.size.holds(corner, size);
        is_view && (self.plan.has_gaps || size.width < self.plan.size.width)
    }

    fn add_by_chance(&mut self, probability: f64, op: Op) -> Drawn {
        if self.generator.happens(probability) { self.add(op) } else { Ok(()) }
    }

    /// Adds an `op` that does nothing to a grey image.
    fn add_for_colours(&mut self, op: Op) -> Drawn {
        if self.plan.output.channels == 1 { Ok(()) } else { self.add(op) }
    }

    /// Changes brightness, contrast, saturation and hue, whose bounds come in that order.
    fn jitter(&mut self, bounds: [Option<Bounds>; 4]) -> Drawn {
        let (mut order, backend) = ([0, 1, 2, 3], self.backend());
        self.generator.shuffle(&mut order);
        let factors = bounds.map(|bounds| bounds.map(|bounds| self.generator.between(bounds)));
        for place in order {
            match (place, factors[place]) {
                (_, None) => {}
                (0, Some(factor)) => self.add(Op::Brightness(factor, backend))?,
                (1, Some(factor)) => self.add(Op::Contrast(factor, backend))?,
                (2, Some(factor)) => self.add_for_colours(Op::Saturation(factor, backend))?,
                (_, Some(turn)) => self.add_for_colours(Op::Hue(turn, backend))?,
            }
        }
        Ok(())
    }

    /// Draws the place of one of `weights`.
    fn choose(&mut self, weights: &[f64]) -> usize {
        let (mut rest, mut chosen) = (self.generator.between([0.0, weights.iter().sum()]), 0);
        for (place, &weight) in weights.iter().enumerate() {
            if weight > 0.0 && rest >= 0.0 {
                chosen = place;
            }
            rest -= weight;
        }
        chosen
    }
}
