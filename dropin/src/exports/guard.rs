//! What the Python package's guards need. These functions are in no header, and are no part of the
//! interface: the package comes with its own build of this library.

use super::{digest, interface};
use crate::driver::Outcome;
use crate::driver::library::{self, Behind};
use crate::driver::state::{self, FORKED};
use crate::fault::{activity, guards, health, interrupt, watchdog};
use crate::gate::passage;
use crate::gate::threads::{self, Local};
use crate::recovery::{self, reports, request};
use crate::work::notices::Question;
use crate::work::tracker;
use relight::Code;
use std::ffi::c_uint;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// Goes up with each change to these functions. The package uses no library with another.
#[unsafe(no_mangle)]
extern "C" fn relight_guard_version() -> c_uint {
    1
}

/// Opens the guard of this number, or gives an open one its limit, where zero means none. Returns
/// false if the limit cannot be watched.
#[unsafe(no_mangle)]
extern "C" fn relight_guard_open(number: u64, nanoseconds: u64) -> bool {
    let limit = (nanoseconds > 0).then(|| Duration::from_nanos(nanoseconds));
    // In a forked child, a thread that no longer exists may hold any lock.
    if state::has(FORKED) {
        return true;
    }
    guards::open(number, limit);
    watchdog::wake_if_begun().is_ok()
}

/// Whether the guard's limit has caused a kill.
#[unsafe(no_mangle)]
extern "C" fn relight_guard_has_killed(number: u64) -> bool {
    !state::has(FORKED) && guards::has_killed(number)
}

/// Closes the guard, and returns whether its limit has caused a kill.
#[unsafe(no_mangle)]
extern "C" fn relight_guard_close(number: u64) -> bool {
    !state::has(FORKED) && guards::close(number)
}

/// Waits for all work. Gives the fault's code if there is one, or if a recovery on another thread
/// lost work of this one's.
#[unsafe(no_mangle)]
extern "C" fn relight_guard_wait() -> Code {
    // Without a driver there is no work, and this is no reason to load one.
    if state::has(FORKED) || matches!(library::loaded(), None | Some(Behind::Nothing(..))) {
        return Code::SUCCESS;
    }
    waiting(|local| {
        // While a capture forbids a wait for the whole context, the other streams are polled.
        while !request::await_work() {
            if !activity::any_has_work(|stream| !stream.is_private(), true) {
                health::probe_all("a guard");
                break;
            }
            std::thread::sleep(Duration::from_micros(200));
        }
        let lost = tracker::tell(local, Question::Own);
        let Some(fault) = state::any_fault() else { return lost };
        tracker::lock().notices.note_fault_seen(local.shared.number);
        Err(fault.code.into())
    })
}

/// How often a thread has been told of lost work.
#[unsafe(no_mangle)]
extern "C" fn relight_guard_notices() -> u64 {
    tracker::TOLD.load(Relaxed)
}

/// `relight_recover_with`, without the line on standard error.
#[unsafe(no_mangle)]
extern "C" fn relight_guard_recover(flags: c_uint) -> Code {
    let report = threads::with_local(|local| request::recover(local, flags));
    let status = interface::status(&report);
    reports::share(report);
    status
}

/// Stores the digest of each of `count` ranges. Work that writes to them must have finished.
#[unsafe(no_mangle)]
unsafe extern "C" fn relight_guard_digest(ranges: *mut digest::Range, count: usize) -> Code {
    // SAFETY: the package passes an array of that many.
    waiting(|_| digest::fill_in(unsafe { std::slice::from_raw_parts_mut(ranges, count) }))
}

/// Lets Ctrl-C end a wait, until the handler of `SIGINT` is next set.
#[unsafe(no_mangle)]
extern "C" fn relight_guard_listen() {
    interrupt::listen();
}

/// Says that Python has heard of the Ctrl-C, which therefore needs no kill.
#[unsafe(no_mangle)]
extern "C" fn relight_guard_acknowledge() {
    interrupt::clear();
}

/// Runs `work` inside the gate, as a wait for the GPU.
fn waiting(work: impl FnOnce(&Local) -> Outcome) -> Code {
    threads::with_local(|local| {
        if let Err(report) = recovery::available(local) {
            return interface::status(&report);
        }
        let outcome = passage::wait_inside(local, || work(local));
        outcome.err().map_or(Code::SUCCESS, |failure| failure.code)
    })
}
