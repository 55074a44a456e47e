//! An error in words: its reason and its remedy, which verdicts use apart.

use super::{Error, Overdue, advice};
use relight_sys::{Code, CopyError};
use std::fmt;

impl Error {
    /// What went wrong: the message without its next step.
    pub fn reason(&self) -> String {
        match self {
            Error::Load(error) => error.reason(),
            Error::Copy(CopyError::Unsupported(why)) => {
                format!("private copies cannot work here: {why}")
            }
            Error::Copy(error) => error.to_string(),
            Error::Driver { call, code } => format!("{call} returned {code}"),
            Error::Missing { call } => format!("this driver has no {call}"),
            Error::Lost(fault) => fault.to_string(),
            Error::Stale { fault } => {
                let after = fault.as_ref().map(|fault| format!(" after {fault}"));
                format!("this belongs to a context that was torn down{}", after.unwrap_or_default())
            }
            Error::Forked => "CUDA cannot be used in a child forked after it started".into(),
            Error::Timeout { work, .. } => format!("the deadline passed, and {}", work.words().0),
            Error::Cancelled => "the wait was cancelled".into(),
            Error::Invalid(message) | Error::Worker { message, .. } => message.clone(),
            Error::Module { code, .. } => format!("the module did not load: {code}"),
            Error::System { action, source } => format!("could not {action}: {source}"),
            Error::Unrecovered(report) => report.verdict.reason.clone(),
        }
    }

    /// The next step, unless the reason includes it.
    pub(crate) fn remedy(&self) -> Option<&str> {
        Some(match self {
            Error::Load(error) => error.remedy(),
            Error::Driver { call: "cuMemHostRegister_v2", code: Code::NOT_SUPPORTED } => {
                "no host memory can be pinned here, as under confidential computing, so copy slices"
            }
            Error::Driver { call, code: Code::OUT_OF_MEMORY } => advice::for_lack_of_room(call),
            Error::Driver { code, .. } | Error::Module { code, .. } => advice::for_code(*code),
            Error::Missing { .. } => "upgrade it, or do without this feature",
            Error::Lost(_) => "the context is lost, so recover it and rebuild what it held",
            Error::Stale { .. } => "make it again in a live context",
            Error::Forked => "start the child with exec",
            Error::Timeout { work: Overdue::StillRunning, fault: Some(_) } => {
                "its kill is incomplete and the context is lost, so recover it"
            }
            Error::Timeout { work, .. } => work.words().1,
            Error::Cancelled => "the work goes on, so wait again or close the context",
            Error::System { source, .. } => advice::for_io(source),
            Error::Unrecovered(report) => &report.verdict.remedy,
            Error::Copy(_) | Error::Invalid(_) | Error::Worker { .. } => return None,
        })
    }

    pub(super) fn message(&self) -> String {
        match (self, self.remedy()) {
            (Error::Unrecovered(report), _) => report.verdict.to_string(),
            (Error::Module { log, .. }, Some(remedy)) => {
                format!("{}; {remedy}\n{log}", self.reason())
            }
            (_, Some(remedy)) => format!("{}; {remedy}", self.reason()),
            (_, None) => self.reason(),
        }
    }
}

impl Overdue {
    /// What became of the work, and what follows from that.
    fn words(self) -> (&'static str, &'static str) {
        match self {
            Overdue::Stopped => ("the work stopped early", "the context is still usable"),
            Overdue::Killed => ("the kernel was killed", "recover the context to go on"),
            Overdue::StillRunning => {
                ("the work is still running", "wait again, or use an isolation that can stop it")
            }
        }
    }
}

impl fmt::Display for Overdue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (state, next) = self.words();
        write!(f, "{state}; {next}")
    }
}
