//! A call's passage through the gate. It has no barrier of its own: a recovery runs one for it.

use super::barrier;
use super::protocol::Queue;
use super::threads::Local;
use crate::driver::library::{self, Behind};
use crate::driver::state::{self, CLOSED, CUT, FENCED, FLAGS, FORKED, UNPROTECTED};
use relight_sys::restart::heap;
use std::sync::atomic::Ordering::Relaxed;

pub(super) static QUEUE: Queue = Queue::new();

/// What stands behind the drop-in, which is loaded if this is the first call.
pub fn driver() -> &'static Behind {
    library::load_once(|| {
        state::raise(if barrier::prepare() { 0 } else { FENCED });
        state::lower(UNPROTECTED);
    })
}

/// A thread's stay inside the gate.
pub struct Inside<'a> {
    local: &'a Local,
    /// The flags of the state as the thread came in.
    pub flags: u64,
}

/// Waits while the gate is closed. The thread must not be inside already.
#[inline]
pub fn enter(local: &Local) -> Inside<'_> {
    let call = local.shared.mark.cross();
    let (flags, tag) = match is_ordinary(local) {
        true => (0, call),
        false => (enter_slowly(local), local.shared.mark.call().unwrap_or(call)),
    };
    heap::set_tag(tag);
    Inside { local, flags }
}

/// Runs a wait of the drop-in's own inside the gate, where a deadline or a timeout can end it.
pub fn wait_inside<T>(local: &Local, wait: impl FnOnce() -> T) -> T {
    let _inside = enter(local);
    local.shared.entry.store(usize::MAX, Relaxed);
    local.shared.waiting(wait)
}

/// Runs `work` inside the gate, and never waits. Returns false if `work` did, if the thread was
/// inside already, or if the driver was not in its ordinary state throughout.
#[inline(always)]
pub fn pass_if_ordinary(local: &Local, work: impl FnOnce() -> bool) -> bool {
    if local.shared.is_inside() {
        return false;
    }
    local.shared.mark.cross();
    heap::set_tag(heap::NO_TAG);
    let has_worked = is_ordinary(local) && work();
    local.shared.mark.cross();
    has_worked && is_ordinary(local)
}

#[inline]
fn is_ordinary(local: &Local) -> bool {
    state::word() == local.ordinary_state.get()
}

/// A forked child has no thread that would open the gate.
#[inline]
fn is_closed() -> bool {
    state::word() & (CLOSED | FORKED) == CLOSED
}

#[cold]
fn enter_slowly(local: &Local) -> u64 {
    driver();
    QUEUE.get_in(&local.shared.mark, is_closed);
    let word = state::word();
    let can_bind = word & (CUT | FORKED | UNPROTECTED) == 0;
    if can_bind && local.ordinary_state.get() != word & !FLAGS {
        heap::set_tag(heap::NO_TAG);
        // If this fails, the thread's next call tries again.
        if local.bind_again().is_ok() {
            local.ordinary_state.set(word & !FLAGS);
        }
    }
    word & FLAGS
}

impl Drop for Inside<'_> {
    /// A thread that leaves during a kill or a recovery waits for its end, so its kernels have
    /// stopped when it returns. Its context is bound again, since the runtime may go on to use that
    /// without passing the gate.
    #[inline]
    fn drop(&mut self) {
        if is_closed() {
            enter_slowly(self.local);
        }
        self.local.shared.mark.cross();
    }
}
