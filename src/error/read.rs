//! Whose fault it is that a sample cannot be read: the sample's own, or the system's.

use std::collections::TryReserveError;
use std::error::Error as StdError;
use std::fmt::Display;
use std::io;

use super::{BoxError, Error, ErrorKind, catch_panic, with_causes};

/// Why a sample cannot be read. The problem is worded to follow the sample's name.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ReadError {
    /// The sample is damaged or missing, and may be skipped.
    #[error("{problem}")]
    Corrupt {
        /// What is wrong.
        problem: String,
        /// The operating system's error, if it is missing.
        errno: Option<i32>,
    },
    /// The system failed, and the sample may be sound. This is never skipped, and never remembered.
    #[error("{problem}")]
    Unavailable {
        /// What is wrong.
        problem: String,
        /// The operating system's error.
        errno: i32,
    },
}

impl ReadError {
    /// `problem`, of the kind that `cause` and its own causes show.
    #[cold]
    pub(crate) fn caused_by(cause: &(dyn StdError + 'static), problem: impl Display) -> Self {
        let problem = problem.to_string();
        match errno_of(cause) {
            Some(errno) if !is_sample_fault(errno) => Self::Unavailable { problem, errno },
            errno => Self::Corrupt { problem, errno },
        }
    }

    /// The operating system's error number, if it gave one.
    pub fn errno(&self) -> Option<i32> {
        match *self {
            Self::Corrupt { errno, .. } => errno,
            Self::Unavailable { errno, .. } => Some(errno),
        }
    }

    /// The same kind of failure, in other words.
    pub(crate) fn reworded(mut self, words: impl FnOnce(&str) -> String) -> Self {
        let (Self::Corrupt { problem, .. } | Self::Unavailable { problem, .. }) = &mut self;
        *problem = words(problem);
        self
    }

    /// The failure as an error about `subject`, such as a file or a row.
    pub(crate) fn about(self, subject: impl Display) -> Error {
        self.reworded(|problem| format!("{subject}: {problem}")).into_error()
    }

    /// The error for a failure that names its subject already.
    pub(crate) fn into_error(self) -> Error {
        Error::invalid(&self).with_errno(self.errno())
    }

    /// The problem of a sample that is to blame. A failure of the system is passed on as an error.
    pub(crate) fn damage(self) -> Result<String, Self> {
        match self {
            Self::Corrupt { problem, .. } => Ok(problem),
            unavailable @ Self::Unavailable { .. } => Err(unavailable),
        }
    }
}

impl From<String> for ReadError {
    fn from(problem: String) -> Self {
        Self::Corrupt { problem, errno: None }
    }
}

impl From<&str> for ReadError {
    fn from(problem: &str) -> Self {
        problem.to_owned().into()
    }
}

impl From<io::Error> for ReadError {
    fn from(cause: io::Error) -> Self {
        Self::caused_by(&cause, &cause)
    }
}

impl From<TryReserveError> for ReadError {
    fn from(_: TryReserveError) -> Self {
        io::Error::from_raw_os_error(libc::ENOMEM).into()
    }
}

/// Runs user code for one sample or item, and words its failure to follow that one's name.
#[inline]
pub(crate) fn attempt_read<T>(code: impl FnOnce() -> Result<T, BoxError>) -> Result<T, ReadError> {
    let returned = catch_panic(code).map_err(|message| format!("panicked: {message}"))?;
    returned.map_err(|cause| ReadError::caused_by(&*cause, format_args!("failed: {}", with_causes(&*cause))))
}

/// Whether an error of the operating system says that a sample is missing. Any other is the system's.
pub(super) fn is_sample_fault(errno: i32) -> bool {
    matches!(errno, libc::ENOENT | libc::ENOTDIR | libc::EISDIR | libc::ELOOP | libc::ENAMETOOLONG)
}

/// The error number that `error` or one of its causes has, preferring one that is the system's fault.
pub(super) fn errno_of(error: &(dyn StdError + 'static)) -> Option<i32> {
    // An `io::Error` that wraps another error leaves that one out of its own chain.
    let chain = std::iter::successors(Some(error), |&error| match error.downcast_ref::<io::Error>() {
        Some(wrapper) => wrapper.get_ref().map(|inner| inner as _),
        None => error.source(),
    });
    chain.filter_map(own_errno).min_by_key(|&errno| is_sample_fault(errno))
}

fn own_errno(error: &(dyn StdError + 'static)) -> Option<i32> {
    if let Some(error) = error.downcast_ref::<io::Error>() {
        return error.raw_os_error().or_else(|| errno_of_kind(error.kind()));
    }
    if let Some(error) = error.downcast_ref::<Error>() {
        return match error.kind() {
            ErrorKind::Memory => Some(libc::ENOMEM),
            // What is missing is then the runtime's own, such as its shared memory.
            ErrorKind::Io => error.0.errno.filter(|&errno| !is_sample_fault(errno)).or(Some(libc::EIO)),
            _ => error.0.errno,
        };
    }
    if error.is::<TryReserveError>() {
        return Some(libc::ENOMEM);
    }
    let of_reader = error.downcast_ref().and_then(ReadError::errno);
    let of_rustix = error.downcast_ref::<rustix::io::Errno>().map(|errno| errno.raw_os_error());
    of_reader.or(of_rustix).or(error.downcast_ref::<nix::Error>().map(|errno| *errno as i32))
}

/// Libraries that add a path to a system error often keep only its kind.
fn errno_of_kind(kind: io::ErrorKind) -> Option<i32> {
    let is_uncategorized = kind == io::Error::from_raw_os_error(libc::EIO).kind();
    match kind {
        _ if is_uncategorized => Some(libc::EIO),
        // Decoders report damaged input with these.
        io::ErrorKind::InvalidInput | io::ErrorKind::Unsupported => None,
        io::ErrorKind::PermissionDenied => Some(libc::EACCES),
        _ => (1..=libc::EHWPOISON).find(|&errno| io::Error::from_raw_os_error(errno).kind() == kind),
    }
}
