//! The routes, and the limits on what is accepted.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use axum::Router;
use axum::body::{Body, Bytes, HttpBody};
use axum::extract::{Extension, Request, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use serde_json::{Value, json};
use tokio::sync::{Semaphore, SemaphorePermit, oneshot};
use tokio::time::{sleep, timeout};

use super::batcher::RequestQueue;
use super::{Service, json};
use crate::error::{Attempt, Result};
use crate::formats::ImageFormat;
use crate::net::{Client, Listener, serve_http};
use crate::process::{Gauge, Remedy};
use crate::tables::{Encoding, Rows, Target};

/// A body larger than this is parsed on a thread of its own, and counts against the memory for bodies.
const SMALL_BYTES: usize = 64 << 10;
/// The memory for all bodies together, in bodies of the largest size.
const LARGEST_BODIES: usize = 8;
const BODY_TIMEOUT: Duration = Duration::from_secs(60);
/// How long a refused body is read on, and how long connections get after the last answer.
const GRACE_PERIOD: Duration = Duration::from_secs(5);
const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// What the routes share.
pub(super) struct AppState {
    service: Service,
    encoding: Arc<Encoding>,
    queue: Arc<RequestQueue>,
    request_permits: Semaphore,
    /// The memory that is left for bodies, in units of `SMALL_BYTES`.
    body_permits: Semaphore,
    answered: AtomicU64,
    /// Whether the latest body was JSON.
    gets_json: AtomicBool,
}

struct Refusal(StatusCode, String);

fn respond(status: StatusCode, json: impl Into<Body>) -> Response {
    (status, [(header::CONTENT_TYPE, "application/json")], json.into()).into_response()
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let mut response = respond(self.0, json!({"error": self.1}).to_string());
        if self.0 == StatusCode::SERVICE_UNAVAILABLE {
            response.headers_mut().insert(header::RETRY_AFTER, 1.into());
        }
        response
    }
}

impl AppState {
    pub fn new(service: Service, encoding: Arc<Encoding>, queue: Arc<RequestQueue>) -> Arc<Self> {
        Arc::new(Self {
            request_permits: Semaphore::new(service.max_queue),
            body_permits: Semaphore::new(LARGEST_BODIES * (service.max_body / SMALL_BYTES)),
            answered: 0.into(),
            gets_json: false.into(),
            service,
            encoding,
            queue,
        })
    }

    /// Serves until `should_stop`, and then until all that was accepted is answered.
    pub async fn serve(
        self: Arc<Self>,
        listener: std::net::TcpListener,
        should_stop: impl Fn() -> bool,
    ) -> Result<()> {
        let listener = Listener::new(listener, self.service.idle_timeout).cannot("listen")?;
        let routes = "the routes are POST /predict, GET /health and GET /config";
        let router = Router::new()
            .route("/predict", post(predict))
            .route(
                "/health",
                get(async |State(state): State<Arc<Self>>| {
                    respond(StatusCode::OK, state.health().to_string())
                }),
            )
            .route(
                "/config",
                get(async |State(state): State<Arc<Self>>| {
                    respond(StatusCode::OK, state.config().to_string())
                }),
            )
            .fallback(async move || Refusal(StatusCode::NOT_FOUND, routes.to_owned()))
            .method_not_allowed_fallback(async move || {
                Refusal(StatusCode::METHOD_NOT_ALLOWED, routes.to_owned())
            })
            .with_state(Arc::clone(&self));
        let (stop, stopped) = oneshot::channel::<()>();
        let server = tokio::spawn(serve_http(listener, router, async { drop(stopped.await) }));
        while !should_stop() {
            let (used, capacity) = (self.queued() as u64, self.service.max_queue as u64);
            self.queue.scheduler.board().show(&[Gauge { name: "requests".to_owned(), used, capacity }]);
            self.queue.scheduler.board().offer(self.gets_json.load(Relaxed).then_some(Remedy::Npy));
            sleep(POLL_INTERVAL).await;
        }
        drop(stop);
        while self.queued() > 0 {
            sleep(POLL_INTERVAL).await;
        }
        // A client that never finishes its request, or never reads its answer, must not keep the service up.
        let _ = timeout(GRACE_PERIOD, server).await;
        Ok(())
    }

    fn queued(&self) -> usize {
        self.service.max_queue - self.request_permits.available_permits()
    }

    fn health(&self) -> Value {
        let board = &self.queue.scheduler.board();
        json!({
            "status": "ok",
            "workers": board.workers().filter_map(|process| board.pid(process)).count(),
            "restarts": board.restarts(),
            "queued": self.queued(),
            "requests": self.answered.load(Relaxed),
            "batches": self.queue.batches.load(Relaxed),
        })
    }

    fn config(&self) -> Value {
        let Service { workers, batch_size, max_body, max_queue, idle_timeout, .. } = &self.service;
        let encoding = &self.encoding;
        let classes = if let Target::Classes(classes) = &encoding.target { Some(classes) } else { None };
        json!({
            "task": if classes.is_some() { "classification" } else { "regression" },
            "shape": encoding.shape(),
            "columns": encoding.columns,
            "transform": encoding.media.transform,
            "classes": classes,
            "outputs": encoding.outputs(),
            "workers": workers,
            "batch_size": batch_size,
            "max_body": max_body,
            "max_queue": max_queue,
            "idle_timeout": idle_timeout.as_secs_f64(),
        })
    }

    fn too_large(&self) -> Refusal {
        let problem =
            format!("the body exceeds the limit of {} bytes; send fewer rows at once", self.service.max_body);
        Refusal(StatusCode::PAYLOAD_TOO_LARGE, problem)
    }

    /// Reserves room for a request. A body of unknown length counts as one of the largest size.
    fn admit(&self, body: &Body) -> Result<[SemaphorePermit<'_>; 2], Refusal> {
        let len = body.size_hint().exact().map_or(self.service.max_body, |len| len as usize);
        if len > self.service.max_body {
            return Err(self.too_large());
        }
        let full =
            |_| Refusal(StatusCode::SERVICE_UNAVAILABLE, "the queue is full; try again shortly".to_owned());
        Ok([
            self.request_permits.try_acquire().map_err(full)?,
            self.body_permits.try_acquire_many((len / SMALL_BYTES) as u32).map_err(full)?,
        ])
    }

    async fn read(&self, body: Body) -> Result<Bytes, Refusal> {
        match timeout(BODY_TIMEOUT, Limited::new(body, self.service.max_body).collect()).await {
            Ok(Ok(whole)) => Ok(whole.to_bytes()),
            Ok(Err(cause)) if cause.is::<LengthLimitError>() => Err(self.too_large()),
            Ok(Err(cause)) => {
                Err(Refusal(StatusCode::BAD_REQUEST, format!("the body cannot be read: {cause}")))
            }
            Err(_) => {
                Err(Refusal(StatusCode::REQUEST_TIMEOUT, format!("the body took over {BODY_TIMEOUT:?}")))
            }
        }
    }
}

/// Runs `work` here if it is short, and otherwise where it keeps no other request waiting.
async fn compute<T: Send + 'static>(
    is_short: bool,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, Refusal> {
    if is_short { Ok(work()) } else { tokio::task::spawn_blocking(work).await.map_err(internal) }
}

fn internal(cause: impl ToString) -> Refusal {
    Refusal(StatusCode::INTERNAL_SERVER_ERROR, cause.to_string())
}

async fn predict(
    State(state): State<Arc<AppState>>,
    Extension(client): Extension<Client>,
    request: Request,
) -> Result<Response, Refusal> {
    let (expects_continue, mut body) = (request.headers().contains_key(header::EXPECT), request.into_body());
    let _permits = match state.admit(&body) {
        Ok(permits) => permits,
        Err(refusal) => {
            // Most clients read no answer before they have sent everything.
            let discard = async { while !expects_continue && let Some(Ok(_)) = body.frame().await {} };
            let _ = timeout(GRACE_PERIOD, discard).await;
            return Err(refusal);
        }
    };
    let (body, encoding) = (state.read(body).await?, Arc::clone(&state.encoding));
    let _hold = client.hold();
    let (is_npy, is_image) = (body.starts_with(b"\x93NUMPY"), ImageFormat::of(&body).is_some());
    state.gets_json.store(!is_npy && !is_image, Relaxed);
    let rows = compute(body.len() <= SMALL_BYTES && !is_image, move || match is_npy {
        true => Rows::of_npy(body, &encoding),
        false if is_image => Rows::of_image(&body, &encoding),
        false => json::rows(&body, &encoding),
    });
    let rows = rows.await?.map_err(|problem| Refusal(StatusCode::BAD_REQUEST, problem))?;
    let (answers, encoding) = (state.queue.ask(rows).await.map_err(internal)?, Arc::clone(&state.encoding));
    if let Some(at) = answers.iter().position(|answer| !answer.is_finite()) {
        let problem =
            format!("the values of row {} (from 0) overflow the model", at / encoding.answer_width());
        return Err(Refusal(StatusCode::BAD_REQUEST, problem));
    }
    let text =
        compute(size_of_val(&*answers) <= SMALL_BYTES, move || json::answer(&answers, &encoding)).await?;
    state.answered.fetch_add(1, Relaxed);
    Ok(respond(StatusCode::OK, text))
}
