//! The explanation of the present fault, from when it is first needed until a report has it.

use super::culprit::verdict::{self, Verdict};
use crate::driver::settings::{SETTINGS, say};
use crate::driver::{printing, state};
use crate::gate::threads;
use crate::locks::{Lock, Rank};
use relight::Suspect;
use relight::dropin::Blame;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

pub use super::culprit::launcher::demangle;

/// No more threads than this are ever between a recovery and its report.
const MOST_UNREPORTED: usize = 16;

#[derive(Default)]
struct Case {
    verdict: Option<Verdict>,
    is_announced: bool,
    /// What has been named for each thread, the latest last. By the time that one makes its report,
    /// the gate is open and there may be another fault.
    unreported: Vec<(usize, Blame)>,
}

static CASE: Lock<Case> = Lock::new(Rank::Suspects);

/// How many of the Python package's guards are open.
pub static GUARDS_OPEN: AtomicUsize = AtomicUsize::new(0);

fn this_thread() -> usize {
    threads::with_local(|local| local.shared.number)
}

impl Case {
    fn hand_over(&mut self, blame: Blame) {
        let thread = this_thread();
        self.unreported.retain(|it| it.0 != thread);
        self.unreported.drain(..self.unreported.len().saturating_sub(MOST_UNREPORTED));
        self.unreported.push((thread, blame));
    }
}

/// Names the suspects, the latest last. This must also be done before a module or a context goes
/// after a fault, while the record has the names.
pub fn name() -> Vec<Suspect> {
    let mut case = CASE.lock();
    let Verdict { suspects, blame, .. } = case.verdict.get_or_insert_with(verdict::reach).clone();
    case.hand_over(blame);
    suspects
}

/// What goes with the suspects that this thread has named. A reset may be reported by another.
pub fn take_blame(is_of_reset: bool) -> Blame {
    let (thread, unreported) = (this_thread(), &mut CASE.lock().unreported);
    let found = unreported.iter().rposition(|it| is_of_reset || it.0 == thread);
    found.map(|at| unreported.remove(at).1).unwrap_or_default()
}

/// Explains a new fault at once in a precise run, since the program may never ask for a report.
pub fn announce() {
    let Some(fault) = state::fault().filter(|_| SETTINGS.precise) else { return };
    let mut case = CASE.lock();
    if std::mem::replace(&mut case.is_announced, true) {
        return;
    }
    // It is not kept, since other threads and other GPUs have yet to stop.
    let verdict = verdict::reach();
    // A Python guard's exception says all of this.
    if !SETTINGS.quiet && GUARDS_OPEN.load(Relaxed) == 0 {
        say(format_args!("the GPU's work has stopped with {}{}", fault.code, verdict.blame));
    }
}

/// Ends the case. The driver works again, and the gate is still closed.
pub fn clear() {
    let mut case = CASE.lock();
    (case.verdict, case.is_announced) = (None, false);
    printing::clear();
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_mangled_names_change() {
        let names = ["_Z3putPii", "f", "_Z9short"].map(super::demangle);
        assert_eq!(names, ["put(int*, int)", "f", "_Z9short"]);
    }
}
