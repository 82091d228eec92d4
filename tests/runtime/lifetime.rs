//! Nothing is left behind, whoever dies.

use std::io::{Read, Seek, SeekFrom, Write};
use std::process::Command;
use std::time::Duration;

use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::{Pid, getpid, setpgid};
use ringfeed::{ErrorKind, Loader};

use crate::support::*;

/// Starts three helpers: a child, a child in a session of its own, and a daemon.
fn start_helpers() {
    #[allow(clippy::zombie_processes)]
    Command::new("sh")
        .args(["-c", "setsid -f sleep 300; setsid sleep 300 & exec sleep 300"])
        .spawn()
        .unwrap();
}

fn helpers_of(root: Pid) -> Vec<Pid> {
    descendants(root).into_iter().filter(|(_, name)| name == "sleep").map(|(pid, _)| pid).collect()
}

/// A program that is busy elsewhere while its two workers, each with helpers, are stuck.
/// Returns it and all its descendants.
fn stuck_program() -> (Pid, Vec<Pid>) {
    let owner = fork(|| {
        setpgid(getpid(), getpid()).unwrap();
        let stuck = hooked(100, |index| {
            if index > 0 {
                start_helpers();
                hang();
            }
            Ok(())
        });
        let mut loader = Loader::builder().workers(2).open(stuck).unwrap();
        loader.epoch().take(2).for_each(drop);
        hang();
    });
    eventually("the helpers run", || helpers_of(owner).len() == 6);
    (owner, descendants(owner).into_iter().map(|(pid, _)| pid).collect())
}

#[track_caller]
fn assert_gone_soon(processes: &[Pid]) {
    assert!(within(Duration::from_secs(2), || !processes.iter().copied().any(is_alive)));
}

fn has_board(owner: Pid) -> bool {
    std::path::Path::new(&format!("/dev/shm/ringfeed.board.{owner}.0")).exists()
}

/// A mutex that all processes forked later share.
#[derive(Clone, Copy)]
struct SharedMutex(usize);

impl SharedMutex {
    fn new() -> Self {
        use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the mapping has room for a mutex and is never unmapped, and the attributes are initialised.
        unsafe {
            let memory = mmap_anonymous(std::ptr::null_mut(), 4096, access, MapFlags::SHARED).unwrap();
            let mut attributes = std::mem::zeroed();
            libc::pthread_mutexattr_init(&mut attributes);
            libc::pthread_mutexattr_setpshared(&mut attributes, libc::PTHREAD_PROCESS_SHARED);
            libc::pthread_mutex_init(memory.cast(), &attributes);
            Self(memory.expose_provenance())
        }
    }

    fn hold(self, code: impl FnOnce()) {
        let mutex = std::ptr::with_exposed_provenance_mut(self.0);
        // SAFETY: `new` has initialised it.
        unsafe { libc::pthread_mutex_lock(mutex) };
        code();
        // SAFETY: this thread has locked it.
        unsafe { libc::pthread_mutex_unlock(mutex) };
    }
}

/// Each of two samples seeks to its own byte of a file, and reads it once the other has sought too.
fn seeking(_: ()) -> Result<Numbers, ringfeed::BoxError> {
    let mut written = tempfile::NamedTempFile::new()?;
    written.write_all(&[0, 1])?;
    let (file, sought) = (std::fs::File::open(written.path())?, Counter::new());
    Ok(hooked(2, move |index| {
        (&file).seek(SeekFrom::Start(index as u64))?;
        sought.bump();
        sought.wait_for(2);
        let mut byte = [9];
        (&file).read_exact(&mut byte)?;
        assert_eq!(byte, [index as u8]);
        Ok(())
    }))
}

tests!(
    fn workers_write_over_a_files_old_contents_in_turn() {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(&[9; 4]).unwrap();
        file.rewind().unwrap();
        let copy = file.try_clone().unwrap();
        let both = Counter::new();
        let writing = hooked(2, move |index| {
            // The loader goes on into later epochs.
            if both.bump() >= 2 {
                return Ok(());
            }
            both.wait_for(2);
            Ok((&copy).write_all(&[index as u8])?)
        });
        all_rows(Loader::builder().batch_size(1).workers(2).open(writing).unwrap().epoch());
        let mut bytes = Vec::new();
        file.rewind().unwrap();
        file.read_to_end(&mut bytes).unwrap();
        bytes.sort_unstable();
        assert_eq!(bytes, [0, 1, 9, 9]);
    }

    fn forked_and_launched_workers_have_their_own_offsets_in_open_files() {
        let options = Loader::builder().batch_size(1).workers(2);
        assert_eq!(all_rows(options.open(seeking(()).unwrap()).unwrap().epoch()).len(), 2);
        assert_eq!(all_rows(options.open_with(seeking, ()).unwrap().epoch()).len(), 2);
    }

    fn workers_and_their_owner_add_to_a_temporary_file_in_turn() {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(&[20]).unwrap();
        let theirs = file.try_clone().unwrap();
        let writing = hooked(20, move |index| Ok((&theirs).write_all(&[index as u8])?));
        all_rows(Loader::builder().batch_size(1).workers(2).open(writing).unwrap().epoch());
        file.write_all(&[21]).unwrap();
        let mut written = Vec::new();
        file.rewind().unwrap();
        file.read_to_end(&mut written).unwrap();
        written.sort_unstable();
        // The workers read ahead into the next epoch.
        written.dedup();
        assert_eq!(written, Vec::from_iter(0..22));
    }

    fn a_death_inside_a_mutex_is_an_error_that_names_it() {
        let (mutex, deaths) = (SharedMutex::new(), Counter::new());
        let locking = hooked(9, move |index| {
            mutex.hold(|| {
                if index == 4 && deaths.bump() == 0 {
                    kill(getpid(), Signal::SIGKILL).unwrap();
                }
            });
            Ok(())
        });
        let options = Loader::builder().batch_size(1).workers(1).deadline(Duration::from_secs(2));
        let error = options.open(locking).unwrap().epoch().find_map(Result::err).unwrap();
        let story = "prefetch-0 died of SIGKILL on sample 4 while it held a lock";
        assert!(error.kind() == ErrorKind::Process && error.to_string().starts_with(story), "{error}");
    }

    fn a_program_that_calls_exit_lets_a_busy_worker_finish_its_sample() {
        let (started, go, finished) = (Counter::new(), Counter::new(), Counter::new());
        let owner = fork(|| {
            let patient = hooked(2, move |index| {
                if index == 1 {
                    started.bump();
                    go.wait_for(1);
                    finished.bump();
                }
                Ok(())
            });
            let mut loader = Loader::builder().batch_size(1).workers(1).open(patient).unwrap();
            loader.epoch().next().unwrap().unwrap();
            started.wait_for(1);
            std::process::exit(0);
        });
        started.wait_for(1);
        assert!(!within(Duration::from_millis(500), || !is_alive(owner)));
        go.bump();
        succeeds(owner);
        assert!(finished.get() > 0);
    }

    fn killing_the_owner_and_its_group_leaves_nothing() {
        let (owner, processes) = stuck_program();
        assert!(processes.len() == 9 && has_board(owner));
        killpg(owner, Signal::SIGKILL).unwrap();
        assert_gone_soon(&processes);
        assert!(!has_board(owner));
    }

    fn killing_the_supervisor_leaves_nothing_even_if_the_owner_never_looks() {
        let (owner, processes) = stuck_program();
        kill(owner, Signal::SIGSTOP).unwrap();
        let worker = find(owner, "rf:prefetch-0");
        eventually("the workers are suspended with their owner", || stat(worker).unwrap().1 == 'T');
        kill(find(owner, "rf:supervisor"), Signal::SIGKILL).unwrap();
        assert_gone_soon(&processes);

        // With both dead, the board's name stays until the next run.
        kill(owner, Signal::SIGKILL).unwrap();
        wait(owner);
        drop(Loader::builder().open(numbers(1)).unwrap());
        assert!(!has_board(owner) && !has_board(getpid()));
    }

    fn killing_the_owner_ends_a_supervisor_that_is_still_opening_the_data() {
        let stuck_elsewhere = |owner| {
            if owner != std::process::id() {
                Command::new("sleep").arg("300").status()?;
            }
            Ok(numbers(1))
        };
        let owner = fork(|| {
            drop(Loader::builder().open_with(stuck_elsewhere, std::process::id()).unwrap().epoch().next())
        });
        eventually("the helper runs", || helpers_of(owner).len() == 1);
        let processes: Vec<_> = descendants(owner).into_iter().map(|(pid, _)| pid).collect();
        kill(owner, Signal::SIGKILL).unwrap();
        assert_gone_soon(&processes);
    }

    fn the_supervisors_death_is_an_error_and_the_state_resumes() {
        let options = Loader::builder().batch_size(4).workers(2);
        let mut loader = options.open(numbers(400)).unwrap();
        let mut seen = all_rows(loader.epoch().take(3));
        kill_own("rf:supervisor");
        let (good, bad): (Vec<_>, Vec<_>) = loader.epoch().partition(Result::is_ok);
        assert!(matches!(&bad[..], [Err(error)] if error.kind() == ErrorKind::Process), "{bad:?}");
        seen.extend(all_rows(good.into_iter()));
        seen.extend(all_rows(options.resume(loader.state()).open(numbers(400)).unwrap().epoch()));
        assert!(seen.concat().into_iter().map(|row| row.0).eq(0..400));
    }

    fn a_dead_workers_helpers_end_with_it_and_no_others_do() {
        let (owner, _) = stuck_program();
        let [first, second] = ["rf:prefetch-0", "rf:prefetch-1"].map(|role| find(owner, role));
        let (doomed, spared) = (helpers_of(first), helpers_of(second));
        assert_eq!((doomed.len(), spared.len()), (3, 3));
        kill(first, Signal::SIGKILL).unwrap();
        assert_gone_soon(&doomed);
        assert!(spared.into_iter().all(is_alive));
    }

    fn dropping_a_loader_ends_a_stuck_worker_after_the_grace_period() {
        let is_stuck = Counter::new();
        let stuck = hooked(10, move |index| {
            if index == 1 {
                start_helpers();
                is_stuck.bump();
                hang();
            }
            Ok(())
        });
        let mut loader = Loader::builder().workers(1).open(stuck).unwrap();
        loader.epoch().next().unwrap().unwrap();
        is_stuck.wait_for(1);
        eventually("the helpers run", || helpers_of(getpid()).len() == 3);
        let processes = descendants(getpid());
        drop(loader);
        assert!(processes.len() == 5 && !processes.into_iter().any(|(pid, _)| is_alive(pid)));
    }

    fn workers_leave_the_terminals_and_slurms_signals_to_the_owner() {
        let mut loader = Loader::builder().batch_size(4).workers(2).open(numbers(400)).unwrap();
        find(getpid(), "rf:prefetch-1");
        for (pid, _) in descendants(getpid()) {
            for signal in [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP, Signal::SIGUSR1, Signal::SIGUSR2]
            {
                kill(pid, signal).unwrap();
            }
        }
        assert_eq!((all_rows(loader.epoch()).len(), loader.restarts()), (100, 0));
    }

    fn time_spent_suspended_counts_against_no_deadline() {
        let (started, go) = (Counter::new(), Counter::new());
        let owner = fork(|| {
            let patient = hooked(1, move |_| {
                started.bump();
                go.wait_for(1);
                Ok(())
            });
            let mut loader =
                Loader::builder().workers(1).deadline(Duration::from_secs(3)).open(patient).unwrap();
            assert_eq!((all_rows(loader.epoch()).len(), loader.restarts()), (1, 0));
        });
        started.wait_for(1);
        kill(owner, Signal::SIGSTOP).unwrap();
        std::thread::sleep(Duration::from_secs(4));
        go.bump();
        kill(owner, Signal::SIGCONT).unwrap();
        succeeds(owner);
    }
);
