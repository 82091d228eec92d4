//! Python's routines in a pipeline.

pub mod replay;
pub mod routine;
