//! Pools of environments in a program that has threads, as the standard test harness does.

use ringfeed::{BoxError, Classic, End, Env, EnvPool, EnvPoolBuilder, ErrorKind, Game, Quota, Step};

fn builder(workers: usize) -> EnvPoolBuilder {
    EnvPool::builder(Game::CartPole.spec(), 4).workers(workers)
}

fn cart_poles(limit: u32) -> Result<impl FnMut(usize) -> Result<Classic, BoxError>, BoxError> {
    Ok(move |_| Ok(Classic::new(Game::CartPole).time_limit(limit)))
}

fn policy(parameters: &[f32], observations: &[f32], _: &[u64], actions: &mut [f32]) {
    for (observation, action) in observations.chunks(4).zip(actions) {
        *action = f32::from(observation[2] * parameters[0] > 0.0);
    }
}

#[test]
fn steps_and_rounds_are_those_of_a_pool_with_no_workers() {
    let mut plain = builder(0).policy(1, policy).open(cart_poles(7).unwrap()).unwrap();
    let mut stepped = builder(2).open_with(cart_poles, 7).unwrap();
    assert_eq!(stepped.reset(3).unwrap(), plain.reset(3).unwrap());
    for _ in 0..20 {
        assert_eq!(stepped.step(&[0.0, 1.0, 1.0, 0.0]).unwrap(), plain.step(&[0.0, 1.0, 1.0, 0.0]).unwrap());
    }

    let mut played = builder(2).open_with_policy(1, |limit| Ok((cart_poles(limit)?, policy)), 7).unwrap();
    assert_eq!(played.reset(5).unwrap(), plain.reset(5).unwrap());
    for sign in [1.0, -1.0] {
        let rollout = played.round(&[sign], Quota::Steps(80)).unwrap();
        assert_eq!((rollout.len(), &rollout), (80, &plain.round(&[sign], Quota::Steps(80)).unwrap()));
    }
}

/// Kills its worker when it is given the action 1.
struct Fragile;

impl Env for Fragile {
    fn reset(&mut self, _: Option<u64>, observation: &mut [f32]) -> Result<(), BoxError> {
        observation.fill(0.0);
        Ok(())
    }

    fn step(&mut self, action: &[f32], _: &mut [f32]) -> Result<Step, BoxError> {
        if action == [1.0] {
            nix::sys::signal::raise(nix::sys::signal::SIGKILL)?;
        }
        Ok(Step::new(1.0))
    }
}

#[test]
fn a_killed_worker_is_replaced() {
    let mut pool = builder(2).restart(true).open_with(|()| Ok(|_| Ok(Fragile)), ()).unwrap();
    pool.reset(0).unwrap();
    assert_eq!(
        pool.step(&[0.0, 0.0, 0.0, 1.0]).unwrap().ends,
        [None, None, Some(End::Fault), Some(End::Fault)]
    );
    assert_eq!(pool.step(&[0.0; 4]).unwrap().rewards, [1.0; 4]);
    assert_eq!(pool.restarts(), 1);
}

#[test]
fn each_way_that_cannot_work_names_the_one_that_can() {
    let forked = builder(1).open(cart_poles(7).unwrap()).unwrap_err();
    assert!(forked.kind() == ErrorKind::Process && forked.to_string().contains("`open_with`"), "{forked}");
    let with_closure = builder(1).policy(1, policy).open_with(cart_poles, 7).unwrap_err();
    assert!(with_closure.to_string().contains("`open_with_policy`"), "{with_closure}");
}
