//! The step that overwrites a random rectangle.

use super::crop::TRIES;
use super::{Drawing, Drawn};
use crate::transforms::Size;
use crate::transforms::output::Patch;
use crate::transforms::plan::{Fidelity, Holder};
use crate::transforms::step::{Bounds, Library};

impl Drawing<'_> {
    pub(super) fn erase(&mut self, scale: Bounds, ratio: Bounds, values: Option<[f32; 3]>) -> Drawn {
        if self.library != Library::Ringfeed {
            self.check_erasing(values)?;
        }
        let (image, channels) = (self.plan.size, self.plan.output.channels);
        for _ in 0..TRIES {
            let (height, width) = self.random_sides(scale, ratio)?;
            if height < image.height && width < image.width {
                let size = Size::new(height, width);
                let values = match values {
                    Some(values) => values[..channels].into(),
                    None => self.generator.noise(channels * height * width),
                };
                let corner = self.random_corner(size);
                if height * width > 0 {
                    self.plan.output.patches.push(Patch { corner, size, values });
                }
                break;
            }
        }
        Ok(())
    }

    /// Fails unless torchvision would write these very values.
    fn check_erasing(&self, values: Option<[f32; 3]>) -> Drawn {
        let output = &self.plan.output;
        let are_bytes =
            values.is_some_and(|values| values.iter().all(|&value| f32::from(value as u8) == value));
        if self.plan.holder == Holder::Pillow {
            return Err("it gets a Pillow image".into());
        }
        if output.scaling.is_none() && !are_bytes {
            return Err("it writes floats into bytes".into());
        }
        if values.is_none() && self.fidelity == Fidelity::Exact {
            return Err("its noise may differ by rounding".into());
        }
        Ok(())
    }
}
