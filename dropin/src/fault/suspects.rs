//! The explanation of the present fault, from when it is first needed until a report has it.

use super::culprit::verdict::{self, Verdict};
use crate::driver::settings::{self, SETTINGS, say};
use crate::driver::{printing, state};
use crate::gate::threads;
use crate::locks::{Lock, Rank};
use relight::dropin::Blame;
use relight::{Cause, Suspect};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Once, OnceLock};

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

/// What is to run as the program exits, if a bundle may still lack its memory.
pub static AT_EXIT: OnceLock<extern "C" fn()> = OnceLock::new();

fn this_thread() -> usize {
    threads::with_local(|local| local.shared.number)
}

impl Case {
    fn hand_over(&mut self) {
        let (Some(verdict), thread) = (&self.verdict, this_thread()) else { return };
        self.unreported.retain(|it| it.0 != thread);
        self.unreported.drain(..self.unreported.len().saturating_sub(MOST_UNREPORTED));
        self.unreported.push((thread, verdict.blame()));
    }
}

/// Names the suspects, the latest last. This must also be done before a module or a context goes
/// after a fault, while the record has the names.
pub fn name() -> Vec<Suspect> {
    let mut case = CASE.lock();
    let suspects = case.verdict.get_or_insert_with(verdict::reach).suspects.clone();
    case.hand_over();
    suspects
}

/// What goes with the suspects that this thread has named. A reset may be reported by another.
pub fn take_blame(is_of_reset: bool) -> Blame {
    let (thread, unreported) = (this_thread(), &mut CASE.lock().unreported);
    let found = unreported.iter().rposition(|it| is_of_reset || it.0 == thread);
    found.map(|at| unreported.remove(at).1).unwrap_or_default()
}

/// Looks into a new fault at once in precise mode, since the program may go on to free the
/// culprit's memory, or never ask for a report.
pub fn announce() {
    let Some(fault) = state::fault().filter(|_| settings::is_precise()) else { return };
    let mut case = CASE.lock();
    if std::mem::replace(&mut case.is_announced, true) || case.verdict.is_some() {
        return;
    }
    let mut verdict = verdict::reach();
    if let Some(draft) = &mut verdict.draft {
        static REGISTERED: Once = Once::new();
        draft.write();
        // SAFETY: this library is never unloaded. The handler runs before those of the CUDA runtime.
        REGISTERED.call_once(|| _ = AT_EXIT.get().map(|&handler| unsafe { libc::atexit(handler) }));
    }
    let blame = verdict.blame();
    // A Python guard's exception says all of this.
    if SETTINGS.precise && !SETTINGS.quiet && GUARDS_OPEN.load(Relaxed) == 0 {
        match fault.cause {
            Cause::Killed => {
                say(format_args!("the GPU's kernels were killed for {}{blame}", fault.call))
            }
            _ => say(format_args!("the GPU has faulted with {}{blame}", fault.code)),
        }
    }
    // Without a culprit, more may be known once other threads have left the driver.
    case.verdict = blame.culprit.is_some().then_some(verdict);
}

/// Whether a recovery would add memory to a bundle.
pub fn has_unfinished_bundle() -> bool {
    CASE.lock().verdict.as_ref().is_some_and(|verdict| verdict.draft.is_some())
}

/// Ends the case, and saves the culprit's memory. The driver works again, and the gate is still closed.
pub fn clear() {
    let mut case = CASE.lock();
    if let Some(draft) = case.verdict.as_mut().and_then(|verdict| verdict.draft.as_mut()) {
        draft.read_memory();
        draft.write();
        case.hand_over();
    }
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
