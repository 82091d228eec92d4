//! Slots that are registered with CUDA, so that a GPU copies a batch straight out of its slot.
//!
//! The program may start such a copy on any stream, and drop the batch at once. So a registered slot is given
//! back only after every GPU in use has finished the work that it had when the batch was dropped.

use std::ffi::{c_int, c_uint, c_void};
use std::path::PathBuf;
use std::sync::mpsc::{Receiver, Sender, channel};

use libloading::Library;
use pyo3::exceptions::PyOSError;
use pyo3::prelude::*;
use ringfeed::internals::{ForkGuard, Lease, PageLocker};

type Context = *mut c_void;
const SUCCESS: c_int = 0;
/// `CU_MEMHOSTREGISTER_PORTABLE`: the memory counts as pinned for every GPU.
const PORTABLE: c_uint = 1;

/// The functions of CUDA's driver that are needed, with the signatures of `cuda.h`.
struct Driver {
    count: unsafe extern "C" fn(*mut c_int) -> c_int,
    device: unsafe extern "C" fn(*mut c_int, c_int) -> c_int,
    state: unsafe extern "C" fn(c_int, *mut c_uint, *mut c_int) -> c_int,
    retain: unsafe extern "C" fn(*mut Context, c_int) -> c_int,
    release: unsafe extern "C" fn(c_int) -> c_int,
    push: unsafe extern "C" fn(Context) -> c_int,
    pop: unsafe extern "C" fn(*mut Context) -> c_int,
    synchronize: unsafe extern "C" fn() -> c_int,
    register: unsafe extern "C" fn(*mut c_void, usize, c_uint) -> c_int,
    unregister: unsafe extern "C" fn(*mut c_void) -> c_int,
    _library: Library,
}

impl Driver {
    /// # Safety
    ///
    /// `path` must name CUDA's driver, or a library with its interface.
    unsafe fn load(path: PathBuf) -> Result<Self, libloading::Error> {
        // SAFETY: passed on to the caller. The library lives as long as the pointers to its functions.
        unsafe {
            let library = Library::new(path)?;
            Ok(Self {
                count: *library.get(b"cuDeviceGetCount")?,
                device: *library.get(b"cuDeviceGet")?,
                state: *library.get(b"cuDevicePrimaryCtxGetState")?,
                retain: *library.get(b"cuDevicePrimaryCtxRetain")?,
                release: *library.get(b"cuDevicePrimaryCtxRelease_v2")?,
                push: *library.get(b"cuCtxPushCurrent_v2")?,
                pop: *library.get(b"cuCtxPopCurrent_v2")?,
                synchronize: *library.get(b"cuCtxSynchronize")?,
                register: *library.get(b"cuMemHostRegister_v2")?,
                unregister: *library.get(b"cuMemHostUnregister")?,
                _library: library,
            })
        }
    }

    /// The GPUs that the program uses. Entering any other would take some of its memory.
    fn in_use(&self) -> Vec<c_int> {
        let mut count = 0;
        // SAFETY: the call writes only through the pointer, which is valid.
        unsafe { (self.count)(&mut count) };
        let if_active = |number| {
            let (mut device, mut flags, mut is_active) = (0, 0, 0);
            // SAFETY: the calls write only through the pointers, which are valid.
            let is_known = unsafe {
                (self.device)(&mut device, number) == SUCCESS
                    && (self.state)(device, &mut flags, &mut is_active) == SUCCESS
            };
            (is_known && is_active != 0).then_some(device)
        };
        (0..count).filter_map(if_active).collect()
    }

    /// Makes `call` in the context that torch has on `device`. Returns whether it succeeded.
    fn on(&self, device: c_int, call: impl FnOnce() -> c_int) -> bool {
        let mut context = std::ptr::null_mut();
        // SAFETY: the context is retained while it is current, and the thread gets its own back.
        unsafe {
            if (self.retain)(&mut context, device) != SUCCESS {
                return false;
            }
            let mut is_done = false;
            if (self.push)(context) == SUCCESS {
                is_done = call() == SUCCESS;
                (self.pop)(&mut context);
            }
            (self.release)(device);
            is_done
        }
    }

    /// Waits for all that the GPUs have been given so far. Returns false if one of them cannot say.
    fn finish_transfers(&self) -> bool {
        // SAFETY: the call takes no arguments, and `on` gives it a context.
        self.in_use().into_iter().all(|device| self.on(device, || unsafe { (self.synchronize)() }))
    }
}

impl PageLocker for Driver {
    fn lock(&self, start: usize, len: usize) -> bool {
        // SAFETY: the slot keeps the range mapped until `unlock`.
        let register = || unsafe { (self.register)(start as *mut c_void, len, PORTABLE) };
        self.in_use().first().is_some_and(|&device| self.on(device, register))
    }

    fn unlock(&self, start: usize) {
        self.finish_transfers();
        for device in self.in_use() {
            // SAFETY: `lock` has registered this address.
            if self.on(device, || unsafe { (self.unregister)(start as *mut c_void) }) {
                return;
            }
        }
    }
}

/// Gives each lease back once no transfer can be reading it.
fn release(driver: &Driver, dropped: &Receiver<Lease>) {
    while let Ok(first) = dropped.recv() {
        let leases = Vec::from_iter([first].into_iter().chain(dropped.try_iter()));
        if !driver.finish_transfers() {
            leases.iter().for_each(Lease::detach);
        }
    }
}

/// Registers slots with CUDA. It stays for the rest of the process, so make only one.
#[pyclass(frozen, module = "ringfeed._native")]
#[derive(Clone)]
pub struct SlotRegistry {
    driver: &'static Driver,
    dropped: Sender<Lease>,
    fork_guard: ForkGuard,
}

#[pymethods]
impl SlotRegistry {
    #[new]
    fn new(library: PathBuf) -> PyResult<Self> {
        // SAFETY: the package passes the name of CUDA's driver.
        let driver = unsafe { Driver::load(library) }
            .map_err(|error| PyOSError::new_err(format!("cannot load CUDA's driver: {error}")))?;
        let (driver, (dropped, receiver)) = (&*Box::leak(Box::new(driver)), channel());
        std::thread::Builder::new()
            .name("ringfeed-unpin".into())
            .spawn(move || release(driver, &receiver))?;
        Ok(Self { driver, dropped, fork_guard: ForkGuard::here() })
    }
}

impl SlotRegistry {
    /// Registers the slot of `lease`, unless it is already. Returns whether it is now.
    pub fn register(&self, lease: &Lease) -> bool {
        self.fork_guard.is_here() && lease.lock_pages(self.driver)
    }

    /// Drops `lease` once the transfers that were started before now have ended.
    pub fn release(&self, lease: Lease) {
        if self.fork_guard.is_here() {
            let _ = self.dropped.send(lease);
        }
    }
}
