//! Whose fault it is that a sample cannot be read: the sample's own, or the system's.

use std::collections::TryReserveError;
use std::error::Error as StdError;
use std::fmt::Display;
use std::io;

use super::cause::{errno_of, is_sample_fault};
use super::{BoxError, Error, catch_panic, with_causes};

/// Why a sample cannot be read. The problem is worded to follow the sample's name.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ReadError {
    /// The sample is damaged or missing, and may be skipped.
    #[error("{problem}")]
    Corrupt {
        /// What is wrong with the sample.
        problem: String,
        /// The operating system's error number, if the sample is missing.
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
    /// A failure that is worded as `problem`. `cause` and its own causes show whose fault it is.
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

    /// Changes the problem's words, and keeps whose fault it is.
    pub(crate) fn reworded(mut self, words: impl FnOnce(&str) -> String) -> Self {
        let (Self::Corrupt { problem, .. } | Self::Unavailable { problem, .. }) = &mut self;
        *problem = words(problem);
        self
    }

    /// Makes the failure the system's, whatever its cause.
    pub(crate) fn never_skipped(self) -> Self {
        match self {
            Self::Corrupt { problem, .. } => Self::Unavailable { problem, errno: libc::EIO },
            unavailable @ Self::Unavailable { .. } => unavailable,
        }
    }

    /// The failure as an error about `subject`, such as a file or a row.
    pub(crate) fn about(self, subject: impl Display) -> Error {
        self.reworded(|problem| format!("{subject}: {problem}")).into_error()
    }

    /// The error for a failure that names its subject already.
    pub(crate) fn into_error(self) -> Error {
        Error::invalid(&self).with_errno(self.errno())
    }

    /// The problem of a sample that is to blame. A failure of the system becomes an error about `subject`.
    pub(crate) fn damage_in(self, subject: impl Display) -> Result<String, Error> {
        self.damage().map_err(|failure| failure.about(subject))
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

/// The error keeps whose fault it is, also if a library passes on only its kind.
impl From<ReadError> for io::Error {
    fn from(failure: ReadError) -> Self {
        let kind =
            failure.errno().map_or(io::ErrorKind::InvalidData, |errno| Self::from_raw_os_error(errno).kind());
        Self::new(kind, failure)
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
