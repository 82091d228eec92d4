//! What runs a user's own data set in Rust, for `ringfeed._compile`.

pub mod gather;
pub mod part;
pub mod picture;
pub mod step;
