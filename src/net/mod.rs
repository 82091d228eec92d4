//! Listening on a TCP port in such a way that no client can keep the others out.
//!
//! A connection is idle from the last byte that went either way, unless the server holds it.
//! It is dropped once it has been idle for the listener's limit. When descriptors are short, the one that has
//! been idle for longest makes room for a new one.

mod connection;
#[cfg(feature = "cli")]
mod http;
mod listener;

pub(crate) use connection::{Client, Connection};
#[cfg(feature = "cli")]
pub(crate) use http::serve_http;
pub(crate) use listener::{IDLE_LIMIT, Listener};
