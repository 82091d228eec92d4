//! Serves the latest view as Prometheus metrics.

use std::net::TcpListener;
use std::sync::atomic::AtomicU64;

use axum::http::header;
use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use tokio::sync::watch;

use super::View;
use super::view::Process;
use crate::error::{Attempt, Result};
use crate::net::{IDLE_LIMIT, Listener, serve_http};

const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub(super) struct Exporter(watch::Sender<Option<View>>);

impl Exporter {
    /// Starts a thread that serves the metrics, and lasts as long as the process.
    pub fn start(listener: TcpListener) -> Result<Self> {
        let (views, latest) = watch::channel(None);
        let metrics = async move || ([(header::CONTENT_TYPE, CONTENT_TYPE)], text(latest.borrow().as_ref()));
        let router = axum::Router::new().route("/metrics", axum::routing::get(metrics));
        let start = || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            let listener = runtime.block_on(async { Listener::new(listener, IDLE_LIMIT) })?;
            std::thread::Builder::new()
                .spawn(move || runtime.block_on(serve_http(listener, router, std::future::pending())))
        };
        start().map(|_| Self(views)).cannot("serve the metrics")
    }

    pub fn show(&self, view: View) {
        self.0.send_replace(Some(view));
    }
}

/// Each value with its one label, if it has any.
type Series<T> = Vec<(Option<(&'static str, String)>, T)>;

fn text(view: Option<&View>) -> String {
    let (mut registry, mut text) = (Registry::with_prefix("ringfeed"), String::new());
    if let Some(view) = view {
        let by_role = |value: fn(&Process) -> f64| {
            view.processes
                .iter()
                .map(|process| (Some(("role", process.role.clone())), value(process)))
                .collect()
        };
        let by_ring = |value: fn(&crate::process::Gauge) -> u64| {
            view.rings.iter().map(|ring| (Some(("ring", ring.name.clone())), value(ring) as f64)).collect()
        };
        let unit = Some(("unit", view.unit.to_owned()));
        let alone = |value: Option<f64>| Vec::from_iter(value.map(|value| (None, value)));
        let verdict =
            view.verdict.iter().map(|verdict| (Some(("stage", verdict.stage.clone())), verdict.share));
        let gauges: [(_, _, Series<f64>); 9] = [
            ("throughput", "Units a second", vec![(unit.clone(), view.throughput)]),
            ("loss", "The latest training loss", alone(view.loss)),
            ("mean_return", "Over the last 100 episodes", alone(view.mean_return)),
            ("slow_stage_ratio", "The share of the time that the slow stage takes", verdict.collect()),
            (
                "busy_ratio",
                "The share of the time that a process does not wait",
                by_role(|process| process.busy),
            ),
            ("cpu_cores", "Processor time a second", by_role(|process| process.cpu)),
            (
                "memory_bytes",
                "Resident memory, with what is shared",
                by_role(|process| process.memory as f64),
            ),
            ("ring_used", "What waits in a ring", by_ring(|ring| ring.used)),
            ("ring_capacity", "What it has room for", by_ring(|ring| ring.capacity)),
        ];
        for (name, help, series) in gauges {
            let family = Family::<Vec<(&str, String)>, Gauge<f64, AtomicU64>>::default();
            for (label, value) in series {
                family.get_or_create(&Vec::from_iter(label)).set(value);
            }
            registry.register(name, help, family);
        }
        let counters: [(_, _, Series<f64>); 2] = [
            ("done", "Units so far", vec![(unit, view.count as f64)]),
            ("restarts", "Replaced processes", by_role(|process| process.restarts as f64)),
        ];
        for (name, help, series) in counters {
            let family = Family::<Vec<(&str, String)>, Counter>::default();
            for (label, value) in series {
                family.get_or_create(&Vec::from_iter(label)).inc_by(value as u64);
            }
            registry.register(name, help, family);
        }
    }
    encode(&mut text, &registry).expect("a string takes any text");
    text
}
