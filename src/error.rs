//! The one error type. It is plain data, so it crosses from a worker to its owner unchanged.

use std::fmt::Display;
use std::path::Path;

use serde::{Deserialize, Serialize};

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
}

impl Error {
    #[cold]
    pub(crate) fn new(kind: ErrorKind, message: impl Display) -> Self {
        Self(Box::new(Details { kind, message: message.to_string(), item: None }))
    }

    pub(crate) fn invalid(message: impl Display) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    pub(crate) fn in_file(path: &Path, problem: impl Display) -> Self {
        Self::invalid(format_args!("{}: {problem}", path.display()))
    }

    pub(crate) fn in_sample(index: u64, message: impl Display) -> Self {
        Self(Box::new(Details { kind: ErrorKind::Sample, message: message.to_string(), item: Some(index) }))
    }

    pub(crate) fn in_environment(index: usize, message: impl Display) -> Self {
        Self(Box::new(Details {
            kind: ErrorKind::Environment,
            message: message.to_string(),
            item: Some(index as u64),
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

impl<T, E: Display> Attempt<T> for Result<T, E> {
    fn cannot(self, action: impl Display) -> Result<T> {
        self.map_err(|cause| Error::new(ErrorKind::Io, format_args!("cannot {action}: {cause}")))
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
