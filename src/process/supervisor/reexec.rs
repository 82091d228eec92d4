//! Starts a supervisor for a program that has threads and so cannot fork.
//!
//! The program's own executable is run again. A constructor in this crate sees a variable in the
//! environment and becomes the supervisor before `main`, so the program needs no set-up call.

use std::ffi::c_void;
use std::io::Write;
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::signal::SigSet;
use nix::unistd::{Pid, getpid, getppid};
use serde::{Deserialize, Serialize};

use super::main_loop::{STALL, supervise};
use super::pidfd;
use crate::error::{Attempt, Error, ErrorKind, Result, catch_panic};
use crate::process::fork::{check_single_threaded, exit};
use crate::process::offsets::with_own_offsets;
use crate::process::tree::{for_each_child, kill_tree};
use crate::process::{Board, Body, OWNER, Role};
use crate::shm::{Address, Segment, decode, encode, sweep};

const VARIABLE: &str = "RINGFEED_SUPERVISOR";

/// Builds the workers' body from a serialised argument, in the new supervisor.
pub type Entry = fn(&[u8]) -> Result<Body<'static>>;

/// A function of this executable, in a form that holds in another run of it: its distance from
/// `constructor`, which address randomisation does not change.
#[derive(Serialize, Deserialize)]
#[serde(bound = "")]
pub struct Function<A, R> {
    offset: usize,
    signature: std::marker::PhantomData<fn(A) -> R>,
}

impl<A, R> Function<A, R> {
    /// Fails if `function` is in a shared library.
    pub fn new(function: fn(A) -> R) -> Result<Self> {
        Ok(Self { offset: offset_of(function as *const ())?, signature: std::marker::PhantomData })
    }

    /// Calls the function. The value must have been made by this executable, with these types.
    pub fn call(&self, argument: A) -> R {
        // SAFETY: `offset` came from a `fn(A) -> R` in this same executable.
        let function = unsafe { std::mem::transmute::<*const (), fn(A) -> R>(address_at(self.offset)) };
        function(argument)
    }
}

fn offset_of(function: *const ()) -> Result<usize> {
    let object_of = |address: *const c_void| {
        // SAFETY: a zeroed `Dl_info` is valid, and `dladdr` only looks the address up.
        unsafe {
            let mut info: libc::Dl_info = std::mem::zeroed();
            libc::dladdr(address, &mut info);
            info.dli_fbase
        }
    };
    // SAFETY: reads a value that the kernel gave the process.
    let executable = object_of(unsafe { libc::getauxval(libc::AT_PHDR) } as *const c_void);
    if object_of(function.cast()) != executable || object_of(address_at(0).cast()) != executable {
        let problem = "a program with threads can start workers only for code in its own executable";
        return Err(Error::new(ErrorKind::Process, format_args!("{problem}, not in a shared library")));
    }
    Ok(function.addr().wrapping_sub(address_at(0).addr()))
}

fn address_at(offset: usize) -> *const () {
    (CONSTRUCTOR as *const ()).wrapping_byte_add(offset)
}

#[derive(Serialize, Deserialize)]
struct Handover {
    owner: i32,
    board: (Address, bool),
    roles: Vec<Role>,
    entry: usize,
    argument: Vec<u8>,
}

/// Returns the new process, and memory that must live until it has started.
pub(in crate::process) fn launch(
    board: &Board,
    roles: Vec<Role>,
    entry: Entry,
    argument: &impl Serialize,
) -> Result<(Pid, Segment)> {
    let (owner, entry) = (getpid().as_raw(), offset_of(entry as *const ())?);
    let mut plan = Handover { owner, board: board.address(), roles, entry, argument: Vec::new() };
    encode(argument, &mut plan.argument)?;
    let mut bytes = Vec::new();
    encode(&plan, &mut bytes)?;
    let segment = Segment::create("plan", bytes.len())?;
    segment
        .slice::<AtomicU8>(0, bytes.len())
        .iter()
        .zip(bytes)
        .for_each(|(cell, byte)| cell.store(byte, Relaxed));

    let mut command = Command::new("/proc/self/exe");
    command.env(VARIABLE, serde_json::to_string(&segment.address()).map_err(Error::invalid)?);
    let mut arguments = std::env::args_os();
    command.arg0(arguments.next().unwrap_or_default()).args(arguments).stdin(Stdio::null()).process_group(0);
    let child = command.spawn().cannot("start the supervisor")?;
    Ok((Pid::from_raw(child.id() as i32), segment))
}

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = constructor;

extern "C" fn constructor() {
    let Some(address) = std::env::var_os(VARIABLE) else { return };
    // SAFETY: reads a value that the kernel gave the process.
    if unsafe { libc::getauxval(libc::AT_SECURE) } != 0 {
        // A privileged program must not run what its caller's environment points to.
        exit(1);
    }
    let _ = SigSet::all().thread_set_mask();
    let address = serde_json::from_slice(address.as_encoded_bytes()).map_err(Error::invalid);
    exit(address.and_then(become_supervisor).unwrap_or_else(|error| {
        eprintln!("ringfeed: the supervisor cannot start: {error}");
        1
    }))
}

/// Runs user code that may take long, while a thread does the watching that the loop does later.
fn while_owner_lives<T>(board: &Board, owner: Pid, code: impl FnOnce() -> T) -> Result<T> {
    let (owner_fd, (done, working)) = (pidfd(owner)?, std::io::pipe().cannot("open a pipe")?);
    let watch = || {
        let mut sources = [done.as_fd(), owner_fd.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        let mut waited = 0;
        while getppid() == owner && sources[0].any() != Some(true) {
            if poll(&mut sources, STALL.as_millis() as u16) == Ok(0) {
                waited += STALL.as_secs();
                let _ = board
                    .notices()
                    .producer()
                    .try_push(&format!("the supervisor has been opening the data for {waited} s"));
            }
        }
        if getppid() != owner {
            for_each_child(getpid(), &mut kill_tree);
            sweep();
            exit(1);
        }
    };
    Ok(std::thread::scope(|scope| {
        scope.spawn(watch);
        let made = code();
        // A helper that the code forked may hold the pipe open, so closing it would not do.
        let _ = (&working).write_all(b"!");
        made
    }))
}

fn become_supervisor(address: Address) -> Result<i32> {
    let segment = Segment::attach(address)?;
    let bytes: Vec<_> =
        segment.slice::<AtomicU8>(0, segment.size()).iter().map(|cell| cell.load(Relaxed)).collect();
    let Handover { owner, board, roles, entry, argument } = decode(&bytes)?;
    drop((segment, bytes));
    let board = Board::attach(board)?;
    let prepare = || {
        check_single_threaded("a library that starts threads as it is loaded rules out worker processes")?;
        // SAFETY: this is the only thread. Programs that workers start must not see the variable.
        unsafe { std::env::remove_var(VARIABLE) };
        // SAFETY: the offset came from an `Entry` in this same executable.
        let entry = unsafe { std::mem::transmute::<*const (), Entry>(address_at(entry)) };
        let body = while_owner_lives(&board, Pid::from_raw(owner), || catch_panic(|| entry(&argument)))?
            .map_err(|message| {
            Error::new(ErrorKind::Process, format_args!("the supervisor panicked: {message}"))
        })??;
        check_single_threaded("the function that opens the data must not leave threads running")?;
        with_own_offsets(body)
    };
    Ok(match prepare() {
        Ok(body) => supervise(&board, roles, Pid::from_raw(owner), Pid::from_raw(owner), body),
        Err(error) => {
            board.fail(OWNER, &error);
            1
        }
    })
}
