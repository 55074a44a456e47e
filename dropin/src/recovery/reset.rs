//! A program's own recipes: it ends a context that has faulted, and makes a new one.
//!
//! Only a restart makes that work, and a restart takes every context. So the others are brought
//! back, and keep returning the fault until the program ends them too or asks for a recovery.

use super::attempt::{self, Attempt};
use super::reports;
use crate::driver::{self, contexts, library, state};
use crate::gate::threads::Local;
use crate::locks::{Lock, Rank};
use relight::dropin::internal::Journal;
use relight::dropin::{Outcome, Report};
use relight::{Code, Isolation};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Instant;

static IS_OWED: AtomicBool = AtomicBool::new(false);

/// The report of a restart whose first context has yet to pass the canary.
static UNPROVED: Lock<Option<Report>> = Lock::new(Rank::Reset);

pub fn owe_restart() {
    IS_OWED.store(true, SeqCst);
}

pub fn is_restart_owed() -> bool {
    IS_OWED.load(SeqCst)
}

/// Notes that a recovery has done all that a reset had left to do.
pub fn forget() {
    IS_OWED.store(false, SeqCst);
    UNPROVED.lock().take();
}

/// Does the restart that is owed. The thread must not be inside the gate.
pub fn restart(local: &Local) -> Result<(), Code> {
    let Some(copy) = attempt::available(local).ok().filter(|_| !state::has(state::EXITING)) else {
        return Ok(());
    };
    let mut attempt = Attempt::new(copy, local, true);
    let Some(fault) = state::fault().filter(|_| is_restart_owed()) else {
        IS_OWED.store(false, SeqCst);
        return Ok(());
    };
    let outcome = attempt.stop(|| {}).and_then(|()| attempt.bring_back(false));
    if outcome.is_err() {
        reports::publish(attempt.finish(outcome.map(|()| Outcome::Reset)));
        return Err(fault.code);
    }
    state::taint(contexts::all(), fault);
    IS_OWED.store(false, SeqCst);
    // Taken before the gate opens, so that no new context can come before the report.
    let mut unproved = UNPROVED.lock();
    let (report, run_callbacks) = attempt.finish_later(Ok(Outcome::Reset));
    *unproved = Some(report);
    drop(unproved);
    run_callbacks();
    Ok(())
}

/// Runs the canary in the first context after a restart, which was asked for at `started`.
///
/// # Safety
/// The context must be alive until this returns.
pub unsafe fn prove(context: usize, started: Instant) -> driver::Outcome {
    let Some((copy, mut report)) = library::copy().zip(UNPROVED.lock().take()) else {
        return Ok(());
    };
    let journal = Journal::default();
    // SAFETY: passed on to the caller.
    let proved = journal.step("canary", || unsafe { attempt::canary(copy, Some(context)) });
    if let Err(error) = &proved {
        *UNPROVED.lock() = Some(report.clone());
        report.outcome = Outcome::Failed;
        report.verdict = attempt::as_driver(copy).diagnose(error, Isolation::Private);
    }
    report.steps.extend(journal.steps());
    report.time += started.elapsed();
    reports::publish(report);
    proved.map_err(|error| error.code().unwrap_or(Code::UNKNOWN).into())
}
