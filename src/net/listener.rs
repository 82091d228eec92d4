//! Accepts connections, and drops the idle ones.

use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rustix::process::{Resource, getrlimit};
use tokio::net::TcpListener;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{sleep, timeout};

use super::{Client, Connection};

/// How long a connection may be idle, unless the user has said.
pub(crate) const IDLE_LIMIT: Duration = Duration::from_secs(30);
/// A connection that has been idle for less than this may be about to send, so it never makes room.
const GRACE: Duration = Duration::from_millis(500);
/// The time between attempts to make room.
const PAUSE: Duration = Duration::from_millis(20);
/// Connections leave the process this many descriptors, or a quarter of those that are free.
const RESERVE: u64 = 128;
const MAX_CONNECTIONS: u64 = 1 << 16;

#[derive(Clone, Default)]
struct Clients(Arc<Mutex<Vec<Client>>>);

impl Clients {
    fn list(&self) -> MutexGuard<'_, Vec<Client>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn close_idle(self, limit: Duration) {
        loop {
            sleep((limit / 4).clamp(PAUSE, Duration::from_secs(1))).await;
            let mut list = self.list();
            list.iter().filter(|client| client.idle_for() >= Some(limit)).for_each(Client::close);
            list.retain(|client| !client.is_closed());
        }
    }

    fn close_idlest(&self) {
        let list = self.list();
        let idle = list.iter().filter_map(|client| Some((client.idle_for()?, client)));
        if let Some((time, client)) = idle.max_by_key(|(time, _)| *time)
            && time >= GRACE
        {
            client.close();
        }
    }
}

pub(crate) struct Listener {
    socket: TcpListener,
    pub(super) idle_limit: Duration,
    /// One permit for each connection that may be open.
    permits: Arc<Semaphore>,
    clients: Clients,
}

impl Listener {
    /// Takes over `socket`. Call this within a runtime: it starts a task that lasts as long as the runtime.
    pub fn new(socket: std::net::TcpListener, idle_limit: Duration) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        let (socket, clients) = (TcpListener::from_std(socket)?, Clients::default());
        tokio::spawn(clients.clone().close_idle(idle_limit));
        Ok(Self { socket, idle_limit, permits: Arc::new(Semaphore::new(capacity())), clients })
    }

    /// Waits for the next connection. No failure of `accept` is final, so it tries until there is one.
    pub async fn accept(&self) -> Connection {
        let stream = loop {
            match self.socket.accept().await {
                Ok((stream, _)) => break stream,
                Err(cause) if cause.kind() == io::ErrorKind::ConnectionAborted => {}
                // Something else has taken the descriptors or the memory.
                Err(_) => {
                    self.clients.close_idlest();
                    sleep(PAUSE).await;
                }
            }
        };
        let _ = stream.set_nodelay(true);
        let connection = Connection::new(stream, self.make_room().await);
        self.clients.list().push(connection.client());
        connection
    }

    async fn make_room(&self) -> OwnedSemaphorePermit {
        loop {
            if self.permits.available_permits() == 0 {
                self.clients.close_idlest();
            }
            if let Ok(Ok(permit)) = timeout(PAUSE, Arc::clone(&self.permits).acquire_owned()).await {
                return permit;
            }
        }
    }
}

/// How many connections the process has descriptors for.
fn capacity() -> usize {
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let free = limit.saturating_sub(std::fs::read_dir("/proc/self/fd").map_or(0, Iterator::count) as u64);
    (free - RESERVE.min(free / 4)).clamp(1, MAX_CONNECTIONS) as usize
}
