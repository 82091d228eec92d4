//! TensorBoard's event files: `Event` protocol buffers in TFRecord frames.

use prost::Message;

use super::metrics::Metrics;

/// TensorBoard reads any file with "tfevents" in its name.
pub const EVENTS_FILE: &str = "events.out.tfevents.ringfeed";

// The fields of TensorBoard's event.proto and summary.proto that scalars need.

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
    frame(&Event { file_version: Some("brain.Event:2".to_owned()), ..Event::default() }, file);
}

pub(super) fn add(metrics: &Metrics, file: &mut Vec<u8>) {
    let value = metrics
        .values
        .iter()
        .map(|(name, value)| Value { tag: name.clone(), simple_value: Some(*value as f32) });
    let summary = Some(Summary { value: value.collect() });
    frame(&Event { wall_time: metrics.time, step: metrics.step as i64, file_version: None, summary }, file);
}
