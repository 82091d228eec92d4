//! HTTP on a listener's connections.

use std::pin::pin;

use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;

use super::Listener;

/// Serves `router` until `stop`, and then closes the port and finishes the requests that have begun.
/// Each request has its [`Client`](super::Client) as an extension.
pub(crate) async fn serve_http(listener: Listener, router: axum::Router, stop: impl Future<Output = ()>) {
    let (mut options, open, mut stop) = (http1::Builder::new(), GracefulShutdown::new(), pin!(stop));
    // A client that sends its headers a byte at a time is never idle.
    options.timer(TokioTimer::new()).header_read_timeout(listener.idle_limit);
    let routes = TowerToHyperService::new(router.with_state(()));
    loop {
        let connection = tokio::select! {
            connection = listener.accept() => connection,
            () = &mut stop => break,
        };
        let (client, routes) = (connection.client(), routes.clone());
        let service = service_fn(move |mut request: hyper::Request<hyper::body::Incoming>| {
            request.extensions_mut().insert(client.clone());
            routes.call(request)
        });
        tokio::spawn(open.watch(options.serve_connection(TokioIo::new(connection), service)));
    }
    drop(listener);
    open.shutdown().await;
}
