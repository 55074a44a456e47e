//! The first fault of a context.

use relight_sys::Code;
use std::fmt;
use std::panic::Location;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

/// How a context was lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(rename_all = "kebab-case"))]
#[non_exhaustive]
pub enum Cause {
    /// The driver returned a code, and a second query failed too.
    Sticky,
    /// relight ended its kernels by force.
    Killed,
    /// The canary returned a wrong answer without any error.
    WrongAnswer,
    /// Someone else reset the primary context.
    Reset,
    /// The worker process that held it died, or broke its protocol.
    WorkerDied,
}

/// A launch that had not been seen to finish when the fault was noticed.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Suspect {
    /// The kernel's name.
    pub kernel: String,
    /// The source line that launched it.
    pub location: String,
}

/// The root cause of a context's loss. Every error that follows from it shares this one value.
#[derive(Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Fault {
    /// How the context was lost.
    pub cause: Cause,
    /// The code that the context kept returning.
    pub code: Option<Code>,
    /// The call that noticed. Faults are reported late, so it need not be the culprit.
    pub call: String,
    /// The source line of that call.
    pub location: String,
    /// Launches since the last clean wait: the latest 16 of each stream, oldest first.
    pub suspects: Vec<Suspect>,
    /// How many earlier operations were unconfirmed too.
    pub earlier_suspects: u64,
    /// The driver's own error log, from CUDA 12.9 on.
    pub driver_log: Option<String>,
    follow_on: AtomicU64,
    #[cfg_attr(feature = "serde", serde(skip, default = "Instant::now"))]
    noticed: Instant,
}

impl Fault {
    pub(crate) fn new(cause: Cause, code: Option<Code>, call: &str, at: &Location<'_>) -> Fault {
        Fault {
            cause,
            code,
            call: call.to_owned(),
            location: at.to_string(),
            suspects: Vec::new(),
            earlier_suspects: 0,
            driver_log: None,
            follow_on: AtomicU64::new(0),
            noticed: Instant::now(),
        }
    }

    /// How many later calls and drops were refused because of this fault.
    pub fn follow_on_errors(&self) -> u64 {
        self.follow_on.load(Relaxed)
    }

    /// When this process learned of the fault; for one read from a file, when it was read.
    pub fn noticed(&self) -> Instant {
        self.noticed
    }

    pub(crate) fn count_follow_on(&self) {
        self.follow_on.fetch_add(1, Relaxed);
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Fault { call, location, .. } = self;
        match (self.cause, self.code) {
            (Cause::Sticky, Some(code)) => write!(f, "{code}, noticed by {call} at {location}"),
            (Cause::Sticky, None) => write!(f, "a fault, noticed by {call} at {location}"),
            (Cause::Killed, _) => write!(f, "a kill for {call} at {location}"),
            (Cause::WrongAnswer, _) => write!(f, "a wrong answer from the canary at {location}"),
            (Cause::Reset, _) => write!(f, "a reset of the primary context, noticed at {location}"),
            (Cause::WorkerDied, _) => write!(f, "the loss of a worker process ({call})"),
        }?;
        match self.suspects.as_slice() {
            [] => Ok(()),
            [only] => write!(f, " (suspect: {}, launched at {})", only.kernel, only.location),
            [.., last] => {
                write!(f, " ({} suspects, the last {})", self.suspects.len(), last.kernel)
            }
        }
    }
}
