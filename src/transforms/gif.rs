//! The first frame of a GIF.

use std::num::NonZeroU64;

use gif::{DecodeOptions, DecodingError, Frame, MemoryLimit};

use super::colour::{self, Palette};
use super::decoder::{Channel, DecodeError, Decoder, pixels};
use super::raster::{Raster, Region, Size};
use crate::tensor::DType;

pub(super) struct Gif<'a> {
    decoder: gif::Decoder<&'a [u8]>,
    frame: Frame<'static>,
    /// The colours, or `None` if each index is its own grey.
    palette: Option<Palette>,
}

impl From<DecodingError> for DecodeError {
    fn from(error: DecodingError) -> Self {
        match error {
            DecodingError::Io(cause) => cause.into(),
            DecodingError::UnexpectedEof => Self::cut_short(),
            _ => Self::damaged(error),
        }
    }
}

impl<'a> Gif<'a> {
    pub fn open(bytes: &'a [u8]) -> Result<Self, DecodeError> {
        let mut options = DecodeOptions::new();
        options.allow_unknown_blocks(true);
        options.set_memory_limit(MemoryLimit::Bytes(
            const { NonZeroU64::new(Size::MAX_PIXELS as u64).unwrap() },
        ));
        let mut decoder = options.read_info(bytes)?;
        let frame = decoder.next_frame_info().map(Option::<&Frame>::cloned);
        // The decoder refuses such a frame once it has read the frame's header.
        let lacks_palette = |frame: &Frame| frame.width > 0 && frame.palette.is_none();
        if decoder.global_palette().is_none() && decoder.current_frame_info().is_some_and(lacks_palette) {
            return Err(DecodeError::unsupported("a frame with no palette"));
        }
        let frame = frame?.ok_or_else(|| DecodeError::damaged("it has no frame"))?;
        let colours = decoder.palette()?.as_chunks::<3>().0;
        let is_grey = colours.iter().enumerate().all(|(index, colour)| *colour == [index as u8; 3]);
        let palette = (!is_grey).then(|| colour::palette(colours.iter().copied()));
        Ok(Self { decoder, frame, palette })
    }
}

impl Decoder for Gif<'_> {
    /// The size of the image, which grows to hold a frame that juts out of it.
    fn size(&self) -> Size {
        let Frame { top, left, height, width, .. } = self.frame;
        Size::new(
            (usize::from(top) + usize::from(height)).max(self.decoder.height().into()),
            (usize::from(left) + usize::from(width)).max(self.decoder.width().into()),
        )
    }

    fn channel(&self) -> Option<Channel> {
        Some(if self.palette.is_some() { Channel::Indices } else { Channel::Grey(DType::U8) })
    }

    fn colours(self: Box<Self>, _: &Region) -> Result<Raster, DecodeError> {
        Ok(match self.palette {
            Some(palette) => colour::from_indices(self.values()?, &palette),
            None => colour::from_grey(self.values()?, Channel::Grey(DType::U8)),
        })
    }

    fn values(mut self: Box<Self>) -> Result<Raster, DecodeError> {
        let size = self.size();
        let [top, left, height, width] =
            [self.frame.top, self.frame.left, self.frame.height, self.frame.width].map(usize::from);
        if height * width == 0 {
            return Err(DecodeError::damaged("its first frame has no pixels"));
        }
        let mut indices = vec![0; height * width];
        self.decoder.read_into_buffer(&mut indices)?;
        let mut raster = Raster::new(size);
        pixels(&mut raster).fill([self.frame.transparent.unwrap_or(0), 0, 0, 0]);
        for (row, indices) in pixels(&mut raster).chunks_mut(size.width).skip(top).zip(indices.chunks(width))
        {
            for (pixel, &index) in row[left..].iter_mut().zip(indices) {
                pixel[0] = index;
            }
        }
        Ok(raster)
    }
}
