//! What the drop-in knows of each thread that calls it.

use super::protocol::Mark;
use crate::driver::state::{self, FORKED};
use crate::driver::{Outcome, contexts};
use crate::locks::{Lock, Rank};
use relight_sys::hash::WordMap;
use relight_sys::signals;
use std::cell::{Cell, RefCell};
use std::ffi::c_void;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::*};
use std::sync::{Arc, LazyLock};

/// The part that other threads read.
pub struct Thread {
    /// Threads are numbered in the order of their first calls.
    pub number: usize,
    /// Its name as it was at its first call.
    pub name: [u8; 16],
    /// Within a call it is also that call's tag in the driver's heap, for which each thread starts
    /// far from the others.
    pub mark: Mark,
    /// The entry point of the latest call.
    pub entry: AtomicUsize,
    /// Whether that call does nothing but wait for the GPU.
    pub is_waiting: AtomicBool,
    /// Whether it has lost work outside isolated calls, and has queued nothing since.
    pub has_spoilt: AtomicBool,
}

impl Thread {
    #[inline]
    pub fn is_inside(&self) -> bool {
        self.mark.call().is_some()
    }

    /// Runs `wait` as a wait for the GPU, which a deadline or a timeout may end.
    #[inline]
    pub fn waiting<T>(&self, wait: impl FnOnce() -> T) -> T {
        self.is_waiting.store(true, Relaxed);
        let outcome = wait();
        self.is_waiting.store(false, Relaxed);
        outcome
    }
}

/// Where each parameter of a kernel lies among its arguments.
pub type Parameters = Arc<[Range<usize>]>;

/// What a thread remembers of its launches, so that the next needs no lock for that.
#[derive(Default)]
pub struct Launched {
    /// The version of the loaded code for which this holds.
    pub version: u64,
    /// By the kernel and its context.
    pub layouts: WordMap<(usize, usize), Option<Parameters>>,
    /// Room for the addresses among one launch's arguments.
    pub addresses: Vec<Range<usize>>,
}

/// The part that is the thread's alone.
pub struct Local {
    pub shared: Arc<Thread>,
    /// The state of the driver in which this thread needs no special treatment.
    pub ordinary_state: Cell<u64>,
    /// What the driver keeps for the thread, and loses at a restart.
    pub contexts: RefCell<Vec<usize>>,
    pub capture_mode: Cell<u32>,
    pub is_in_callback: Cell<bool>,
    /// Whether it is running an isolated call, and whether that has used spoilt memory.
    pub is_isolated: Cell<bool>,
    pub has_used_spoilt: Cell<bool>,
    pub launched: RefCell<Launched>,
    pub report: RefCell<Option<relight::dropin::Report>>,
}

impl Local {
    #[inline]
    pub fn context(&self) -> usize {
        contexts::primary_of(self.bound())
    }

    /// The handle of its current context, which may be a green one's.
    #[inline]
    pub fn bound(&self) -> usize {
        self.contexts.borrow().last().copied().unwrap_or(0)
    }

    /// Gives a restarted driver this thread's state. A context that no longer exists is left out.
    pub fn bind_again(&self) -> Outcome {
        let is_alive = |context: &&usize| contexts::device_of(**context).is_some();
        // SAFETY: the contexts are alive, and the pointers are to live values.
        unsafe {
            while contexts::bound() != 0 {
                cu_on_host!(cuCtxPopCurrent_v2(&mut 0usize))?;
            }
            let stack = self.contexts.borrow();
            // Work must not go to the context beneath one that is gone.
            if stack.last().filter(is_alive).is_some() {
                for &context in stack.iter().filter(is_alive) {
                    cu_on_host!(cuCtxPushCurrent_v2(context))?;
                }
            }
            cu_on_host!(cuThreadExchangeStreamCaptureMode(&mut self.capture_mode.get()))
        }
    }
}

static THREADS: Lock<Vec<Arc<Thread>>> = Lock::new(Rank::Leaf);
static NEXT_NUMBER: AtomicUsize = AtomicUsize::new(1);
static LIVE: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    /// A plain pointer, since programs call CUDA from destructors that run after Rust's.
    static LOCAL: Cell<*const Local> = const { Cell::new(std::ptr::null()) };
}

pub fn all() -> Vec<Arc<Thread>> {
    THREADS.lock().clone()
}

/// The number that the next thread to call will get.
pub fn next_number() -> usize {
    NEXT_NUMBER.load(Relaxed)
}

/// Whether every other thread that has made a call has ended.
#[inline]
pub fn is_alone() -> bool {
    LIVE.load(Relaxed) == 1
}

/// Keeps every thread from counting as alone, since others will come for the results of its work.
pub fn expect_company() {
    LIVE.fetch_add(1, Relaxed);
}

/// The number of each of `threads` that is within a call, with what tells that call from its others.
pub fn present_calls(threads: &[Arc<Thread>]) -> impl Iterator<Item = (usize, u64)> {
    threads.iter().filter_map(|thread| Some((thread.number, thread.mark.call()?)))
}

/// Runs `work` with this thread's state.
#[inline(always)]
pub fn with_local<T>(work: impl FnOnce(&Local) -> T) -> T {
    let known = LOCAL.get();
    // SAFETY: the value is freed only as its thread ends, which is not within `work`.
    work(unsafe { &*if known.is_null() { register() } else { known } })
}

#[cold]
fn register() -> *const Local {
    static KEY: LazyLock<Option<libc::pthread_key_t>> = LazyLock::new(|| {
        let mut key = 0;
        // SAFETY: the destructor takes what is stored below.
        (unsafe { libc::pthread_key_create(&mut key, Some(at_thread_exit)) } == 0).then_some(key)
    });
    let number = NEXT_NUMBER.fetch_add(1, Relaxed);
    LIVE.fetch_add(1, Relaxed);
    let mark = Mark::new((number as u64).wrapping_mul(0x9E37_79B9_7F4A_7C16));
    let mut name = [0; 16];
    // SAFETY: a thread's name has 16 bytes at most.
    unsafe { libc::prctl(libc::PR_GET_NAME, &mut name) };
    let shared = Arc::new(Thread {
        number,
        name,
        mark,
        entry: 0.into(),
        is_waiting: false.into(),
        has_spoilt: false.into(),
    });
    // In a forked child, a thread that no longer exists may hold the lock.
    if !state::has(FORKED) {
        THREADS.lock().push(shared.clone());
    }
    signals::allow_page_faults();
    let local = Box::into_raw(Box::new(Local {
        shared,
        ordinary_state: Cell::new(0),
        contexts: RefCell::default(),
        capture_mode: Cell::new(0),
        is_in_callback: Cell::new(false),
        is_isolated: Cell::new(false),
        has_used_spoilt: Cell::new(false),
        launched: RefCell::default(),
        report: RefCell::default(),
    }));
    // SAFETY: the key is alive for good.
    KEY.map(|key| unsafe { libc::pthread_setspecific(key, local.cast()) });
    LOCAL.set(local);
    local
}

unsafe extern "C" fn at_thread_exit(local: *mut c_void) {
    LOCAL.set(std::ptr::null());
    LIVE.fetch_sub(1, Relaxed);
    // SAFETY: `register` stored this box, and nothing else refers to it now.
    let local = unsafe { Box::from_raw(local.cast::<Local>()) };
    if !state::has(FORKED) {
        THREADS.lock().retain(|thread| !Arc::ptr_eq(thread, &local.shared));
    }
}

/// Starts a thread of the drop-in's own.
pub fn spawn<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> std::io::Result<std::thread::JoinHandle<T>> {
    let _blocked = signals::block_all();
    std::thread::Builder::new().name(name.into()).spawn(work)
}
