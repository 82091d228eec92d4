//! The parts of `ringfeed.DataLoader` and of the data sets that are written in Rust.

pub mod digest;
pub mod group;
pub mod locks;
pub mod monitor;
pub mod offsets;
pub mod order;
pub mod plan;
pub mod policy;
pub mod source;
pub mod source_batch;
pub mod storage;
pub mod text;
pub mod worker;
