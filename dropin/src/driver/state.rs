//! The state of the driver behind the drop-in: one word that every call reads, and the fault.

use crate::locks::{Lock, Rank};
use relight::{Cause, Code};
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst};

/// No driver that can be restarted has been loaded, yet or at all.
pub const UNPROTECTED: u64 = 1;
/// This is a child that was forked after `cuInit`.
pub const FORKED: u64 = 1 << 1;
/// A kill or a recovery is under way, and calls wait for it.
pub const CLOSED: u64 = 1 << 2;
/// The driver has a fault. What needs the device fails, and the drop-in does the bookkeeping.
pub const FAULTED: u64 = 1 << 3;
/// The device has been taken from the driver, so what the driver says of it means nothing.
pub const CUT: u64 = 1 << 4;
/// The driver was restarted and not everything came back, so it knows no handle for certain.
pub const BROKEN: u64 = 1 << 5;
/// Some contexts were made again for another context's reset, and still owe their fault.
pub const TAINTED: u64 = 1 << 6;
/// The system has no barrier for all threads, so each call must have its own.
pub const FENCED: u64 = 1 << 7;
/// The process's exit has come so far that a plain driver would have shut down.
pub const EXITING: u64 = 1 << 8;
pub const FLAGS: u64 = 0x1FF;

/// The bits above the flags count the times that threads had to bind their contexts again.
static WORD: AtomicU64 = AtomicU64::new(UNPROTECTED);

#[inline]
pub fn word() -> u64 {
    WORD.load(SeqCst)
}

#[inline]
pub fn has(flags: u64) -> bool {
    word() & flags != 0
}

/// Whether the driver can do nothing more until it is restarted.
#[inline]
pub fn is_down() -> bool {
    has(FAULTED | CUT)
}

pub fn raise(flags: u64) {
    WORD.fetch_or(flags, SeqCst);
}

pub fn lower(flags: u64) {
    WORD.fetch_and(!flags, SeqCst);
}

/// Makes each thread bind its contexts again before its next call.
pub fn outdate_threads() {
    WORD.fetch_add(FLAGS + 1, SeqCst);
}

/// How the driver was lost.
#[derive(Clone)]
pub struct Fault {
    pub cause: Cause,
    pub code: Code,
    /// The call that noticed, or what a kill was for.
    pub call: String,
    pub thread: String,
    /// Whether it is only the kill with which a healthy driver is restarted.
    pub is_forced: bool,
}

impl Fault {
    pub fn new(cause: Cause, code: Code, call: &str) -> Fault {
        // SAFETY: `gettid` has no preconditions.
        let thread = format!("thread {}", unsafe { libc::syscall(libc::SYS_gettid) });
        Fault { cause, code, call: call.into(), thread, is_forced: false }
    }

    pub fn kill(reason: &str) -> Fault {
        Fault::new(Cause::Killed, Code::LAUNCH_TIMEOUT, reason)
    }
}

static FAULT: Lock<Option<Fault>> = Lock::new(Rank::Leaf);
static FAULT_CODE: AtomicU32 = AtomicU32::new(0);

/// Keeps the first fault since the driver started.
pub fn latch(fault: Fault) {
    FAULT_CODE.store(FAULT.lock().get_or_insert(fault).code.0, SeqCst);
    raise(FAULTED);
}

pub fn fault() -> Option<Fault> {
    FAULT.lock().clone()
}

/// The driver's fault, or else one that a context still owes.
pub fn any_fault() -> Option<Fault> {
    fault().or_else(|| taint_of(|_| true))
}

#[inline]
pub fn fault_code() -> Option<Code> {
    Some(Code(FAULT_CODE.load(SeqCst))).filter(|&code| code != Code::SUCCESS)
}

/// What calls return while the driver is down.
pub fn failing_code() -> Code {
    fault_code().unwrap_or(Code::LAUNCH_TIMEOUT)
}

pub fn clear_fault() {
    let mut fault = FAULT.lock();
    *fault = None;
    FAULT_CODE.store(0, SeqCst);
}

/// Contexts whose fault outlives the driver that had it, since nobody has asked to heal them.
static TAINT: Lock<Option<(Vec<usize>, Fault)>> = Lock::new(Rank::Leaf);

pub fn taint(contexts: Vec<usize>, fault: Fault) {
    *TAINT.lock() = Some((contexts, fault));
    raise(TAINTED);
    untaint(|_| false);
}

pub fn untaint(which: impl Fn(usize) -> bool) {
    let mut taint = TAINT.lock();
    taint.take_if(|(contexts, _)| {
        contexts.retain(|&context| !which(context));
        contexts.is_empty()
    });
    if taint.is_none() {
        lower(TAINTED);
    }
}

/// The fault that one of the contexts in `which` still has.
pub fn taint_of(which: impl Fn(usize) -> bool) -> Option<Fault> {
    let taint = TAINT.lock();
    let (contexts, fault) = taint.as_ref()?;
    contexts.iter().any(|&context| which(context)).then(|| fault.clone())
}
