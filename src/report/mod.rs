//! Plain data that describes faults, verdicts, teardowns and recoveries.

mod fault;
mod journal;
mod steps;
mod verdict;

pub use fault::{Cause, Fault, Suspect};
pub use journal::Journal;
pub use steps::{Inventory, Recovery, Step, Teardown};
pub use verdict::{Action, GpuStatus, Verdict};
