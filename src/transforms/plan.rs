//! What is done to one image, settled before any pixel is decoded.

use super::draw::Drawing;
use super::follow::needs_masks_to_fit;
use super::generator::{Generator, SeededGenerator};
use super::kernels::{needed_region, render};
use super::transform::channels_after;
use super::{Op, Output, Raster, Region, Size, Step, Transform};

/// How another library would hold an image.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Holder {
    /// A Pillow image.
    Pillow,
    /// A plain tensor.
    Tensor,
    /// Torchvision's class of tensors that are images.
    ImageTensor,
    /// A NumPy array, with the channels first.
    Array,
}

/// How closely a plan must follow the library whose steps it has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fidelity {
    /// Every bit is the same.
    Exact,
    /// Pixels may differ by rounding.
    Close,
}

/// What is done to one image: a transform with its random choices settled.
#[derive(Clone)]
pub struct ImagePlan {
    pub(super) ops: Vec<Op>,
    /// The size of the image.
    pub input: Size,
    /// The size of the result.
    pub size: Size,
    /// How the result is held.
    pub holder: Holder,
    /// Whether the library's tensor would have its channels last in memory. Torch's draws of noise depend on that.
    pub is_interleaved: bool,
    /// Whether that tensor would be a view of a wider one, with gaps between its rows.
    pub(super) has_gaps: bool,
    /// How the result is written as a tensor.
    pub output: Output,
    /// Whether a mask of another size is scaled to the image's, also if chance has left out the steps that need it.
    pub(super) scales_masks: bool,
}

impl ImagePlan {
    /// A plan that leaves an image of 1 or 3 `channels` as it is.
    pub fn unchanged(input: Size, channels: usize, holder: Holder) -> Self {
        Self {
            ops: Vec::new(),
            input,
            size: input,
            holder,
            is_interleaved: false,
            has_gaps: false,
            output: Output::bytes(channels),
            scales_masks: false,
        }
    }

    /// What `transform` does to an image of this size under `seed`. Fails if the transform or the size is invalid.
    pub fn new(transform: &Transform, height: usize, width: usize, seed: u64) -> Result<Self, String> {
        transform.check()?;
        Self::of_steps(&transform.steps, Size::new(height, width).checked()?, seed)
    }

    /// What `steps`, which have been checked, do to an image of `input` pixels under `seed`.
    pub(crate) fn of_steps(steps: &[Step], input: Size, seed: u64) -> Result<Self, String> {
        Self::of_later_steps(&[], steps, input, seed)
    }

    /// What `steps` do under `seed` to the result of the `earlier` ones, which has `input` pixels.
    pub(crate) fn of_later_steps(
        earlier: &[Step],
        steps: &[Step],
        input: Size,
        seed: u64,
    ) -> Result<Self, String> {
        let mut plan = Self::unchanged(input, channels_after(earlier, 3), Holder::Pillow);
        plan.scales_masks = steps.iter().any(needs_masks_to_fit);
        plan.add_steps(steps, &mut SeededGenerator::new(seed), Fidelity::Close)?;
        Ok(plan)
    }

    /// Settles `steps`, which have been checked. Fails with the reason if one cannot be done to this image, and then
    /// the plan and the generator are of no further use.
    pub fn add_steps(
        &mut self,
        steps: &[Step],
        generator: &mut dyn Generator,
        fidelity: Fidelity,
    ) -> Result<(), String> {
        Drawing::new(self, generator, fidelity).steps(steps)
    }

    /// Adds `op`. Fails if its result would be too large or empty, or if the image has been erased in part.
    pub fn add(&mut self, op: Op) -> Result<(), String> {
        if !self.output.patches.is_empty() {
            return Err("erasing must come after every step that changes pixels".into());
        }
        self.size = op.size_after(self.size).checked()?;
        self.ops.push(op);
        Ok(())
    }

    /// Whether the result has the input's pixels.
    pub fn keeps_pixels(&self) -> bool {
        self.ops.is_empty()
    }

    /// The part of the input that the first op crops to, or else all of it.
    pub fn leading_crop(&self) -> Region {
        match self.ops.first() {
            Some(&Op::Crop { corner: corner @ (top, left), size, .. }) if self.input.holds(corner, size) => {
                let (top, left) = (top as usize, left as usize);
                Region { rows: top..top + size.height, columns: left..left + size.width }
            }
            _ => Region::whole(self.input),
        }
    }

    /// The plan with the same result for an input that is only the `leading_crop`.
    pub fn after_leading_crop(&self) -> Self {
        let (Region { rows, columns }, mut plan) = (self.leading_crop(), self.clone());
        plan.input = Size::new(rows.len(), columns.len());
        if plan.input != self.input {
            plan.ops.remove(0);
        }
        plan
    }

    /// The part of the input that the result depends on.
    pub fn region(&self) -> Region {
        needed_region(self.input, &self.ops)
    }

    /// The result for an RGB image.
    pub fn apply(&self, raster: Raster) -> Raster {
        render(raster, &self.ops)
    }

    /// The result for an RGB image that is needed again.
    pub fn apply_to_shared(&self, raster: &Raster) -> Raster {
        super::kernels::render_from(raster, &self.ops)
    }

    /// The plan that goes on from this one's result, with nothing left to do to the pixels.
    pub fn after_ops(&self) -> Self {
        Self { ops: Vec::new(), input: self.size, ..self.clone() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_seed_draws_what_stored_runs_drew() {
        let steps = Transform::new().random_resized_crop(8, 8).random_horizontal_flip(0.5).steps;
        let drawn = [0, 1, 2].map(|seed| ImagePlan::of_steps(&steps, Size::new(375, 500), seed).unwrap());
        assert_eq!(
            drawn.map(|plan| (plan.region().rows, plan.ops.len())),
            [(46..291, 3), (31..322, 3), (107..364, 2)]
        );
    }
}
