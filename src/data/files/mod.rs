//! Labelled tables from the files that people have: IDX, `.npy`, `.npz`, CSV and TSV.

mod array;
mod cells;
mod columns;
mod delimited;
mod dialect;
mod encoding;
mod examples;
mod idx;
mod input;
mod names;
mod npy;
mod open;
mod table;

pub use encoding::{Encoding, Target, Task};
pub use examples::{Examples, hold_out};
pub use open::{Hints, Purpose, open};
pub use table::Table;
