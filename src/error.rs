//! The one error type. It is plain data, so it crosses from a worker to its owner unchanged.

mod read;

use std::any::Any;
use std::fmt::Display;
use std::io;
use std::path::Path;

use serde::{Deserialize, Serialize};

pub use self::read::ReadError;
pub(crate) use self::read::attempt_read;
use self::read::{errno_of, is_sample_fault};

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
#[derive(Clone, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
#[error("{}", .0.message)]
pub struct Error(Box<Details>);

/// Boxed, so that a `Result` on the path of every sample fits in registers.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
struct Details {
    kind: ErrorKind,
    message: String,
    /// The sample or the environment.
    item: Option<u64>,
    errno: Option<i32>,
}

impl Error {
    #[cold]
    pub(crate) fn new(kind: ErrorKind, message: impl Display) -> Self {
        Self(Box::new(Details { kind, message: message.to_string(), item: None, errno: None }))
    }

    pub(crate) fn invalid(message: impl Display) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    pub(crate) fn in_file(path: &Path, problem: impl Display) -> Self {
        Self::invalid(format_args!("{}: {problem}", path.display()))
    }

    /// A failure to open, list or read `path`, with the error number that `cause` has.
    pub(crate) fn reading(path: &Path, cause: impl std::error::Error + 'static) -> Self {
        Self::in_file(path, &cause).with_errno(errno_of(&cause))
    }

    /// Adds the operating system's error. If that is no file's fault, the kind becomes the system's.
    pub(crate) fn with_errno(mut self, errno: Option<i32>) -> Self {
        self.0.errno = errno;
        match errno {
            Some(libc::ENOMEM) => self.0.kind = ErrorKind::Memory,
            Some(errno) if !is_sample_fault(errno) => self.0.kind = ErrorKind::Io,
            _ => {}
        }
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
        Self(Box::new(Details {
            kind: ErrorKind::Environment,
            message: message.to_string(),
            item: Some(index as u64),
            errno: None,
        }))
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
        self.0.errno
    }

    /// The index of the environment that failed.
    pub fn environment(&self) -> Option<usize> {
        self.0.item.filter(|_| self.0.kind == ErrorKind::Environment).map(|index| index as usize)
    }
}

// `main() -> Result<()>` and `unwrap` print this form, so it has to read well too.
impl std::fmt::Debug for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:?}: {}", self.0.kind, self.0.message)
    }
}

/// An error of the Python binding's own, since [`Error`] has no public constructor.
pub fn failure(kind: ErrorKind, message: impl Display) -> Error {
    Error::new(kind, message)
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
            let cause: &dyn Any = &cause;
            let of_rustix = cause.downcast_ref::<rustix::io::Errno>().map(|errno| errno.raw_os_error());
            let of_nix = cause.downcast_ref::<nix::Error>().map(|errno| *errno as i32);
            error.0.errno = cause.downcast_ref().and_then(io::Error::raw_os_error).or(of_rustix).or(of_nix);
            error
        })
    }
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
pub(crate) fn with_causes(error: &(dyn std::error::Error + 'static)) -> String {
    let chain = std::iter::successors(Some(error), |error| error.source());
    chain.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}
