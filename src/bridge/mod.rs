//! The link between two parties that train one model in step.
//!
//! The trainer's [`Bridge`] and the supervised `rf:bridge` process, which has the async runtime, share two
//! channels. A message's sequence number is its place in its channel, and it is released only when the
//! peer has acknowledged it. So a broken connection and a killed `rf:bridge` are mended in the same way.

mod inbox;
mod link;
mod options;
mod party;
mod session;
mod shared;
mod wire;

pub use options::{BridgeBuilder, Side};
pub use party::Bridge;

#[allow(missing_docs, clippy::all)]
mod proto {
    tonic::include_proto!("ringfeed.bridge.v1");
}
