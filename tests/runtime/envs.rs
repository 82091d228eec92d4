//! Environments in workers, driven in each of the three ways.

use std::time::Duration;

use ringfeed::{
    Actions, BoxError, Classic, End, Env, EnvPool, EnvPoolBuilder, EnvSpec, ErrorKind, Game, Quota, Step,
};

use crate::support::*;

/// It observes its index, its steps in this episode and its seed. Episodes last `3 + index` steps and
/// end in a termination if the index is even. The reward is the action.
struct Count<Hook> {
    state: [f32; 3],
    hook: Hook,
}

impl<Hook: Fn(usize, usize) -> Result<(), BoxError>> Env for Count<Hook> {
    fn reset(&mut self, seed: Option<u64>, observation: &mut [f32]) -> Result<(), BoxError> {
        self.state = [self.state[0], 0.0, seed.map_or(self.state[2], |seed| seed as f32)];
        observation.copy_from_slice(&self.state);
        Ok(())
    }

    fn step(&mut self, action: &[f32], observation: &mut [f32]) -> Result<Step, BoxError> {
        self.state[1] += 1.0;
        let (index, steps) = (self.state[0] as usize, self.state[1] as usize);
        observation.fill(-1.0);
        (self.hook)(index, steps)?;
        observation.copy_from_slice(&self.state);
        let is_over = steps == 3 + index;
        Ok(Step::new(action[0].into())
            .terminated(is_over && index % 2 == 0)
            .truncated(is_over && index % 2 == 1))
    }
}

/// The policy's one parameter is its action.
fn counters(envs: usize, workers: usize) -> EnvPoolBuilder {
    let builder = EnvPool::builder(EnvSpec::new(3, Actions::Discrete(100)), envs).workers(workers);
    builder.policy(1, |parameters, _, _, actions| actions.fill(parameters[0]))
}

fn open(
    builder: EnvPoolBuilder,
    hook: impl Fn(usize, usize) -> Result<(), BoxError> + Copy + Send + 'static,
) -> EnvPool {
    let mut pool = builder.open(move |index| Ok(Count { state: [index as f32, 0.0, 0.0], hook })).unwrap();
    pool.reset(10).unwrap();
    pool
}

fn calm(_: usize, _: usize) -> Result<(), BoxError> {
    Ok(())
}

type Fault = fn() -> Result<(), BoxError>;

const FAULTS: [(Fault, &str); 4] = [
    (|| Err("no such joint".into()), "environment 3 in step failed: no such joint"),
    (|| panic!("too far"), "environment 3 in step panicked: too far"),
    (
        || {
            crash();
            Ok(())
        },
        "env-1 died of SIGSEGV on environment 3 in step",
    ),
    (|| hang(), "env-1 passed its deadline of 500ms on environment 3 in step"),
];

tests!(
    fn lock_step_resets_at_once_and_keeps_the_last_observation() {
        let mut pool = open(counters(2, 2), calm);
        pool.step(&[0.0, 0.0]).unwrap();
        pool.step(&[0.0, 0.0]).unwrap();
        let steps = pool.step(&[7.0, 8.0]).unwrap();
        assert_eq!(
            (&steps.rewards[..], &steps.ends[..]),
            (&[7.0, 8.0][..], &[Some(End::Terminated), None][..])
        );
        assert_eq!(steps.observations, [0.0, 0.0, 10.0, 1.0, 3.0, 11.0]);
        assert_eq!(steps.next_observations, [0.0, 3.0, 10.0, 1.0, 3.0, 11.0]);
        assert_eq!(pool.step(&[0.0, 0.0]).unwrap().ends, [None, Some(End::Truncated)]);
    }

    fn steps_and_rounds_are_the_same_at_any_worker_count() {
        let play = |workers| {
            let builder = EnvPool::builder(Game::CartPole.spec(), 7).workers(workers).policy(
                0,
                |_, _, seeds, actions| {
                    actions.iter_mut().zip(seeds).for_each(|(action, seed)| *action = (seed % 2) as f32);
                },
            );
            let mut pool = builder.open(|_| Ok(Classic::new(Game::CartPole))).unwrap();
            pool.reset(1).unwrap();
            let steps: Vec<_> = (0..50).map(|_| pool.step(&[1.0; 7]).unwrap().clone()).collect();
            (steps, pool.round(&[], Quota::Steps(400)).unwrap(), pool.step(&[0.0; 7]).unwrap().clone())
        };
        let expected = play(0);
        assert!(expected.1.episodes() > 7 && expected.1.len() == 7 * 58);
        [1, 3, 9].into_iter().for_each(|workers| assert_eq!(play(workers), expected));
    }

    fn first_ready_passes_a_stuck_environment_and_starves_none() {
        let go = Counter::new();
        let stuck = move |env, _| {
            go.wait_for(u64::from(env == 0));
            Ok(())
        };
        let (mut pool, mut counts) = (open(counters(7, 7), stuck), [0; 7]);
        pool.send(&[0, 1, 2, 3, 4, 5, 6], &[0.0; 7]).unwrap();
        while counts[1..].iter().any(|&count| count < 50) {
            let steps = pool.recv(2).unwrap().clone();
            assert!(
                steps.envs.iter().zip(steps.observations.chunks(3)).all(|(&env, seen)| seen[0] == env as f32)
            );
            steps.envs.iter().for_each(|&env| counts[env] += 1);
            pool.send(&steps.envs, &[0.0; 2]).unwrap();
        }
        assert_eq!(counts[0], 0);
        go.bump();
        assert!(pool.recv(7).unwrap().envs.contains(&0));

        // In one worker, those that finished first are received first.
        let mut pool = open(counters(5, 1), calm);
        pool.send(&[3, 4, 0, 1, 2], &[3.0, 4.0, 0.0, 1.0, 2.0]).unwrap();
        for expected in [3, 4, 0, 1, 2].repeat(20) {
            let steps = pool.recv(1).unwrap();
            assert_eq!((steps.envs[0], steps.rewards[0]), (expected, expected as f64));
            pool.send(&[expected], &[expected as f32]).unwrap();
        }
    }

    fn a_round_holds_only_its_own_policys_steps_and_exactly_its_quota_even_under_kills() {
        let calls = Counter::new();
        let dying = move |_, _| {
            if calls.bump() % 211 == 210 {
                nix::sys::signal::raise(nix::sys::signal::SIGKILL)?;
            }
            Ok(())
        };
        let mut pool = open(counters(5, 2).restart(true), dying);
        for round in 0..40u8 {
            let quota = if round % 2 == 0 { Quota::Steps(33) } else { Quota::Episodes(11) };
            let steps = pool.round(&[round.into()], quota).unwrap();
            assert!(steps.rewards.iter().all(|&reward| reward == f32::from(round)));
            for (at, seen) in steps.observations.chunks(3).enumerate() {
                assert_eq!((seen[0], seen[1] == 0.0), (steps.envs[at] as f32, steps.begins[at]));
                assert_eq!(steps.next_observations[3 * at + 1], seen[1] + 1.0);
            }
            if quota == Quota::Steps(33) {
                assert!(steps.envs.iter().copied().eq((0..35).map(|at| at / 7)));
            } else {
                assert_eq!(
                    (steps.episodes(), steps.begins.iter().filter(|&&begins| begins).count()),
                    (11, 11)
                );
            }
        }
        assert!(pool.restarts() > 5);
    }

    fn a_failure_is_an_error_that_names_the_environment_and_a_reset_goes_on() {
        for (fault, message) in FAULTS {
            let builder = counters(4, 2).deadline(Duration::from_millis(500));
            let mut pool =
                open(builder, move |env, steps| if (env, steps) == (3, 2) { fault() } else { Ok(()) });
            pool.step(&[0.0; 4]).unwrap();
            let error = pool.step(&[0.0; 4]).unwrap_err();
            assert!(error.to_string().contains(message), "{error}");
            assert_eq!((error.kind(), error.environment()), (ErrorKind::Environment, Some(3)));
            assert!(pool.step(&[0.0; 4]).unwrap_err().to_string().contains("reset"));
            assert_eq!(pool.reset(0).unwrap().observations[9..], [3.0, 0.0, 3.0]);
            assert_eq!(pool.step(&[0.0; 4]).unwrap().ends, [None; 4]);
        }
    }

    fn with_restart_the_lost_report_a_fault_with_their_last_good_observation_and_get_fresh_seeds() {
        for (fault, message) in FAULTS {
            let builder = counters(4, 2).deadline(Duration::from_millis(500)).restart(true);
            let mut pool =
                open(builder, move |env, steps| if (env, steps) == (3, 2) { fault() } else { Ok(()) });
            let before = pool.step(&[0.0; 4]).unwrap().clone();
            let steps = pool.step(&[0.0; 4]).unwrap();
            let first_lost = if message.starts_with("env-1") { 2 } else { 3 };
            assert!(
                steps
                    .ends
                    .iter()
                    .enumerate()
                    .all(|(env, end)| *end == (env >= first_lost).then_some(End::Fault))
            );
            assert_eq!(steps.next_observations[3 * first_lost..], before.observations[3 * first_lost..]);
            assert!(
                steps.observations.chunks(3).skip(first_lost).all(|seen| seen[1] == 0.0 && seen[2] > 13.0)
            );
        }
    }

    fn first_ready_reports_a_fault_for_environments_that_were_idle_when_their_worker_died() {
        let mut pool = open(counters(3, 1).restart(true), calm);
        kill_own("rf:env-0");
        for env in [1, 2, 0] {
            pool.send(&[env], &[0.0]).unwrap();
            assert_eq!(pool.recv_ready().unwrap().ends, [Some(End::Fault)]);
        }
        assert_eq!(pool.step(&[0.0; 3]).unwrap().ends, [None; 3]);
    }

    fn an_environment_that_never_works_ends_even_a_restarting_pool() {
        let mut pool = open(counters(2, 1).restart(true), |_, _| Err("never".into()));
        assert!(
            (0..20).any(|_| pool.step(&[0.0; 2]).is_err_and(|error| error.to_string().contains("never")))
        );
        let mut pool = counters(1, 1).restart(true).open::<Classic>(|_| Err("no licence".into())).unwrap();
        assert!(pool.reset(0).unwrap_err().to_string().contains("in its constructor failed: no licence"));
    }

    fn a_round_bears_any_number_of_faults_if_good_steps_come_between() {
        let mut pool =
            open(
                counters(1, 1).restart(true),
                |_, steps| if steps == 2 { Err("second".into()) } else { Ok(()) },
            );
        assert_eq!(pool.round(&[0.0], Quota::Steps(30)).unwrap().ends, [None, Some(End::Fault)].repeat(15));
        let mut pool = open(counters(1, 1).restart(true), |_, _| Err("never".into()));
        assert!((0..20).any(|_| pool.round(&[0.0], Quota::Steps(1)).is_err()));
    }

    fn a_round_holds_no_episode_whose_first_step_failed() {
        for (quota, lengths) in [(Quota::Steps(12), vec![3; 4]), (Quota::Episodes(5), vec![3; 5])] {
            let starts = Counter::new();
            let flaky = move |_, steps| match steps {
                1 if starts.bump() % 3 != 2 => Err("first".into()),
                _ => Ok(()),
            };
            let mut pool = open(counters(1, 1).restart(true), flaky);
            let steps = pool.round(&[0.0], quota).unwrap();
            let episodes = steps.ends.split_inclusive(Option::is_some);
            assert_eq!(episodes.map(<[_]>::len).collect::<Vec<_>>(), lengths);
            assert!(!steps.ends.contains(&Some(End::Fault)));
            assert_eq!(steps.begins, [true, false, false].repeat(lengths.len()));
        }
    }

    fn fresh_seeds_follow_the_pools_seed() {
        let after_a_kill = |seed| {
            let mut pool = open(counters(2, 1).restart(true), calm);
            pool.reset(seed).unwrap();
            kill_own("rf:env-0");
            pool.step(&[0.0; 2]).unwrap().observations.clone()
        };
        let seen = after_a_kill(1);
        assert_eq!(after_a_kill(1), seen);
        assert!(seen[2] != seen[5] && after_a_kill(2)[2] != seen[2]);
    }

    fn misuse_is_refused_and_changes_nothing() {
        let mut pool = open(counters(2, 1), calm);
        let refused = |outcome: ringfeed::Result<()>, message: &str| {
            let error = outcome.unwrap_err();
            assert!(error.kind() == ErrorKind::Invalid && error.to_string().contains(message), "{error}");
        };
        refused(pool.step(&[0.0]).map(drop), "2 numbers, not 1");
        [100.0, -1.0, 0.5, f32::NAN]
            .into_iter()
            .for_each(|bad| refused(pool.step(&[0.0, bad]).map(drop), "whole number"));
        refused(pool.send(&[0, 0], &[0.0; 2]), "has an action already");
        refused(pool.send(&[1, 2], &[0.0; 2]), "does not exist");
        refused(pool.recv(1).map(drop), "0 have an action");
        refused(pool.round(&[], Quota::Steps(1)).map(drop), "1 parameters");
        refused(counters(0, 1).open(|_| Ok(Classic::new(Game::CartPole))).map(drop), "1 to");
        assert_eq!(pool.step(&[0.0; 2]).unwrap().observations, [0.0, 1.0, 10.0, 1.0, 1.0, 11.0]);
    }
);
