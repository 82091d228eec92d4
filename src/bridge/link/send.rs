//! Calls the peer, and sends what it has not acknowledged.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};
use tokio_stream::wrappers::ReceiverStream;
use tonic::codec::CompressionEncoding;
use tonic::transport::Endpoint;
use tonic::{Code, Status, Streaming};

use super::{Link, lock};
use crate::bridge::Side;
use crate::bridge::proto::bridge_client::BridgeClient;
use crate::bridge::proto::frame::Kind;
use crate::bridge::proto::message::Body;
use crate::bridge::proto::{Frame, Hello, Message, Receipt, Role};
use crate::bridge::wire::parse;
use crate::error::{ErrorKind, Result, with_causes};
use crate::process::OWNER;

const FIRST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// A connection with no receipt for this long is given up, and another is made.
const RECEIPT_TIMEOUT: Duration = Duration::from_secs(10);
/// A party that is refused waits this long before it gives up, so that the other can learn why too.
const REFUSAL_DELAY: Duration = Duration::from_millis(300);

pub(super) async fn run(link: &Link) -> Result<()> {
    let (endpoint, mut pause) = (link.run.settings.endpoint()?, FIRST_PAUSE);
    loop {
        let Err(status) = call(link, &endpoint, &mut pause).await;
        let causes = std::error::Error::source(&status).map(with_causes);
        let text: String = causes.as_deref().unwrap_or(status.message()).chars().take(500).collect();
        // A status that the transport has made up has a cause, and the peer's has none.
        if causes.is_none() && matches!(status.code(), Code::PermissionDenied | Code::InvalidArgument) {
            sleep(REFUSAL_DELAY).await;
            link.fail(
                ErrorKind::Refused,
                format_args!("the peer at {} refused this party: {text}", link.run.settings.peer),
            );
            return std::future::pending().await;
        }
        link.change(|peer_status| peer_status.call_error = Some(text));
        sleep(FIRST_PAUSE).await;
        let _ = timeout(pause - FIRST_PAUSE, link.called.notified()).await;
        pause = (2 * pause).min(LONGEST_PAUSE);
    }
}

fn hello(link: &Link) -> Hello {
    let settings = &link.run.settings;
    Hello {
        app_id: settings.app_id.clone(),
        rank: settings.rank,
        role: if settings.side == Side::Leader { Role::Leader } else { Role::Follower }.into(),
        secret: settings.secret.clone(),
        run_id: link.run.id.clone(),
        peer_run_id: lock(&link.peer_status)
            .peer
            .as_ref()
            .map(|peer| peer.run_id.clone())
            .unwrap_or_default(),
        checkpoints: link.run.checkpoints.clone(),
        max_bytes: settings.max_bytes as u64,
    }
}

async fn with_timeout<T>(link: &Link, work: impl Future<Output = Result<T, Status>>) -> Result<T, Status> {
    let limit = RECEIPT_TIMEOUT.min(link.run.settings.peer_timeout * 2 / 3);
    timeout(limit, work).await.unwrap_or_else(|_| Err(Status::unavailable("the peer does not answer")))
}

/// Makes one connection, and uses it until it fails.
async fn call(
    link: &Link,
    endpoint: &Endpoint,
    pause: &mut Duration,
) -> Result<std::convert::Infallible, Status> {
    let (frames, stream) = mpsc::channel(4);
    frames.try_send(Frame { kind: Some(Kind::Hello(hello(link))) }).expect("the channel is new");
    let open = async {
        let mut client = BridgeClient::new(
            endpoint.connect().await.map_err(|cause| Status::unavailable(with_causes(&cause)))?,
        );
        if link.run.settings.compresses {
            client = client.send_compressed(CompressionEncoding::Gzip);
        }
        client.deliver(ReceiverStream::new(stream)).await
    };
    let mut receipts = with_timeout(link, open).await?.into_inner();
    acknowledge(link, &mut receipts).await?;
    *pause = FIRST_PAUSE;
    link.change(|peer_status| (peer_status.has_answered, peer_status.call_error) = (true, None));
    let listen = async {
        loop {
            acknowledge(link, &mut receipts).await?;
        }
    };
    tokio::select! {
        biased;
        Err(status) = feed(link, frames) => Err(status),
        ending = listen => ending,
    }
}

/// Takes in the next receipt. It counts only once the peer has said who it is, in a call of its own.
async fn acknowledge(link: &Link, receipts: &mut Streaming<Receipt>) -> Result<(), Status> {
    let receipt = with_timeout(link, receipts.message())
        .await?
        .ok_or_else(|| Status::unavailable("the peer hung up"))?;
    match &lock(&link.peer_status).peer {
        None => {
            return Err(Status::unavailable(
                "the peer has not called this party; is its `peer` address right?",
            ));
        }
        Some(peer) if peer.run_id != receipt.run_id => {
            return Err(Status::unavailable("another run answers there"));
        }
        Some(_) if receipt.received > link.shared.outgoing.count() => {
            return Err(Status::invalid_argument("it acknowledged more than was sent"));
        }
        Some(_) => {}
    }
    link.is_heard.store(true, Relaxed);
    lock(&link.outgoing).release_first(receipt.received);
    link.board.ring(OWNER);
    Ok(())
}

/// Sends the trainer's messages. Returns only when the connection is gone.
async fn feed(link: &Link, frames: mpsc::Sender<Frame>) -> Result<(), Status> {
    lock(&link.outgoing).rewind();
    while let Ok(permit) = frames.reserve().await {
        match next_message(link).map_err(|cause| Status::internal(cause.to_string()))? {
            Some(message) => permit.send(Frame { kind: Some(Kind::Message(message)) }),
            None => link.queued.notified().await,
        }
    }
    Ok(())
}

/// Copies the next message that this connection has not sent and the peer has not acknowledged.
fn next_message(link: &Link) -> Result<Option<Message>> {
    let mut reader = lock(&link.outgoing);
    let sequence = reader.count() + 1;
    let Some(block) = reader.try_read()? else { return Ok(None) };
    let (mut body, data) = parse(&block)?;
    if let Body::Part(part) = &mut body {
        part.data = Bytes::copy_from_slice(data);
    }
    Ok(Some(Message { sequence, body: Some(body) }))
}
