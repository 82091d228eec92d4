//! The `io::Error` behind a failure: how it is found among an error's causes, and how it is sent to another process.

use std::any::Any;
use std::collections::TryReserveError;
use std::error::Error as StdError;
use std::io;

use serde::{Deserialize, Serialize};

use super::{Error, ErrorKind, ReadError};

/// The kinds of `io::Error` that come without an error number.
const UNNUMBERED: [io::ErrorKind; 6] = [
    io::ErrorKind::Other,
    io::ErrorKind::InvalidData,
    io::ErrorKind::InvalidInput,
    io::ErrorKind::UnexpectedEof,
    io::ErrorKind::Unsupported,
    io::ErrorKind::WriteZero,
];

/// An `io::Error` that is only an error number or a kind, so that it can be cloned, compared and serialised.
#[derive(Serialize, Deserialize)]
#[serde(from = "Code", into = "Code")]
pub(super) struct IoCause(pub io::Error);

/// The serialised form of an [`IoCause`].
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
enum Code {
    Errno(i32),
    /// An index into [`UNNUMBERED`].
    Kind(usize),
}

impl IoCause {
    pub fn of_errno(errno: i32) -> Self {
        Code::Errno(errno).into()
    }

    /// The error of the operating system among `error` and its causes, or else their first `io::Error`.
    pub fn find(error: &(dyn StdError + 'static)) -> Option<Self> {
        if let Some(errno) = errno_of(error) {
            return Some(Self::of_errno(errno));
        }
        chain(error).find_map(|error| error.downcast_ref()).map(|error| Code::of(error).into())
    }

    /// The cause that a system call returned, whichever library made the call.
    pub fn of_system_call(error: &dyn Any) -> Option<Self> {
        if let Some(error) = error.downcast_ref::<io::Error>() {
            return Some(errno_of(error).map_or(Code::of(error), Code::Errno).into());
        }
        let of_rustix = error.downcast_ref::<rustix::io::Errno>().map(|errno| errno.raw_os_error());
        of_rustix.or(error.downcast_ref::<nix::Error>().map(|errno| *errno as i32)).map(Self::of_errno)
    }
}

impl Code {
    fn of(error: &io::Error) -> Self {
        match error.raw_os_error() {
            Some(errno) => Self::Errno(errno),
            None => Self::Kind(UNNUMBERED.iter().position(|&kind| kind == error.kind()).unwrap_or(0)),
        }
    }
}

impl From<Code> for IoCause {
    fn from(code: Code) -> Self {
        Self(match code {
            Code::Errno(errno) => io::Error::from_raw_os_error(errno),
            Code::Kind(index) => UNNUMBERED.get(index).copied().unwrap_or(io::ErrorKind::Other).into(),
        })
    }
}

impl From<IoCause> for Code {
    fn from(cause: IoCause) -> Self {
        Self::of(&cause.0)
    }
}

impl Clone for IoCause {
    fn clone(&self) -> Self {
        Code::of(&self.0).into()
    }
}

impl PartialEq for IoCause {
    fn eq(&self, other: &Self) -> bool {
        Code::of(&self.0) == Code::of(&other.0)
    }
}

impl Eq for IoCause {}

/// Whether an error of the operating system says that a sample is missing. Any other is the system's fault.
pub(super) fn is_sample_fault(errno: i32) -> bool {
    matches!(errno, libc::ENOENT | libc::ENOTDIR | libc::EISDIR | libc::ELOOP | libc::ENAMETOOLONG)
}

/// The error number that `error` or one of its causes has, preferring one that is the system's fault.
pub(super) fn errno_of(error: &(dyn StdError + 'static)) -> Option<i32> {
    chain(error).filter_map(own_errno).min_by_key(|&errno| is_sample_fault(errno))
}

/// `error` and its causes.
fn chain<'a>(error: &'a (dyn StdError + 'static)) -> impl Iterator<Item = &'a (dyn StdError + 'static)> {
    // An `io::Error` that wraps another error leaves that one out of its own chain.
    std::iter::successors(Some(error), |&error| match error.downcast_ref::<io::Error>() {
        Some(wrapper) => wrapper.get_ref().map(|inner| inner as _),
        None => error.source(),
    })
}

fn own_errno(error: &(dyn StdError + 'static)) -> Option<i32> {
    if let Some(error) = error.downcast_ref::<io::Error>() {
        return error.raw_os_error().or_else(|| errno_of_kind(error.kind()));
    }
    if let Some(error) = error.downcast_ref::<Error>() {
        return match error.kind() {
            ErrorKind::Memory => Some(libc::ENOMEM),
            // What is missing is then the runtime's own, such as its shared memory.
            ErrorKind::Io => {
                error.raw_os_error().filter(|&errno| !is_sample_fault(errno)).or(Some(libc::EIO))
            }
            _ => error.raw_os_error(),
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
