//! What the Python package needs for precise mode. Like its other functions, these are no part of
//! the interface.

use crate::driver::state::{self, FORKED};
use crate::fault::culprit::python;
use crate::fault::guards;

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
