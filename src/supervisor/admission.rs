//! Accepting a job, and finding each of its attempts a unit to run on.

use super::blame::{Company, Place};
use super::engine::{Engine, State};
use super::failover::prove;
use super::roster;
use super::unit::Unit;
use super::{Failure, Job};
use crate::{Action, Deadline, Error, OnTimeout, Overdue, Verdict, fork};
use std::cell::Cell;
use std::sync::{Arc, MutexGuard};
use std::time::{Duration, Instant};

/// A job may be waiting for a thread that waits for its own turn here. So a wait ends once the
/// GPU has been idle for this long, or for half of the job's time limit.
const STALL: Duration = Duration::from_secs(1);

/// A wait for a spare gets this long, and four times what the first unit took to build.
const SPARE_PATIENCE: Duration = Duration::from_secs(5);

/// The least time that a cancelled job gets to end by itself, once another needs its unit.
const LAST_CHANCE: Duration = Duration::from_millis(50);

/// The active unit counts as busy if it had an attempt this recently.
const RECENTLY: Duration = Duration::from_millis(20);

type Ticket = roster::Ticket<Arc<dyn Unit>>;

thread_local! {
    /// The engine whose job this thread is running.
    static INSIDE: Cell<*const Engine> = const { Cell::new(std::ptr::null()) };
}

/// A job that has been accepted. Draining waits until this is dropped.
pub(crate) struct Accepted {
    pub(super) engine: Arc<Engine>,
    /// The time that each attempt gets.
    pub(super) limit: Option<Duration>,
    /// The serial number of the latest attempt, of any job, when it came.
    came_after: u64,
}

impl Drop for Accepted {
    fn drop(&mut self) {
        self.engine.lock().jobs -= 1;
    }
}

/// An attempt's seat, which is given back even if serialising a job's arguments panics.
pub(super) struct Admission<'a> {
    engine: &'a Engine,
    pub ticket: Ticket,
    /// Company that is no running attempt: work that was left behind, or traffic that will go on.
    pub found: Company,
    pub has_waited: bool,
    /// A spare that failed its canary is retired, even if that did not lose it.
    is_unproven: bool,
    outer: *const Engine,
}

impl Admission<'_> {
    /// The most company that the attempt has had so far.
    pub fn company(&self) -> Company {
        self.engine.lock().roster.company_of(&self.ticket).max(self.found)
    }
}

impl Drop for Admission<'_> {
    fn drop(&mut self) {
        INSIDE.set(self.outer);
        let (engine, Ticket { unit, place, .. }) = (self.engine, &self.ticket);
        let is_reusable =
            *place == Place::Apart && !self.is_unproven && unit.is_healthy() && !unit.has_work();
        let mut state = engine.lock();
        state.roster.finish(&self.ticket, is_reusable);
        if *place == Place::Apart {
            state.counters.faults += u64::from(unit.fault().is_some());
            return engine.note_change(&mut state);
        }
        state.last_traffic = Instant::now();
        let is_failover_over = unit.is_healthy() && !state.roster.is_awaited_alone();
        if state.chores.quiet_until.take_if(|_| is_failover_over).is_some() {
            engine.wake_keeper();
        }
        engine.wake_jobs(&state);
    }
}

impl Engine {
    pub(super) fn is_inside_job(&self) -> bool {
        std::ptr::eq(INSIDE.get(), self)
    }

    pub(super) fn accept(self: &Arc<Self>, job: &Job<'_>) -> Result<Accepted, Failure> {
        fork::check().map_err(Failure::Failed)?;
        if self.is_inside_job() {
            let message = "a job cannot run another on its own supervisor; call it directly";
            return Error::invalid(message).map_err(Failure::Failed);
        }
        let mut state = self.lock();
        if let Some(failure) = state.refusal().map(Failure::Unavailable) {
            state.counters.count(Some(&failure));
            return Err(failure);
        }
        state.jobs += 1;
        let limit = job.deadline.or(self.policy.deadline);
        Ok(Accepted { engine: self.clone(), limit, came_after: state.roster.latest() })
    }
}

impl Accepted {
    /// Waits for a healthy unit. The attempt's place may differ from the one that was `wanted`.
    pub(super) fn admit(&self, wanted: Place, is_rerun: bool) -> Result<Admission<'_>, Failure> {
        let (engine, mut has_waited) = (&*self.engine, false);
        loop {
            let (ticket, mut state) = self.await_ticket(wanted, &mut has_waited)?;
            let (unit, place) = (ticket.unit.clone(), ticket.place);
            let began_alone = state.roster.company_of(&ticket) != Company::InContext;
            let active = (place == Place::Apart).then(|| state.roster.active().cloned()).flatten();
            let had_traffic = active.is_some() && state.last_traffic.elapsed() < RECENTLY;
            if place != Place::Apart {
                state.is_latest_a_rerun = is_rerun;
            }
            drop(state);
            let (found, outer) = (Company::Nobody, INSIDE.replace(engine));
            let mut admission =
                Admission { engine, ticket, found, has_waited, is_unproven: false, outer };
            unit.check_alive();
            match place {
                Place::Beside if began_alone && unit.has_work() => {
                    admission.found = Company::InContext;
                }
                Place::Alone | Place::Sole if unit.has_work() => {
                    admission.has_waited = true;
                    self.finish_earlier_work(&*unit)?;
                }
                Place::Apart if prove(&*unit).is_err() => admission.is_unproven = true,
                Place::Apart if had_traffic || active.is_some_and(|it| it.has_work()) => {
                    admission.found = Company::OnGpu;
                }
                _ => {}
            }
            if unit.is_healthy() && !admission.is_unproven {
                return Ok(admission);
            }
            drop(admission);
            engine.notice_loss();
            has_waited = true;
        }
    }

    /// Retires a unit whose cancelled job does not end within the time that another unit would take
    /// to get. Returns whether it did.
    fn evict_cancelled_job(&self, unit: &dyn Unit) -> bool {
        let has_spare = !self.engine.lock().roster.spares.is_empty();
        let wait = if has_spare { LAST_CHANCE } else { self.engine.build_time.max(LAST_CHANCE) };
        let patience = Deadline::after(wait).on_timeout(OnTimeout::Leave);
        let is_overdue =
            matches!(patience.scope(|| unit.finish_work()), Err(Error::Timeout { .. }));
        let must_go = is_overdue && patience.check().is_err();
        if must_go {
            unit.retire();
        }
        must_go
    }

    fn finish_earlier_work(&self, unit: &dyn Unit) -> Result<(), Failure> {
        if unit.is_held_by_cancelled_job() && self.evict_cancelled_job(unit) {
            return Ok(());
        }
        match self.limit.map_or(Deadline::never(), Deadline::after).scope(|| unit.finish_work()) {
            Err(
                error @ (Error::Timeout { work: Overdue::StillRunning, .. } | Error::Cancelled),
            ) if unit.is_healthy() => {
                Err(given_up(error, "an earlier job's kernel is still running"))
            }
            _ => Ok(()),
        }
    }

    fn await_ticket(
        &self,
        mut place: Place,
        has_waited: &mut bool,
    ) -> Result<(Ticket, MutexGuard<'_, State>), Failure> {
        let (engine, mut wait) = (&*self.engine, None);
        let mut state = engine.lock();
        loop {
            if let Some(verdict) = state.obstacle() {
                return Err(Failure::Unavailable(verdict));
            }
            if place == Place::Apart && !engine.may_get_spare(&state) {
                place = Place::Alone;
            }
            if let Some(ticket) = state.roster.admit(place) {
                return Ok((ticket, state));
            }
            let reason = "the caller's deadline passed before the job's turn";
            Deadline::current().check().map_err(|error| given_up(error, reason))?;
            *has_waited = true;
            let wait = wait.get_or_insert_with(Wait::new);
            state.roster.begin_wait(place);
            state = engine.sleep(state);
            // Only an attempt that was running when this job came can be waiting for it.
            let may_be_stalled =
                place != Place::Apart && state.roster.runs_one_up_to(self.came_after);
            let active = state.roster.active().filter(|_| may_be_stalled).cloned();
            let mut is_stalled = false;
            if let Some(unit) = active {
                drop(state);
                is_stalled =
                    wait.is_stalled(&*unit, self.limit.map_or(STALL, |it| STALL.min(it / 2)));
                state = engine.lock();
            }
            state.roster.end_wait(place);
            if is_stalled && state.roster.runs_one_up_to(self.came_after) {
                state.roster.open();
                place = Place::Beside;
            } else if place == Place::Apart
                && state.roster.spares.is_empty()
                && wait.start.elapsed() > SPARE_PATIENCE + engine.build_time * 4
            {
                place = Place::Alone;
            }
        }
    }
}

/// A wait for a turn.
struct Wait {
    start: Instant,
    last_look: Instant,
    idle_since: Instant,
}

impl Wait {
    fn new() -> Wait {
        let now = Instant::now();
        Wait { start: now, last_look: now, idle_since: now }
    }

    /// Whether the unit has been idle at each look, of about eight, for the length of `patience`.
    fn is_stalled(&mut self, unit: &dyn Unit, patience: Duration) -> bool {
        if self.last_look.elapsed() < patience / 8 {
            return false;
        }
        self.last_look = Instant::now();
        if !unit.is_idle() {
            self.idle_since = self.last_look;
        }
        self.last_look - self.idle_since > patience
    }
}

fn given_up(error: Error, reason: &str) -> Failure {
    match error {
        Error::Cancelled => Failure::Failed(error),
        _ => Failure::Unavailable(Verdict::new(Action::Wait, None, reason, "try again later")),
    }
}
