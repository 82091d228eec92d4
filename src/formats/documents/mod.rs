//! Documents of token ids, as the cache stores them.
//!
//! The ids lie in [pieces](piece), which are written independently. A [`Corpus`] is an index over some pieces.

mod corpus;
mod piece;
mod recent;
mod sequences;

pub use corpus::{Corpus, IndexWriter, Origin};
pub use piece::{Piece, PieceWriter, Place};
pub use sequences::SequenceWriter;

/// The bit of a stored id which says that the token is left out of the loss.
pub const NO_LOSS: u32 = 1 << 31;
/// The label of a token that is left out of the loss.
pub const IGNORED: i64 = -100;

/// An `i64` in a cell, which need not be aligned.
pub type Id = [u8; 8];

/// What is read of stored tokens.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum View {
    Ids,
    /// The ids, whose labels will be asked for soon.
    IdsBeforeLabels,
    /// The ids, with [`IGNORED`] for the tokens that are left out of the loss.
    Labels,
}
