//! Ending every kernel of the program, by taking the device from the driver.

use super::{machine, suspects};
use crate::driver::state::{self, Fault};
use crate::driver::{library, settings};
use crate::gate::control::Control;
use crate::gate::strays;
use crate::gate::threads::{self, Local};
use crate::work::callbacks;
use std::sync::Once;

/// Closes the gate and cuts the driver off. Returns whether the GPU is known to have stopped.
///
/// It calls nothing in the driver, where a blocked thread may hold any lock.
pub fn cut_off(control: &Control<'_>, cause: Fault) -> bool {
    control.close();
    state::latch(cause);
    take_device()
}

/// The part of a cut-off that any thread can do for the one that has control.
pub fn take_device() -> bool {
    state::raise(state::CUT);
    strays::open();
    library::copy().is_some_and(|copy| copy.cut_off())
}

/// Kills, unless there is no longer cause for it once no other kill or recovery is under way.
/// Returns false if the GPU may not have stopped. The thread must not be inside the gate.
pub fn kill(local: &Local, reason: &str, has_cause: impl FnOnce() -> bool) -> bool {
    let control = Control::take(local);
    if !has_cause() {
        return true;
    }
    let has_stopped = cut_off(&control, Fault::kill(reason));
    suspects::announce();
    let run_callbacks = callbacks::take_promised(state::failing_code());
    drop(control);
    run_callbacks();
    has_stopped
}

/// Says once on standard error if kills are ruled out here. `occasion` completes that line.
pub fn is_allowed_or_warn(occasion: &str) -> bool {
    static WARNING: Once = Once::new();
    let Some(machine::Obstacle { reason, remedy }) = machine::obstacle_to_kill() else {
        return true;
    };
    WARNING.call_once(|| {
        settings::say(format_args!("nothing is killed {occasion}: {reason}; {remedy}"))
    });
    false
}

/// A kill that nobody asked for, and whose failure only a line on standard error can tell of.
pub fn kill_or_warn(reason: &str, occasion: &str, has_cause: impl FnOnce() -> bool) {
    if is_allowed_or_warn(occasion) && !threads::with_local(|local| kill(local, reason, has_cause))
    {
        settings::say(format_args!("the GPU may not have stopped {occasion}; restart the program"));
    }
}
