//! A bridge's options.

use std::net::IpAddr;
use std::path::Path;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tonic::transport::{Certificate, ClientTlsConfig, Endpoint, Identity, Server, ServerTlsConfig};

use super::Bridge;
use super::wire::MAX_NAME;
use crate::error::{BoxError, Error, Result, with_causes};

/// Each HTTP/2 stream may have this much under way, in frames of up to `FRAME_BYTES`.
const WINDOW_BYTES: u32 = 4 << 20;
const FRAME_BYTES: u32 = 1 << 20;

/// Which of the two parties.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Side {
    /// The party that may announce blocks and send hints.
    Leader,
    /// The party that judges the blocks, and gets the hints.
    Follower,
}

impl Side {
    pub(super) fn other(self) -> Self {
        if self == Self::Leader { Self::Follower } else { Self::Leader }
    }
}

/// What `rf:bridge` needs to know.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct LinkSettings {
    pub side: Side,
    pub listen: String,
    pub peer: String,
    pub app_id: String,
    pub rank: u32,
    pub secret: String,
    /// The certificate, its key, and the authority for the peer's, as PEM.
    tls: Option<[Vec<u8>; 3]>,
    peer_name: Option<String>,
    pub compresses: bool,
    pub peer_timeout: Duration,
    pub queue_bytes: usize,
    pub max_bytes: usize,
}

pub(super) type BlockHandler = Box<dyn FnMut(&str) -> Result<bool, BoxError> + Send>;
pub(super) type HintHandler = Box<dyn FnMut(u64, &[i64]) -> Result<(), BoxError> + Send>;

/// Options for a [`Bridge`].
#[must_use]
pub struct BridgeBuilder {
    pub(super) settings: LinkSettings,
    problem: Option<Error>,
    is_insecure: bool,
    pub(super) connect_timeout: Duration,
    pub(super) iteration_timeout: Option<Duration>,
    pub(super) on_block: BlockHandler,
    pub(super) on_prefetch: HintHandler,
    pub(super) is_interrupted: Box<dyn FnMut() -> bool + Send>,
    pub(super) warn: Box<dyn FnMut(&str) + Send>,
    /// Whether `rf:bridge` is forked, and not started from the executable.
    pub(super) forks: bool,
}

impl BridgeBuilder {
    pub(super) fn new(side: Side, listen: &str, peer: &str, app_id: &str) -> Self {
        let [listen, peer, app_id, secret] = [listen, peer, app_id, ""].map(str::to_owned);
        let (peer_timeout, queue_bytes, max_bytes) = (Duration::from_secs(60), 64 << 20, 1 << 30);
        Self {
            settings: LinkSettings {
                side,
                listen,
                peer,
                app_id,
                rank: 0,
                secret,
                tls: None,
                peer_name: None,
                compresses: false,
                peer_timeout,
                queue_bytes,
                max_bytes,
            },
            problem: None,
            is_insecure: false,
            connect_timeout: Duration::from_secs(300),
            iteration_timeout: None,
            on_block: Box::new(|_| Ok(true)),
            on_prefetch: Box::new(|_, _| Ok(())),
            is_interrupted: Box::new(|| false),
            warn: Box::new(crate::error::warn),
            forks: false,
        }
    }

    /// Tells the pairs of one application apart. Both parties must have the same. Default: 0.
    pub fn rank(mut self, rank: u32) -> Self {
        self.settings.rank = rank;
        self
    }

    /// A secret that both parties must have. Only TLS hides it. Default: none.
    pub fn secret(mut self, secret: &str) -> Self {
        self.settings.secret = secret.to_owned();
        self
    }

    /// Mutual TLS, from PEM files: this party's certificate and key, and the authority that signed the peer's.
    pub fn tls(
        mut self,
        certificate: impl AsRef<Path>,
        key: impl AsRef<Path>,
        authority: impl AsRef<Path>,
    ) -> Self {
        let files = [certificate.as_ref(), key.as_ref(), authority.as_ref()];
        match files.map(|path| std::fs::read(path).map_err(|cause| Error::in_file(path, cause))) {
            [Ok(certificate), Ok(key), Ok(authority)] => {
                self.settings.tls = Some([certificate, key, authority])
            }
            outcomes => self.problem = outcomes.into_iter().find_map(Result::err),
        }
        self
    }

    /// The name in the peer's certificate. Default: the host of its address.
    pub fn peer_name(mut self, name: &str) -> Self {
        self.settings.peer_name = Some(name.to_owned());
        self
    }

    /// Allows addresses beyond loopback without TLS.
    pub fn insecure(self, is_insecure: bool) -> Self {
        Self { is_insecure, ..self }
    }

    /// Compresses what this party sends, with gzip. Default: off.
    pub fn compress(mut self, compresses: bool) -> Self {
        self.settings.compresses = compresses;
        self
    }

    /// How long [`Bridge::connect`] waits. Default: 300 s.
    pub fn connect_timeout(self, connect_timeout: Duration) -> Self {
        Self { connect_timeout, ..self }
    }

    /// After this long without a heartbeat, the peer counts as dead. At least 2 s. Default: 60 s.
    pub fn peer_timeout(mut self, limit: Duration) -> Self {
        self.settings.peer_timeout = limit;
        self
    }

    /// An iteration that takes longer is closed, and the call that finds that fails. Default: no limit.
    pub fn iteration_timeout(self, limit: Duration) -> Self {
        Self { iteration_timeout: Some(limit), ..self }
    }

    /// The bytes that may wait in each direction. A larger tensor is queued alone. Default: 64 MiB.
    pub fn queue_bytes(mut self, bytes: usize) -> Self {
        self.settings.queue_bytes = bytes;
        self
    }

    /// The limit on a tensor from the peer, and on all that has come early. Up to 8 GiB. Default: 1 GiB.
    pub fn max_bytes(mut self, bytes: usize) -> Self {
        self.settings.max_bytes = bytes;
        self
    }

    /// Says whether the follower accepts a block. It runs inside the bridge's calls. Default: all are accepted.
    pub fn on_block(self, handler: impl FnMut(&str) -> Result<bool, BoxError> + Send + 'static) -> Self {
        Self { on_block: Box::new(handler), ..self }
    }

    /// Gives the follower an iteration's sample ids. It runs inside the bridge's calls. Default: they are dropped.
    pub fn on_prefetch(
        self,
        handler: impl FnMut(u64, &[i64]) -> Result<(), BoxError> + Send + 'static,
    ) -> Self {
        Self { on_prefetch: Box::new(handler), ..self }
    }

    /// Sets a function that is asked twenty times a second during any wait. True ends it with an error, and the call can be repeated.
    pub fn interrupt_when(self, is_interrupted: impl FnMut() -> bool + Send + 'static) -> Self {
        Self { is_interrupted: Box::new(is_interrupted), ..self }
    }

    /// Makes the bridge fork `rf:bridge`, for a shared library, which cannot start its executable again.
    ///
    /// # Safety
    ///
    /// No other thread of the program may run the libraries that `rf:bridge` uses, whose locks a fork would copy.
    #[cfg(feature = "internals")]
    #[doc(hidden)]
    #[allow(unsafe_code)]
    pub unsafe fn hosted(self, warn: Box<dyn FnMut(&str) + Send>) -> Self {
        Self { forks: true, warn, ..self }
    }

    /// Checks the options. Nothing listens before [`Bridge::connect`].
    pub fn open(self) -> Result<Bridge> {
        let LinkSettings { listen, peer, app_id, secret, tls, peer_timeout, queue_bytes, max_bytes, .. } =
            &self.settings;
        if let Some(error) = &self.problem {
            return Err(error.clone());
        }
        for address in [listen, peer] {
            let host = address.rsplit_once(':').filter(|(host, port)| {
                !host.is_empty() && !host.contains('/') && matches!(port.parse::<u16>(), Ok(1..))
            });
            let (host, _) =
                host.ok_or_else(|| Error::invalid(format_args!("`{address}` is not HOST:PORT")))?;
            let is_loopback = host.eq_ignore_ascii_case("localhost")
                || host.trim_matches(['[', ']']).parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
            if !is_loopback && tls.is_none() && !self.is_insecure {
                return Err(Error::invalid(format_args!(
                    "{address} is beyond loopback: set `tls`, or `insecure` to send in the clear"
                )));
            }
        }
        let problem = match () {
            _ if listen == peer => "the peer's address is this party's own",
            _ if !(1..=MAX_NAME).contains(&app_id.len()) || secret.len() > 4096 => {
                "an application id has 1 to 256 bytes, and a secret up to 4,096"
            }
            _ if *peer_timeout < Duration::from_secs(2) => "the peer's timeout must be at least 2 s",
            _ if ![queue_bytes, max_bytes].iter().all(|bytes| (1..=8 << 30).contains(*bytes)) => {
                "a limit in bytes must be from 1 to 8 GiB"
            }
            _ => return self.settings.endpoint().and(self.settings.server()).map(|_| Bridge::new(self)),
        };
        Err(Error::invalid(problem))
    }
}

impl LinkSettings {
    pub fn endpoint(&self) -> Result<Endpoint> {
        let scheme = if self.tls.is_some() { "https" } else { "http" };
        let endpoint = Endpoint::from_shared(format!("{scheme}://{}", self.peer))
            .map_err(|_| Error::invalid(format_args!("`{}` is not HOST:PORT", self.peer)))?;
        let Some([certificate, key, authority]) = &self.tls else { return Ok(endpoint) };
        let tls = ClientTlsConfig::new()
            .identity(Identity::from_pem(certificate, key))
            .ca_certificate(Certificate::from_pem(authority));
        let name = self
            .peer_name
            .as_deref()
            .or(endpoint.uri().host())
            .unwrap_or_default()
            .trim_matches(['[', ']'])
            .to_owned();
        endpoint.tls_config(tls.domain_name(name)).map_err(unusable)
    }

    pub fn server(&self) -> Result<Server> {
        let server = Server::builder()
            .initial_stream_window_size(WINDOW_BYTES)
            .initial_connection_window_size(WINDOW_BYTES);
        // The pings rid it of connections whose caller has vanished.
        let server = server
            .max_frame_size(FRAME_BYTES)
            .max_concurrent_streams(4)
            .http2_keepalive_interval(Some(Duration::from_secs(600)));
        let Some([certificate, key, authority]) = &self.tls else { return Ok(server) };
        let tls = ServerTlsConfig::new()
            .identity(Identity::from_pem(certificate, key))
            .client_ca_root(Certificate::from_pem(authority));
        server.tls_config(tls.timeout(Duration::from_secs(10))).map_err(unusable)
    }
}

fn unusable(cause: tonic::transport::Error) -> Error {
    Error::invalid(format_args!(
        "the certificate, its key or the authority cannot be used: {}",
        with_causes(&cause)
    ))
}
