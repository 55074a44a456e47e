//! The contexts that are alive and carried, and working in one of them.

use super::api;
use super::function::Outcome;
use super::types::*;
use crate::locks::{Lock, Rank, SharedLock};
use relight_sys::types::CU_STREAM_CAPTURE_MODE_RELAXED;
use std::collections::BTreeMap;

/// Each one's device, and whether that has the host's addresses for registered memory.
static DEVICES: Lock<BTreeMap<CUcontext, (CUdevice, bool)>> = Lock::new(Rank::Leaf);

/// Read to keep contexts alive, and written to make or destroy one.
pub static LIVES: SharedLock<()> = SharedLock::new(Rank::Contexts, ());

pub fn all() -> Vec<CUcontext> {
    DEVICES.lock().keys().copied().collect()
}

pub fn device_of(context: CUcontext) -> Option<CUdevice> {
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
}

/// This thread's current context in the driver, or zero.
pub fn current() -> CUcontext {
    let mut context = 0usize;
    // SAFETY: the pointer is to a live word.
    let _ = unsafe { cu_on_host!(cuCtxGetCurrent(&mut context)) };
    context
}

/// Runs `work` with `context` current, unless that is zero.
///
/// # Safety
/// The context must be alive.
pub unsafe fn within<T>(context: CUcontext, work: impl FnOnce() -> Outcome<T>) -> Outcome<T> {
    if context == 0 || current() == context {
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
