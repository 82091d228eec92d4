//! The loader's transport beside a bare ring and ipc-channel, and what an idle loader costs.
//!
//! In all three, one process writes every byte of each batch and another reads every byte.
#![allow(unsafe_code)]

use std::hint::{black_box, spin_loop};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::{ForkResult, Pid, fork};
use ringfeed::{BoxError, Dataset, Layout, Loader, Sample};

const PREFETCH: usize = 3;
/// The loader uses one more than it prefetches: the batch that is being read.
const SLOTS: usize = PREFETCH + 1;
/// Many short rounds, so that a change in the machine's mood reaches every method alike.
const ROUNDS: usize = 31;

#[derive(Clone, Copy)]
struct Workload {
    /// The `f32`s in a sample.
    width: usize,
    batch_size: usize,
}

impl Workload {
    fn values(self) -> usize {
        self.width * self.batch_size
    }

    fn write_batch(self, batch: &mut [f32]) {
        batch.chunks_exact_mut(self.width).enumerate().for_each(|(index, sample)| write(index, sample));
    }

    /// Calls `receive` for 50 ms to warm up, then for 200 ms, and returns GB/s.
    fn measure(self, mut receive: impl FnMut()) -> f64 {
        let [_, speed] = [50, 200].map(|milliseconds| {
            let (started, mut batches) = (Instant::now(), 0);
            while batches <= SLOTS || started.elapsed() < Duration::from_millis(milliseconds) {
                receive();
                batches += 1;
            }
            (batches * self.values() * size_of::<f32>()) as f64 / started.elapsed().as_secs_f64() / 1e9
        });
        speed
    }
}

#[inline(never)]
fn write(index: usize, sample: &mut [f32]) {
    sample.fill(index as f32 + 0.5);
}

#[inline(never)]
fn read(bytes: &[u8]) {
    black_box(bytes.as_chunks().0.iter().fold(0u64, |sum, word| sum.wrapping_add(u64::from_ne_bytes(*word))));
}

impl Dataset for Workload {
    fn len(&self) -> usize {
        self.batch_size << 20
    }

    fn layout(&self) -> Layout {
        Layout::new().field::<f32>("x", &[self.width])
    }

    fn read(&self, index: usize, sample: &mut Sample<'_>) -> Result<(), BoxError> {
        write(index, sample.overwrite("x")?);
        Ok(())
    }
}

/// A forked process that repeats `work` until this is dropped.
struct Producer(Pid);

impl Producer {
    fn start(mut work: impl FnMut()) -> Self {
        // SAFETY: this program has one thread.
        match unsafe { fork() }.unwrap() {
            ForkResult::Parent { child } => Self(child),
            ForkResult::Child => {
                nix::sys::prctl::set_pdeathsig(Signal::SIGKILL).unwrap();
                loop {
                    work();
                }
            }
        }
    }
}

impl Drop for Producer {
    fn drop(&mut self) {
        kill(self.0, Signal::SIGKILL).unwrap();
        nix::sys::wait::waitpid(self.0, None).unwrap();
    }
}

fn loader<const SHUFFLE: bool>(workload: Workload) -> f64 {
    let options =
        Loader::builder().batch_size(workload.batch_size).shuffle(SHUFFLE).workers(1).prefetch(PREFETCH);
    let mut loader = options.open(workload).unwrap();
    let mut batches = loader.epoch();
    workload
        .measure(|| read(bytemuck::cast_slice(batches.next().unwrap().unwrap().slice::<f32>("x").unwrap())))
}

/// Two counters and fixed slots, with both sides spinning: no sleeping, ledger or supervisor.
fn bare_ring(workload: Workload) -> f64 {
    let file = std::fs::File::from(
        nix::sys::memfd::memfd_create("bare", nix::sys::memfd::MFdFlags::empty()).unwrap(),
    );
    file.set_len((4096 + SLOTS * workload.values() * size_of::<f32>()) as u64).unwrap();
    let memory = memmap2::MmapRaw::map_raw(&file).unwrap();
    // SAFETY: both are inside the first page, aligned, and used only as atomics.
    let [written, taken] =
        [0, 128].map(|offset| unsafe { &*memory.as_ptr().add(offset).cast::<AtomicU64>() });
    let slot = |number: u64| {
        let first = memory.as_mut_ptr().wrapping_add(4096).cast::<f32>();
        std::ptr::slice_from_raw_parts_mut(
            first.wrapping_add(number as usize % SLOTS * workload.values()),
            workload.values(),
        )
    };
    let mut number = 0;
    let _producer = Producer::start(|| {
        while number - taken.load(Acquire) == SLOTS as u64 {
            spin_loop();
        }
        // SAFETY: the counters give this slot to the producer.
        workload.write_batch(unsafe { &mut *slot(number) });
        number += 1;
        written.store(number, Release);
    });
    workload.measure(|| {
        while written.load(Acquire) == number {
            spin_loop();
        }
        // SAFETY: the counters give this slot to the consumer.
        read(bytemuck::cast_slice(unsafe { &*slot(number) }));
        number += 1;
        taken.store(number, Release);
    })
}

/// Its raw byte channel, which skips serialisation.
fn ipc_channel(workload: Workload) -> f64 {
    let (sender, receiver) = ipc_channel::ipc::bytes_channel().unwrap();
    let mut batch = vec![0.0; workload.values()];
    let _producer = Producer::start(|| {
        workload.write_batch(&mut batch);
        sender.send(bytemuck::cast_slice(&batch)).unwrap();
    });
    workload.measure(|| read(&receiver.recv().unwrap()))
}

/// The share of a core that a loader's processes use over five seconds in which nothing is taken.
fn idle_share(workload: Workload) -> f64 {
    fn cpu_seconds(pid: &str) -> f64 {
        let read = |name: &str| std::fs::read_to_string(format!("/proc/{pid}/task/{pid}/{name}")).unwrap();
        let own = read("schedstat").split(' ').next().unwrap().parse::<f64>().unwrap() / 1e9;
        own + read("children").split_whitespace().map(cpu_seconds).sum::<f64>()
    }
    let mut loader = Loader::builder().batch_size(workload.batch_size).workers(2).open(workload).unwrap();
    loader.epoch().next().unwrap().unwrap();
    std::thread::sleep(Duration::from_secs(1));
    let (pid, seconds) = (std::process::id().to_string(), 5.0);
    let before = cpu_seconds(&pid);
    std::thread::sleep(Duration::from_secs_f64(seconds));
    (cpu_seconds(&pid) - before) / seconds
}

fn main() {
    let small = Workload { width: 784, batch_size: 256 };
    let methods = [
        ("Loader", loader::<false> as fn(Workload) -> f64),
        ("Loader, shuffling too", loader::<true>),
        ("Bare ring", bare_ring),
        ("ipc-channel", ipc_channel),
    ];
    println!("Medians of {ROUNDS} interleaved rounds\n");
    println!(
        "| Batch | Method | GB/s | Against the bare ring | Against ipc-channel |\n|---|---|---|---|---|"
    );
    for workload in [small, Workload { width: 3 * 224 * 224, batch_size: 64 }] {
        let rounds: Vec<_> = (0..ROUNDS).map(|_| methods.map(|(_, method)| method(workload))).collect();
        let medians @ [.., bare, ipc] = [0, 1, 2, 3].map(|method| {
            let mut speeds: Vec<_> = rounds.iter().map(|round| round[method]).collect();
            speeds.sort_by(f64::total_cmp);
            speeds[ROUNDS / 2]
        });
        let size = (workload.values() * size_of::<f32>()) as f64 / 1e6;
        for ((name, _), speed) in methods.into_iter().zip(medians) {
            println!(
                "| {size:.1} MB | {name} | {speed:.1} | {:.0}% | {:.1}× |",
                100.0 * speed / bare,
                speed / ipc
            );
        }
    }
    println!("\nAn idle loader with two workers uses {:.2}% of a core.", 100.0 * idle_share(small));
}
