//! What TensorBoard shows besides numbers: text, images and histograms.

use serde::{Deserialize, Serialize};

use crate::error::{Attempt, Result};

const BUCKETS: usize = 64;

/// One thing to show at one step.
#[derive(Serialize, Deserialize)]
pub struct MediaRecord {
    /// The step, which is its place on TensorBoard's slider.
    pub step: u64,
    /// Seconds since 1970.
    pub time: f64,
    /// TensorBoard's tag.
    pub name: String,
    /// The text, the image or the histogram.
    pub content: MediaContent,
}

/// What a [`MediaRecord`] shows.
#[derive(Serialize, Deserialize)]
pub enum MediaContent {
    /// A text, which goes to the text log too.
    Text(String),
    /// An image. The logger compresses it, so the sender does not wait for that.
    Image(Picture),
    /// A histogram. The sender counts it, so that values of any number make a small record.
    Histogram(Histogram),
}

/// An image with 8 bits a channel.
#[derive(Serialize, Deserialize)]
pub struct Picture {
    /// Height, width, and 1, 3 or 4 channels.
    pub shape: [u32; 3],
    /// The pixels, row by row.
    #[serde(with = "serde_bytes")]
    pub pixels: Vec<u8>,
}

impl Picture {
    pub(super) fn to_png(&self) -> Result<Vec<u8>> {
        let ([height, width, channels], mut file) = (self.shape, Vec::new());
        let mut encoder = png::Encoder::new(&mut file, width, height);
        encoder.set_compression(png::Compression::Fast);
        encoder.set_color(match channels {
            1 => png::ColorType::Grayscale,
            3 => png::ColorType::Rgb,
            _ => png::ColorType::Rgba,
        });
        let written = encoder.write_header().and_then(|mut writer| writer.write_image_data(&self.pixels));
        written.cannot("encode an image")?;
        Ok(file)
    }
}

/// TensorBoard's `HistogramProto`.
#[derive(prost::Message, Serialize, Deserialize)]
pub struct Histogram {
    #[prost(double, tag = "1")]
    min: f64,
    #[prost(double, tag = "2")]
    max: f64,
    #[prost(double, tag = "3")]
    num: f64,
    #[prost(double, tag = "4")]
    sum: f64,
    #[prost(double, tag = "5")]
    sum_squares: f64,
    /// The upper edges.
    #[prost(double, repeated, tag = "6")]
    bucket_limit: Vec<f64>,
    #[prost(double, repeated, tag = "7")]
    bucket: Vec<f64>,
}

impl Histogram {
    /// Counts the finite values into equal buckets. A diverging model must not also crash its log.
    pub fn of<T: Copy + Into<f64>>(values: &[T]) -> Self {
        let finite = || values.iter().map(|&value| value.into()).filter(|value: &f64| value.is_finite());
        let widen = |(low, high), value| {
            (if value < low { value } else { low }, if value > high { value } else { high })
        };
        let (min, max) = finite().fold((f64::INFINITY, f64::NEG_INFINITY), widen);
        if min > max {
            return Self::default();
        }
        let width = max / BUCKETS as f64 - min / BUCKETS as f64;
        let (mut counts, mut sum, mut sum_squares) = ([0u64; BUCKETS], 0.0, 0.0);
        for value in finite() {
            counts[(((value - min) / width) as usize).min(BUCKETS - 1)] += 1;
            sum += value;
            sum_squares += value * value;
        }
        Self {
            min,
            max,
            num: counts.iter().sum::<u64>() as f64,
            sum,
            sum_squares,
            bucket_limit: (0..BUCKETS).rev().map(|above| max - width * above as f64).collect(),
            bucket: counts.map(|count| count as f64).to_vec(),
        }
    }
}
