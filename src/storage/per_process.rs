//! State that a forked process must not share with its parent.

use std::marker::PhantomData;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

/// A value that each process makes for itself. The one that a fork has copied is neither used nor dropped: its locks
/// may be held by threads that do not exist, and its sockets are the parent's.
pub(super) struct PerProcess<T>(AtomicPtr<(u32, T)>, PhantomData<T>);

impl<T> PerProcess<T> {
    pub const fn new() -> Self {
        Self(AtomicPtr::new(std::ptr::null_mut()), PhantomData)
    }

    pub fn get_or_default(&'static self) -> &'static T
    where
        T: Default,
    {
        let Ok(value) = self.get(|| Ok::<_, std::convert::Infallible>(T::default()));
        value
    }

    /// This process's value. Threads that come at once may each call `make`, and one of the values is kept.
    #[allow(unsafe_code)]
    pub fn get<E>(&'static self, make: impl Fn() -> Result<T, E>) -> Result<&'static T, E> {
        loop {
            let (current, pid) = (self.0.load(Acquire), std::process::id());
            // SAFETY: the pointer is null or comes from a box that is never freed once it has been stored.
            if let Some((owner, value)) = unsafe { current.as_ref() }
                && *owner == pid
            {
                return Ok(value);
            }
            let new = Box::into_raw(Box::new((pid, make()?)));
            if self.0.compare_exchange(current, new, AcqRel, Acquire).is_err() {
                // SAFETY: the box was not stored, so this is its only pointer.
                drop(unsafe { Box::from_raw(new) });
            }
        }
    }
}
