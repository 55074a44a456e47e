//! A unit that is a context in this process: building one, and running a job in it.

use super::counters::Problems;
use super::unit::{Attempt, Builder, Built, Description, NotBuilt, Unit};
use crate::context::Generation;
use crate::error::{catch_set_up, panic_message};
use crate::recovery::{Replacement, Situation};
use crate::report::Journal;
use crate::task::Task;
use crate::timeline::{Involvement, Observer};
use crate::{Context, ContextBuilder, Deadline, Error, Fault, Overdue, Result, Teardown, Verdict};
use relight_sys::lock;
use std::any::Any;
use std::panic::{AssertUnwindSafe, Location, catch_unwind};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

/// How long a set-up that has been given up gets to return, before its thread is left behind.
const LAST_WORDS: Duration = Duration::from_secs(1);

/// The user's state. Whichever thread drops it survives a panic there.
struct UserState<S> {
    value: Option<S>,
    problems: Problems,
}

impl<S> Drop for UserState<S> {
    fn drop(&mut self) {
        self.problems.contain("dropping the state", || drop(self.value.take()));
    }
}

/// A context with its set-up done.
pub(super) struct Ready<S> {
    context: Context,
    /// The generation that `state` belongs to, even if a job recovers the context by itself.
    generation: Arc<Generation>,
    /// Retirement takes it, so that it is never dropped with the unit, under the engine's lock.
    state: Mutex<Option<Arc<UserState<S>>>>,
    /// Cancelled jobs that left work running, each with its deadline.
    cancelled: Mutex<Vec<(Observer, Instant)>>,
}

/// How a job's own code failed.
pub(super) enum JobError {
    Ours(Error),
    /// With an error of the caller's type, which may have one of relight's inside it.
    Callers,
}

/// Stands in for an error of the caller's type.
pub(super) const CALLERS_ERROR: Error = Error::Invalid(String::new());

impl<S: Send + Sync + 'static> Ready<S> {
    /// Runs `work`, and waits for what it has queued.
    pub fn attempt<T>(
        unit: &dyn Unit,
        limit: Option<Duration>,
        work: impl FnOnce(&Context, &S) -> Result<T, JobError>,
    ) -> (Attempt<T>, Involvement) {
        let refuse = |error| (Attempt::Returned(Err(error)), Involvement::default());
        let Some(ready) = (unit as &dyn Any).downcast_ref::<Ready<S>>() else {
            return refuse(Error::Invalid("the job is for another supervisor".into()));
        };
        let held = lock(&ready.state).clone();
        let Some(state) = held.as_ref().and_then(|state| state.value.as_ref()) else {
            return refuse(Error::Stale { fault: ready.fault() });
        };
        let job = Observer::for_job(ready.generation.domain.number);
        ready.generation.timeline.stagger.note_job();
        let due = limit.and_then(|limit| Instant::now().checked_add(limit));
        let attempt = job.act(|| ready.run(job, || work(&ready.context, state)));
        match (&attempt, due) {
            (Attempt::Returned(Ok(_)), _) => return (attempt, Involvement::default()),
            (Attempt::Returned(Err(Error::Cancelled)), Some(due)) => ready.note_cancelled(job, due),
            _ => {}
        }
        (attempt, ready.generation.timeline.involvement_of(job))
    }

    fn run<T>(&self, job: Observer, work: impl FnOnce() -> Result<T, JobError>) -> Attempt<T> {
        let Generation { domain, timeline, .. } = &*self.generation;
        // Whatever the job left running is its own to answer for, even if it failed.
        let finish_work = || domain.check().and_then(|()| timeline.wait_for_own_work());
        Attempt::Returned(match catch_unwind(AssertUnwindSafe(work)) {
            Ok(Ok(value)) => finish_work().map(|()| value),
            Ok(Err(JobError::Ours(error @ (Error::Timeout { .. } | Error::Cancelled)))) => {
                Err(error)
            }
            Ok(Err(JobError::Ours(error))) => finish_work().and(Err(error)),
            // Whether it holds a timeout or a cancellation must be told from what else is known.
            Ok(Err(JobError::Callers)) => match (finish_work(), Deadline::current().check()) {
                (_, Err(Error::Cancelled)) => Err(Error::Cancelled),
                (Err(error @ Error::Timeout { .. }), _) => Err(error),
                (_, Err(_)) => Err(domain.timeout(Overdue::Stopped)),
                (Err(error), _) => Err(error),
                _ if timeline.has_told_of_stop(job) => Err(domain.timeout(Overdue::Stopped)),
                _ => Err(CALLERS_ERROR),
            },
            Err(panic) => {
                let _ = finish_work();
                return Attempt::Panicked(panic_message(&*panic));
            }
        })
    }

    fn note_cancelled(&self, job: Observer, due: Instant) {
        let mut cancelled = lock(&self.cancelled);
        cancelled.push((job, due));
        cancelled.retain(|&(job, _)| self.generation.timeline.has_work_of(job));
    }
}

impl<S: Send + Sync + 'static> Unit for Ready<S> {
    fn is_healthy(&self) -> bool {
        self.generation.domain.is_open()
    }

    fn fault(&self) -> Option<Arc<Fault>> {
        self.generation.domain.fault()
    }

    fn prove(&self) -> Result<()> {
        self.generation.run_canary(Location::caller()).map(drop)
    }

    fn has_work(&self) -> bool {
        self.generation.timeline.is_running()
    }

    fn is_idle(&self) -> bool {
        !self.has_work()
    }

    fn finish_work(&self) -> Result<()> {
        self.generation.timeline.reach_all()
    }

    fn has_overdue_work(&self) -> bool {
        lock(&self.cancelled).iter().any(|&(_, due)| due <= Instant::now())
    }

    fn end_overdue_work(&self) {
        let is_due = |entry: &mut (Observer, Instant)| entry.1 <= Instant::now();
        let overdue: Vec<_> = lock(&self.cancelled).extract_if(.., is_due).collect();
        for (job, due) in overdue {
            // Nobody wants its results, and the keeper notices a kill.
            let _ =
                job.act(|| Deadline::at(due).scope(|| self.generation.timeline.reach_work_of(job)));
        }
    }

    fn retire(&self) -> Teardown {
        let teardown = self.context.close().unwrap_or_default();
        let state = lock(&self.state).take();
        drop(state);
        teardown
    }

    fn shares_faults(&self) -> bool {
        self.generation.device.mps
    }

    fn describe(&self) -> Description {
        let Generation { device, version, ledger, .. } = &*self.generation;
        (device.clone(), *version, ledger.inventory())
    }

    fn standby_obstacle(&self) -> Option<&'static str> {
        if self.generation.domain.copy.is_none() {
            Some("a context on the shared copy would be poisoned with the first")
        } else {
            self.generation.device.obstacle_to_overlap()
        }
    }
}

type SetUp<S> = Arc<dyn Fn(&Context) -> Result<S> + Send + Sync>;

pub(super) struct InProcess<S> {
    pub context: ContextBuilder,
    pub set_up: SetUp<S>,
    pub problems: Problems,
    /// Whether to keep the brief kernels of different jobs apart.
    pub staggers: bool,
}

impl<S: Send + Sync + 'static> InProcess<S> {
    /// A deadline puts this on a helper thread. The copy's heap then stays out of the job thread's
    /// malloc arena, whose tidying after retirement would delay a swap.
    fn new_context(&self, journal: &Journal, limit: Option<Duration>) -> Result<Context> {
        let deadline =
            limit.map_or(Deadline::never(), |it| Deadline::after(it.max(CREATION_LIMIT)));
        deadline.scope(|| self.context.0.make(journal)).map(Context::of)
    }

    /// Set-up in `context`, and the wait for what that has queued, ready to run on any thread.
    fn set_up_in(
        &self,
        context: &Context,
    ) -> impl FnOnce() -> Result<UserState<S>> + Send + use<S> {
        let (set_up, context, problems) =
            (self.set_up.clone(), context.clone(), self.problems.clone());
        move || {
            let state = UserState { value: Some(catch_set_up(|| set_up(&context))?), problems };
            context.synchronize().map(|()| state)
        }
    }
}

/// The least time that a standby's context gets to be made, however short the limit on set-up.
const CREATION_LIMIT: Duration = Duration::from_secs(60);

/// Runs `set_up` under its deadline, and makes a unit of the result.
fn unit_of<S: Send + Sync + 'static>(
    context: &Context,
    journal: &Journal,
    limit: Option<Duration>,
    staggers: bool,
    set_up: impl FnOnce(&Deadline) -> Result<UserState<S>>,
) -> Built {
    let generation = context.current()?;
    let deadline = limit.map_or(Deadline::never(), Deadline::after);
    let overran = |error| match (error, limit) {
        (Error::Timeout { .. }, Some(limit)) if deadline.check().is_err() => {
            Error::Invalid(format!(
                "set-up did not end within {limit:?}; correct it, or raise Policy::set_up_limit"
            ))
        }
        (error, _) => error,
    };
    let state = journal.step("set-up", || set_up(&deadline).map_err(overran));
    let state = Mutex::new(Some(Arc::new(state.map_err(NotBuilt::in_set_up)?)));
    let ready = Ready { context: context.clone(), generation, state, cancelled: Mutex::default() };
    // Only a standby makes it worth knowing whose a fault was.
    if staggers && ready.standby_obstacle().is_none() {
        ready.generation.timeline.stagger.switch_on();
    }
    Ok(Arc::new(ready))
}

impl<S: Send + Sync + 'static> Builder for InProcess<S> {
    fn build_first(&self, set_up_limit: Option<Duration>) -> Built {
        let journal = Journal::default();
        let context = self.new_context(&journal, None)?;
        unit_of(&context, &journal, set_up_limit, self.staggers, |deadline| {
            deadline.scope(self.set_up_in(&context))
        })
    }

    fn build(
        &self,
        lost: Option<&dyn Unit>,
        journal: &Journal,
        set_up_limit: Option<Duration>,
    ) -> Built {
        let context = match lost.and_then(|it| (it as &dyn Any).downcast_ref::<Ready<S>>()) {
            Some(lost) => {
                Context::of(Replacement::new(&lost.generation, journal.clone()).successor()?)
            }
            None => self.new_context(journal, set_up_limit)?,
        };
        unit_of(&context, journal, set_up_limit, self.staggers, |deadline| {
            let (deadline, set_up) = (deadline.scope(Deadline::current), self.set_up_in(&context));
            let its_own = deadline.clone();
            let mut task = Task::spawn("relight-set-up", move |_| its_own.scope(set_up));
            task.wait(&deadline).inspect_err(|_| {
                // Its own deadline ends a set-up that waits for the GPU, and closing ends the rest.
                let _ = task.wait(&Deadline::after(LAST_WORDS));
                let _ = Deadline::after(LAST_WORDS).alone(|| context.close());
            })?
        })
    }

    fn driver(&self) -> &crate::Driver {
        &self.context.0.driver
    }

    fn diagnose(&self, error: &Error) -> Verdict {
        let isolation = self.context.0.isolation;
        Situation { driver: self.driver(), isolation, device: None, fault: None }.verdict(error)
    }
}
