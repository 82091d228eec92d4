//! Accepts connections, and drops the idle ones.

use std::cmp::Reverse;
use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::budget::Budget;
use super::connection::Counted;
use super::{Client, Connection};
use crate::error::lock;

/// How long a connection may be idle, unless the user has said.
pub(crate) const IDLE_LIMIT: Duration = Duration::from_secs(30);
/// A connection that has been idle for less than this may be about to send, so it never makes room.
const GRACE: Duration = Duration::from_millis(500);
/// The time between attempts to make room.
const PAUSE: Duration = Duration::from_millis(20);

struct Clients {
    list: Mutex<Vec<Client>>,
    /// The number of accepted sockets that are open, with the one that may be waiting for room.
    open: watch::Sender<usize>,
    budget: Mutex<Budget>,
}

impl Clients {
    /// Closes the connections that have been idle for `limit`, and those that the budget no longer covers.
    async fn sweep(self: Arc<Self>, limit: Duration) {
        loop {
            sleep((limit / 4).clamp(PAUSE, Duration::from_secs(1))).await;
            self.close_idle(limit);
            // The connections that were just closed must let go of their sockets before the count.
            tokio::task::yield_now().await;
            self.measure();
            self.close_idlest(self.excess());
        }
    }

    fn measure(&self) {
        let budget = Budget::measure(|| *self.open.borrow());
        *lock(&self.budget) = budget;
    }

    /// The number of open sockets beyond the budget.
    fn excess(&self) -> usize {
        let budget = *lock(&self.budget);
        if budget.has_limit_changed() {
            self.measure();
        }
        let capacity = lock(&self.budget).capacity;
        self.open.borrow().saturating_sub(capacity)
    }

    fn close_idle(&self, limit: Duration) {
        let mut list = lock(&self.list);
        for client in list.iter() {
            if client.idle_for() >= Some(limit) {
                client.close();
            }
        }
        list.retain(|client| !client.is_closed());
    }

    /// Closes up to `count` connections, starting with the one that has been idle longest.
    fn close_idlest(&self, count: usize) {
        if count == 0 {
            return;
        }
        let list = lock(&self.list);
        let idle = list.iter().filter_map(|client| Some((client.idle_for()?, client)));
        let mut idle: Vec<_> = idle.filter(|(time, _)| *time >= GRACE).collect();
        if count < idle.len() {
            idle.select_nth_unstable_by_key(count, |(time, _)| Reverse(*time));
        }
        for (_, client) in idle.into_iter().take(count) {
            client.close();
        }
    }

    /// Waits until the budget covers every open socket.
    async fn make_room(&self) {
        let mut open = self.open.subscribe();
        while let excess @ 1.. = self.excess() {
            self.close_idlest(excess);
            let capacity = lock(&self.budget).capacity;
            let _ = timeout(PAUSE, open.wait_for(|&open| open <= capacity)).await;
        }
    }
}

pub(crate) struct Listener {
    socket: TcpListener,
    pub(super) idle_limit: Duration,
    clients: Arc<Clients>,
}

impl Listener {
    /// Takes over `socket`. Call this within a runtime: it starts a task that lasts as long as the runtime.
    pub fn new(socket: std::net::TcpListener, idle_limit: Duration) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        let socket = TcpListener::from_std(socket)?;
        let clients = Arc::new(Clients {
            list: Mutex::default(),
            open: watch::Sender::new(0),
            budget: Budget::measure(|| 0).into(),
        });
        tokio::spawn(Arc::clone(&clients).sweep(idle_limit));
        Ok(Self { socket, idle_limit, clients })
    }

    /// Waits for the next connection. No failure of `accept` is final, so it tries until there is one.
    pub async fn accept(&self) -> Connection {
        let stream = loop {
            match self.socket.accept().await {
                Ok((stream, _)) => break stream,
                Err(cause) if cause.kind() == io::ErrorKind::ConnectionAborted => {}
                // Something else has taken the descriptors or the memory.
                Err(_) => {
                    self.clients.measure();
                    self.clients.close_idlest(self.clients.excess().max(1));
                    sleep(PAUSE).await;
                }
            }
        };
        let _ = stream.set_nodelay(true);
        let counted = Counted::new(self.clients.open.clone());
        self.clients.make_room().await;
        let connection = Connection::new(stream, counted);
        lock(&self.clients.list).push(connection.client());
        connection
    }
}
