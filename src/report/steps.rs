//! What a teardown or a recovery did.

use super::{Fault, Verdict};
use relight_sys::{Code, Retirement};
use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

/// One step of a teardown or a recovery.
#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Step {
    /// What was done, such as `free` or `canary`.
    pub name: String,
    /// The first code other than success that the driver gave, or else success.
    pub code: Code,
    /// Why the step failed, if it did.
    pub error: Option<String>,
    /// How long it took.
    pub time: Duration,
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({:.1?}): {}", self.name, self.time, self.error.as_deref().unwrap_or("ok"))
    }
}

/// What a context's ledger holds, relight's own canary included.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize), serde(default))]
#[non_exhaustive]
pub struct Inventory {
    /// How many objects there are of each kind.
    pub objects: BTreeMap<String, usize>,
    /// Device memory, allocated or mapped.
    pub device_bytes: u64,
    /// Registered host memory.
    pub host_bytes: u64,
}

/// What tearing a context down did.
#[derive(Clone, Debug, Default)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize), serde(default))]
#[non_exhaustive]
pub struct Teardown {
    /// Whether it ran to its end. If not, it goes on in the background.
    pub finished: bool,
    /// What the ledger held when it began.
    pub inventory: Inventory,
    /// Each step, in order.
    pub steps: Vec<Step>,
    /// What retiring the private copy gave back.
    pub retirement: Option<Retirement>,
    /// What was left in place, and why.
    pub leaked: Vec<String>,
    /// The device memory among that.
    pub leaked_device_bytes: u64,
}

/// What a recovery did.
#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Recovery {
    /// Where things stand now: to continue, if it worked.
    pub verdict: Verdict,
    /// What ended the old context, unless it was healthy.
    pub fault: Option<Arc<Fault>>,
    /// Each step, in order, those of the teardown included.
    pub steps: Vec<Step>,
    /// The old context's teardown, unless that was left to the background or was not needed.
    pub teardown: Option<Teardown>,
    /// How long it all took.
    pub time: Duration,
}
