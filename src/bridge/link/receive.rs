//! Serves the peer's calls: checks who it is and what it sends, and passes that on to the trainer.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use subtle::ConstantTimeEq;
use tokio::sync::{Notify, Semaphore, mpsc};
use tokio::task::AbortHandle;
use tokio::time::{sleep, timeout};
use tokio_stream::wrappers::ReceiverStream;
use tonic::codec::CompressionEncoding;
use tonic::{Request, Response, Status, Streaming};

use super::{Link, lock};
use crate::bridge::Side;
use crate::bridge::proto::bridge_server::{self, BridgeServer};
use crate::bridge::proto::frame::Kind;
use crate::bridge::proto::{Frame, Hello, Message, Receipt, Role};
use crate::bridge::shared::{MAX_CHECKPOINTS, MAX_MESSAGES, Peer};
use crate::bridge::wire::{Cursor, MAX_NAME, MAX_PART, split, stage};
use crate::error::{Attempt, Error, ErrorKind, Result, warn};
use crate::net::{Client, Connection, IDLE_LIMIT, Listener};
use crate::process::OWNER;
use crate::shm::ChannelWriter;

const HEARTBEAT: Duration = Duration::from_millis(500);
/// A receipt waits this long for more messages to cover, unless they are this many, or this large.
const RECEIPT_DELAY: Duration = Duration::from_millis(10);
const RECEIPT_MESSAGES: usize = 128;
const RECEIPT_BYTES: usize = 2 << 20;
/// The number of callers that may be about to say hello.
const MAX_UNIDENTIFIED: usize = 16;
/// The time that a caller has to say hello.
const HELLO_TIMEOUT: Duration = Duration::from_secs(5);

type Receipts = mpsc::Sender<Result<Receipt, Status>>;

/// The gRPC service that the peer calls.
struct BridgeService {
    link: Arc<Link>,
    writer: Mutex<ChannelWriter>,
    /// How far the peer's messages have got, or `None` before the first.
    cursor: Mutex<Option<Cursor>>,
    unidentified: Semaphore,
    /// The task of the peer's latest call, which is the only one that counts.
    call: Mutex<Option<AbortHandle>>,
}

pub(super) async fn serve(link: &Arc<Link>) -> Result<()> {
    let (address, accepted) = (&link.run.settings.listen, link.shared.accepted.read(&mut [])?);
    let service = BridgeService {
        link: Arc::clone(link),
        writer: link.shared.incoming.writer(accepted.map_or(0, |(count, _)| count))?.into(),
        cursor: accepted.map(|(_, cursor)| cursor).into(),
        unidentified: Semaphore::new(MAX_UNIDENTIFIED),
        call: None.into(),
    };
    let service = BridgeServer::new(Arc::new(service))
        .accept_compressed(CompressionEncoding::Gzip)
        .max_decoding_message_size(MAX_PART + (64 << 10));
    let mut listener = tokio::net::TcpListener::bind(address).await;
    // The processes of a party that was just killed take a moment to let go of the port.
    for _ in 0..40 {
        if listener.as_ref().is_err_and(|cause| cause.kind() == std::io::ErrorKind::AddrInUse) {
            sleep(Duration::from_millis(50)).await;
            listener = tokio::net::TcpListener::bind(address).await;
        }
    }
    let listener = listener.and_then(|socket| Listener::new(socket.into_std()?, IDLE_LIMIT));
    let listener = listener.cannot(format_args!("listen on {address}"))?;
    let (connections, incoming) = mpsc::channel::<std::io::Result<Connection>>(1);
    tokio::spawn(async move { while connections.send(Ok(listener.accept().await)).await.is_ok() {} });
    let server = link.run.settings.server()?;
    server.serve_with_incoming(service, ReceiverStream::new(incoming)).await.cannot("serve the peer")
}

#[tonic::async_trait]
impl bridge_server::Bridge for Arc<BridgeService> {
    type DeliverStream = ReceiverStream<Result<Receipt, Status>>;

    async fn deliver(
        &self,
        request: Request<Streaming<Frame>>,
    ) -> Result<Response<Self::DeliverStream>, Status> {
        let _permit =
            self.unidentified.try_acquire().map_err(|_| Status::resource_exhausted("too many callers"))?;
        let hold = request.extensions().get::<Client>().map(Client::hold);
        let mut frames = request.into_inner();
        let first = timeout(HELLO_TIMEOUT, next(&mut frames))
            .await
            .map_err(|_| Status::deadline_exceeded("no hello came"))?;
        self.link.called.notify_one();
        let Some(Kind::Hello(hello)) = first? else {
            return Err(Status::invalid_argument("the first frame must be a hello"));
        };
        self.check(&hello).map_err(|cause| Status::permission_denied(self.refuse(cause)))?;
        let first_iteration = self.pair(hello)?;
        let (service, (receipts, stream)) = (Arc::clone(self), mpsc::channel(1));
        let call = tokio::spawn(async move {
            // Silence on the peer's own connection is for `peer_timeout` to judge.
            let _hold = hold;
            if let Err(status) = service.serve_call(frames, first_iteration, &receipts).await {
                let _ = receipts.send(Err(status)).await;
            }
        });
        if let Some(earlier) = lock(&self.call).replace(call.abort_handle()) {
            earlier.abort();
        }
        Ok(Response::new(ReceiverStream::new(stream)))
    }
}

async fn next(frames: &mut Streaming<Frame>) -> Result<Option<Kind>, Status> {
    match frames.message().await {
        Ok(frame) => frame
            .map(|frame| frame.kind.ok_or_else(|| Status::invalid_argument("a frame is empty")))
            .transpose(),
        // A relay may pass this on although the caller is not at fault, so it must not be a refusal.
        Err(status) if std::error::Error::source(&status).is_some() => Err(Status::aborted("the call broke")),
        Err(status) => Err(Status::invalid_argument(format!("a frame cannot be read: {}", status.message()))),
    }
}

impl BridgeService {
    /// Warns of a refusal, unless the last one had the same cause.
    fn refuse(&self, cause: String) -> String {
        if self.link.change(|peer_status| peer_status.refusal.replace(cause.clone())).as_ref() != Some(&cause)
        {
            warn(&format!("the bridge refused a caller: {cause}"));
        }
        cause
    }

    /// Checks who a caller is. The secret comes first, so that a stranger learns nothing else.
    fn check(&self, hello: &Hello) -> Result<(), String> {
        let own = &self.link.run.settings;
        let (role, name) =
            if own.side == Side::Leader { (Role::Follower, "follower") } else { (Role::Leader, "leader") };
        Err(match hello {
            _ if !bool::from(hello.secret.as_bytes().ct_eq(own.secret.as_bytes())) => {
                "the secret is wrong".to_owned()
            }
            _ if hello.app_id != own.app_id => {
                let theirs = &hello.app_id[..hello.app_id.floor_char_boundary(MAX_NAME)];
                format!("the application id is {theirs:?} on one side and {:?} on the other", own.app_id)
            }
            _ if hello.rank != own.rank => {
                format!("the rank is {} on one side and {} on the other", hello.rank, own.rank)
            }
            _ if hello.role() != role => format!("the caller's role must be {name}"),
            _ if !(1..=MAX_NAME).contains(&hello.run_id.len())
                || hello.checkpoints.len() > MAX_CHECKPOINTS =>
            {
                format!(
                    "a hello has a run id of 1 to {MAX_NAME} bytes, and up to {MAX_CHECKPOINTS} checkpoints"
                )
            }
            _ => return Ok(()),
        })
    }

    /// Pairs this run with the caller's, for good. Returns their first iteration.
    fn pair(&self, hello: Hello) -> Result<u64, Status> {
        let run = &self.link.run;
        if !["", &run.id].contains(&hello.peer_run_id.as_str()) {
            return Err(Status::unavailable("this party has restarted; connect again"));
        }
        let shared =
            hello.checkpoints.iter().filter(|checkpoint| run.checkpoints.binary_search(checkpoint).is_ok());
        let max_bytes = if hello.max_bytes == 0 { usize::MAX } else { hello.max_bytes as usize };
        let caller = Peer {
            run_id: hello.run_id.clone(),
            first_iteration: shared.copied().max().unwrap_or(0),
            max_bytes,
        };
        let peer = self.link.change(|peer_status| peer_status.peer.get_or_insert(caller).clone());
        if peer.run_id != hello.run_id {
            self.link
                .fail(ErrorKind::PeerRestarted, "the peer has restarted; connect again to resume with it");
            return Err(Status::unavailable("this party has yet to take up the restart"));
        }
        Ok(peer.first_iteration)
    }

    /// Takes a call's messages and sends receipts. Receipts go on while the trainer has no room for more, since they are the heartbeats too.
    async fn serve_call(
        &self,
        mut frames: Streaming<Frame>,
        first_iteration: u64,
        receipts: &Receipts,
    ) -> Result<(), Status> {
        let (owed, urgent) = (Notify::new(), Notify::new());
        let receipt =
            || Ok(Receipt { received: self.link.shared.incoming.count(), run_id: self.link.run.id.clone() });
        let answer = async {
            while receipts.send(receipt()).await.is_ok() {
                if timeout(HEARTBEAT, owed.notified()).await.is_ok() {
                    let _ = timeout(RECEIPT_DELAY, urgent.notified()).await;
                }
            }
        };
        let take = async {
            let (mut messages, mut bytes) = (0, 0);
            while let Some(kind) = next(&mut frames).await? {
                let Kind::Message(message) = kind else {
                    return Err(Status::invalid_argument("a call has one hello"));
                };
                self.wait_for_room().await;
                (messages, bytes) = (messages + 1, bytes + self.accept(message, first_iteration)?);
                owed.notify_one();
                if messages >= RECEIPT_MESSAGES
                    || bytes >= RECEIPT_BYTES
                    || lock(&self.cursor).is_some_and(|cursor| cursor.is_terminated)
                {
                    (messages, bytes) = (0, 0);
                    urgent.notify_one();
                }
            }
            Ok(())
        };
        let outcome = tokio::select! {
            biased;
            () = answer => Ok(()),
            outcome = take => outcome,
        };
        let _ = receipts.send(receipt()).await;
        outcome
    }

    async fn wait_for_room(&self) {
        let mut pause = Duration::from_millis(1);
        while self.link.shared.incoming.held() >= MAX_MESSAGES
            || lock(&self.writer).held_bytes() >= self.link.run.settings.queue_bytes
        {
            sleep(pause).await;
            pause = (2 * pause).min(Duration::from_millis(50));
        }
    }

    /// Gives a message to the trainer, unless it has it. Returns its data's length.
    fn accept(&self, Message { sequence, body }: Message, first_iteration: u64) -> Result<usize, Status> {
        let (Link { shared, run, .. }, mut cursor, mut writer) =
            (&*self.link, lock(&self.cursor), lock(&self.writer));
        let malformed = |problem: String| {
            Status::invalid_argument(self.refuse(format!("message {sequence} is malformed: {problem}")))
        };
        let due = shared.incoming.count() + 1;
        self.link.is_heard.store(true, Relaxed);
        if (1..due).contains(&sequence) {
            return Ok(0);
        }
        if sequence != due {
            return Err(malformed(format!("message {due} is due")));
        }
        let (body, data) = split(body.ok_or_else(|| malformed("it has no body".to_owned()))?);
        let before = cursor.unwrap_or(Cursor::at(first_iteration));
        let after = before
            .after(&body, data.len(), run.settings.side.other(), run.settings.max_bytes)
            .map_err(malformed)?;
        let failed = |error: Error| {
            self.link.fail(error.kind(), &error);
            Status::resource_exhausted(error.to_string())
        };
        stage(&mut writer, body, &data).map_err(failed)?;
        shared.accepted.publish(&(writer.count(), after), &[]).map_err(failed)?;
        writer.publish();
        *cursor = Some(after);
        self.link.board.ring(OWNER);
        self.link.note_traffic();
        Ok(data.len())
    }
}
