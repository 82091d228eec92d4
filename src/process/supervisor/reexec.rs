//! Starts a supervisor for a program that has threads and so cannot fork.
//!
//! The program's own executable is run again. A constructor in this crate sees a variable in the
//! environment and becomes the supervisor before `main`, so the program needs no set-up call.
//! It first runs the executable's remaining constructors, which the user's code may rely on.

use std::ffi::{c_char, c_int};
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

use super::call::{Call, RawCall};
use super::main_loop::{STALL, supervise};
use super::pidfd;
use crate::error::{Attempt, Error, ErrorKind, Result, catch_panic};
use crate::process::fork::{check_single_threaded, exit};
use crate::process::offsets::with_own_offsets;
use crate::process::tree::{for_each_child, kill_tree};
use crate::process::{Board, Body, OWNER, Role};
use crate::shm::{Address, Segment, decode, encode, sweep};

const VARIABLE: &str = "RINGFEED_SUPERVISOR";

/// What the owner tells the new supervisor.
#[derive(Serialize, Deserialize)]
struct Handover {
    owner: i32,
    board: Address,
    roles: Vec<Role>,
    /// A call that gives a `Result<Body<'static>>`.
    body: RawCall,
}

/// Returns the new process, and memory that must live until it has started.
pub(super) fn start(
    board: &Board,
    roles: Vec<Role>,
    body: Call<Result<Body<'static>>>,
) -> Result<(Pid, Segment)> {
    let handover =
        Handover { owner: getpid().as_raw(), board: board.address(), roles, body: body.into_raw()? };
    let mut bytes = Vec::new();
    encode(&handover, &mut bytes)?;
    let segment = Segment::create("handover", bytes.len())?;
    for (cell, byte) in segment.slice::<AtomicU8>(0, bytes.len()).iter().zip(bytes) {
        cell.store(byte, Relaxed);
    }

    let mut command = Command::new("/proc/self/exe");
    command.env(VARIABLE, serde_json::to_string(&segment.address()).map_err(Error::invalid)?);
    let mut arguments = std::env::args_os();
    command.arg0(arguments.next().unwrap_or_default()).args(arguments).stdin(Stdio::null()).process_group(0);
    let child = command.spawn().cannot("start the supervisor")?;
    Ok((Pid::from_raw(child.id() as i32), segment))
}

/// A function that runs before `main`. glibc passes it the arguments and the environment, and musl nothing.
type Constructor = unsafe extern "C" fn(c_int, *const *const c_char, *const *const c_char);

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTORS: [Constructor; 1 + cfg!(test) as usize] = [
    constructor,
    #[cfg(test)]
    tests::later_constructor,
];

// The linker marks the end of an executable's constructors. A shared library may lack the mark, and only
// assembly can refer to a symbol that may be missing.
std::arch::global_asm!(
    ".weak __init_array_end",
    ".hidden __init_array_end",
    ".pushsection .data.rel.ro, \"aw\"",
    ".balign 8",
    ".weak RINGFEED_CONSTRUCTORS_END",
    ".hidden RINGFEED_CONSTRUCTORS_END",
    "RINGFEED_CONSTRUCTORS_END: .dc.a __init_array_end",
    ".popsection",
);

unsafe extern "C" {
    static RINGFEED_CONSTRUCTORS_END: *const Constructor;
}

/// The constructors that the C library would run after ringfeed's.
fn later_constructors() -> &'static [Constructor] {
    // SAFETY: the loader has set the value, and nothing changes it.
    let end = unsafe { RINGFEED_CONSTRUCTORS_END };
    let count = end.addr().saturating_sub(CONSTRUCTORS.as_ptr().addr()) / size_of::<Constructor>();
    // SAFETY: the linker's array holds ringfeed's constructor, and only constructors from there to `end`.
    if count == 0 { &[] } else { unsafe { std::slice::from_raw_parts(end.sub(count - 1), count - 1) } }
}

unsafe extern "C" fn constructor(
    count: c_int,
    arguments: *const *const c_char,
    environment: *const *const c_char,
) {
    let Some(address) = std::env::var_os(VARIABLE) else { return };
    // SAFETY: reads a value that the kernel gave the process.
    if unsafe { libc::getauxval(libc::AT_SECURE) } != 0 {
        // A privileged program must not run what its caller's environment points to.
        exit(1);
    }
    let _ = SigSet::all().thread_set_mask();
    // SAFETY: only a constructor could have started another thread, and the supervisor refuses to go on then.
    // No program that is started from here may see the variable.
    unsafe { std::env::remove_var(VARIABLE) };
    for later in later_constructors() {
        // SAFETY: the C library would make the same call next.
        unsafe { later(count, arguments, environment) };
    }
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
    let Handover { owner, board, roles, body } = decode(&bytes)?;
    drop((segment, bytes));
    let board = Board::attach(board)?;
    let prepare = || {
        check_single_threaded("a library that starts threads as it is loaded rules out worker processes")?;
        // SAFETY: `start` made the call, with this type, in a run of this same executable.
        let make = || catch_panic(|| unsafe { body.run::<Result<Body<'static>>>() }?);
        let body = while_owner_lives(&board, Pid::from_raw(owner), make)?.map_err(|message| {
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

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicU32;
    use std::time::Duration;

    use super::*;
    use crate::process::{RoleKind, Supervisor};

    static RUNS: AtomicU32 = AtomicU32::new(0);

    pub unsafe extern "C" fn later_constructor(_: c_int, _: *const *const c_char, _: *const *const c_char) {
        RUNS.fetch_add(1, Relaxed);
    }

    #[test]
    fn a_constructor_that_is_linked_later_has_run_once_when_the_workers_body_is_made() {
        let report = |()| -> Result<Body<'static>> {
            Err(Error::invalid(format_args!("{} runs", RUNS.load(Relaxed))))
        };
        let (board, roles) = (Board::create(1, 1).unwrap(), vec![Role::new(RoleKind::Worker, "", None)]);
        let supervisor = Supervisor::reexec(&board, roles, Call::new(report, &()).unwrap()).unwrap();
        assert!(supervisor.has_exited(Duration::from_secs(60)));
        assert_eq!(supervisor.check().unwrap_err().to_string(), "1 runs");
    }
}
