//! Whether kernels may be ended by force on this machine.

use crate::driver::library;
use crate::driver::settings::SETTINGS;
use relight::dropin::internal;
use relight_sys::Source;
use std::sync::OnceLock;

/// Why not, and what to do about it.
#[derive(Clone, Copy)]
pub struct Obstacle {
    pub reason: &'static str,
    pub remedy: &'static str,
}

struct Machine {
    is_under_mps: bool,
    has_device: bool,
}

static MACHINE: OnceLock<Machine> = OnceLock::new();

/// Must follow the first `cuInit` that succeeds, since nothing can ask the driver at a kill.
pub fn examine() {
    let Some(copy) = library::copy() else { return };
    let is_under_mps = internal::is_under_mps(copy.api());
    let _ = MACHINE.set(Machine { is_under_mps, has_device: copy.has_had_device() });
}

pub fn is_under_mps() -> bool {
    MACHINE.get().is_some_and(|machine| machine.is_under_mps)
}

/// Why the driver cannot be cut off at all.
pub fn obstacle_to_restart() -> Option<Obstacle> {
    MACHINE.get().filter(|machine| !machine.has_device).map(|_| Obstacle {
        reason: "the driver's library opens no device itself, and only forwards to another, as on WSL",
        remedy: "restart the program after a fault or a hang",
    })
}

/// Why a running kernel is not to be killed.
#[inline]
pub fn obstacle_to_kill() -> Option<Obstacle> {
    let under_mps = Obstacle {
        reason: "under MPS a kill can corrupt other programs' work",
        remedy: "accept that with --kill-under-mps or RELIGHT_KILL_UNDER_MPS=1",
    };
    obstacle_to_restart().or((is_under_mps() && !SETTINGS.kill_under_mps).then_some(under_mps))
}
