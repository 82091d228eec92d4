//! Named tensors between processes that share nothing else.

use std::fs::{File, Permissions};
use std::os::unix::fs::PermissionsExt;

use nix::sys::signal::{Signal, kill, raise};
use ringfeed::{ErrorKind, SharedTensor};

use crate::support::*;

fn name() -> String {
    format!("test-{}", std::process::id())
}

fn path_of(name: &str) -> std::path::PathBuf {
    format!("/dev/shm/ringfeed.tensor.{name}").into()
}

fn exists(name: &str) -> bool {
    path_of(name).exists()
}

fn sevens(name: &str, before: impl FnOnce()) -> SharedTensor<i32> {
    let tensor = SharedTensor::open_or_create(name, &[100, 3], |mut values| {
        before();
        values.fill(7);
        Ok(())
    });
    tensor
        .inspect(|tensor| assert_eq!(tensor.view(), ringfeed::ndarray::ArrayD::from_elem(vec![100, 3], 7)))
        .unwrap()
}

tests!(
    fn racing_programs_fill_a_tensor_once_and_the_last_one_removes_it() {
        let (name, fills, holders) = (name(), Counter::new(), Counter::new());
        let program = || {
            let _tensor = sevens(&name, || _ = fills.bump());
            holders.bump();
            holders.wait_for(4);
        };
        [(); 4].map(|()| fork(program)).into_iter().for_each(succeeds);
        assert_eq!((fills.get(), exists(&name)), (1, false));
    }

    fn a_tensor_outlives_its_creator_and_a_forked_childs_copy() {
        let (name, steps) = (name(), Counter::new());
        let creator = fork(|| {
            let _tensor = sevens(&name, || ());
            steps.bump();
            steps.wait_for(2);
        });
        steps.wait_for(1);
        let mut tensor = Some(SharedTensor::<i32>::open(&name).unwrap());
        steps.bump();
        succeeds(creator);
        succeeds(fork(|| assert_eq!(tensor.take().unwrap().as_slice(), [7; 300])));
        assert_eq!(SharedTensor::<i32>::open(&name).unwrap().as_slice(), [7; 300]);
        assert!(SharedTensor::<f32>::open(&name).unwrap_err().to_string().contains("holds i32, not f32"));
        assert!(
            SharedTensor::<i32>::open_or_create(&name, &[3], |_| Ok(()))
                .unwrap_err()
                .to_string()
                .contains("[100, 3]")
        );
    }

    fn a_creator_that_is_killed_midway_is_replaced() {
        let (name, filling) = (name(), Counter::new());
        let creator = fork(|| {
            sevens(&name, || {
                filling.bump();
                hang();
            });
        });
        filling.wait_for(1);
        let waiter = fork(|| drop(sevens(&name, || _ = filling.bump())));
        kill(creator, Signal::SIGKILL).unwrap();
        succeeds(waiter);
        assert_eq!((filling.get(), exists(&name)), (2, false));
    }

    fn a_wait_for_a_suspended_creator_is_reported_and_ends_when_it_goes_on() {
        let (name, log) = (name(), tempfile::NamedTempFile::new().unwrap());
        let done = Counter::new();
        let creator = fork(|| {
            let _tensor = sevens(&name, || raise(Signal::SIGSTOP).unwrap());
            done.wait_for(1);
        });
        eventually("the creator is suspended", || stat(creator).is_some_and(|(_, state, _)| state == 'T'));
        let waiter = fork(|| {
            nix::unistd::dup2_stderr(&log).unwrap();
            sevens(&name, || panic!("it is filled twice"));
            done.bump();
        });
        let warning = format!("process {creator}, which is suspended, to fill tensor `{name}`");
        eventually("the waiter warns", || std::fs::read_to_string(&log).unwrap().contains(&warning));
        kill(creator, Signal::SIGCONT).unwrap();
        succeeds(waiter);
        succeeds(creator);
    }

    fn a_tensor_that_another_user_could_change_is_refused() {
        let name = name();
        let (_tensor, path) = (sevens(&name, || ()), path_of(&name));
        let assert_refused = |words: &str| {
            let created = SharedTensor::<i32>::open_or_create(&name, &[100, 3], |_| Ok(()));
            for error in [SharedTensor::<i32>::open(&name).unwrap_err(), created.unwrap_err()] {
                assert!(error.to_string().contains(words), "{error}");
            }
        };
        std::fs::set_permissions(&path, Permissions::from_mode(0o666)).unwrap();
        assert_refused("other users can write it");
        std::fs::set_permissions(&path, Permissions::from_mode(0o600)).unwrap();
        // Only root can give a file away.
        if rustix::process::geteuid().is_root() && std::os::unix::fs::chown(&path, Some(4321), None).is_ok() {
            assert_refused("it belongs to user 4321");
            std::os::unix::fs::chown(&path, Some(0), None).unwrap();
        }
        assert_eq!(SharedTensor::<i32>::open(&name).unwrap().as_slice(), [7; 300]);
    }

    fn a_name_that_stays_locked_is_an_error_and_not_a_hang() {
        let name = name();
        let file = File::create_new(path_of(&name)).unwrap();
        file.set_permissions(Permissions::from_mode(0o600)).unwrap();
        file.lock().unwrap();
        let error = SharedTensor::<i32>::open(&name).unwrap_err();
        std::fs::remove_file(path_of(&name)).unwrap();
        assert!(error.to_string().contains("keeps it locked"), "{error}");
    }

    fn a_tensor_too_large_for_dev_shm_is_an_error_and_not_a_bus_error() {
        assert!(SharedTensor::<u8>::open("../etc").unwrap_err().to_string().contains("no tensor name"));
        if mount_private("/dev/shm".as_ref(), 1) {
            let error = SharedTensor::<u8>::open_or_create("large", &[2 << 20], |_| Ok(())).unwrap_err();
            assert!(error.kind() == ErrorKind::Memory && !exists("large"), "{error}");
        }
    }
);
