//! Problems that do not stop the program.

/// Logs a warning, or prints it if the program has not set up tracing, since it must be seen.
pub fn warn(message: &str) {
    if tracing::dispatcher::get_default(|current| current.is::<tracing::subscriber::NoSubscriber>()) {
        use std::io::Write;
        let _ = writeln!(std::io::stderr(), "ringfeed: {message}");
    } else {
        tracing::warn!("{message}");
    }
}
