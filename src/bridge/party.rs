//! What a party calls.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use super::inbox::Inbox;
use super::proto::message::Body;
use super::proto::{Block, Commit, Prefetch, TensorPart, Terminate};
use super::session::{Session, Wait};
use super::wire::{Cursor, number_of};
use super::{BridgeBuilder, Side};
use crate::error::{Error, ErrorKind, Result};
use crate::shm::{ForkGuard, check_memory};
use crate::tensor::{DType, Tensor};

/// A part stays in the processor's cache on its way through.
const PART_BYTES: usize = 256 << 10;
/// How long a party that has the peer's terminate waits for a last receipt from a peer that has gone.
const LAST_RECEIPT_TIMEOUT: Duration = Duration::from_secs(3);

/// One party's end of a link over gRPC. Each message takes effect once and in order, whatever happens to
/// the connection. `docs/reference/bridge.md` has the rules.
///
/// ```no_run
/// use ringfeed::{Bridge, Side, ndarray::arr1};
///
/// let mut bridge = Bridge::builder(Side::Follower, "127.0.0.1:7002", "127.0.0.1:7001", "demo").open()?;
/// for _ in bridge.connect(&[])?..100 {
///     bridge.start()?;
///     bridge.send("activations", &arr1(&[0.5f32, 1.5]).into())?;
///     let gradients = bridge.receive("gradients")?.to_array::<f32>()?;
///     bridge.commit()?;
/// }
/// bridge.terminate()?;
/// # Ok::<(), ringfeed::Error>(())
/// ```
pub struct Bridge {
    options: BridgeBuilder,
    session: Option<Session>,
    fork_guard: ForkGuard,
    iteration: Option<Iteration>,
    /// The blocks announced in this run.
    announced: u64,
}

struct Iteration {
    started: Instant,
    sent: HashSet<String>,
    received: HashSet<String>,
}

/// A tensor that there is room for in the send queue.
pub struct PreparedSend<'a> {
    bridge: &'a mut Bridge,
    header: TensorPart,
    len: usize,
}

impl PreparedSend<'_> {
    /// Queues a copy of the tensor's bytes. It neither waits nor calls a handler, so nothing can interrupt it.
    pub fn finish(self, bytes: &[u8]) -> Result<()> {
        let Self { bridge, header, len } = self;
        if bytes.len() != len {
            return Err(cannot_send(&header.name, "it was resized while the call waited"));
        }
        for offset in (0..len.max(1)).step_by(PART_BYTES) {
            let part = Body::Part(TensorPart { offset: offset as u64, ..header.clone() });
            bridge.session()?.0.push(part, &bytes[offset..len.min(offset + PART_BYTES)])?;
        }
        if let Some(open) = &mut bridge.iteration {
            open.sent.insert(header.name);
        }
        Ok(())
    }
}

fn cannot_send(name: &str, problem: &str) -> Error {
    Error::invalid(format_args!("cannot send `{name}`: {problem}"))
}

impl Bridge {
    /// Options for the party that listens on `listen`. Both addresses are `HOST:PORT`.
    pub fn builder(side: Side, listen: &str, peer: &str, app_id: &str) -> BridgeBuilder {
        BridgeBuilder::new(side, listen, peer, app_id)
    }

    pub(super) fn new(options: BridgeBuilder) -> Self {
        Self { options, session: None, fork_guard: ForkGuard::here(), iteration: None, announced: 0 }
    }

    /// Begins a new run, and waits for the peer to begin one too. Call it again after
    /// [`ErrorKind::PeerRestarted`] or [`ErrorKind::PeerLost`].
    ///
    /// `checkpoints` are the numbers of iterations after which this party can go on. The result is the
    /// highest that both have, or 0: load that checkpoint. It is also the next iteration's number.
    pub fn connect(&mut self, checkpoints: &[u64]) -> Result<u64> {
        self.disconnect();
        self.fork_guard = ForkGuard::here();
        let mut session = Session::start(&self.options, checkpoints)?;
        let goal = format!("the peer at {}", self.options.settings.peer);
        let wait = Wait { goal: &goal, limit: Some(self.options.connect_timeout), needs_message: true };
        let peer = session.wait(&mut self.options, wait, |session| {
            session.peer_status.peer.clone().filter(|_| session.peer_status.has_answered)
        })?;
        let first = peer.first_iteration;
        (session.cursor, session.inbox, session.max_bytes) =
            (Cursor::at(first), Inbox::at(first), peer.max_bytes);
        if first == 0 && checkpoints.iter().any(|&checkpoint| checkpoint > 0) {
            (self.options.warn)(
                "the peer has none of this party's checkpoints, so both start from the beginning",
            );
        }
        self.session = Some(session);
        Ok(first)
    }

    /// Ends `rf:bridge` at once, as dropping does. The peer waits for this party to connect again.
    pub fn disconnect(&mut self) {
        (self.session, self.iteration, self.announced) = (None, None, 0);
    }

    fn session(&mut self) -> Result<(&mut Session, &mut BridgeBuilder)> {
        match &mut self.session {
            Some(session) if self.fork_guard.is_here() => Ok((session, &mut self.options)),
            _ => Err(Error::invalid("the bridge is not connected in this process")),
        }
    }

    /// Waits under the iteration's time limit.
    fn wait<T>(
        &mut self,
        goal: &dyn std::fmt::Display,
        needs_message: bool,
        outcome: impl FnMut(&mut Session) -> Option<T>,
    ) -> Result<T> {
        let (limit, (session, options)) = (self.time_left(), self.session()?);
        match session.wait(options, Wait { goal, limit, needs_message }, outcome) {
            Err(error) if error.kind() == ErrorKind::Timeout => self.abandon(&format!(" ({error})")),
            outcome => outcome,
        }
    }

    fn wait_for_room(&mut self, messages: usize, bytes: usize) -> Result<()> {
        self.session()?.0.check_fatal_error()?;
        self.wait(&"room in the send queue", false, |session| session.has_room(messages, bytes).then_some(()))
    }

    fn time_left(&self) -> Option<Duration> {
        Some(self.options.iteration_timeout?.saturating_sub(self.iteration.as_ref()?.started.elapsed()))
    }

    /// Closes an iteration that has passed its limit, so that the peer does not wait for it.
    fn abandon<T>(&mut self, detail: &str) -> Result<T> {
        let (limit, iteration) = (self.options.iteration_timeout.unwrap_or_default(), self.close()?);
        Err(Error::new(
            ErrorKind::Timeout,
            format_args!("iteration {iteration} passed its limit of {limit:?}{detail}"),
        ))
    }

    fn close(&mut self) -> Result<u64> {
        self.iteration = None;
        let (session, _) = self.session()?;
        let iteration = session.cursor.iteration;
        session.push(Body::Commit(Commit { iteration }), &[])?;
        session.inbox.forget(session.cursor.iteration);
        Ok(iteration)
    }

    /// The open iteration and its number.
    fn open(&mut self) -> Result<(&mut Iteration, u64)> {
        let number = self.session()?.0.cursor.iteration;
        if self.time_left() == Some(Duration::ZERO) {
            return self.abandon("");
        }
        let Some(open) = &mut self.iteration else {
            return Err(Error::invalid("no iteration is open; call `start` first"));
        };
        Ok((open, number))
    }

    /// Opens the next iteration, and returns its number.
    pub fn start(&mut self) -> Result<u64> {
        if self.iteration.is_some() {
            return Err(Error::invalid("an iteration is open; call `commit` first"));
        }
        self.wait_for_room(1, 0)?;
        // A follower that never has to wait must still see the leader's blocks and hints.
        let (session, options) = self.session()?;
        while session.inbox.iteration <= session.cursor.iteration && session.take_message(options)? {}
        let number = session.cursor.iteration;
        self.iteration =
            Some(Iteration { started: Instant::now(), sent: HashSet::new(), received: HashSet::new() });
        Ok(number)
    }

    /// Queues a copy of `tensor` for the peer. It waits only while the queue is full.
    pub fn send(&mut self, name: &str, tensor: &Tensor) -> Result<()> {
        self.send_bytes(name, tensor.dtype(), tensor.shape(), tensor.bytes())
    }

    /// Queues a copy of a tensor whose elements are `bytes`, in row-major order. It waits only while the queue
    /// is full.
    pub fn send_bytes(&mut self, name: &str, dtype: DType, shape: &[usize], bytes: &[u8]) -> Result<()> {
        self.prepare_send(name, dtype, shape, bytes.len())?.finish(bytes)
    }

    /// Does all the waiting for a tensor of `len` bytes, so that they need not be borrowed meanwhile.
    #[doc(hidden)]
    pub fn prepare_send(
        &mut self,
        name: &str,
        dtype: DType,
        shape: &[usize],
        len: usize,
    ) -> Result<PreparedSend<'_>> {
        let (open, iteration) = self.open()?;
        if open.sent.contains(name) {
            return Err(cannot_send(name, "it has been sent in this iteration"));
        }
        if crate::tensor::byte_size(dtype, shape) != Some(len) {
            return Err(cannot_send(name, "its bytes do not fit its shape"));
        }
        let header = TensorPart {
            iteration,
            name: name.to_owned(),
            dtype: number_of(dtype),
            shape: shape.iter().map(|&extent| extent as u64).collect(),
            ..TensorPart::default()
        };
        let checked = self.session()?.0.check(&Body::Part(header.clone()), len.min(PART_BYTES));
        checked.map_err(|problem| cannot_send(name, &problem))?;
        self.wait_for_room(len.div_ceil(PART_BYTES), len)?;
        if len > self.options.settings.queue_bytes {
            check_memory(len, "the send queue", "send smaller tensors")?;
        }
        Ok(PreparedSend { bridge: self, header, len })
    }

    /// Waits for the peer's tensor of this iteration, with a warning every 10 s. Fails with
    /// [`ErrorKind::Missing`] if the peer commits or terminates without it.
    pub fn receive(&mut self, name: &str) -> Result<Tensor> {
        let (open, iteration) = self.open()?;
        if open.received.contains(name) {
            return Err(Error::invalid(format_args!("`{name}` has been received in this iteration")));
        }
        let key = (iteration, name.to_owned());
        let found = self.wait(
            &format_args!("`{name}` of iteration {iteration}"),
            true,
            |Session { inbox, .. }| match inbox.take(&key) {
                None if inbox.iteration > iteration => Some(Err("committed")),
                None if inbox.is_terminated => Some(Err("terminated")),
                tensor => tensor.map(Ok),
            },
        )?;
        let tensor = found.map_err(|what| {
            let problem = format!("the peer {what} without sending `{name}` in iteration {iteration}");
            Error::new(ErrorKind::Missing, problem)
        })?;
        if let Some(open) = &mut self.iteration {
            open.received.insert(key.1);
        }
        Ok(tensor)
    }

    /// Closes the iteration, without waiting. What the peer sent in it and was not received is dropped.
    pub fn commit(&mut self) -> Result<()> {
        self.open()?;
        self.close()?;
        Ok(())
    }

    /// Offers the follower a block of data, and waits for whether its handler accepts it.
    pub fn announce(&mut self, block: &str) -> Result<bool> {
        self.wait_for_room(1, block.len())?;
        self.session()?.0.push(Body::Block(Block { id: block.to_owned() }), &[])?;
        self.announced += 1;
        let announced = self.announced;
        let decision =
            self.wait(&format_args!("the verdict on block `{block}`"), true, |Session { inbox, .. }| {
                match inbox.decisions {
                    (count, is_accepted) if count >= announced => Some(Some(is_accepted)),
                    _ => inbox.is_terminated.then_some(None),
                }
            })?;
        decision.ok_or_else(|| {
            Error::new(
                ErrorKind::Missing,
                format_args!("the peer terminated without judging block `{block}`"),
            )
        })
    }

    /// Waits until the follower has accepted another block. `None` once the leader has terminated.
    pub fn next_block(&mut self) -> Result<Option<String>> {
        if self.options.settings.side == Side::Leader {
            return Err(Error::invalid("only the follower gets blocks"));
        }
        self.wait(&"a block", true, |Session { inbox, .. }| {
            inbox.take_block().map(Some).or(inbox.is_terminated.then_some(None))
        })
    }

    /// Tells the follower which samples an iteration will use, up to 100,000.
    pub fn prefetch(&mut self, iteration: u64, sample_ids: &[i64]) -> Result<()> {
        self.wait_for_room(1, size_of_val(sample_ids))?;
        self.session()?.0.push(Body::Prefetch(Prefetch { iteration, sample_ids: sample_ids.to_vec() }), &[])
    }

    /// Waits until the peer has all that was sent and has terminated too, and ends `rf:bridge`. It does
    /// nothing the second time.
    pub fn terminate(&mut self) -> Result<()> {
        self.iteration = None;
        let Ok((session, options)) = self.session() else { return Ok(()) };
        if !session.cursor.is_terminated {
            session.push(Body::Terminate(Terminate {}), &[])?;
        }
        session.inbox.forget(u64::MAX);
        while session.inbox.take_block().is_some() {}
        let mut silent = Instant::now();
        let wait = Wait { goal: &"the peer to terminate", limit: None, needs_message: false };
        let outcome = session.wait(options, wait, |session| {
            if session.peer_status.call_error.is_none() {
                silent = Instant::now();
            }
            let has_gone =
                silent.elapsed() > LAST_RECEIPT_TIMEOUT || session.peer_status.fatal_error.is_some();
            (session.inbox.is_terminated && (session.is_acknowledged() || has_gone)).then_some(())
        });
        if !outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::Interrupted) {
            self.session = None;
        }
        outcome
    }
}
