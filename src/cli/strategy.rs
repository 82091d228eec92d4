//! From `train`'s settings to a strategy.

use crate::error::{Error, Result};
use crate::process::cores;
use crate::run::settings::{Settings, seconds};
use crate::train::config::{Config, StrategyName};
use crate::train::{Choice, Importance, ParameterServer, Strategy};

/// The settings that only some strategies read.
const SCOPES: [(&[StrategyName], &[&str]); 4] = [
    (&[StrategyName::Single, StrategyName::Auto], &["workers"]),
    (&[StrategyName::Sync, StrategyName::Async], &["learners"]),
    (&[StrategyName::Async], &["max_staleness", "server_timeout"]),
    (
        &[StrategyName::Importance],
        &[
            "scorers",
            "smoothing",
            "publish_every",
            "refresh_every",
            "fetch_every",
            "block_size",
            "score_ratio",
            "stale_seconds",
            "stale_steps",
            "min_usable",
            "wait_for_weights",
            "uniform_probability",
            "exact",
        ],
    ),
];

/// The strategy that `config` names. It records there the defaults that decide the result.
pub(super) fn strategy(config: &mut Config) -> Result<Strategy> {
    let (name, given) = (*config.strategy.get_or_insert(StrategyName::Single), config.to_table()?);
    let idle = SCOPES.iter().filter(|(names, _)| !names.contains(&name)).flat_map(|(_, keys)| *keys);
    // A run that `auto` began has its learners recorded.
    for key in idle.filter(|&&key| given.contains_key(key) && (name, key) != (StrategyName::Auto, "learners"))
    {
        say!(
            "warning: --{} has no effect with --strategy {}",
            key.replace('_', "-"),
            given["strategy"].as_str().unwrap_or_default()
        );
    }
    let mut learners = |default: usize| *config.learners.get_or_insert(default as u32) as usize;
    Ok(match name {
        StrategyName::Single => Strategy::single(),
        StrategyName::Auto => Strategy::auto(),
        StrategyName::Sync => Strategy::sync(learners(cores().min(8))),
        StrategyName::Async => {
            let mut server = ParameterServer::new(learners((cores() - 1).clamp(2, 8)));
            if let Some(updates) = config.max_staleness {
                server = server.max_staleness(updates.into());
            }
            if let Some(limit) = config.server_timeout {
                server = server.timeout(seconds("--server-timeout", limit)?);
            }
            server.into()
        }
        StrategyName::Importance => importance(config)?.into(),
    })
}

/// Puts what `auto` chose in its place.
pub(super) fn record(config: &mut Config, choice: Option<Choice>) {
    if config.strategy == Some(StrategyName::Auto) {
        (config.strategy, config.learners) = match choice {
            Some(Choice::Sync(learners)) => (Some(StrategyName::Sync), Some(learners as u32)),
            _ => (Some(StrategyName::Single), None),
        };
        match config.learners {
            Some(learners) => say!("strategy: sync, with {learners} learners"),
            None => say!("strategy: single"),
        }
    }
}

fn importance(config: &Config) -> Result<Importance> {
    let mut options =
        Importance::new().wait(config.wait_for_weights == Some(true)).exact(config.exact == Some(true));
    macro_rules! set {
        ($($key:ident => $method:ident),*) => {
            $(if let Some(value) = config.$key {
                options = options.$method(value as _);
            })*
        };
    }
    set!(
        scorers => scorers, smoothing => smoothing, publish_every => publish_every, refresh_every => refresh_every,
        fetch_every => fetch_every, block_size => block_size, stale_steps => stale_after_steps,
        min_usable => min_usable, uniform_probability => uniform_probability
    );
    if let Some(limit) = config.stale_seconds {
        options = options.stale_after(seconds("--stale-seconds", limit)?);
    }
    let Some(ratio) = &config.score_ratio else { return Ok(options) };
    match ratio.split([':', ',']).map(|share| share.trim().parse().ok()).collect::<Vec<_>>()[..] {
        [Some(train), Some(validation), Some(test)] => Ok(options.ratio(train, validation, test)),
        _ => Err(Error::invalid(format_args!(
            "--score-ratio takes three whole numbers such as 20:1:1, not `{ratio}`"
        ))),
    }
}
