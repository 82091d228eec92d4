//! Listening on a TCP port in such a way that no client can keep the others out.
//!
//! A connection is idle from the last byte that went either way, unless the server holds it.
//! It is dropped once it has been idle for the listener's limit. When descriptors are short, the one that has
//! been idle for longest makes room for a new one.
//!
//! Connections leave a reserve of descriptors for the server's own work. The listener follows the limit on open
//! files and the process's other descriptors as they change, and drops idle connections to restore the reserve.

mod budget;
mod connection;
#[cfg(feature = "cli")]
mod http;
mod listener;

pub(crate) use connection::{Client, Connection};
#[cfg(feature = "cli")]
pub(crate) use http::serve_http;
pub(crate) use listener::{IDLE_LIMIT, Listener};
