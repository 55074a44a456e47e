//! What the drop-in driver's own crate shares with this one. It is no part of the API.
#![allow(missing_docs, clippy::missing_errors_doc)]

pub use super::bundle::{Bundle, Region, SavedLaunch};
pub use super::names::{function_name, short_name};
pub use crate::report::Journal;

use super::{NotCarried, Outcome, Report};
use crate::{Action, Cause, Code, Driver, Error, Fault, Origin, Suspect, Verdict};
use relight_sys::{Api, Source};
use std::ffi::{c_int, c_uint};
use std::panic::Location;

// The constants of `relight_dropin.h`.
pub const ACCEPT_LOSS: c_uint = 1;
pub const FORCE: c_uint = 2;
pub const JSON: c_int = 1;

/// PTX with the kernel `relight_digest`.
pub const DIGEST: &str = include_str!("../../ptx/digest.ptx");

/// PTX with the kernel `relight_variables`.
pub const VARIABLES: &str = include_str!("../../ptx/variables.ptx");

// How `relight run` passes its options on.
pub const DEADLINE_VARIABLE: &str = "RELIGHT_DEADLINE_MS";
pub const INCIDENTS_VARIABLE: &str = "RELIGHT_INCIDENTS";
pub const PLAIN_MEMORY_VARIABLE: &str = "RELIGHT_PLAIN_MEMORY";
pub const KILL_UNDER_MPS_VARIABLE: &str = "RELIGHT_KILL_UNDER_MPS";
pub const PRECISE_VARIABLE: &str = "RELIGHT_PRECISE";
pub const QUIET_VARIABLE: &str = "RELIGHT_QUIET";

pub fn driver(source: Box<dyn Source>) -> Driver {
    Driver::new(source, Origin::Explicit)
}

/// Whether any GPU of a driver that has started is shared through MPS.
pub fn is_under_mps(api: &Api) -> bool {
    let mut count = 0;
    // SAFETY: the pointer is to a live integer.
    let _ = unsafe { api.cuDeviceGetCount(&mut count) };
    (0..count).any(|ordinal| {
        let mut device = 0;
        // SAFETY: as above.
        unsafe { api.cuDeviceGet(&mut device, ordinal) }
            .and_then(|()| crate::mps::is_client(api, device))
            == Ok(true)
    })
}

pub fn driver_error(call: &'static str, code: Code) -> Error {
    Error::Driver { call, code }
}

pub fn verdict(action: Action, code: Option<Code>, reason: String, remedy: &str) -> Verdict {
    Verdict::new(action, code, reason, remedy)
}

pub fn fault(cause: Cause, code: Code, call: &str, location: String) -> Fault {
    let mut fault = Fault::new(cause, Some(code), call, Location::caller());
    fault.location = location;
    fault
}

pub fn suspect(kernel: String, location: String) -> Suspect {
    Suspect { kernel, location }
}

pub fn not_carried(what: String, call: String, count: usize) -> NotCarried {
    NotCarried { what, call, count }
}

/// A report with nothing in it.
pub fn report(outcome: Outcome) -> Report {
    let verdict = match outcome {
        Outcome::NothingWrong => {
            Verdict::new(Action::Continue, None, "there was no fault", "nothing needs doing")
        }
        _ => Verdict::healthy(),
    };
    Report {
        outcome,
        verdict,
        fault: None,
        blame: Default::default(),
        callbacks_not_run: Vec::new(),
        variables_reset: Vec::new(),
        captures_ended: 0,
        not_carried: Vec::new(),
        kept: Default::default(),
        leaked: Vec::new(),
        steps: Vec::new(),
        time: Default::default(),
        simulated: false,
    }
}

pub fn unavailable(reason: String, remedy: &str) -> Report {
    let verdict = Verdict::new(Action::NewProcess, None, reason, remedy);
    Report { verdict, ..report(Outcome::Unavailable) }
}

pub fn unloadable(error: &Error) -> Report {
    Report { verdict: Verdict::for_unloadable(error), ..report(Outcome::Unavailable) }
}
