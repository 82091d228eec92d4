//! The time for an 8-byte message to reach another process and come back, beside iceoryx2.

use std::cell::Cell;
use std::time::Instant;

use iceoryx2::prelude::{LogLevel, NodeBuilder, ipc, set_log_level};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, fork};
use ringfeed::internals::Duplex;

const TRIPS: u64 = 300_000;
const ROUNDS: usize = 7;

/// One side's two ends.
trait Link {
    fn send(&mut self, value: u64);
    fn receive(&mut self) -> u64;
}

/// Runs `side(0)` here and `side(1)` in a child that echoes. Returns nanoseconds a trip.
fn measure<L: Link>(side: impl Fn(usize) -> L) -> f64 {
    // SAFETY: this program has one thread.
    let ForkResult::Parent { child } = unsafe { fork() }.unwrap() else {
        nix::sys::prctl::set_pdeathsig(nix::sys::signal::SIGKILL).unwrap();
        let mut link = side(1);
        for _ in 0..2 * TRIPS {
            let value = link.receive();
            link.send(value);
        }
        // Leaving before the last echo is read would take it back.
        link.receive();
        drop(link);
        std::process::exit(0);
    };
    let mut link = side(0);
    let [_warm_up, elapsed] = [(); 2].map(|()| {
        let started = Instant::now();
        for trip in 0..TRIPS {
            link.send(trip);
            assert_eq!(link.receive(), trip);
        }
        started.elapsed()
    });
    link.send(0);
    assert_eq!(waitpid(child, None), Ok(WaitStatus::Exited(child, 0)));
    elapsed.as_nanos() as f64 / TRIPS as f64
}

impl<S: FnMut(u64), R: FnMut() -> u64> Link for (S, R) {
    fn send(&mut self, value: u64) {
        self.0(value);
    }

    fn receive(&mut self) -> u64 {
        self.1()
    }
}

impl Link for Duplex {
    fn send(&mut self, value: u64) {
        assert!(self.try_send(value).unwrap());
    }

    fn receive(&mut self) -> u64 {
        Duplex::receive(self).unwrap()
    }
}

fn ringfeed() -> f64 {
    let ends = Duplex::pair().unwrap().map(|end| Cell::new(Some(end)));
    measure(|side| ends[side].take().unwrap())
}

/// Publish-subscribe with busy polling, its fastest mode.
fn iceoryx2() -> f64 {
    let run = std::process::id();
    measure(|side| {
        let node = NodeBuilder::new().create::<ipc::Service>().unwrap();
        let service = |side: usize| {
            let name = format!("ringfeed-bench/{run}/{side}").as_str().try_into().unwrap();
            let builder = node.service_builder(&name).publish_subscribe::<u64>();
            builder.max_publishers(1).max_subscribers(1).history_size(0).open_or_create().unwrap()
        };
        let (outbound, inbound) = (service(side), service(1 - side));
        let subscriber = inbound.subscriber_builder().create().unwrap();
        let publisher = outbound.publisher_builder().create().unwrap();
        // Nobody receives until the other side has subscribed.
        let send = move |value: u64| while publisher.send_copy(value).unwrap() == 0 {};
        let receive = move || loop {
            let _alive = &node;
            if let Some(sample) = subscriber.receive().unwrap() {
                break *sample;
            }
        };
        (send, receive)
    })
}

fn main() {
    set_log_level(LogLevel::Error);
    let rounds: Vec<_> = (0..ROUNDS).map(|_| [ringfeed(), iceoryx2()]).collect();
    let [ours, theirs] = [0, 1].map(|method| {
        let mut times: Vec<_> = rounds.iter().map(|round| round[method]).collect();
        times.sort_by(f64::total_cmp);
        times[ROUNDS / 2]
    });
    println!(
        "Round trip, median of {ROUNDS} interleaved rounds: ringfeed {ours:.0} ns, iceoryx2 {theirs:.0} ns"
    );
    println!("iceoryx2 takes {:.2}× as long.", theirs / ours);
}
