//! The functions of `include/relight_dropin.h`, which documents them.

use crate::carried::record;
use crate::driver::state;
use crate::fault::{deadline, health, kill, machine, watchdog};
use crate::gate::passage;
use crate::gate::threads::{self, Local};
use crate::recovery::{self, reports, request};
use relight::dropin::{Outcome, Report, internal};
use relight::{Action, Code};
use std::ffi::{c_char, c_int, c_uint};

/// Zero if the report is of something that worked.
pub fn status(report: &Report) -> Code {
    match (report.outcome, report.verdict.code) {
        (Outcome::NothingWrong | Outcome::Recovered | Outcome::Reset, _) => Code::SUCCESS,
        (_, Some(code)) if code != Code::SUCCESS => code,
        (Outcome::Failed, _) => Code::UNKNOWN,
        _ => Code::NOT_SUPPORTED,
    }
}

fn problem(outcome: Outcome, reason: String, remedy: &str) -> Box<Report> {
    let mut report = internal::report(outcome);
    report.verdict = internal::verdict(Action::NewProcess, None, reason, remedy);
    report.into()
}

/// Runs a request that leaves a report only if it fails.
fn serve(work: impl FnOnce(&Local) -> Result<(), Box<Report>>) -> Code {
    let done = threads::with_local(|local| recovery::available(local).and_then(|_| work(local)));
    done.err().map_or(Code::SUCCESS, |report| {
        let status = status(&report);
        reports::keep(*report);
        status
    })
}

#[unsafe(no_mangle)]
extern "C" fn relight_recover() -> Code {
    relight_recover_with(0)
}

#[unsafe(no_mangle)]
extern "C" fn relight_recover_with(flags: c_uint) -> Code {
    let report = match flags & !(internal::ACCEPT_LOSS | internal::FORCE) {
        0 => threads::with_local(|local| request::recover(local, flags)),
        unknown => *problem(
            Outcome::Refused,
            format!("the flags {unknown:#x} are unknown"),
            "leave them out",
        ),
    };
    let status = status(&report);
    reports::publish(report);
    status
}

#[unsafe(no_mangle)]
unsafe extern "C" fn relight_report(format: c_int, buffer: *mut c_char, capacity: usize) -> usize {
    let report = reports::latest();
    let text = match format {
        internal::JSON => serde_json::to_string(&report).unwrap_or_default(),
        _ => report.to_string(),
    };
    if !buffer.is_null() && capacity > 0 {
        let length =
            (0..capacity.min(text.len() + 1)).rfind(|&at| text.is_char_boundary(at)).unwrap_or(0);
        // SAFETY: the caller's buffer has room for `capacity` bytes.
        unsafe {
            buffer.copy_from(text.as_ptr().cast(), length);
            buffer.add(length).write(0);
        }
    }
    text.len()
}

#[unsafe(no_mangle)]
extern "C" fn relight_health() -> Code {
    threads::with_local(|local| {
        if state::has(state::FORKED) {
            return Code::NOT_INITIALIZED;
        }
        if state::fault().is_none() && !local.is_in_callback.get() && !local.shared.is_inside() {
            let _inside = passage::enter(local);
            local.shared.entry.store(usize::MAX, std::sync::atomic::Ordering::Relaxed);
            health::probe_all("relight_health");
        }
        state::any_fault().map_or(Code::SUCCESS, |fault| fault.code)
    })
}

#[unsafe(no_mangle)]
extern "C" fn relight_kill() -> Code {
    serve(|local| {
        if let Some(obstacle) = machine::obstacle_to_kill() {
            return Err(problem(Outcome::Unavailable, obstacle.reason.into(), obstacle.remedy));
        }
        let has_stopped = kill::kill(local, "relight_kill", || record::lock().init.is_some());
        let reason = "the GPU is not known to have stopped";
        has_stopped
            .then_some(())
            .ok_or_else(|| problem(Outcome::Failed, reason.into(), "restart the program"))
    })
}

#[unsafe(no_mangle)]
extern "C" fn relight_set_deadline_ms(milliseconds: u64) -> Code {
    serve(|_| {
        deadline::set(milliseconds);
        watchdog::wake().map_err(|error| {
            problem(
                Outcome::Unavailable,
                format!("the deadline's thread did not start ({error})"),
                "raise the limit on threads",
            )
        })
    })
}
