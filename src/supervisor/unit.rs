//! What a supervisor runs jobs on, and how it gets another.

use crate::report::Journal;
use crate::{Device, Driver, Error, Fault, Inventory, Result, Teardown, Verdict, Version};
use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

/// How one run of a job's code ended.
pub(crate) enum Attempt<T> {
    Returned(Result<T>),
    Panicked(String),
}

pub(crate) type Description = (Device, Version, Inventory);

/// A fault domain with its set-up done: a context, or a worker process.
pub(crate) trait Unit: Any + Send + Sync {
    fn is_healthy(&self) -> bool;
    /// Looks whether it has gone without any call noticing.
    fn check_alive(&self) {}
    fn fault(&self) -> Option<Arc<Fault>>;
    /// Runs the canary.
    fn prove(&self) -> Result<()>;
    /// Whether any work may be running. It never gets stuck in the driver.
    fn has_work(&self) -> bool;
    /// Whether nothing is running on the GPU, and another job could run beside those it has.
    fn is_idle(&self) -> bool {
        false
    }
    /// Waits, under the current deadline, for what earlier jobs left running.
    fn finish_work(&self) -> Result<()>;
    /// Whether a cancelled job may still keep the next one out, and retiring the unit would end it.
    fn is_held_by_cancelled_job(&self) -> bool {
        false
    }
    /// Whether a cancelled job has left work whose deadline has passed.
    fn has_overdue_work(&self) -> bool {
        false
    }
    /// Ends that work, as the job itself would have.
    fn end_overdue_work(&self) {}
    /// It may be repeated. The user's state goes with it, or with the last job that is inside.
    fn retire(&self) -> Teardown;
    /// Whether another process's fault can reach it, as under MPS.
    fn shares_faults(&self) -> bool;
    fn describe(&self) -> Description;
    fn standby_obstacle(&self) -> Option<&'static str>;
}

pub(crate) type Built = Result<Arc<dyn Unit>, NotBuilt>;

/// Why there is no new unit.
pub(crate) struct NotBuilt {
    pub error: Error,
    /// Whether its context worked, and the user's set-up failed there.
    pub is_from_set_up: bool,
}

impl NotBuilt {
    pub fn in_set_up(error: Error) -> NotBuilt {
        NotBuilt { error, is_from_set_up: true }
    }
}

impl From<Error> for NotBuilt {
    fn from(error: Error) -> NotBuilt {
        NotBuilt { error, is_from_set_up: false }
    }
}

pub(crate) trait Builder: Send + Sync {
    /// Makes the first unit, on the caller's thread.
    fn build_first(&self, set_up_limit: Option<Duration>) -> Built;
    /// Makes another, and returns soon after a set-up that overruns or a cancellation. If it takes
    /// the place of `lost`, that is torn down first where it must be.
    fn build(
        &self,
        lost: Option<&dyn Unit>,
        journal: &Journal,
        set_up_limit: Option<Duration>,
    ) -> Built;
    #[cfg_attr(not(feature = "serde"), allow(dead_code))]
    fn driver(&self) -> &Driver;
    fn diagnose(&self, error: &Error) -> Verdict;
}
