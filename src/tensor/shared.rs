//! Read-only tensors that unrelated programs map by name.

use std::marker::PhantomData;
use std::time::{Duration, Instant};

use ndarray::{ArrayViewD, ArrayViewMutD};
use serde::{Deserialize, Serialize};

use super::dtype::{byte_size, cast, cast_mut};
use super::{DType, Element};
use crate::error::{BoxError, Error, Result, warn, with_causes};
use crate::shm::{Lookup, Published, Unpublished, check_memory, sweep};

/// The memory starts with a `Header` as JSON, padded with spaces to this size. The elements follow.
const HEADER_BYTES: usize = 4032;
const MAX_AXES: usize = 32;
/// How long a program waits for a tensor's creator before it first warns.
const STALL: Duration = Duration::from_secs(30);

#[derive(Serialize, Deserialize)]
struct Header {
    dtype: DType,
    shape: Vec<usize>,
}

/// One copy of a tensor for all of a user's programs on the machine, such as the ranks of a job.
///
/// The tensor lives in `/dev/shm` until its last holder drops it. If the last holder is killed, the next
/// use of ringfeed removes it. A file of that name that another user owns, or can write, is refused.
///
/// ```
/// use ringfeed::SharedTensor;
///
/// let name = format!("table-{}", std::process::id());
/// let mine = SharedTensor::<f32>::open_or_create(&name, &[1000, 8], |mut table| {
///     table.fill(0.5);
///     Ok(())
/// })?;
/// let theirs = SharedTensor::<f32>::open(&name)?; // In any other program.
/// assert_eq!(mine.view(), theirs.view());
/// # Ok::<(), ringfeed::Error>(())
/// ```
pub struct SharedTensor<T> {
    memory: Published,
    shape: Vec<usize>,
    element: PhantomData<T>,
}

impl<T: Element> SharedTensor<T> {
    /// Opens the tensor `name`, waiting if another program is still filling it.
    ///
    /// A warning names that program as soon as it is suspended, and otherwise after 30 s.
    pub fn open(name: &str) -> Result<Self> {
        check_name(name)?;
        Self::try_open(name, &mut CreatorWait::new(name))?
            .ok_or_else(|| Error::invalid(format_args!("no running program holds a tensor named `{name}`")))
    }

    /// Opens the tensor `name`, or creates it zeroed and lets `fill` write it.
    ///
    /// If several programs race, one fills the tensor and the others wait. If that one fails or
    /// dies, another takes over. Names consist of up to 200 letters, digits, `-`, `_` and `.`.
    pub fn open_or_create(
        name: &str,
        shape: &[usize],
        fill: impl FnOnce(ArrayViewMutD<'_, T>) -> Result<(), BoxError>,
    ) -> Result<Self> {
        let size = byte_size(T::DTYPE, shape).filter(|_| shape.len() <= MAX_AXES);
        let size = size.ok_or_else(|| Error::invalid(format_args!("the shape {shape:?} is too large")))?;
        check_name(name)?;
        sweep();
        let mut wait = CreatorWait::new(name);
        let mut memory = loop {
            match Self::try_open(name, &mut wait)? {
                Some(found) if found.shape == shape => return Ok(found),
                Some(Self { shape: found, .. }) => {
                    return Err(Error::invalid(format_args!(
                        "tensor `{name}` has shape {found:?}, not {shape:?}"
                    )));
                }
                None => check_memory(size, "a shared tensor", "use a smaller one")?,
            }
            match Unpublished::create(name, HEADER_BYTES + size)? {
                Some(memory) => break memory,
                None => wait.pause(0),
            }
        };
        let header =
            serde_json::to_vec(&Header { dtype: T::DTYPE, shape: shape.to_vec() }).map_err(Error::invalid)?;
        let (text, data) = memory.bytes_mut().split_at_mut(HEADER_BYTES);
        text.fill(b' ');
        text[..header.len()].copy_from_slice(&header);
        fill(ArrayViewMutD::from_shape(shape, cast_mut(data)?).map_err(Error::invalid)?).map_err(
            |cause| Error::invalid(format_args!("cannot fill tensor `{name}`: {}", with_causes(&*cause))),
        )?;
        Ok(Self { memory: memory.publish()?, shape: shape.to_vec(), element: PhantomData })
    }

    /// Opens the tensor once it is filled. Returns `None` if no live program holds it.
    fn try_open(name: &str, wait: &mut CreatorWait<'_>) -> Result<Option<Self>> {
        let unusable =
            |problem: &dyn std::fmt::Display| Error::invalid(format_args!("tensor `{name}` {problem}"));
        let memory = loop {
            match Published::look_up(name)? {
                Lookup::Missing => return Ok(None),
                // The name is not held between looks, so that a dead creator's remains can be removed.
                Lookup::Unpublished { creator } => wait.pause(creator),
                Lookup::Published(memory) => break memory,
                Lookup::OtherVersion => return Err(unusable(&"was not made by this version of ringfeed")),
            }
        };
        let damaged = || unusable(&"is damaged");
        let (header, data) = memory.bytes().split_at_checked(HEADER_BYTES).ok_or_else(damaged)?;
        let Header { dtype, shape } = serde_json::from_slice(header).map_err(|_| damaged())?;
        if dtype != T::DTYPE {
            return Err(unusable(&format_args!("holds {dtype}, not {}", T::DTYPE)));
        }
        if byte_size(dtype, &shape) != Some(data.len()) || cast::<T>(data).is_err() {
            return Err(damaged());
        }
        Ok(Some(Self { memory, shape, element: PhantomData }))
    }

    /// The elements in row-major order. For `bool`, each call checks them all, so keep the slice.
    pub fn as_slice(&self) -> &[T] {
        cast(&self.memory.bytes()[HEADER_BYTES..]).expect("the elements were checked on opening")
    }

    /// The tensor with its shape.
    pub fn view(&self) -> ArrayViewD<'_, T> {
        ArrayViewD::from_shape(self.shape.as_slice(), self.as_slice())
            .expect("the size was checked on opening")
    }
}

impl<T: Element> std::fmt::Debug for SharedTensor<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("SharedTensor").field("dtype", &T::DTYPE).field("shape", &self.shape).finish()
    }
}

/// A wait for the program that fills a tensor, which warns if that program is suspended or slow.
struct CreatorWait<'a> {
    name: &'a str,
    started: Instant,
    /// The length of the wait at which the next warning is due. It doubles with each.
    next_warning: Duration,
    was_suspended: bool,
}

impl<'a> CreatorWait<'a> {
    fn new(name: &'a str) -> Self {
        Self { name, started: Instant::now(), next_warning: STALL, was_suspended: false }
    }

    /// Sleeps until the next look. `creator` is the process id of the program waited for, or 0 if unknown.
    fn pause(&mut self, creator: u32) {
        let (waited, is_suspended) = (self.started.elapsed(), is_suspended(creator));
        let is_due = waited >= self.next_warning;
        if is_due || is_suspended && !self.was_suspended {
            let who = match creator {
                0 => "another program".to_owned(),
                _ if is_suspended => format!("process {creator}, which is suspended,"),
                _ => format!("process {creator}"),
            };
            warn(&format!(
                "waited {} s for {who} to fill tensor `{}`; the wait ends when that one finishes or dies",
                waited.as_secs(),
                self.name
            ));
        }
        if is_due {
            self.next_warning = 2 * waited;
        }
        self.was_suspended = is_suspended;
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// Whether a signal has stopped the process.
fn is_suspended(pid: u32) -> bool {
    let Ok(stat) = std::fs::read_to_string(format!("/proc/{pid}/stat")) else { return false };
    // The state follows the program's name, which may itself have parentheses.
    stat.rsplit_once(") ").is_some_and(|(_, fields)| fields.starts_with('T'))
}

fn check_name(name: &str) -> Result<()> {
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
    if !is_plain || !(1..=200).contains(&name.len()) {
        return Err(Error::invalid(format_args!(
            "{name:?} is no tensor name: use 1 to 200 letters, digits, -, _ and ."
        )));
    }
    Ok(())
}
