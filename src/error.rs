//! The one error type. It is plain data, so it crosses from a worker to its owner unchanged.

mod cause;
mod read;
mod warning;

use std::error::Error as StdError;
use std::fmt::Display;
use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};

use serde::{Deserialize, Serialize};

use self::cause::{IoCause, is_sample_fault};
pub use self::read::ReadError;
pub(crate) use self::read::attempt_read;
pub use self::warning::warn;

/// Any error that a data set or a model wants to return.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// A result whose error is ringfeed's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, broadly.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An option, an argument or an input file cannot be used as it is.
    Invalid,
    /// A sample failed, panicked or kept crashing its worker. See [`Error::sample`].
    Sample,
    /// The memory that was asked for is not there.
    Memory,
    /// A process could not be started, or died and could not be replaced.
    Process,
    /// The model failed, or its loss stopped being finite.
    Model,
    /// The operating system refused something, such as a write to a full disk.
    Io,
    /// An environment failed, panicked or lost its worker. See [`Error::environment`].
    Environment,
    /// A pool's job panicked, kept losing its worker or was cancelled, or a pipeline's routine failed.
    Job,
    /// A bridge's peer refused this party, or one of its messages.
    Refused,
    /// A bridge's peer has begun a new run.
    PeerRestarted,
    /// A bridge's peer gives no sign of life.
    PeerLost,
    /// A bridge's peer went on without sending what was waited for.
    Missing,
    /// A wait passed its limit.
    Timeout,
    /// The program ended a wait.
    Interrupted,
}

/// Says what failed, on which item, and what to do about it.
///
/// The message tells the whole story, causes included. If the cause is an [`io::Error`](std::io::Error), then
/// [`source`](StdError::source) gives one with the same kind and error number, whichever process it happened in.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Error(Box<Details>);

/// The contents of an [`Error`]. They are boxed, so that a `Result` on the path of every sample fits in
/// registers.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
struct Details {
    kind: ErrorKind,
    message: String,
    /// The index of the sample or the environment that failed.
    item: Option<u64>,
    cause: Option<IoCause>,
}

impl Error {
    /// Makes an error of this kind that has no source.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Display) -> Self {
        Self(Box::new(Details { kind, message: message.to_string(), item: None, cause: None }))
    }

    pub(crate) fn invalid(message: impl Display) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    pub(crate) fn in_file(path: &Path, problem: impl Display) -> Self {
        Self::invalid(format_args!("{}: {problem}", path.display()))
    }

    /// A failure to open, list or read `path`.
    pub(crate) fn reading(path: &Path, cause: impl StdError + 'static) -> Self {
        Self::in_file(path, &cause).with_cause(IoCause::find(&cause))
    }

    /// Adds the operating system's error. If that is no file's fault, the kind becomes the system's.
    pub(crate) fn with_errno(self, errno: Option<i32>) -> Self {
        self.with_cause(errno.map(IoCause::of_errno))
    }

    fn with_cause(mut self, cause: Option<IoCause>) -> Self {
        self.0.cause = cause;
        match self.raw_os_error() {
            Some(libc::ENOMEM) => self.0.kind = ErrorKind::Memory,
            Some(errno) if !is_sample_fault(errno) => self.0.kind = ErrorKind::Io,
            _ => {}
        }
        self
    }

    /// Replaces the message, and keeps the kind, the item and the source.
    pub(crate) fn with_message(mut self, message: impl Display) -> Self {
        self.0.message = message.to_string();
        self
    }

    /// Whether the system failed, so that nothing is known about the data.
    pub(crate) fn is_system_failure(&self) -> bool {
        matches!(self.0.kind, ErrorKind::Io | ErrorKind::Memory)
    }

    pub(crate) fn in_sample(index: u64, message: impl Display) -> Self {
        let mut error = Self::new(ErrorKind::Sample, message);
        error.0.item = Some(index);
        error
    }

    pub(crate) fn in_environment(index: usize, message: impl Display) -> Self {
        let mut error = Self::new(ErrorKind::Environment, message);
        error.0.item = Some(index as u64);
        error
    }

    /// The broad class of the error.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The index of the sample, or the position of the stream item, that failed.
    pub fn sample(&self) -> Option<u64> {
        self.0.item.filter(|_| self.0.kind == ErrorKind::Sample)
    }

    /// The operating system's error number, such as `EMFILE`, if that is the cause.
    pub fn raw_os_error(&self) -> Option<i32> {
        self.0.cause.as_ref()?.0.raw_os_error()
    }

    /// The index of the environment that failed.
    pub fn environment(&self) -> Option<usize> {
        self.0.item.filter(|_| self.0.kind == ErrorKind::Environment).map(|index| index as usize)
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0.message)
    }
}

impl StdError for Error {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        Some(&self.0.cause.as_ref()?.0)
    }
}

// `main() -> Result<()>` and `unwrap` print this form, so it has to read well too.
impl std::fmt::Debug for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:?}: {}", self.0.kind, self.0.message)
    }
}

/// Turns a system error into an [`Error`] that names what was being attempted.
pub(crate) trait Attempt<T>: Sized {
    fn cannot(self, action: impl Display) -> Result<T>;

    fn writing(self, path: &Path) -> Result<T> {
        self.cannot(format_args!("write {}", path.display()))
    }
}

impl<T, E: Display + 'static> Attempt<T> for Result<T, E> {
    fn cannot(self, action: impl Display) -> Result<T> {
        self.map_err(|cause| {
            let mut error = Error::new(ErrorKind::Io, format_args!("cannot {action}: {cause}"));
            error.0.cause = IoCause::of_system_call(&cause);
            error
        })
    }
}

/// Locks a mutex whose data no panic can leave half changed.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs user code and turns a panic into its message.
#[inline]
pub(crate) fn catch_panic<T>(code: impl FnOnce() -> T) -> Result<T, String> {
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(code)).map_err(|payload| {
        let literal = payload.downcast_ref::<&str>().copied();
        let formatted = payload.downcast_ref::<String>().map(String::as_str);
        literal.or(formatted).unwrap_or("no message").to_owned()
    })
}

/// Runs user code for one sample or environment, and words its failure to follow that one's name.
#[inline]
pub(crate) fn attempt<T>(code: impl FnOnce() -> Result<T, BoxError>) -> Result<T, String> {
    let returned = catch_panic(code).map_err(|message| format!("panicked: {message}"))?;
    returned.map_err(|cause| format!("failed: {}", with_causes(&*cause)))
}

/// An error's message followed by those of its causes.
pub(crate) fn with_causes(error: &(dyn StdError + 'static)) -> String {
    // The message of an `Error` tells its cause already.
    let chain = std::iter::successors(Some(error), |&error| error.source().filter(|_| !error.is::<Error>()));
    chain.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}

#[cfg(test)]
mod tests {
    use std::io;

    use super::*;

    /// The `io::Error` that is `error`'s source in another process.
    fn source_when_sent(error: &Error) -> Option<(io::ErrorKind, Option<i32>)> {
        let sent: Error = postcard::from_bytes(&postcard::to_stdvec(error).unwrap()).unwrap();
        assert_eq!(&sent, error);
        let source = sent.source()?.downcast_ref::<io::Error>().unwrap();
        Some((source.kind(), source.raw_os_error()))
    }

    #[test]
    fn the_source_keeps_its_kind_and_number_when_it_is_serialised() {
        let path = Path::new("cats/5.jpg");
        let missing = Error::reading(path, io::Error::from_raw_os_error(libc::ENOENT));
        assert_eq!(source_when_sent(&missing), Some((io::ErrorKind::NotFound, Some(libc::ENOENT))));
        let short = Error::reading(path, io::Error::new(io::ErrorKind::UnexpectedEof, "no pixels"));
        assert_eq!(source_when_sent(&short), Some((io::ErrorKind::UnexpectedEof, None)));
        let full = Err::<(), _>(rustix::io::Errno::NOSPC).writing(path).unwrap_err();
        assert_eq!(source_when_sent(&full), Some((io::ErrorKind::StorageFull, Some(libc::ENOSPC))));
        assert_eq!(source_when_sent(&Error::invalid("no workers")), None);
        assert_eq!([missing.kind(), full.kind()], [ErrorKind::Invalid, ErrorKind::Io]);
    }

    #[test]
    fn a_message_tells_its_cause_once() {
        let error = Error::reading(Path::new("cats"), io::Error::from_raw_os_error(libc::EIO));
        assert_eq!(with_causes(&error), error.to_string());
    }
}
