//! The contexts that are alive and carried, and working in one of them.
//!
//! A green context has an ordinary handle too, which a thread can *bind*, that is, make current. It
//! shares memory and code with its primary context, which therefore counts as the current one.

use super::api;
use super::function::Outcome;
use super::types::*;
use crate::locks::{Lock, Rank, SharedLock};
use relight_sys::types::CU_STREAM_CAPTURE_MODE_RELAXED;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// Each one's device, and whether that has the host's addresses for registered memory.
static DEVICES: Lock<BTreeMap<CUcontext, (CUdevice, bool)>> = Lock::new(Rank::Leaf);

/// The primary context of each green one, by its ordinary handle.
static PRIMARIES: Lock<BTreeMap<CUcontext, CUcontext>> = Lock::new(Rank::Leaf);
static HAS_GREEN: AtomicBool = AtomicBool::new(false);

/// Read to keep contexts alive, and written to make or destroy one.
pub static LIVES: SharedLock<()> = SharedLock::new(Rank::Contexts, ());

pub fn all() -> Vec<CUcontext> {
    DEVICES.lock().keys().copied().collect()
}

pub fn device_of(context: CUcontext) -> Option<CUdevice> {
    let context = primary_of(context);
    DEVICES.lock().get(&context).map(|known| known.0)
}

/// Whether registered memory has the same address on the context's device, and so keeps it.
pub fn shares_addresses(context: CUcontext) -> bool {
    DEVICES.lock().get(&context).is_some_and(|known| known.1)
}

pub fn add(context: CUcontext, device: CUdevice) {
    let which = CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM;
    let shares_addresses = api::attribute(which, device) != 0;
    DEVICES.lock().insert(context, (device, shares_addresses));
}

pub fn remove(context: CUcontext) {
    DEVICES.lock().remove(&context);
    PRIMARIES.lock().retain(|green, primary| context != *green && context != *primary);
}

pub fn add_green(green: CUcontext, primary: CUcontext) {
    PRIMARIES.lock().insert(green, primary);
    HAS_GREEN.store(true, Relaxed);
}

pub fn all_green() -> Vec<CUcontext> {
    PRIMARIES.lock().keys().copied().collect()
}

/// Whether any green context has ever had an ordinary handle.
#[inline]
pub fn has_green() -> bool {
    HAS_GREEN.load(Relaxed)
}

/// The primary context if `handle` is a green one's, and otherwise `handle` itself.
#[inline]
pub fn primary_of(handle: CUcontext) -> CUcontext {
    #[cold]
    fn look_up(handle: CUcontext) -> CUcontext {
        PRIMARIES.lock().get(&handle).copied().unwrap_or(handle)
    }
    if has_green() { look_up(handle) } else { handle }
}

pub fn is_green(handle: CUcontext) -> bool {
    primary_of(handle) != handle
}

/// This thread's current context in the driver, or zero.
pub fn current() -> CUcontext {
    primary_of(bound())
}

/// The handle that this thread has bound in the driver, or zero.
pub fn bound() -> CUcontext {
    let mut context = 0usize;
    // SAFETY: the pointer is to a live word.
    let _ = unsafe { cu_on_host!(cuCtxGetCurrent(&mut context)) };
    context
}

/// Runs `work` with `context` bound, unless that is zero.
///
/// # Safety
/// The context must be alive.
pub unsafe fn within<T>(context: CUcontext, work: impl FnOnce() -> Outcome<T>) -> Outcome<T> {
    if context == 0 || bound() == context {
        return work();
    }
    // SAFETY: passed on to the caller.
    unsafe {
        cu!(cuCtxPushCurrent_v2(context))?;
        let outcome = work();
        let _ = cu_on_host!(cuCtxPopCurrent_v2(&mut 0usize));
        outcome
    }
}

/// Runs `work` so that its waits and queries spoil no capture on another stream.
pub fn beside_captures<T>(work: impl FnOnce() -> Outcome<T>) -> Outcome<T> {
    let mut mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    // SAFETY: the pointer is to a live value.
    unsafe {
        cu!(cuThreadExchangeStreamCaptureMode(&mut mode))?;
        let outcome = work();
        let _ = cu_on_host!(cuThreadExchangeStreamCaptureMode(&mut mode));
        outcome
    }
}
