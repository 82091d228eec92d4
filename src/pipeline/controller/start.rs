//! Starts a pipeline's processes.

use std::path::Path;
use std::time::Duration;

use super::metrics::MetricsLog;
use super::{ComponentHandle, ComponentState, Controller, publish};
use crate::error::Result;
use crate::log::{LogAddress, SharedLog, join_folder_lock};
use crate::pipeline::component::PipelineAddress;
use crate::pipeline::config::Config;
use crate::pipeline::control::ControlSocket;
use crate::pipeline::registry::Registry;
use crate::pipeline::wiring::Wiring;
use crate::process::{
    Board, BoardKind, Body, Call, OWNER, ProcessHandle, Role, RoleKind, Signals, Supervisor,
};
use crate::shm::Snapshot;

/// The room for a deployment or a reply. Only what is written takes memory.
const MESSAGE_BYTES: usize = 16 << 20;

impl<'a> Controller<'a> {
    /// Starts the components, and a logger if there is a folder `out`. With `remake`, which gives the same types
    /// as `registry`, the supervisor is a fresh run of this executable. Otherwise it is forked.
    pub(in crate::pipeline) fn start(
        config: Config,
        registry: &'a Registry<'a>,
        out: Option<&Path>,
        remake: Option<Call<Result<Registry<'static>>>>,
    ) -> Result<Self> {
        let signals = Signals::listen()?;
        let (mut roles, mut components) = (Vec::new(), Vec::new());
        if out.is_some() {
            roles.push(Role::new(RoleKind::Logger, "", None));
        }
        let role = Role::new(RoleKind::Worker, "item", config.deadline.map(Duration::from_secs_f64));
        for name in config.components.keys() {
            roles.push(Role { name: name.clone(), ..role.clone() });
            components.push(ComponentHandle {
                name: name.clone(),
                process: OWNER + roles.len(),
                state: ComponentState::Running,
                replies: Snapshot::create(MESSAGE_BYTES, 0)?,
            });
        }
        let board = Board::create(roles.len(), components.len())?;
        let mut metrics = out.map(|folder| MetricsLog::open(folder, &board)).transpose()?;
        let (deployments, mut wiring) = (Snapshot::create(MESSAGE_BYTES, 0)?, Wiring::default());
        wiring.grow(&config)?;
        publish(&deployments, &wiring, &config, &components, false)?;
        board.keep_supervisor(true);
        let address = PipelineAddress {
            folder: config.folder.clone().into(),
            deployments: deployments.address(),
            replies: components
                .iter()
                .map(|component| (component.process, component.replies.address()))
                .collect(),
        };
        let (control, supervisor);
        if let Some(remake) = remake {
            // The socket comes first, so that a program's second pipeline is refused before it does anything.
            control = ControlSocket::bind()?;
            supervisor = reexec(&board, roles, &address, &remake, metrics.as_mut())?;
        } else {
            let log = metrics.as_ref().map(|metrics| &metrics.log);
            let body = Box::new(|process: &ProcessHandle| address.serve(process, registry, log));
            let remedy = "use `Pipeline::run_with`, or run the pipeline before starting threads";
            supervisor =
                Supervisor::fork_by(registry.host.map(|host| host as _), &board, roles, body, remedy)?;
            // The socket comes after the fork, so that no component keeps it open.
            control = ControlSocket::bind()?;
        }
        board.describe(BoardKind::Pipeline, out);
        Ok(Self {
            supervisor,
            config,
            registry,
            wiring,
            deployments,
            components,
            process: ProcessHandle::new(&board, OWNER),
            signals,
            control,
            metrics,
            is_draining: false,
        })
    }
}

fn reexec(
    board: &Board,
    roles: Vec<Role>,
    address: &PipelineAddress,
    remake: &Call<Result<Registry<'static>>>,
    metrics: Option<&mut MetricsLog>,
) -> Result<Supervisor> {
    let attach_log = |addresses: Option<(LogAddress, _)>| -> Result<_> {
        let Some((log, board)) = addresses else { return Ok(None) };
        let log = SharedLog::attach(log, &Board::attach(board)?)?;
        Ok(Some((join_folder_lock(log.folder())?, log)))
    };
    let start = |log: Option<LogAddress>| {
        // The owner waits until the log is attached, so that comes before the user's function.
        let made = Call::new(attach_log, &log.map(|log| (log, board.address())))?.zip(remake)?;
        let body = made.then(
            |address: PipelineAddress, (log, registry)| -> Result<Body<'static>> {
                let (log, registry) = (log?, registry?);
                Ok(Box::new(move |process| {
                    address.serve(process, &registry, log.as_ref().map(|(_lock, log)| log))
                }))
            },
            address,
        )?;
        Supervisor::reexec(board, roles, body)
    };
    let Some(metrics) = metrics else { return start(None) };
    metrics.share_lock();
    metrics.log.hand_to(|log| start(Some(log)))
}
