//! Each thread's stack of contexts, and its capture mode.
//!
//! These calls work in a context that has faulted, and programs rely on that as they clean up.
//! While the driver is cut off, they are answered from what the drop-in knows.

use super::call::Call;
use crate::driver::types::{CUcontext, CUdevice, Out};
use crate::driver::{Outcome, contexts, state};
use relight::Code;

pub fn forward_unless_cut(call: &Call, answer: impl FnOnce() -> Outcome) -> Outcome {
    match call.forward_despite_fault() {
        Err(_) if state::has(state::CUT) => answer(),
        outcome => outcome,
    }
}

pub fn get(call: &Call, context: Out<CUcontext>) -> Outcome {
    forward_unless_cut(call, || context.write(call.local.bound()))
}

pub fn set(call: &Call, context: CUcontext) -> Outcome {
    forward_unless_cut(call, || Ok(()))?;
    let mut stack = call.local.contexts.borrow_mut();
    stack.pop();
    stack.extend((context != 0).then_some(context));
    Ok(())
}

pub fn push(call: &Call, context: CUcontext) -> Outcome {
    forward_unless_cut(call, || Ok(()))?;
    call.local.contexts.borrow_mut().push(context);
    Ok(())
}

pub fn pop(call: &Call, popped: Out<CUcontext>) -> Outcome {
    forward_unless_cut(call, || popped.write_if_wanted(call.local.bound()))?;
    call.local.contexts.borrow_mut().pop();
    Ok(())
}

pub fn get_device(call: &Call, device: Out<CUdevice>, context: CUcontext) -> Outcome {
    let known = || contexts::device_of(call.context_or_bound(context));
    forward_unless_cut(call, || device.write(known().ok_or(Code::INVALID_CONTEXT)?))
}

pub fn exchange_capture_mode(call: &Call, mode: Out<u32>) -> Outcome {
    let new = mode.read()?;
    forward_unless_cut(call, || mode.write(call.local.capture_mode.get()))?;
    call.local.capture_mode.set(new);
    Ok(())
}
