//! The heap behind a kernel's `malloc`, which is not carried. The driver refuses to set that heap's
//! size once a kernel that uses it has been launched, which is how its use is noticed.

use super::record::{self, Key, Loss};
use crate::driver::types::CUcontext;
use crate::driver::{Failure, Function, contexts};
use crate::locks::{Lock, Rank};
use crate::work::captures;
use relight::Code;
use relight_sys::hash::WordSet;
use relight_sys::types::CU_LIMIT_MALLOC_HEAP_SIZE as HEAP_SIZE;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

/// The contexts in which a kernel has had its first launch since they were last examined.
static DUE: Lock<WordSet<CUcontext>> = Lock::new(Rank::Leaf);
static IS_ANY_DUE: AtomicBool = AtomicBool::new(false);

pub fn note_first_launch(context: CUcontext) {
    DUE.lock().insert(context);
    IS_ANY_DUE.store(true, SeqCst);
}

/// Examines `context`, whose work the caller has just seen finish, if that is due.
#[inline]
pub fn examine(context: impl FnOnce() -> CUcontext) {
    if IS_ANY_DUE.load(SeqCst) {
        examine_now(context());
    }
}

#[cold]
fn examine_now(context: CUcontext) {
    // The call would spoil a capture.
    let _streams = captures::STREAMS.lock();
    let mut due = DUE.lock();
    if captures::count() > 0 || !due.remove(&context) {
        return;
    }
    IS_ANY_DUE.store(!due.is_empty(), SeqCst);
    drop(due);
    let mut bytes = 0usize;
    // SAFETY: the caller has just waited for the context, and the pointer is to a live word.
    let set_again = unsafe {
        contexts::within(context, || {
            cu!(cuCtxGetLimit(&mut bytes, HEAP_SIZE))?;
            cu!(cuCtxSetLimit(HEAP_SIZE, bytes))
        })
    };
    if let Err(Failure { function: Some(Function::cuCtxSetLimit), code: Code::INVALID_VALUE }) =
        set_again
    {
        let loss = Loss { what: "the heap that kernels allocate from", call: "malloc in a kernel" };
        record::lock().add_loss(loss, Key::Use(Function::cuCtxSetLimit as usize, context), context);
    }
}
