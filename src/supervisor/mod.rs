//! Running jobs so that nobody has to write a recovery loop.
//!
//! - `policy`, `job`, `counters` and `health` are what the user sets and sees.
//! - `unit` is what jobs run on, and `in_process` is one that is a context here.
//! - `roster` knows which unit is active and who runs where, and `engine` holds it under a lock.
//! - `admission` finds an attempt its unit, `attempts` runs it, and `blame` rules on its failure.
//! - `failover` swaps a standby in, and `breaker` counts faults.
//! - `incident` reads and writes bundles, and `record` makes one for a blamed job.
//! - `keeper` retires and builds in the background, and `chores` keeps track of that.
//! - `control` pauses and closes, and `spawn` runs jobs that are awaited.

mod admission;
mod attempts;
mod blame;
mod breaker;
mod chores;
mod control;
mod counters;
mod engine;
mod failover;
mod health;
mod in_process;
#[cfg(feature = "serde")]
mod incident;
mod job;
mod keeper;
mod policy;
#[cfg(feature = "serde")]
mod record;
mod roster;
mod spawn;
mod unit;

pub use control::Control;
pub use counters::Counters;
pub use health::Health;
#[cfg(feature = "serde")]
pub use incident::{Incident, Incidents};
pub use job::{Failure, Job, Outcome};
pub use policy::Policy;
#[cfg(all(feature = "process", target_os = "linux"))]
pub(crate) use {admission::Accepted, blame::Place, unit::*};

use crate::future::Spawned;
use crate::{Context, ContextBuilder, Error, Result};
use in_process::{InProcess, JobError, Ready};
use std::marker::PhantomData;
use std::sync::Arc;

/// Runs jobs on a GPU, and recovers when one of them faults or overruns.
///
/// A set-up closure builds the state `S` that jobs need, and runs again for each new context.
/// Jobs run on the caller's thread, several at once if several threads call, so what a job writes
/// should be its own and not part of `S`. A job is blamed only for what happens while it has a
/// context to itself; any other is run again, so jobs must be repeatable.
///
/// For several GPUs, make one supervisor for each, with [`ContextBuilder::device_uuid`].
///
/// ```
/// use relight::{Context, Policy, Supervisor, kernels};
/// # let driver = relight::Driver::simulated(&Default::default());
///
/// let supervisor = Supervisor::new(Context::builder(&driver), Policy::new().standbys(1), |context| {
///     context.load_module(kernels::WORK)?.function("work_put")
/// })?;
/// let store = |value: u64, offset: u64| supervisor.run(|context, put| {
///     let (stream, out) = (context.create_stream()?, context.alloc::<u64>(1)?);
///     // SAFETY: the kernel stores one word of device memory, or faults.
///     unsafe { stream.launch(put).arg(out.address() + offset).arg(value).run() }?;
///     stream.to_vec(&out)
/// });
/// std::thread::scope(|threads| {
///     for value in 0..4 {
///         threads.spawn(move || assert_eq!(store(value, 0).unwrap(), [value]));
///     }
///     assert!(store(7, 1 << 40).unwrap_err().is_blamed());
/// });
/// # Ok::<(), relight::Error>(())
/// ```
pub struct Supervisor<S> {
    control: Control,
    state: PhantomData<fn() -> S>,
}

impl<S: Send + Sync + 'static> Supervisor<S> {
    /// Makes the first context and runs `set_up` in it. Later contexts are built in the background,
    /// where `set_up` runs on other threads while jobs go on; with standbys, on several at once.
    ///
    /// # Errors
    /// Those of [`ContextBuilder::build`] and of `set_up`.
    pub fn new(
        context: ContextBuilder,
        policy: Policy,
        set_up: impl Fn(&Context) -> Result<S> + Send + Sync + 'static,
    ) -> Result<Self> {
        context.check()?;
        let problems = counters::Problems::default();
        let staggers = policy.staggers && policy.standbys > 0;
        let builder =
            InProcess { context, set_up: Arc::new(set_up), problems: problems.clone(), staggers };
        Ok(Supervisor {
            control: Control::start(Box::new(builder), policy, problems)?,
            state: PhantomData,
        })
    }

    /// Runs `work` as a job with no options of its own.
    ///
    /// # Errors
    /// As [`Supervisor::run_job`].
    pub fn run<T>(&self, work: impl FnMut(&Context, &S) -> Result<T>) -> Result<T, Failure> {
        self.run_job(&Job::new(""), work)
    }

    /// Runs `work` under the job's deadline, and waits for whatever it queued. That includes all
    /// work from threads that run no job, since they may be its helpers.
    ///
    /// # Errors
    /// A [`Failure`] says whether the job was to blame. The supervisor stays usable.
    pub fn run_job<T>(
        &self,
        job: &Job<'_>,
        mut work: impl FnMut(&Context, &S) -> Result<T>,
    ) -> Result<T, Failure> {
        let work = |context: &Context, state: &S| work(context, state).map_err(JobError::Ours);
        Self::see_through(self.control.accept(job)?, job, work)
    }

    /// As [`Supervisor::run_job`], for a job with an error type of the caller's own.
    ///
    /// ```
    /// # use relight::{Context, Job, Policy, Supervisor};
    /// # let driver = relight::Driver::simulated(&Default::default());
    /// # let supervisor = Supervisor::new(Context::builder(&driver), Policy::new(), |_| Ok(()))?;
    /// let sum = supervisor.try_run(&Job::new("sum"), |context, ()| {
    ///     let stream = context.create_stream()?;
    ///     let values = stream.upload(&["1".parse::<u32>()?, "two".parse()?])?;
    ///     Ok::<u32, Box<dyn std::error::Error>>(stream.to_vec(&values)?.iter().sum())
    /// });
    /// assert!(sum.unwrap_err().is::<std::num::ParseIntError>());
    /// # Ok::<(), relight::Error>(())
    /// ```
    ///
    /// # Errors
    /// The job's own error, if it harmed nothing and came in time. Otherwise the job is run again
    /// or blamed as usual, and any [`Failure`] is converted.
    pub fn try_run<T, E: From<Failure>>(
        &self,
        job: &Job<'_>,
        work: impl FnMut(&Context, &S) -> Result<T, E>,
    ) -> Result<T, E> {
        Self::see_through_with_error(self.control.accept(job)?, job, work)
    }

    /// As [`Supervisor::try_run`], but on one of the supervisor's [threads](Policy::threads). The
    /// job begins at once, under the current [`Deadline`](crate::Deadline) if there is one, and the
    /// result can be awaited on any runtime.
    pub fn spawn<T: Send + 'static, E: From<Failure> + Send + 'static>(
        &self,
        job: &Job<'_>,
        work: impl FnMut(&Context, &S) -> Result<T, E> + Send + 'static,
    ) -> Spawned<T, E> {
        self.control.spawn(job, |accepted, job| Self::see_through_with_error(accepted, job, work))
    }

    /// As [`Supervisor::run_job`], but if the GPU gives no result, `fallback` does, and the
    /// outcome says so.
    pub fn run_or<T>(
        &self,
        job: &Job<'_>,
        work: impl FnMut(&Context, &S) -> Result<T>,
        fallback: impl FnOnce() -> T,
    ) -> Outcome<T> {
        self.control.or_else(self.run_job(job, work), fallback)
    }

    /// Health, counters and shutdown.
    pub fn control(&self) -> &Control {
        &self.control
    }

    fn see_through<T>(
        accepted: admission::Accepted,
        job: &Job<'_>,
        mut work: impl FnMut(&Context, &S) -> Result<T, JobError>,
    ) -> Result<T, Failure> {
        let limit = accepted.limit;
        accepted.run(job, blame::Place::Beside, |unit| Ready::attempt(unit, limit, &mut work))
    }

    fn see_through_with_error<T, E: From<Failure>>(
        accepted: admission::Accepted,
        job: &Job<'_>,
        mut work: impl FnMut(&Context, &S) -> Result<T, E>,
    ) -> Result<T, E> {
        let mut latest = None;
        let outcome = Self::see_through(accepted, job, |context, state| {
            work(context, state).map_err(|error| {
                latest = Some(error);
                JobError::Callers
            })
        });
        outcome.map_err(|failure| match (failure, latest) {
            (Failure::Failed(Error::Invalid(stand_in)), Some(error)) if stand_in.is_empty() => {
                error
            }
            (failure, _) => failure.into(),
        })
    }
}

impl<S> std::fmt::Debug for Supervisor<S> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Supervisor").field(&self.control).finish()
    }
}

#[cfg(not(feature = "serde"))]
impl engine::Engine {
    fn records_incidents(&self) -> bool {
        false
    }

    fn record(
        &self,
        _: &Job<'_>,
        _: &Error,
        _: Option<&Arc<crate::Fault>>,
        _: Option<unit::Description>,
    ) -> Option<std::path::PathBuf> {
        None
    }
}
