//! Batches of Python values: writing one into its slot, and taking it out again.

pub mod array;
pub mod collate;
pub mod copy;
pub mod cuda;
pub mod native;
pub mod padding;
pub mod reader;
pub mod structure;
pub mod writer;
