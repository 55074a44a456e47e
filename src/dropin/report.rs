//! What a recovery by the drop-in driver did.

use super::Blame;
use super::names::short_name;
use crate::{Cause, Fault, Inventory, Step, Verdict};
use serde::{Deserialize, Serialize};
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

/// The text of a report names this many things of a kind. Its JSON has them all.
const SHOWN: usize = 8;

/// How a recovery ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Outcome {
    /// There was no fault, and nothing was done.
    NothingWrong,
    /// The handles and the memory are back, and the canary has passed.
    Recovered,
    /// The program destroyed or reset a context, and its next one has passed the canary.
    Reset,
    /// Something is alive that cannot be carried, and nothing was done.
    Refused,
    /// A step failed. The memory is still held.
    Failed,
    /// This process cannot recover: it has no driver that can be restarted, or was forked.
    Unavailable,
}

/// Things of one kind that a recovery cannot bring back.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct NotCarried {
    /// What they are.
    pub what: String,
    /// The driver function that made them.
    pub call: String,
    /// How many there are.
    pub count: usize,
}

/// What a recovery found, did and lost.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Report {
    /// How it ended.
    pub outcome: Outcome,
    /// What to do now, and why.
    pub verdict: Verdict,
    /// The fault. Its suspects are the kernels that may have been running, each named once and
    /// the latest last. Its locations are a thread and streams, not source lines.
    pub fault: Option<Arc<Fault>>,
    /// The launch that caused the fault, or what else is known of that.
    #[serde(default)]
    pub blame: Blame,
    /// Host callbacks that were queued and never ran.
    pub callbacks_not_run: Vec<String>,
    /// Module variables that were lost and made afresh, of those that the program looked up.
    pub variables_reset: Vec<String>,
    /// Stream captures that were under way, and are over.
    pub captures_ended: usize,
    /// What was lost, or would have been.
    pub not_carried: Vec<NotCarried>,
    /// What came back.
    pub kept: Inventory,
    /// What the old driver took and could not safely be given back.
    pub leaked: Vec<String>,
    /// Each step, in order.
    pub steps: Vec<Step>,
    /// How long it all took.
    pub time: Duration,
    /// Whether the driver is the simulator.
    pub simulated: bool,
}

impl fmt::Display for NotCarried {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({} from {})", self.what, self.count, self.call)
    }
}

/// The last `most` of `items`.
fn list(items: impl Iterator<Item = impl fmt::Display>, most: usize) -> String {
    let items: Vec<_> = items.map(|item| item.to_string()).collect();
    match items.len().saturating_sub(most) {
        0 => items.join("; "),
        hidden => format!("{}, and {hidden} more", items[hidden..].join("; ")),
    }
}

impl Report {
    fn has_worked(&self) -> bool {
        matches!(self.outcome, Outcome::Recovered | Outcome::Reset)
    }

    fn trouble(&self) -> String {
        match self.fault.as_deref() {
            Some(Fault { cause: Cause::Killed, call, .. }) => format!("a kill for {call}"),
            Some(Fault { code: Some(code), .. }) => code.to_string(),
            _ => "a forced restart".into(),
        }
    }

    fn suspects(&self) -> impl DoubleEndedIterator<Item = &str> {
        self.fault.iter().flat_map(|fault| &fault.suspects).map(|suspect| &*suspect.kernel)
    }

    fn headline(&self) -> String {
        let (trouble, Verdict { reason, remedy, .. }) = (self.trouble(), &self.verdict);
        let time = match self.simulated {
            true => "on the simulated driver".into(),
            false => format!("in {} ms", self.time.as_millis()),
        };
        match self.outcome {
            Outcome::NothingWrong => "nothing was wrong".into(),
            Outcome::Recovered => format!("recovered from {trouble} {time}"),
            Outcome::Reset => format!("made a new context after {trouble} {time}"),
            Outcome::Refused | Outcome::Failed => {
                format!("did not recover from {trouble}: {reason}; {remedy}")
            }
            Outcome::Unavailable => format!("cannot recover: {reason}; {remedy}"),
        }
    }

    /// The report in one line.
    pub fn summary(&self) -> String {
        let (mut line, count) = (self.headline(), self.suspects().count());
        let Blame { culprit, likeliest, .. } = &self.blame;
        match (culprit, likeliest, self.suspects().next_back().map(short_name)) {
            (Some(culprit), ..) => line += &format!("; culprit: {}", culprit.name),
            (_, _, Some(only)) if count == 1 => line += &format!("; suspect: {only}"),
            (_, Some(name), _) => line += &format!("; the likeliest of {count} suspects: {name}"),
            (_, _, Some(last)) => line += &format!("; the last of {count} suspects: {last}"),
            _ => {}
        }
        if culprit.is_none() && count > 1 && !self.blame.precise {
            line += "; `relight run --precise` finds the one";
        }
        if self.has_worked() && !self.not_carried.is_empty() {
            line += &format!("; lost: {}", list(self.not_carried.iter(), SHOWN));
        }
        line
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.headline(), self.blame)?;
        let mut line = |label, text: String| match text.is_empty() {
            true => Ok(()),
            false => write!(f, "\n  {label}: {text}"),
        };
        if let Some(fault) = self.fault.as_deref().filter(|fault| fault.cause == Cause::Sticky) {
            line("noticed by", format!("{} on {}", fault.call, fault.location))?;
        }
        line("callbacks that never ran", list(self.callbacks_not_run.iter(), SHOWN))?;
        line("variables that were made afresh", list(self.variables_reset.iter(), SHOWN))?;
        if self.captures_ended > 0 {
            line("captures that were ended", self.captures_ended.to_string())?;
        }
        line("lost", list(self.not_carried.iter().filter(|_| self.has_worked()), usize::MAX))?;
        if self.outcome == Outcome::Recovered {
            let [device, host] = [self.kept.device_bytes, self.kept.host_bytes].map(|it| it >> 20);
            let warning =
                if self.fault.is_some() { "; a wild store may have changed it" } else { "" };
            let memory = format!("{device} MiB on the device and {host} MiB pinned");
            line("memory", format!("{memory}, as it was when the GPU stopped{warning}"))?;
        }
        line("leaked", list(self.leaked.iter(), SHOWN))?;
        line("steps", list(self.steps.iter().filter(|_| !self.simulated), usize::MAX))
    }
}

/// A recovery that did not work gives its report as the error.
impl std::error::Error for Report {}
