//! TensorBoard's event files: `Event` protocol buffers in TFRecord frames.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::Path;

use prost::Message;

use super::media::{Histogram, MediaContent, MediaRecord};
use super::metrics::Metrics;
use crate::error::Result;

/// TensorBoard reads any file with "tfevents" in its name.
pub const EVENTS_FILE: &str = "events.out.tfevents.ringfeed";

// The fields of TensorBoard's event.proto and summary.proto that are used.

#[derive(Message)]
struct Event {
    #[prost(double, tag = "1")]
    wall_time: f64,
    #[prost(int64, tag = "2")]
    step: i64,
    #[prost(string, optional, tag = "3")]
    file_version: Option<String>,
    #[prost(message, optional, tag = "5")]
    summary: Option<Summary>,
}

#[derive(Message)]
struct Summary {
    #[prost(message, repeated, tag = "1")]
    value: Vec<Value>,
}

#[derive(Message)]
struct Value {
    #[prost(string, tag = "1")]
    tag: String,
    #[prost(float, optional, tag = "2")]
    simple_value: Option<f32>,
    #[prost(message, optional, tag = "4")]
    image: Option<Image>,
    #[prost(message, optional, tag = "5")]
    histo: Option<Histogram>,
    #[prost(message, optional, tag = "8")]
    tensor: Option<Tensor>,
    #[prost(message, optional, tag = "9")]
    metadata: Option<Metadata>,
}

#[derive(Message)]
struct Image {
    #[prost(uint32, tag = "1")]
    height: u32,
    #[prost(uint32, tag = "2")]
    width: u32,
    #[prost(uint32, tag = "3")]
    colorspace: u32,
    #[prost(bytes, tag = "4")]
    encoded_image_string: Vec<u8>,
}

const STRING_DTYPE: i32 = 7;

#[derive(Message)]
struct Tensor {
    #[prost(int32, tag = "1")]
    dtype: i32,
    #[prost(string, repeated, tag = "8")]
    string_val: Vec<String>,
}

#[derive(Message)]
struct Metadata {
    #[prost(message, required, tag = "1")]
    plugin_data: Plugin,
}

#[derive(Message)]
struct Plugin {
    #[prost(string, tag = "1")]
    plugin_name: String,
}

fn frame(event: &Event, file: &mut Vec<u8>) {
    let body = event.encode_to_vec();
    for part in [&(body.len() as u64).to_le_bytes(), body.as_slice()] {
        file.extend_from_slice(part);
        file.extend(crc32c::crc32c(part).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes());
    }
}

/// Appends the record that a file begins with.
pub(super) fn start(file: &mut Vec<u8>) {
    set_version(2, file);
}

fn set_version(version: u32, file: &mut Vec<u8>) {
    frame(&Event { file_version: Some(format!("brain.Event:{version}")), ..Event::default() }, file);
}

/// Makes the event that `append` adds at `step` hide the events of its names from that step on.
///
/// TensorBoard's data server does that by itself. Its Python readers do it only in a file of version 1, for
/// an event whose step is below the previous one's. The restart event of version 2 would hide every name.
pub(super) fn replacing(step: u64, time: f64, file: &mut Vec<u8>, append: impl FnOnce(&mut Vec<u8>)) {
    set_version(1, file);
    summarise(step.saturating_add(1).min(i64::MAX as u64), time, Vec::new(), file);
    append(file);
    set_version(2, file);
}

/// Gives `visit` the offset, the name and the step of each value in a file of whole frames.
pub(super) fn read_names(path: &Path, mut visit: impl FnMut(u64, String, u64)) -> io::Result<()> {
    let mut file = BufReader::new(File::open(path)?);
    let (len, mut offset, mut body) = (file.get_ref().metadata()?.len(), 0, Vec::new());
    while offset < len {
        // Each of the length and the body is followed by its checksum.
        let mut prefix = [0; 8];
        file.read_exact(&mut prefix)?;
        file.seek_relative(4)?;
        body.clear();
        file.by_ref().take(u64::from_le_bytes(prefix)).read_to_end(&mut body)?;
        file.seek_relative(4)?;
        let Event { step, summary, .. } = Event::decode(body.as_slice()).unwrap_or_default();
        for value in summary.unwrap_or_default().value {
            visit(offset, value.tag, step as u64);
        }
        offset += 16 + body.len() as u64;
    }
    Ok(())
}

/// The length of the whole frames at the start of a file of `len` bytes.
pub(super) fn whole_frames(mut file: BufReader<File>, len: u64) -> io::Result<u64> {
    let (mut whole, mut prefix) = (0, [0; 8]);
    while len - whole >= 16 {
        file.read_exact(&mut prefix)?;
        // Two checksums come with the body.
        let rest = u64::from_le_bytes(prefix).saturating_add(8);
        if rest > len - whole - 8 {
            break;
        }
        file.seek_relative(rest as i64)?;
        whole += 8 + rest;
    }
    Ok(whole)
}

fn summarise(step: u64, time: f64, value: Vec<Value>, file: &mut Vec<u8>) {
    let summary = Some(Summary { value });
    frame(&Event { wall_time: time, step: step as i64, file_version: None, summary }, file);
}

pub(super) fn add(metrics: &Metrics, file: &mut Vec<u8>) {
    let scalar = |(name, value): &(String, f64)| Value {
        tag: name.clone(),
        simple_value: Some(*value as f32),
        ..Value::default()
    };
    summarise(metrics.step, metrics.time, metrics.values.iter().map(scalar).collect(), file);
}

pub(super) fn show(MediaRecord { step, time, name, content }: MediaRecord, file: &mut Vec<u8>) -> Result<()> {
    let mut value = Value { tag: name, ..Value::default() };
    match content {
        MediaContent::Text(text) => {
            value.tensor = Some(Tensor { dtype: STRING_DTYPE, string_val: vec![text] });
            value.metadata = Some(Metadata { plugin_data: Plugin { plugin_name: "text".to_owned() } });
        }
        MediaContent::Image(picture) => {
            let [height, width, colorspace] = picture.shape;
            value.image = Some(Image { height, width, colorspace, encoded_image_string: picture.to_png()? });
        }
        MediaContent::Histogram(histogram) => value.histo = Some(histogram),
    }
    summarise(step, time, vec![value], file);
    Ok(())
}
