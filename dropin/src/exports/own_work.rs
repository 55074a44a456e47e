//! What the Python package's isolated calls ask about their thread's work. Like the functions of
//! `guard`, these are no part of the interface. Neither of them waits.

use crate::driver::state::{self, FORKED};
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
    let Tracker { ledger, notices } = &*tracker::lock();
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
