//! What the Python package's isolated calls ask about work outside them. Like the functions of
//! `guard`, these are no part of the interface. None of them waits.

use crate::driver::state::{self, FORKED};
use crate::driver::types::span;
use crate::gate::threads;
use crate::work::notices::{Asker, Question};
use crate::work::tracker::{self, Tracker};

/// The ticket of this thread's latest work that nobody has seen finish, or zero if it has none.
/// `u64::MAX` if it has lost work, and has yet to be told.
#[unsafe(no_mangle)]
extern "C" fn relight_guard_own_work() -> u64 {
    if state::has(FORKED) {
        return 0;
    }
    let thread = threads::with_local(|local| local.shared.number);
    let Tracker { ledger, notices, .. } = &*tracker::lock();
    if notices.find(ledger, Asker { thread, is_helper: false }, Question::Own).is_some() {
        return u64::MAX;
    }
    ledger.latest_unfinished_of(thread).unwrap_or(0)
}

/// Says that this thread is starting afresh, so that no later call of its fails for an old loss.
#[unsafe(no_mangle)]
extern "C" fn relight_guard_forget_losses() {
    if !state::has(FORKED) {
        let thread = threads::with_local(|local| local.shared.number);
        tracker::lock().notices.excuse(thread);
    }
}

/// Says that the program has an isolated function, so that outside work must be followed.
#[unsafe(no_mangle)]
extern "C" fn relight_guard_expect_isolated() {
    if !state::has(FORKED) && !std::mem::replace(&mut tracker::lock().spoilt.is_wanted, true) {
        threads::expect_company();
    }
}

/// Says whether this thread's work is an isolated call's from now on, and returns whether it was.
#[unsafe(no_mangle)]
extern "C" fn relight_guard_isolate(is_isolated: bool) -> bool {
    threads::with_local(|local| local.is_isolated.replace(is_isolated))
}

/// Whether this thread's isolated work has used spoilt memory since this was last asked.
#[unsafe(no_mangle)]
extern "C" fn relight_guard_has_used_spoilt() -> bool {
    threads::with_local(|local| local.has_used_spoilt.take())
}

/// Whether any memory is spoilt.
#[unsafe(no_mangle)]
extern "C" fn relight_guard_has_spoilt() -> bool {
    !state::has(FORKED) && !tracker::lock().spoilt.is_empty()
}

/// Whether another thread has lost work that may have written some of these bytes.
#[unsafe(no_mangle)]
extern "C" fn relight_guard_is_spoilt(address: usize, length: usize) -> bool {
    if state::has(FORKED) {
        return false;
    }
    let thread = threads::with_local(|local| local.shared.number);
    let Tracker { notices, spoilt, .. } = &mut *tracker::lock();
    spoilt.is_in(notices, thread, &span(address, length))
}
