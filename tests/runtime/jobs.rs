//! The job pool.

use std::sync::mpsc;
use std::time::Duration;

use nix::sys::signal::{Signal, kill, raise};
use nix::unistd::getpid;
use ringfeed::{BoxError, ErrorKind, Job, Pool};

use crate::support::*;

fn adder(offset: u64) -> Result<impl FnMut(u64) -> u64, BoxError> {
    Ok(move |number| number + offset)
}

/// A pool whose one worker has started a job that never ends.
fn stuck() -> (Pool<(), u8>, Job<u8>) {
    let started = Counter::new();
    let work = |(): ()| -> u8 {
        started.bump();
        hang()
    };
    let pool = Pool::builder().workers(1).open(work).unwrap();
    let job = pool.submit(&());
    started.wait_for(1);
    (pool, job)
}

tests!(
    fn results_are_right_for_every_size_while_workers_are_killed() {
        let pool = Pool::builder().workers(3).retries(99).open(|bytes: Vec<u8>| bytes.repeat(2)).unwrap();
        let argument = |number: usize| vec![number as u8; [0, 9, 40_000, 300_000][number % 4] + number];
        let jobs: Vec<_> = (0..400).map(|number| pool.submit(&argument(number))).collect();
        for (number, job) in jobs.into_iter().enumerate() {
            assert_eq!(job.wait().unwrap(), argument(number).repeat(2));
            if number % 20 == 0 {
                kill_own(&format!("rf:worker-{}", number % 3));
            }
        }
        let status = pool.status();
        assert_eq!((status.submitted, status.done, status.in_flight), (400, 400, 0));
        assert_eq!(status.workers.iter().map(|worker| worker.jobs).sum::<u64>(), 400);
    }

    fn by_default_no_job_runs_twice_and_only_started_ones_fail_whenever_workers_are_killed() {
        let runs: Vec<_> = (0..3000).map(|_| Counter::new()).collect();
        let work = |number: usize| {
            runs[number].bump();
            if number == 7 {
                crash();
            }
            number
        };
        let pool = Pool::builder().workers(2).open(work).unwrap();
        let (mut kills, mut failed) = (0, Vec::new());
        for start in (0..runs.len()).step_by(100) {
            let jobs: Vec<_> = (start..start + 100).map(|number| (number, pool.submit(&number))).collect();
            for (number, job) in jobs {
                if number % 100 == 20 {
                    kill_own(&format!("rf:worker-{}", kills % 2));
                    kills += 1;
                }
                match job.wait() {
                    Ok(result) => assert_eq!((result, runs[number].get()), (number, 1)),
                    Err(error) => failed.push((number, error.to_string())),
                }
            }
        }
        assert!(failed.len() <= 1 + kills && failed[0].0 == 7, "{failed:?}");
        assert!(failed[0].1.contains("SIGSEGV") && failed[0].1.contains("`retries`"), "{failed:?}");
        assert!(runs.iter().all(|count| count.get() <= 1) && pool.status().retries == 0);
    }

    fn a_job_is_retried_three_times_and_then_fails_alone_with_its_history() {
        let attempts = Counter::new();
        let work = |number: u64| match number {
            1 if attempts.bump() == 1 => hang(),
            1 => {
                crash();
                Ok(0)
            }
            2 => panic!("no twos"),
            3 => Err("odd".to_owned()),
            _ => Ok(number),
        };
        let pool =
            Pool::builder().workers(2).retries(3).deadline(Duration::from_millis(500)).open(work).unwrap();
        let [first, lost, panicked, refused, last] =
            [0, 1, 2, 3, 4].map(|number| pool.submit(&number).wait());
        assert_eq!((first, refused, last), (Ok(Ok(0)), Ok(Err("odd".to_owned())), Ok(Ok(4))));
        assert_eq!(panicked.unwrap_err().to_string(), "job 2 panicked: no twos");
        let story = lost.unwrap_err().to_string();
        assert_eq!(
            (story.matches("died of SIGSEGV").count(), story.matches("deadline").count()),
            (3, 1),
            "{story}"
        );
        assert_eq!((attempts.get(), pool.status().retries), (4, 3));
    }

    fn a_backup_wins_and_the_straggler_is_killed() {
        for is_suspended in [false, true] {
            let attempts = Counter::new();
            let work = |number: u64| {
                if number == 9 && attempts.bump() == 0 {
                    is_suspended.then(|| raise(Signal::SIGSTOP));
                    hang();
                }
                number
            };
            let pool = Pool::builder().workers(2).backups(true).open(work).unwrap();
            let before = ["rf:worker-0", "rf:worker-1"].map(|role| find(getpid(), role));
            let jobs: Vec<_> = (0..30).map(|number| pool.submit(&number)).collect();
            assert!(jobs.into_iter().map(|job| job.wait().unwrap()).eq(0..30));
            eventually("the loser is gone", || !before.into_iter().all(is_alive));
            assert!(pool.status().backups >= 1);
        }
    }

    fn a_backups_failure_does_not_fail_its_job() {
        for is_crash in [false, true] {
            let attempts = Counter::new();
            let work = |number: u64| {
                match (number == 9).then(|| attempts.bump()) {
                    Some(0) => {
                        attempts.wait_for(2);
                        std::thread::sleep(Duration::from_millis(200));
                    }
                    Some(_) if is_crash => crash(),
                    Some(_) => panic!("only the backup does this"),
                    None => {}
                }
                number
            };
            let pool = Pool::builder().workers(2).backups(true).open(work).unwrap();
            assert!((0..10).map(|number| pool.submit(&number).wait().unwrap()).eq(0..10));
            assert_eq!(attempts.get(), 2);
        }
    }

    fn a_suspended_idle_worker_holds_up_no_job() {
        let pool = Pool::builder().workers(2).open(|number: u64| number).unwrap();
        kill(find(getpid(), "rf:worker-0"), Signal::SIGSTOP).unwrap();
        assert!((0..200).map(|number| pool.submit(&number).wait().unwrap()).eq(0..200));
    }

    fn a_job_can_be_cancelled_until_it_starts_and_a_detached_pool_goes_on() {
        let (started, gate, (sender, statuses)) = (Counter::new(), Counter::new(), mpsc::channel());
        let builder = Pool::builder()
            .workers(1)
            .on_status(Duration::ZERO, move |status| drop(sender.send(status.to_string())));
        let pool = builder.open(|(): ()| (started.bump(), gate.wait_for(1)).0).unwrap();
        let [running, handed_out, queued, last] = [(); 4].map(|()| pool.submit(&()));
        started.wait_for(1);
        assert_eq!([&running, &handed_out, &queued].map(|job| job.cancel()), [false, true, true]);
        assert!(statuses.iter().any(|line| line == "2 of 4 done, 1 in flight"));
        let running = running.wait_timeout(Duration::from_millis(10)).unwrap_err();
        pool.detach();
        gate.bump();
        assert_eq!((running.wait(), last.wait()), (Ok(0), Ok(1)));
        assert_eq!(handed_out.wait().unwrap_err().to_string(), "job 1 was cancelled");
        eventually("the workers end", || descendants(getpid()).is_empty());
    }

    fn dropping_a_pool_kills_its_jobs() {
        let (pool, job) = stuck();
        drop(pool);
        assert_eq!((job.wait().unwrap_err().kind(), descendants(getpid())), (ErrorKind::Job, Vec::new()));
    }

    fn a_dead_supervisor_fails_the_open_jobs_and_one_that_is_submitted_as_the_pool_ends() {
        let (pool, job) = stuck();
        run_ahead_of_other_threads();
        kill_own("rf:supervisor");
        for error in [job.wait().unwrap_err(), pool.submit(&()).wait().unwrap_err()] {
            assert_eq!(error.kind(), ErrorKind::Process, "{error}");
        }
    }

    fn a_program_with_threads_has_pools_of_threads_and_of_processes() {
        let threads =
            Pool::builder().workers(2).open_threads(|number: u64| (number, std::process::id())).unwrap();
        assert!(Pool::builder().open(|number: u64| number).err().unwrap().to_string().contains("open_with"));
        let processes = Pool::builder().workers(2).open_with(adder, 5).unwrap();
        let jobs = (threads.submit(&7), processes.submit(&7));
        threads.join();
        processes.join();
        assert_eq!((jobs.0.wait(), jobs.1.wait()), (Ok((7, std::process::id())), Ok(12)));
    }
);
