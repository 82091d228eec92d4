//! `ringfeed serve`.

use std::net::TcpListener;
use std::path::PathBuf;

use bytesize::ByteSize;
use clap::value_parser;

use super::print;

use crate::error::{Attempt, Error, Result};
use crate::net::IDLE_LIMIT;
use crate::process::cores;
use crate::run::settings::seconds;
use crate::serve::{Predictor, Service};

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// A run's folder, or its model.safetensors
    run: PathBuf,
    /// The address to listen on; any other than loopback lets whoever can reach it use the model
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// 0 takes any free one
    #[arg(long, default_value_t = 8000)]
    port: u16,
    /// Worker processes [default: the cores, up to 16]
    #[arg(long, value_name = "N")]
    workers: Option<usize>,
    /// The most rows that a worker gets at once
    #[arg(long, value_name = "N", default_value_t = 256, value_parser = value_parser!(u32).range(1..))]
    batch_size: u32,
    /// A larger body gets 413
    #[arg(long, value_name = "SIZE", default_value = "64MiB")]
    max_body: ByteSize,
    /// With this many requests unanswered, another gets 503
    #[arg(long, value_name = "N", default_value_t = 1024, value_parser = value_parser!(u32).range(1..))]
    max_queue: u32,
    /// Replace a worker that spends this long on one batch
    #[arg(long, value_name = "SECONDS", default_value_t = 10.0)]
    deadline: f64,
    /// Drop a connection that neither sends nor reads for this long, unless it waits for an answer
    #[arg(long, value_name = "SECONDS", default_value_t = IDLE_LIMIT.as_secs_f64())]
    idle_timeout: f64,
    #[command(flatten)]
    watch: super::watch::Flags,
}

pub(super) fn run(arguments: &Arguments) -> Result<u8> {
    let Arguments { host, port, .. } = arguments;
    if !(1..=1 << 36).contains(&arguments.max_body.as_u64()) {
        return Err(Error::invalid("--max-body must be from 1 byte to 64GiB"));
    }
    if !(0.001..=1e6).contains(&arguments.idle_timeout) {
        return Err(Error::invalid("--idle-timeout must be from 0.001 to 1000000 seconds"));
    }
    let service = Service {
        workers: arguments.workers.unwrap_or(cores().min(16)),
        deadline: seconds("--deadline", arguments.deadline)?,
        batch_size: arguments.batch_size as usize,
        max_body: arguments.max_body.as_u64() as usize,
        max_queue: arguments.max_queue as usize,
        idle_timeout: seconds("--idle-timeout", arguments.idle_timeout)?,
    };
    let _observer = arguments.watch.start()?;
    let listen = || {
        let action = format!("listen on {host}, port {port} (--host and --port choose others)");
        let listener = TcpListener::bind((host.as_str(), *port)).cannot(&action)?;
        print(format_args!("listening on http://{}", listener.local_addr().cannot(&action)?))
            .map(|()| listener)
    };
    service.run(Predictor::load(&arguments.run)?, listen).map(|signal| 128 + signal as u8)
}
