//! What to do next.

use relight_sys::Code;
use std::fmt;

/// The least that will give a working context.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(rename_all = "kebab-case"))]
#[non_exhaustive]
pub enum Action {
    /// Nothing: a kernel has just returned a fresh known answer.
    Continue,
    /// Make a new context on the same copy of the driver.
    NewContext,
    /// Take a fresh private copy of the driver, in this process.
    NewDriverCopy,
    /// This process's copy of the driver is finished.
    NewProcess,
    /// The device is busy or recovering. Restarting would not help.
    Wait,
    /// Nothing that a program may do will help.
    CallOperator,
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Action::Continue => "continue",
            Action::NewContext => "new-context",
            Action::NewDriverCopy => "new-driver-copy",
            Action::NewProcess => "new-process",
            Action::Wait => "wait",
            Action::CallOperator => "call-operator",
        })
    }
}

/// What to do, and why.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Verdict {
    /// What to do.
    pub action: Action,
    /// The driver's code that decided it, if one did.
    pub code: Option<Code>,
    /// What was found.
    pub reason: String,
    /// The next step, in plain words.
    pub remedy: String,
}

impl Verdict {
    pub(crate) fn new(
        action: Action,
        code: Option<Code>,
        reason: impl Into<String>,
        remedy: impl Into<String>,
    ) -> Verdict {
        Verdict { action, code, reason: reason.into(), remedy: remedy.into() }
    }

    pub(crate) fn healthy() -> Verdict {
        let reason = "the canary returned a fresh known answer";
        Verdict::new(Action::Continue, None, reason, "nothing needs doing")
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}; {}", self.action, self.reason, self.remedy)
    }
}

/// What the management library knows about a GPU.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize), serde(default))]
#[non_exhaustive]
pub struct GpuStatus {
    /// Xid events since the last reading. They carry no process, so they may be another's.
    pub xids: Vec<u64>,
    /// Uncorrected ECC errors since the driver was loaded.
    pub uncorrected_ecc: Option<u64>,
    /// The driver's recovery action, NVML field 230. Zero means none.
    pub recovery_action: Option<u64>,
    /// The GPU no longer answers.
    pub lost: bool,
}
