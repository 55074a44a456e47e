//! Stopping overdue work: the flag, then the kill or the trap.

use super::gate::Site;
use super::generation::Generation;
use super::queue::Queue;
use crate::{Cause, Deadline, Error, Fault, OnTimeout, Overdue};
use relight_sys::lock;
use std::panic::Location;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

/// Calls that are merely passing through get this long to leave before the device is taken away.
const LAST_CALLS: Duration = Duration::from_millis(2);

/// The driver took up to 610 ms to report a trap.
const TRAP_PATIENCE: Duration = Duration::from_secs(1);

impl Queue {
    pub(super) fn set_flag(&self, raised: bool) {
        static CHANGING: Mutex<()> = Mutex::new(());
        let Some(flag) = self.flag.get() else { return };
        let _changing = lock(&CHANGING);
        if self.stops.load(SeqCst).is_multiple_of(2) == raised {
            self.stops.fetch_add(1, SeqCst);
            // SAFETY: the page is aligned and alive, and the host touches it only here.
            unsafe { AtomicU32::from_ptr(flag.pages.as_mut_ptr().cast()) }
                .store(raised.into(), SeqCst);
        }
    }
}

impl Generation {
    /// If `error` is a missed deadline, does what that deadline asks about `overdue`, and says
    /// how it went. Other errors pass through.
    #[cold]
    #[track_caller]
    pub fn escalate(&self, error: Error, overdue: &[Arc<Queue>]) -> Error {
        let deadline = Deadline::current();
        let is_missed = matches!(error, Error::Timeout { work: Overdue::StillRunning, .. });
        if !is_missed || deadline.on_timeout == OnTimeout::Leave {
            return error;
        }
        if overdue.iter().any(|queue| queue.flag.get().is_some()) {
            overdue.iter().for_each(|queue| queue.set_flag(true));
            let grace = Deadline::after(deadline.grace);
            let failure = overdue.iter().find_map(|queue| match grace.alone(|| queue.finish()) {
                Ok(()) | Err(Error::Timeout { work: Overdue::Stopped, .. }) => None,
                Err(error) => Some(error),
            });
            match failure {
                None => return Error::overdue(Overdue::Stopped),
                Some(Error::Timeout { .. }) => {}
                Some(other) => return other,
            }
        }
        let site = Location::caller();
        let killed = match &self.copy {
            Some(_) => self.kill("a deadline", site),
            None => deadline.on_timeout == OnTimeout::Trap && self.trap(),
        };
        let fault = self.fault();
        match fault {
            // Another thread got there first, so the kernel may be no fault of this caller's.
            Some(fault) if fault.cause != Cause::Killed => Error::Lost(fault),
            _ if killed => Error::Timeout { work: Overdue::Killed, fault },
            _ => Error::Timeout { work: Overdue::StillRunning, fault },
        }
    }

    pub fn may_kill(&self) -> bool {
        self.copy.is_some() && self.device.allows_kills(self.recipe.kill_under_mps)
    }

    /// Cuts the private copy off. Returns whether its kernels are known to have ended.
    pub fn kill(&self, reason: &str, site: Site) -> bool {
        let Some(copy) = self.copy.as_ref().filter(|_| self.may_kill()) else { return false };
        let (fault, is_first) = self.latch(Fault::new(Cause::Killed, None, reason, site));
        let start = Instant::now();
        while !self.turnstile.state().is_empty() && start.elapsed() < LAST_CALLS {
            std::thread::yield_now();
        }
        self.turnstile.mark_cut();
        let is_released = copy.cut_off();
        if is_first {
            self.announce(&fault);
        }
        is_released
    }

    #[track_caller]
    fn trap(&self) -> bool {
        if !self.device.allows_kills(self.recipe.kill_under_mps) {
            return false;
        }
        self.trapping.store(true, SeqCst);
        let _ = Deadline::after(TRAP_PATIENCE).alone(|| self.launch_trap());
        self.fault().is_some()
    }
}
