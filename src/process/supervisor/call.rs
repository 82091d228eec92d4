//! A call of a function that can be made in another run of the same executable.
//!
//! A function travels as its distance from one fixed function, which address randomisation does not change.

use std::ffi::c_void;
use std::marker::PhantomData;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::error::{Error, ErrorKind, Result};
use crate::shm::{decode, encode};

/// A function and its serialised argument. Running the call gives an `R`.
///
/// A call does not implement `Deserialize`, so safe code can make one only from a function of the right type.
pub struct Call<R> {
    raw: RawCall,
    /// Whether all its functions are in the executable. The place of a shared library differs from run to run.
    is_portable: bool,
    result: PhantomData<fn() -> R>,
}

/// A [`Call`] without its type.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct RawCall {
    /// A [`Runner`] that knows the types of `function` and `argument`.
    runner: usize,
    function: usize,
    #[serde(with = "serde_bytes")]
    argument: Vec<u8>,
}

type Runner<R> = unsafe fn(*const (), &[u8]) -> Result<R>;

impl<R> Call<R> {
    /// The call `function(argument)`.
    pub fn new<A: Serialize + DeserializeOwned>(function: fn(A) -> R, argument: &A) -> Result<Self> {
        unsafe fn run<A: DeserializeOwned, R>(function: *const (), argument: &[u8]) -> Result<R> {
            // SAFETY: `new` pairs this runner with a function of this type.
            let function = unsafe { std::mem::transmute::<*const (), fn(A) -> R>(function) };
            Ok(function(decode(argument)?))
        }
        Self::of(run::<A, R>, function as *const (), argument)
    }

    /// The call `next(context, result)`, where `result` is that of this call.
    pub fn then<C, T>(&self, next: fn(C, R) -> T, context: &C) -> Result<Call<T>>
    where
        C: Serialize + DeserializeOwned,
    {
        unsafe fn run<C: DeserializeOwned, R, T>(next: *const (), argument: &[u8]) -> Result<T> {
            let (context, first): (C, RawCall) = decode(argument)?;
            // SAFETY: `then` pairs this runner with a function of this type, and with a call that gives an `R`.
            let (next, result) =
                unsafe { (std::mem::transmute::<*const (), fn(C, R) -> T>(next), first.run()?) };
            Ok(next(context, result))
        }
        let mut call = Call::of(run::<C, R, T>, next as *const (), &(context, &self.raw))?;
        call.is_portable &= self.is_portable;
        Ok(call)
    }

    /// The call that makes this one and then `other`, and gives both results.
    pub fn zip<S>(&self, other: &Call<S>) -> Result<Call<(R, S)>> {
        unsafe fn run<R, S>(_: *const (), argument: &[u8]) -> Result<(R, S)> {
            let (first, second): (RawCall, RawCall) = decode(argument)?;
            // SAFETY: `zip` pairs this runner with calls that give an `R` and an `S`.
            unsafe { Ok((first.run()?, second.run()?)) }
        }
        let mut call = Call::of(run::<R, S>, address_at(0), &(&self.raw, &other.raw))?;
        call.is_portable &= self.is_portable && other.is_portable;
        Ok(call)
    }

    fn of(runner: Runner<R>, function: *const (), argument: &impl Serialize) -> Result<Self> {
        let runner = runner as *const ();
        let mut raw =
            RawCall { runner: offset_of(runner), function: offset_of(function), argument: Vec::new() };
        encode(argument, &mut raw.argument)?;
        let is_portable = [runner, function, address_at(0)].into_iter().all(is_in_executable);
        Ok(Self { raw, is_portable, result: PhantomData })
    }

    /// Makes the call in this process. It fails only if the argument cannot be deserialised.
    pub fn run(&self) -> Result<R> {
        // SAFETY: `raw` was made in this process, for an `R`.
        unsafe { self.raw.run() }
    }

    /// The form in which another run of this executable gets the call.
    pub(super) fn into_raw(self) -> Result<RawCall> {
        if !self.is_portable {
            let problem = "a program with threads can start workers only for code in its own executable";
            return Err(Error::new(ErrorKind::Process, format_args!("{problem}, not in a shared library")));
        }
        Ok(self.raw)
    }
}

impl RawCall {
    /// # Safety
    ///
    /// The value must come from a `Call<R>` that was made by this executable.
    pub unsafe fn run<R>(&self) -> Result<R> {
        // SAFETY: passed on to the caller.
        unsafe {
            let runner = std::mem::transmute::<*const (), Runner<R>>(address_at(self.runner));
            runner(address_at(self.function), &self.argument)
        }
    }
}

/// The function that distances are measured from. A function may have several addresses, but a static has one value.
static ORIGIN: fn(*const ()) -> bool = is_in_executable;

fn address_at(offset: usize) -> *const () {
    (ORIGIN as *const ()).wrapping_byte_add(offset)
}

fn offset_of(function: *const ()) -> usize {
    function.addr().wrapping_sub(address_at(0).addr())
}

fn is_in_executable(function: *const ()) -> bool {
    let object_of = |address: *const c_void| {
        // SAFETY: a zeroed `Dl_info` is valid, and `dladdr` only looks the address up.
        unsafe {
            let mut info: libc::Dl_info = std::mem::zeroed();
            libc::dladdr(address, &mut info);
            info.dli_fbase
        }
    };
    // SAFETY: reads a value that the kernel gave the process.
    object_of(function.cast()) == object_of(unsafe { libc::getauxval(libc::AT_PHDR) } as *const c_void)
}
