//! Precise mode's ways in: two functions for the Python package, which like its others are no part
//! of the interface, and the program's exit.

use crate::driver::state::{self, FORKED};
use crate::fault::culprit::python;
use crate::fault::{guards, suspects};
use crate::gate::threads;
use crate::recovery::request;
use relight::dropin::internal;

/// Keeps precise mode on, for all threads, until the open guard of this number closes.
#[unsafe(no_mangle)]
extern "C" fn relight_guard_make_precise(number: u64) {
    if !state::has(FORKED) {
        guards::make_precise(number);
    }
}

/// What a launch from the running task would have as its `task`.
#[unsafe(no_mangle)]
extern "C" fn relight_guard_task() -> u64 {
    python::task()
}

/// A program that exits at its fault has still asked for the culprit's memory, which only a recovery
/// makes readable.
extern "C" fn finish_bundle() {
    if !state::has(FORKED) && suspects::has_unfinished_bundle() {
        threads::with_local(|local| request::recover(local, internal::ACCEPT_LOSS));
    }
}

#[used]
#[unsafe(link_section = ".init_array")]
static AT_LOAD: extern "C" fn() = {
    extern "C" fn offer() {
        let _ = suspects::AT_EXIT.set(finish_bundle);
    }
    offer
};
