//! Running jobs in worker processes.

use super::worker::Worker;
use crate::future::Spawned;
use crate::supervisor::{Accepted, Attempt, Place};
use crate::{Control, Error, Failure, Job, Outcome, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::any::Any;

/// Runs named jobs in a worker process, one at a time, with a [`Supervisor`](crate::Supervisor)'s
/// policies.
///
/// A worker that faults, crashes, hangs, is killed, floods its output or breaks the protocol
/// fails that job only. Workers end with their parent, and are always reaped. What they print
/// goes to this process's standard error, or is dropped once 4 MiB are waiting to be written there.
#[derive(Debug)]
pub struct Workers {
    pub(super) control: Control,
}

fn see_through<R: DeserializeOwned>(
    accepted: Accepted,
    job: &Job<'_>,
    arguments: &(impl Serialize + ?Sized),
) -> Result<R, Failure> {
    accepted.run(job, Place::Alone, |unit| {
        let attempt = match (unit as &dyn Any).downcast_ref::<Worker>() {
            Some(worker) => worker.run(job.name, arguments),
            None => Attempt::Returned(Error::invalid("the job is for another supervisor")),
        };
        (attempt, Default::default())
    })
}

impl Workers {
    /// Runs the job that the service offers under this job's name.
    ///
    /// # Errors
    /// A [`Failure`] says whether the job was to blame. The workers stay usable.
    pub fn run<R: DeserializeOwned>(
        &self,
        job: &Job<'_>,
        arguments: &(impl Serialize + ?Sized),
    ) -> Result<R, Failure> {
        see_through(self.control.accept(job)?, job, arguments)
    }

    /// As [`Workers::run`], but as a future. See [`Supervisor::spawn`](crate::Supervisor::spawn).
    pub fn spawn<R: DeserializeOwned + Send + 'static>(
        &self,
        job: &Job<'_>,
        arguments: impl Serialize + Send + 'static,
    ) -> Spawned<R, Failure> {
        self.control.spawn(job, move |accepted, job| see_through(accepted, job, &arguments))
    }

    /// As [`Workers::run`], but if the GPU gives no result, `fallback` does, and the outcome
    /// says so.
    pub fn run_or<R: DeserializeOwned>(
        &self,
        job: &Job<'_>,
        arguments: &(impl Serialize + ?Sized),
        fallback: impl FnOnce() -> R,
    ) -> Outcome<R> {
        self.control.or_else(self.run(job, arguments), fallback)
    }

    /// Health, counters and shutdown.
    pub fn control(&self) -> &Control {
        &self.control
    }
}
