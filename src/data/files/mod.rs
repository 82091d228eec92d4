//! Labelled tables from the files that people have: IDX, `.npy`, `.npz`, CSV, TSV, and every source.

mod array;
mod audit;
mod cells;
mod columns;
mod delimited;
mod dialect;
mod encoding;
mod examples;
mod features;
mod idx;
mod input;
mod media;
mod names;
mod npy;
mod open;
mod rows;
mod stores;
mod survey;
mod table;

pub use cells::as_text;
pub use encoding::{Encoding, Target, Task};
pub use examples::{Examples, hold_out};
pub use features::for_each_number;
pub use media::{Media, TokenType};
pub use open::{Hints, Purpose, open};
pub use rows::{Raw, Rows};
pub use survey::{Part, parts};
pub use table::Table;
