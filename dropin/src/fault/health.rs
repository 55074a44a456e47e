//! Finding out whether the driver has a fault. Only a second query decides, whatever the code.

use super::suspects;
use crate::carried::progress;
use crate::driver::state::{self, Fault};
use crate::driver::types::CUcontext;
use crate::driver::{Failure, Outcome, contexts, printing};
use crate::work::captures;
use relight::{Cause, Class, Code};
use relight_sys::restart::debugger;
use std::time::{Duration, Instant};

/// Longer than the driver has been seen to take to report any fault.
const DUMP_PATIENCE: Duration = Duration::from_secs(2);

/// How long the text of an assertion may come after its code. Another thread of the driver prints it,
/// which a busy machine can hold up.
const PRINT_PATIENCE: Duration = Duration::from_secs(1);

pub fn may_be_sticky(code: Code) -> bool {
    let is_about_handles = [Code::CONTEXT_IS_DESTROYED, Code::DEINITIALIZED, Code::NOT_SUPPORTED];
    !matches!(code.class(), Class::NotAnError | Class::CallerMistake | Class::Retryable)
        && !is_about_handles.contains(&code)
}

/// Fails with the fault's code if the current context has one. It waits for no work. `noticed_by`
/// is the call that gave cause to ask.
pub fn probe(noticed_by: &str) -> Outcome {
    // SAFETY: the pointers are to live words, and null is the default stream.
    let answer = unsafe {
        match captures::count() {
            0 => cu!(cuStreamQuery(0)),
            _ => cu!(cuMemGetInfo_v2(&mut 0usize, &mut 0usize)),
        }
    };
    match answer {
        Err(Failure { code, .. }) if may_be_sticky(code) => {
            if code == Code::ASSERT {
                await_assertion();
            }
            state::latch(Fault::new(Cause::Sticky, code, noticed_by));
            suspects::announce();
            answer
        }
        _ => Ok(()),
    }
}

/// Any call can give an assertion's code before its text has been printed. CUDA promises the text
/// after a wait, which now returns at once, and another thread may be on its way to print it.
#[cold]
fn await_assertion() {
    let start = Instant::now();
    while printing::is_awaited() && !state::has(state::CUT) && start.elapsed() < PRINT_PATIENCE {
        // SAFETY: null is the default stream.
        let _ = unsafe { [cu_on_host!(cuCtxSynchronize()), cu_on_host!(cuStreamSynchronize(0))] };
        std::thread::sleep(Duration::from_micros(200));
    }
}

/// Makes sure of a wait that has succeeded. Once the driver has written a core dump it calls all
/// work complete, and reports the fault only some milliseconds later.
#[inline]
pub fn confirm(wait: &str) -> Outcome {
    if debugger::has_dumped() { await_dumped_fault(wait) } else { Ok(()) }
}

#[cold]
fn await_dumped_fault(wait: &str) -> Outcome {
    let start = Instant::now();
    while debugger::has_dumped() && start.elapsed() < DUMP_PATIENCE {
        probe(wait)?;
        std::thread::sleep(Duration::from_millis(1));
    }
    // Somebody asked for this dump.
    debugger::forget_dump();
    Ok(())
}

/// Waits for all the work of `context`, on behalf of the call `wait`.
///
/// # Safety
/// The context must be alive.
pub unsafe fn synchronize(context: CUcontext, wait: &str) -> Outcome {
    // SAFETY: passed on to the caller.
    unsafe {
        let synchronize = || cu!(cuCtxSynchronize()).and_then(|()| confirm(wait));
        progress::await_context(context, || contexts::within(context, synchronize))
    }
}

/// Probes every context.
pub fn probe_all(noticed_by: &str) {
    let _alive = contexts::LIVES.read();
    for context in contexts::all() {
        // SAFETY: no context can be destroyed meanwhile.
        let _ = unsafe { contexts::within(context, || probe(noticed_by)) };
    }
}

/// Looks into an error that a call has given, and says whether it is a fault's. No lock may be held.
pub fn is_fault(code: Code, call: &str) -> bool {
    if state::fault_code().is_none() && may_be_sticky(code) {
        // A stream's call can fail on a thread that has no context.
        if contexts::current() == 0 {
            probe_all(call);
        } else {
            let _ = probe(call);
        }
    }
    state::fault_code() == Some(code)
}
