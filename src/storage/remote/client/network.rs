//! Each process's connections, and single HTTP requests.
//!
//! The runtime has no thread of its own: whichever thread waits for an answer drives it. So a process that is not
//! fetching anything has no thread that would stand in the way of a fork.

use std::error::Error as StdError;
use std::future::Future;
use std::pin::pin;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use http::{HeaderMap, StatusCode};
use object_store::client::{HttpClient, HttpError, HttpErrorKind, HttpRequest, HttpResponse};
use tokio::runtime::{Handle, Runtime};

use crate::error::{ReadError, with_causes};
use crate::storage::indexed::stale;
use crate::storage::per_process::PerProcess;
use crate::storage::remote::retry::Failure;
use crate::storage::wait::{TICK, keep_waiting};

static NETWORK: PerProcess<Network> = PerProcess::new();

pub(super) struct Network {
    runtime: Runtime,
    /// The clients for `http` and `https`. Only the second has to load the system's certificates.
    clients: [OnceLock<Result<HttpClient, Failure>>; 2],
}

impl Network {
    pub fn get() -> Result<&'static Self, Failure> {
        NETWORK.get(|| {
            // The threads that look up names must not linger either.
            let mut runtime = tokio::runtime::Builder::new_current_thread();
            let runtime =
                runtime.enable_all().thread_keep_alive(Duration::ZERO).build().map_err(ReadError::from)?;
            Ok(Self { runtime, clients: Default::default() })
        })
    }

    fn new_client(uses_tls: bool) -> Result<HttpClient, Failure> {
        let mut roots = rustls::RootCertStore::empty();
        if uses_tls {
            roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        }
        // The bridge has this provider too. The one that replaces it is a large library in C.
        #[allow(deprecated)]
        let tls =
            rustls::ClientConfig::builder_with_provider(Arc::new(rustls::crypto::ring::default_provider()));
        let tls = tls.with_safe_default_protocol_versions().map_err(super::invalid)?;
        // The library would pass custom headers on in a redirect, and send the signed URL as the referrer.
        let client = reqwest::Client::builder()
            .redirect(reqwest::redirect::Policy::none())
            .user_agent(concat!("ringfeed/", env!("CARGO_PKG_VERSION")))
            .tls_backend_preconfigured(tls.with_root_certificates(roots).with_no_client_auth());
        client.build().map(HttpClient::new).map_err(super::invalid)
    }

    /// Makes one request. It follows no redirect, and any status is an answer.
    pub async fn send(&self, request: HttpRequest) -> Result<HttpResponse, Failure> {
        let uses_tls = request.uri().scheme_str() == Some("https");
        let client =
            self.clients[usize::from(uses_tls)].get_or_init(|| Self::new_client(uses_tls)).clone()?;
        client.execute(request).await.map_err(|cause| transport_failure(&cause))
    }

    /// Waits for `future`, for no longer than `timeout`.
    pub fn wait<T: Send>(
        &self,
        timeout: Duration,
        future: impl Future<Output = Result<T, Failure>> + Send,
    ) -> Result<T, Failure> {
        let mut future = pin!(future);
        // The time is counted in ticks, so that none of it passes while the process is suspended.
        for _ in 0..timeout.as_nanos().div_ceil(TICK.as_nanos()) {
            let mut tick = || self.runtime.block_on(async { tokio::time::timeout(TICK, &mut future).await });
            let outcome = match Handle::try_current() {
                // A thread of the program's own runtime may not drive another.
                Ok(_) => {
                    std::thread::scope(|scope| scope.spawn(tick).join()).expect("a request does not panic")
                }
                Err(_) => tick(),
            };
            match outcome {
                Ok(outcome) => return outcome,
                Err(_) => keep_waiting()?,
            }
        }
        Err(Failure::Passing(format!("the server was silent for {} s", timeout.as_secs_f64()), None))
    }

    /// Reads a response's `body` piece by piece.
    pub fn pieces<E: StdError + 'static>(
        &'static self,
        timeout: Duration,
        mut body: BoxStream<'static, Result<Bytes, E>>,
    ) -> Box<dyn FnMut() -> Result<Option<Bytes>, Failure> + Send> {
        let cut = |_| Failure::Passing("the connection broke off".to_owned(), None);
        Box::new(move || self.wait(timeout, async { body.next().await.transpose().map_err(cut) }))
    }
}

/// The failure of a request that got no answer. The library has taken the URL out of `cause`.
pub(super) fn transport_failure(cause: &HttpError) -> Failure {
    let problem = cause.source().map_or_else(|| cause.to_string(), with_causes);
    match cause.kind() {
        HttpErrorKind::InvalidRequest => super::invalid(problem),
        HttpErrorKind::Connect => Failure::Unreachable(problem),
        _ => Failure::Passing(problem, None),
    }
}

pub(super) fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

/// The failure that an answer with this `status` is. `remedy` is for a refusal of the credentials.
pub(super) fn status_failure(status: StatusCode, headers: &HeaderMap, remedy: &str) -> Failure {
    let problem = format!("the server answered {status}");
    match status.as_u16() {
        404 | 410 => Failure::Missing,
        401 | 403 => Failure::refusal(format!("{problem}; {remedy}"), libc::EACCES),
        // The bytes that were asked for were there when the file was opened.
        416 => stale("has changed").into(),
        408 | 425 | 429 | 500 | 502.. => {
            let seconds = header(headers, "retry-after").and_then(|seconds| seconds.trim().parse().ok());
            Failure::Passing(problem, seconds.map(Duration::from_secs))
        }
        _ => Failure::refusal(problem, libc::EPROTO),
    }
}
