//! The time for an 8-byte message to reach another process and come back, beside iceoryx2.

use std::sync::Arc;
use std::time::{Duration, Instant};

use iceoryx2::prelude::{LogLevel, NodeBuilder, ipc, set_log_level};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, fork};
use ringfeed::internals::{Bell, Ring, Segment, Waiter};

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

/// As the runtime uses it: each send rings a bell, and the receiver would sleep if it had to wait.
fn ringfeed() -> f64 {
    let segment = &Arc::new(Segment::create("bench", 1 << 16).unwrap());
    let ring = |side: usize| Ring::<[u8; 8]>::at(segment, (1 + side) << 14, 4096);
    let bell = |side: usize| segment.get::<Bell>(side * size_of::<Bell>());
    measure(|side| {
        let (mut out, mut back, waiter) =
            (ring(side).producer(), ring(1 - side).consumer(), Waiter::new(2, 2));
        let send = move |value: u64| {
            assert!(out.try_push(&value.to_ne_bytes()).unwrap());
            bell(1 - side).ring();
        };
        let receive = move || {
            while !waiter.wait(bell(side), Duration::from_millis(250), || back.is_ready()) {}
            u64::from_ne_bytes(back.try_pop().unwrap().unwrap())
        };
        (send, receive)
    })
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
