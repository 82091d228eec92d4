//! One step of each game's physics.

use std::f64::consts::{FRAC_PI_2, PI, TAU};

use crate::env::Step;

type State = [f64; 4];

/// `sin_cos`, by its series where that is as exact. A standing pole's angle is always there.
#[inline]
fn small_sin_cos(angle: f64) -> (f64, f64) {
    if angle.abs() > 0.25 {
        return angle.sin_cos();
    }
    let series = |first: f64| {
        let terms = [9.0, 7.0, 5.0, 3.0, 1.0].map(|order| 1.0 / ((order + first) * (order + first + 1.0)));
        terms.iter().fold(1.0, |rest, term| 1.0 - term * (angle * angle) * rest)
    };
    (angle * series(1.0), series(0.0))
}

/// The state is the cart's place and speed, and the pole's angle and speed (Barto, Sutton and Anderson, 1983).
#[inline(always)]
pub(super) fn cart_pole(state: &mut State, action: f32) -> Step {
    const POLE_MASS: f64 = 0.1;
    /// One over the mass of the cart and the pole.
    const SHARE: f64 = 1.0 / (POLE_MASS + 1.0);
    const HALF_LENGTH: f64 = 0.5;
    const TICK: f64 = 0.02;
    let [place, speed, angle, spin] = *state;
    let (sin, cos) = small_sin_cos(angle);
    // No branch: random actions would make it a wrong guess half the time.
    let force = 20.0 * f64::from(action) - 10.0;
    let push = (force + POLE_MASS * HALF_LENGTH * (spin * spin) * sin) * SHARE;
    let turn = (9.8 * sin - cos * push) / (HALF_LENGTH * (4.0 / 3.0 - POLE_MASS * SHARE * (cos * cos)));
    let gain = push - POLE_MASS * HALF_LENGTH * SHARE * turn * cos;
    *state = [place + TICK * speed, speed + TICK * gain, angle + TICK * spin, spin + TICK * turn];
    Step::new(1.0).terminated(state[0].abs() > 2.4 || state[2].abs() > 12.0 * TAU / 360.0)
}

/// The rate of change of two angles and their speeds, for links of unit mass, length and inertia (Sutton, 1996).
fn swing([upper, lower, upper_speed, lower_speed]: State, torque: f64) -> State {
    let (sin, cos) = lower.sin_cos();
    let (inertia, coupling) = (0.25 + (1.25 + cos) + 1.0 + 1.0, 0.25 + 0.5 * cos + 1.0);
    let lower_pull = 0.5 * 9.8 * (upper + lower - FRAC_PI_2).cos();
    let upper_pull = -0.5 * (lower_speed * lower_speed) * sin - lower_speed * upper_speed * sin
        + 1.5 * 9.8 * (upper - FRAC_PI_2).cos()
        + lower_pull;
    let drive =
        torque + coupling / inertia * upper_pull - 0.5 * (upper_speed * upper_speed) * sin - lower_pull;
    let lower_gain = drive / (1.25 - coupling * coupling / inertia);
    [upper_speed, lower_speed, -(coupling * lower_gain + upper_pull) / inertia, lower_gain]
}

pub(super) fn acrobot(state: &mut State, action: f32) -> Step {
    const TICK: f64 = 0.2;
    let (start, torque) = (*state, f64::from(action) - 1.0);
    let along = |slope: State, time: f64| std::array::from_fn(|at| start[at] + time * slope[at]);
    // One step of the classical Runge-Kutta method.
    let first = swing(start, torque);
    let second = swing(along(first, TICK / 2.0), torque);
    let third = swing(along(second, TICK / 2.0), torque);
    let fourth = swing(along(third, TICK), torque);
    let slope = std::array::from_fn(|at| first[at] + 2.0 * second[at] + 2.0 * third[at] + fourth[at]);
    let [upper, lower, upper_speed, lower_speed] = along(slope, TICK / 6.0);
    let [upper, lower] = [upper, lower].map(|angle| angle - TAU * (angle / TAU).round());
    *state = [upper, lower, upper_speed.clamp(-4.0 * PI, 4.0 * PI), lower_speed.clamp(-9.0 * PI, 9.0 * PI)];
    let is_up = -upper.cos() - (lower + upper).cos() > 1.0;
    Step::new(if is_up { 0.0 } else { -1.0 }).terminated(is_up)
}

/// The state is the car's place and speed (Moore, 1990).
pub(super) fn mountain_car([place, speed, ..]: &mut State, action: f32) -> Step {
    *speed =
        (*speed + ((f64::from(action) - 1.0) * 0.001 - (3.0 * *place).cos() * 0.0025)).clamp(-0.07, 0.07);
    *place = (*place + *speed).clamp(-1.2, 0.6);
    if *place == -1.2 {
        *speed = speed.max(0.0);
    }
    Step::new(-1.0).terminated(*place >= 0.5 && *speed >= 0.0)
}

/// The state is the angle from upright, and its speed. The terms in the torque are `f32`, as in Gymnasium.
pub(super) fn pendulum([angle, spin, ..]: &mut State, action: f32) -> Step {
    let (torque, tilt) = (action.clamp(-2.0, 2.0), (*angle + PI).rem_euclid(TAU) - PI);
    let cost = tilt * tilt + 0.1 * (*spin * *spin) + f64::from(0.001 * (torque * torque));
    *spin = (*spin + (15.0 * angle.sin() + f64::from(3.0 * torque)) * 0.05).clamp(-8.0, 8.0);
    *angle += *spin * 0.05;
    Step::new(-cost)
}
