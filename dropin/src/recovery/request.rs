//! Recovering on request, which brings everything back.

use super::attempt::{self, Attempt};
use super::{cublas, reset};
use crate::carried::{KINDS, record};
use crate::driver::{contexts, state};
use crate::fault::health;
use crate::gate::passage;
use crate::gate::threads::Local;
use crate::work::captures;
use relight::dropin::{Outcome, Report, internal};
use std::ffi::c_uint;

const NAME: &str = "relight_recover";

/// `flags` are those of `relight_recover_with`.
pub fn recover(local: &Local, flags: c_uint) -> Report {
    let copy = match attempt::available(local) {
        Ok(copy) => copy,
        Err(report) => return *report,
    };
    let (accepts_loss, is_forced) =
        (flags & internal::ACCEPT_LOSS != 0, flags & internal::FORCE != 0);
    passage::wait_inside(local, await_work);

    let mut attempt = Attempt::new(copy, local, accepts_loss);
    if record::lock().init.is_none() || state::any_fault().is_none() && !is_forced {
        return attempt.finish(Ok(Outcome::NothingWrong));
    }
    let outcome = attempt.refuse_losses(Vec::new()).and_then(|()| {
        attempt.stop(|| _ = await_work())?;
        // Another thread may have made something until the gate closed.
        attempt.refuse_losses(Vec::new())?;
        attempt.bring_back(true)?;
        KINDS.iter().for_each(|kind| kind.accept_losses());
        state::untaint(|_| true);
        reset::forget();
        Ok(Outcome::Recovered)
    });
    let report = attempt.finish(outcome);
    if report.outcome == Outcome::Recovered {
        cublas::clear_heuristics_cache();
    }
    report
}

/// Waits for every context's work, or for its fault. Returns false if it could not wait, since that
/// would spoil a capture. The thread must be inside the gate.
pub fn await_work() -> bool {
    let may_wait = captures::count() == 0;
    if state::any_fault().is_none() && may_wait {
        let _alive = contexts::LIVES.read();
        for context in contexts::all() {
            // SAFETY: no context can be destroyed meanwhile.
            let _ = unsafe { health::synchronize(context, NAME) };
        }
    }
    health::probe_all(NAME);
    may_wait
}
