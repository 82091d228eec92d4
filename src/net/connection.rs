//! A connection that knows how long it has been idle, and that another task can drop.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::sync::watch;

use crate::error::lock;

struct Activity {
    last: Instant,
    holds: usize,
    is_closed: bool,
    /// Wakes the task that serves the connection.
    waker: Waker,
}

/// A handle on a [`Connection`]. It does not keep the socket open.
#[derive(Clone)]
pub(crate) struct Client(Arc<Mutex<Activity>>);

/// While this lasts, its connection is not idle.
pub(crate) struct Hold(Client);

impl Client {
    fn activity(&self) -> MutexGuard<'_, Activity> {
        lock(&self.0)
    }

    /// Keeps the connection open while the client has a good reason to be silent.
    pub fn hold(&self) -> Hold {
        self.activity().holds += 1;
        Hold(self.clone())
    }

    /// How long the connection has been idle. It is `None` if the connection is held or closed.
    pub(super) fn idle_for(&self) -> Option<Duration> {
        let activity = self.activity();
        (activity.holds == 0 && !activity.is_closed).then(|| activity.last.elapsed())
    }

    pub(super) fn is_closed(&self) -> bool {
        self.activity().is_closed
    }

    /// Makes every read and write fail, so that the task that serves the connection lets go of it.
    pub(super) fn close(&self) {
        let mut activity = self.activity();
        activity.is_closed = true;
        activity.waker.wake_by_ref();
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let mut activity = self.0.activity();
        activity.holds -= 1;
        activity.last = Instant::now();
    }
}

/// Counts one socket among a listener's open ones, for as long as this value lasts.
pub(super) struct Counted(watch::Sender<usize>);

impl Counted {
    pub fn new(open: watch::Sender<usize>) -> Self {
        open.send_modify(|count| *count += 1);
        Self(open)
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.send_modify(|count| *count -= 1);
    }
}

/// A socket that a [`Listener`](super::Listener) has accepted.
pub(crate) struct Connection {
    stream: TcpStream,
    client: Client,
    /// Declared after `stream`, so that the count falls only once the socket has been closed.
    _counted: Counted,
}

impl Connection {
    pub(super) fn new(stream: TcpStream, counted: Counted) -> Self {
        let activity =
            Activity { last: Instant::now(), holds: 0, is_closed: false, waker: Waker::noop().clone() };
        Self { stream, client: Client(Arc::new(activity.into())), _counted: counted }
    }

    pub fn client(&self) -> Client {
        self.client.clone()
    }

    fn transfer<T>(
        &mut self,
        context: &mut Context<'_>,
        poll: impl FnOnce(Pin<&mut TcpStream>, &mut Context<'_>) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        let mut activity = self.client.activity();
        if activity.is_closed {
            return Poll::Ready(Err(io::ErrorKind::TimedOut.into()));
        }
        activity.waker.clone_from(context.waker());
        let outcome = poll(Pin::new(&mut self.stream), context);
        if outcome.is_ready() {
            activity.last = Instant::now();
        }
        outcome
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let mut activity = self.client.activity();
        (activity.is_closed, activity.waker) = (true, Waker::noop().clone());
    }
}

impl AsyncRead for Connection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.transfer(context, |stream, context| stream.poll_read(context, buffer))
    }
}

impl AsyncWrite for Connection {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.transfer(context, |stream, context| stream.poll_write(context, bytes))
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.transfer(context, |stream, context| stream.poll_write_vectored(context, parts))
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

#[cfg(feature = "bridge")]
impl tonic::transport::server::Connected for Connection {
    type ConnectInfo = Client;

    fn connect_info(&self) -> Client {
        self.client()
    }
}
