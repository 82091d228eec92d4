//! What happens to shared memory when the process forks, whoever forks it.
//!
//! A child gets none of the parent's registered descriptors and none of its idle slots, so it pins
//! no memory of another run. It does keep the batches that were held at the fork, whose slots
//! are detached first, so that neither side can change the other's.

use std::cell::RefCell;
use std::fs::File;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, Once, Weak};

use crate::error::lock;

/// Something that a forked child must let go of.
pub(super) trait AtFork: Send + Sync {
    /// Runs in the parent.
    fn before_fork(&self) {}

    /// Runs in the child, which has only the forking thread: it must not block on a lock.
    fn in_child(&self);
}

type Registry = Vec<Weak<dyn AtFork>>;

static REGISTRY: Mutex<Registry> = Mutex::new(Vec::new());
static DEPTH: AtomicU64 = AtomicU64::new(0);

thread_local! {
    /// Keeps the registry locked across a fork, so that the child's copy is consistent.
    static FORKING: RefCell<Option<MutexGuard<'static, Registry>>> = const { RefCell::new(None) };
}

extern "C" fn before_fork() {
    let registry = lock(&REGISTRY);
    for entry in registry.iter().filter_map(Weak::upgrade) {
        entry.before_fork();
    }
    FORKING.set(Some(registry));
}

extern "C" fn in_parent() {
    FORKING.take();
}

extern "C" fn in_child() {
    DEPTH.fetch_add(1, Relaxed);
    if let Some(mut registry) = FORKING.take() {
        for entry in registry.drain(..).filter_map(|entry| entry.upgrade()) {
            entry.in_child();
        }
    }
}

fn watch_forks() {
    static INSTALL: Once = Once::new();
    // SAFETY: the handlers are plain functions that live as long as the process.
    INSTALL.call_once(|| unsafe {
        libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child));
    });
}

pub(super) fn register<T: AtFork + 'static>(value: T) -> Arc<T> {
    watch_forks();
    let value = Arc::new(value);
    let mut registry = lock(&REGISTRY);
    if registry.len() == registry.capacity() {
        registry.retain(|entry| entry.strong_count() > 0);
    }
    registry.push(Arc::downgrade(&value) as Weak<dyn AtFork>);
    value
}

/// Tells the process that made a value from a forked copy of it, without a system call.
#[derive(Clone, Copy)]
pub struct ForkGuard(u64);

impl ForkGuard {
    /// Marks the calling process.
    pub fn here() -> Self {
        watch_forks();
        Self(DEPTH.load(Relaxed))
    }

    /// Whether this is the marked process, and not one that was forked from it.
    pub fn is_here(self) -> bool {
        self.0 == DEPTH.load(Relaxed)
    }
}

struct OpenFile(Mutex<Option<File>>);

impl AtFork for OpenFile {
    fn in_child(&self) {
        if let Ok(mut file) = self.0.try_lock() {
            file.take();
        }
    }
}

/// A descriptor that is closed in every forked child.
pub struct Descriptor(Arc<OpenFile>);

impl Descriptor {
    /// Takes over `file`.
    pub fn new(file: impl Into<File>) -> Self {
        Self(register(OpenFile(Mutex::new(Some(file.into())))))
    }

    /// Uses the descriptor. Fails once it is closed, and so in a forked child.
    pub fn with<T>(&self, action: impl FnOnce(&File) -> std::io::Result<T>) -> std::io::Result<T> {
        action(lock(&self.0.0).as_ref().ok_or(rustix::io::Errno::BADF)?)
    }

    /// Closes the descriptor now.
    pub fn close(&self) {
        lock(&self.0.0).take();
    }
}
