//! Read-only tensors that unrelated programs map by name.

use std::marker::PhantomData;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Duration;

use ndarray::{ArrayViewD, ArrayViewMutD};
use serde::{Deserialize, Serialize};

use super::dtype::byte_size;
use super::layout::{cast, cast_mut};
use super::{DType, Element};
use crate::error::{BoxError, Error, Result, with_causes};
use crate::shm::{NamedSegment, check_memory, sweep};

/// The memory starts with a word that is 0 until the tensor is filled, and then this version.
const VERSION: u32 = 1;
/// Then comes a `Header` as JSON, padded with spaces.
const HEADER: usize = 64;
/// Then the elements.
const DATA: usize = 4096;
const MAX_AXES: usize = 32;

#[derive(Serialize, Deserialize)]
struct Header {
    dtype: DType,
    shape: Vec<usize>,
}

/// One copy of a tensor for all of a user's programs on the machine, such as the ranks of a job.
///
/// It lives in `/dev/shm` until its last holder drops it. If the last holder is killed, the next
/// use of ringfeed removes it.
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
    held: NamedSegment,
    shape: Vec<usize>,
    element: PhantomData<T>,
}

impl<T: Element> SharedTensor<T> {
    /// Opens the tensor `name`, waiting if another program is still filling it.
    pub fn open(name: &str) -> Result<Self> {
        Self::try_open(name)?
            .ok_or_else(|| Error::invalid(format_args!("no running program holds a tensor named `{name}`")))
    }

    /// Opens the tensor `name`, or creates it zeroed and lets `fill` write it.
    ///
    /// Of several programs that race, one fills it and the others wait. If that one fails or
    /// dies, another takes over. Names consist of up to 200 letters, digits, `-`, `_` and `.`.
    pub fn open_or_create(
        name: &str,
        shape: &[usize],
        fill: impl FnOnce(ArrayViewMutD<'_, T>) -> Result<(), BoxError>,
    ) -> Result<Self> {
        let size = byte_size(T::DTYPE, shape).filter(|_| shape.len() <= MAX_AXES);
        let size = size.ok_or_else(|| Error::invalid(format_args!("the shape {shape:?} is too large")))?;
        sweep();
        let mut held = loop {
            match Self::try_open(name)? {
                Some(found) if found.shape == shape => return Ok(found),
                Some(Self { shape: found, .. }) => {
                    return Err(Error::invalid(format_args!(
                        "tensor `{name}` has shape {found:?}, not {shape:?}"
                    )));
                }
                None => check_memory(size, "a shared tensor", "use a smaller one")?,
            }
            match NamedSegment::create(&qualified(name)?, DATA + size)? {
                Some(held) => break held,
                None => pause(),
            }
        };
        let header =
            serde_json::to_vec(&Header { dtype: T::DTYPE, shape: shape.to_vec() }).map_err(Error::invalid)?;
        let (text, data) = held.bytes_mut(HEADER).split_at_mut(DATA - HEADER);
        text.fill(b' ');
        text[..header.len()].copy_from_slice(&header);
        fill(ArrayViewMutD::from_shape(shape, cast_mut(data)?).map_err(Error::invalid)?).map_err(
            |cause| Error::invalid(format_args!("cannot fill tensor `{name}`: {}", with_causes(&*cause))),
        )?;
        // Pairs with the load in `try_open`.
        held.segment()?.get::<AtomicU32>(0).store(VERSION, Release);
        Ok(Self { held, shape: shape.to_vec(), element: PhantomData })
    }

    fn try_open(name: &str) -> Result<Option<Self>> {
        let unusable =
            |problem: &dyn std::fmt::Display| Error::invalid(format_args!("tensor `{name}` {problem}"));
        while let Some(held) = NamedSegment::open(&qualified(name)?)? {
            let segment = held.segment()?;
            match (segment.size() >= DATA).then(|| segment.get::<AtomicU32>(0).load(Acquire)) {
                Some(VERSION) => {}
                Some(0) => {
                    // Letting go between looks allows a dead creator's remains to be removed.
                    drop(held);
                    pause();
                    continue;
                }
                _ => return Err(unusable(&"was not made by this version of ringfeed")),
            }
            let Header { dtype, shape } = serde_json::from_slice(&held.bytes(HEADER)[..DATA - HEADER])
                .map_err(|_| unusable(&"is damaged"))?;
            if dtype != T::DTYPE {
                return Err(unusable(&format_args!("holds {dtype}, not {}", T::DTYPE)));
            }
            if byte_size(dtype, &shape) != Some(held.bytes(DATA).len()) {
                return Err(unusable(&"is damaged"));
            }
            return Ok(Some(Self { held, shape, element: PhantomData }));
        }
        Ok(None)
    }

    /// The elements in row-major order.
    pub fn as_slice(&self) -> &[T] {
        cast(self.held.bytes(DATA)).expect("the size was checked on opening")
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

fn pause() {
    std::thread::sleep(Duration::from_millis(20));
}

fn qualified(name: &str) -> Result<String> {
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
    if !is_plain || !(1..=200).contains(&name.len()) {
        return Err(Error::invalid(format_args!(
            "{name:?} is no tensor name: use 1 to 200 letters, digits, -, _ and ."
        )));
    }
    Ok(format!("tensor.{name}"))
}
