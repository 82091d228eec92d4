//! The steps that change how an image is held, or the scale of its values.

use super::{Drawing, Drawn};
use crate::transforms::output::{Scaling, Unit};
use crate::transforms::plan::Holder;
use crate::transforms::step::{Conversion, Library};

impl Drawing<'_> {
    pub(super) fn convert(&mut self, conversion: Conversion) -> Drawn {
        let (holder, scaling) = (self.plan.holder, self.plan.output.scaling);
        let (is_pillow, is_first) = (holder == Holder::Pillow, self.library == Library::TorchvisionV1);
        match conversion {
            Conversion::FromPillow { divides, .. } if is_pillow => {
                (self.plan.holder, self.plan.is_interleaved) = (Holder::Tensor, !divides);
                if divides {
                    self.plan.output.rescale(Scaling { unit: Unit::Divided, normal: None });
                }
            }
            Conversion::FromPillow { passes_tensors: true, .. } => {}
            Conversion::ToArray {} if is_pillow => self.plan.holder = Holder::Array,
            Conversion::FromPillow { .. } | Conversion::ToArray {} => return Err("it gets a tensor".into()),
            Conversion::ToImage {} => {
                self.plan.holder = Holder::ImageTensor;
                self.plan.is_interleaved |= is_pillow;
            }
            Conversion::InColour {} if self.plan.output.channels == 3 => {}
            Conversion::InColour {} => return Err("it has three values for a grey image".into()),
            Conversion::ToPureTensor {} if is_pillow => {}
            Conversion::ToPureTensor {} => self.plan.holder = Holder::Tensor,
            Conversion::ToRgb {} => self.set_channels(3)?,
            _ if is_pillow => return Err("it gets a Pillow image".into()),
            Conversion::ToBytes {} if scaling.is_none() => {}
            Conversion::ToBytes {} => return Err("it gets floats".into()),
            Conversion::ToFloats { .. } if scaling.is_some() => {}
            Conversion::ToFloats { scales } => {
                let unit = match (scales, is_first) {
                    (false, _) => Unit::Whole,
                    (true, true) => Unit::Divided,
                    (true, false) => Unit::Multiplied,
                };
                self.plan.output.rescale(Scaling { unit, normal: None });
                self.plan.has_gaps = false;
            }
            Conversion::Normalize { mean, std } => {
                let Some(Scaling { unit, normal: None }) = scaling else {
                    return Err("it gets bytes, or values that are normalised already".into());
                };
                self.plan.output.rescale(Scaling { unit, normal: Some([mean, std]) });
                self.plan.has_gaps = false;
            }
        }
        Ok(())
    }

    /// Sets the number of channels of an image that is grey, or that keeps them.
    pub(super) fn set_channels(&mut self, channels: usize) -> Drawn {
        let output = &mut self.plan.output;
        if channels != output.channels && !output.patches.is_empty() {
            return Err("erasing must come after every step that changes pixels".into());
        }
        self.plan.is_interleaved &= channels == output.channels;
        output.channels = channels;
        Ok(())
    }
}
