//! The latest report. Each thread has its own, which another thread's recovery does not change.

use crate::driver::settings::{SETTINGS, say};
use crate::driver::state;
use crate::fault::suspects;
use crate::gate::threads;
use crate::locks::{Lock, Rank};
use relight::dropin::{Outcome, Report, internal};

/// For threads that have had no report of their own.
static LATEST: Lock<Option<Report>> = Lock::new(Rank::Leaf);

/// Makes `report` this thread's, and tells the user of it.
pub fn publish(report: Report) {
    let report = with_blame(report);
    if report.outcome != Outcome::NothingWrong && !SETTINGS.quiet {
        say(report.summary());
    }
    store(report);
}

/// Makes `report` this thread's and the process's, in silence.
pub fn share(report: Report) {
    store(with_blame(report));
}

fn with_blame(mut report: Report) -> Report {
    if report.fault.is_some() && !state::has(state::FORKED) {
        let is_of_reset = report.outcome == Outcome::Reset;
        report.blame = suspects::take_blame(is_of_reset);
    }
    report
}

fn store(report: Report) {
    // In a forked child, a thread that no longer exists may hold the lock.
    if report.outcome != Outcome::NothingWrong && !state::has(state::FORKED) {
        *LATEST.lock() = Some(report.clone());
    }
    keep(report);
}

/// Makes `report` this thread's, in silence.
pub fn keep(report: Report) {
    threads::with_local(|local| local.report.replace(Some(report)));
}

pub fn latest() -> Report {
    let own = threads::with_local(|local| local.report.borrow().clone());
    let shared = || (!state::has(state::FORKED)).then(|| LATEST.lock().clone())?;
    own.or_else(shared).unwrap_or_else(|| internal::report(Outcome::NothingWrong))
}
