//! How a TIFF stores its samples, and what they mean.

use super::{is_planar, missing};
use crate::tensor::DType;
use crate::transforms::colour::{self, Palette};
use crate::transforms::decoder::{Channel, DecodeError, packed_sample};
use crate::transforms::ifd::{Directory, unsigned};
use crate::transforms::raster::Pixel;

const BITS_PER_SAMPLE: u16 = 258;
const PHOTOMETRIC_INTERPRETATION: u16 = 262;
const SAMPLES_PER_PIXEL: u16 = 277;
const PREDICTOR: u16 = 317;
const COLOUR_MAP: u16 = 320;
const EXTRA_SAMPLES: u16 = 338;
const SAMPLE_FORMAT: u16 = 339;
const LUMA_WEIGHTS: u16 = 529;
const SUBSAMPLING: u16 = 530;
const BLACK_AND_WHITE: u16 = 532;

/// The most channels in an image: CMYK and two more, as in Pillow.
const MOST_CHANNELS: usize = 6;

#[derive(Clone, Copy, PartialEq, Eq)]
enum SampleFormat {
    Unsigned,
    Signed,
    Float,
}

/// What was done to a row to help its compression.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Predictor {
    None,
    /// Each sample is the difference from the one to its left.
    Samples,
    /// The samples' bytes are grouped by significance, and each is the difference from the one before.
    Bytes,
}

impl Predictor {
    pub fn of(tags: &Directory) -> Result<Self, DecodeError> {
        match (tags.whole(PREDICTOR), tags.whole(BITS_PER_SAMPLE)) {
            (None | Some(1), _) => Ok(Self::None),
            (Some(2), _) => Ok(Self::Samples),
            (Some(3), Some(32)) => Ok(Self::Bytes),
            (Some(other), _) => Err(DecodeError::unsupported(format_args!("predictor {other}"))),
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct SampleStorage {
    pub channels: usize,
    pub bits: usize,
    number: SampleFormat,
    is_big_endian: bool,
}

impl SampleStorage {
    pub fn of(tags: &Directory) -> Result<Self, DecodeError> {
        let channels = tags.whole(SAMPLES_PER_PIXEL).unwrap_or(1);
        if !(1..=MOST_CHANNELS).contains(&channels) {
            return Err(DecodeError::unsupported(format_args!("{channels} channels")));
        }
        for field in [BITS_PER_SAMPLE, SAMPLE_FORMAT].into_iter().filter_map(|tag| tags.field(tag)) {
            if (1..channels)
                .filter_map(|place| field.number(place))
                .any(|other| Some(other) != field.number(0))
            {
                return Err(DecodeError::unsupported("channels of different types"));
            }
        }
        let number = match tags.whole(SAMPLE_FORMAT) {
            None | Some(1 | 4) => SampleFormat::Unsigned,
            Some(2) => SampleFormat::Signed,
            Some(3) => SampleFormat::Float,
            Some(_) => return Err(DecodeError::unsupported("complex numbers")),
        };
        let bits = tags.whole(BITS_PER_SAMPLE).unwrap_or(1);
        Ok(Self { channels, bits, number, is_big_endian: tags.is_big_endian })
    }

    pub fn is_unsigned_32(self) -> bool {
        (self.number, self.bits) == (SampleFormat::Unsigned, 32)
    }

    /// The highest value of an unsigned sample.
    fn most(self) -> u32 {
        u32::MAX >> (32 - self.bits)
    }

    fn unsupported(self, what: &str) -> DecodeError {
        let number = ["", " signed", " floating-point"][self.number as usize];
        DecodeError::unsupported(format_args!("{}-bit{number} {what}", self.bits))
    }

    /// Fills `samples` from the start of a row that has `channels` samples a pixel.
    pub fn read_row(self, row: &mut [u8], channels: usize, predictor: Predictor, samples: &mut [u32]) {
        let bytes = self.bits / 8;
        if predictor == Predictor::Bytes {
            for place in channels..row.len() {
                row[place] = row[place].wrapping_add(row[place - channels]);
            }
        }
        for (place, sample) in samples.iter_mut().enumerate() {
            *sample = match bytes {
                0 => packed_sample(row, place, self.bits).into(),
                1 => row[place].into(),
                _ if predictor == Predictor::Bytes => {
                    u32::from_be_bytes([0, 1, 2, 3].map(|group| row[group * row.len() / 4 + place]))
                }
                _ => unsigned(&row[place * bytes..][..bytes], self.is_big_endian) as u32,
            };
        }
        if predictor == Predictor::Samples {
            for place in channels..samples.len() {
                samples[place] = samples[place].wrapping_add(samples[place - channels]) & self.most();
            }
        }
    }
}

pub(super) enum ColourModel {
    Grey {
        channel: Channel,
        is_negative: bool,
    },
    Indices(Box<Palette>),
    Rgb {
        is_times_alpha: bool,
    },
    Cmyk,
    /// Luma and two differences. `range` has the lowest and the highest luma, and the centre and the highest of
    /// each difference.
    YCbCr {
        weights: [f32; 3],
        range: [f32; 6],
    },
    Lab,
}

/// The values of a tag, or `defaults` where it has none.
fn numbers<const N: usize>(tags: &Directory, tag: u16, defaults: [f32; N]) -> [f32; N] {
    let field = tags.field(tag);
    std::array::from_fn(|place| {
        field.and_then(|field| field.number(place)).map_or(defaults[place], |n| n as f32)
    })
}

impl ColourModel {
    pub fn of(tags: &Directory, storage: SampleStorage, is_jpeg: bool) -> Result<Self, DecodeError> {
        let (model, extra) = (tags.whole(PHOTOMETRIC_INTERPRETATION).unwrap_or(0), tags.whole(EXTRA_SAMPLES));
        // Further bands of a grey image are data, which may not be dropped as alpha is.
        let has_one = storage.channels == 1 || (storage.channels == 2 && extra.is_some());
        let is_subsampled = numbers(tags, SUBSAMPLING, [2.0; 2]) != [1.0; 2];
        let colour_model = match (model, storage.channels) {
            (0 | 1 | 6, _) if has_one => return Self::grey(storage, model == 0),
            (3, _) if has_one => return Self::indices(tags, storage),
            (2, 3..) => Self::Rgb { is_times_alpha: storage.channels > 3 && extra == Some(1) },
            (5, 4..) => Self::Cmyk,
            (6, 3) if is_subsampled && (!is_jpeg || is_planar(tags)) => {
                return Err(DecodeError::unsupported("subsampled YCbCr"));
            }
            (6, 3) => {
                let (weights, range) = ([0.299, 0.587, 0.114], [0.0, 255.0, 128.0, 255.0, 128.0, 255.0]);
                if is_jpeg {
                    Self::YCbCr { weights, range }
                } else {
                    let weights = numbers(tags, LUMA_WEIGHTS, weights);
                    Self::YCbCr { weights, range: numbers(tags, BLACK_AND_WHITE, range) }
                }
            }
            (8, 3) => Self::Lab,
            (0 | 1, bands) => {
                return Err(DecodeError::unsupported(format_args!("{bands} bands that are not colours")));
            }
            (_, channels) => {
                return Err(DecodeError::unsupported(format_args!(
                    "photometric interpretation {model} with {channels} channels"
                )));
            }
        };
        match (storage.number, storage.bits) {
            (SampleFormat::Unsigned, 8 | 16) => Ok(colour_model),
            _ => Err(storage.unsupported("colours")),
        }
    }

    fn grey(storage: SampleStorage, is_zero_white: bool) -> Result<Self, DecodeError> {
        let channel = match (storage.number, storage.bits) {
            (SampleFormat::Unsigned, 1) => Channel::Bits,
            (SampleFormat::Unsigned, 2 | 4 | 8) | (SampleFormat::Signed, 8) => Channel::Grey(DType::U8),
            (SampleFormat::Unsigned, 16) => Channel::Grey(DType::U16),
            (SampleFormat::Signed, 16) => Channel::Grey(DType::I16),
            (SampleFormat::Unsigned | SampleFormat::Signed, 32) => Channel::Grey(DType::I32),
            (SampleFormat::Float, 32) => Channel::Grey(DType::F32),
            _ => return Err(storage.unsupported("grey")),
        };
        // Pillow leaves deeper values as they are stored.
        Ok(Self::Grey { channel, is_negative: is_zero_white && storage.bits <= 8 })
    }

    /// Reads a palette, whose map has all reds, then all greens, then all blues, in 16 bits each.
    fn indices(tags: &Directory, storage: SampleStorage) -> Result<Self, DecodeError> {
        if storage.number != SampleFormat::Unsigned || !matches!(storage.bits, 1 | 2 | 4 | 8) {
            return Err(storage.unsupported("palette indices"));
        }
        let map = tags.field(COLOUR_MAP).ok_or_else(|| missing("palette"))?;
        let count = map.count() / 3;
        let level = |place| (map.number(place).unwrap_or(0.0) / 256.0) as u8;
        let colours = (0..count).map(|index| [0, 1, 2].map(|channel| level(channel * count + index)));
        Ok(Self::Indices(Box::new(colour::palette(colours))))
    }

    /// What the first channel holds, if it is the only one apart from alpha.
    pub fn channel(&self) -> Option<Channel> {
        match self {
            Self::Grey { channel, .. } => Some(*channel),
            Self::Indices(_) => Some(Channel::Indices),
            _ => None,
        }
    }

    /// A value if there is a `channel`, and otherwise a colour. `sample` gives that of each channel.
    pub fn pixel(&self, storage: SampleStorage, sample: impl Fn(usize) -> u32) -> Pixel {
        let byte = |channel| (sample(channel) >> (storage.bits - 8)) as u8;
        match *self {
            Self::Grey { channel, is_negative } => {
                let value = if is_negative { storage.most() - sample(0) } else { sample(0) };
                let is_stretched = storage.bits < 8 && channel != Channel::Bits;
                (if is_stretched { value * 255 / storage.most() } else { value }).to_le_bytes()
            }
            Self::Indices(_) => sample(0).to_le_bytes(),
            Self::Rgb { is_times_alpha: false } => [byte(0), byte(1), byte(2), 0],
            Self::Rgb { is_times_alpha: true } => [0, 1, 2, 3].map(|channel| {
                (u32::from(byte(channel)) * 255).checked_div(byte(3).into()).unwrap_or(0).min(255) as u8
            }),
            Self::Cmyk => colour::from_cmyk([0, 1, 2, 3].map(byte)),
            Self::YCbCr { weights, range } => {
                let values = [(0, 255.0), (1, 127.0), (2, 127.0)].map(|(channel, full)| {
                    let (zero, top) = (range[2 * channel], range[2 * channel + 1]);
                    (f32::from(byte(channel)) - zero) * full / (top - zero)
                });
                colour::from_ycbcr(values, weights)
            }
            Self::Lab => colour::from_lab([0, 1, 2].map(byte)),
        }
    }
}
