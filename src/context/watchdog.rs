//! Keeps a deadline for a thread that is blocked inside a private copy and cannot poll.

use super::gate::Site;
use super::generation::Generation;
use super::ledger::Handle;
use super::object::Object;
use crate::{Deadline, Error, OnTimeout, Overdue, Result};
use relight_sys::{Api, CallError, lock};
use slotmap::{DefaultKey, SlotMap};
use std::panic::Location;
use std::sync::{Arc, Condvar, Mutex, OnceLock, PoisonError, Weak};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

/// A call that begins just before its deadline gets this long to be an ordinary one.
const ALLOWANCE: Duration = Duration::from_millis(10);

/// Its thread starts with the first wait or blocking call under a deadline, and ends at teardown.
#[derive(Default)]
pub(crate) struct Watchdog {
    pub generation: OnceLock<Weak<Generation>>,
    state: Mutex<Watching>,
    changed: Condvar,
}

#[derive(Default)]
struct Watching {
    calls: SlotMap<DefaultKey, Watched>,
    wakes: Option<Instant>,
    thread: Option<JoinHandle<()>>,
    dismissed: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Call {
    Blocking,
    /// It may have launched work that no queue knows of.
    Raw,
    /// It normally keeps the deadline itself and tries the stop flag, so it is given the grace.
    Polling,
}

struct Watched {
    due: Instant,
    site: Site,
    kind: Call,
    fired: bool,
}

/// A watched call. Dropping it ends the watch.
pub(crate) struct Watch<'a>(&'a Generation, DefaultKey);

impl Watch<'_> {
    /// Turns the loss that the watchdog caused into the caller's timeout.
    fn explain(&self, error: Error) -> Error {
        match error {
            Error::Lost(fault) if lock(&self.0.watchdog.state).calls[self.1].fired => {
                Error::Timeout { work: Overdue::Killed, fault: Some(fault) }
            }
            other => other,
        }
    }
}

impl Drop for Watch<'_> {
    fn drop(&mut self) {
        lock(&self.0.watchdog.state).calls.remove(self.1);
    }
}

#[inline(always)]
fn explained<T>(watch: Option<Watch<'_>>, result: Result<T>) -> Result<T> {
    match (watch, result) {
        (Some(watch), Err(error)) => Err(watch.explain(error)),
        (_, result) => result,
    }
}

impl Generation {
    /// As `call`, for one that the driver may hold behind a running kernel.
    #[inline(always)]
    #[track_caller]
    pub fn call_blocking<T>(&self, work: impl FnOnce(&Api) -> Result<T, CallError>) -> Result<T> {
        self.call_blocking_if(true, work)
    }

    #[inline(always)]
    #[track_caller]
    pub fn call_blocking_if<T>(
        &self,
        may_block: bool,
        work: impl FnOnce(&Api) -> Result<T, CallError>,
    ) -> Result<T> {
        explained(if may_block { self.watch(Call::Blocking) } else { None }, self.call(work))
    }

    /// As `poll`, for a stream's work. A query is held while another thread's raw launch waits
    /// for room in that stream.
    #[inline]
    #[track_caller]
    pub fn poll_work(&self, is_done: impl FnMut(&Api) -> Result<bool, CallError>) -> Result<()> {
        explained(self.watch(Call::Polling), self.poll(is_done))
    }

    /// As `create`, for one that the driver may hold behind a running kernel.
    #[inline]
    #[track_caller]
    pub fn create_blocking<T>(
        self: &Arc<Self>,
        make: impl FnOnce(&Api) -> Result<(Object, T), CallError>,
    ) -> Result<(Handle, T)> {
        explained(self.watch(Call::Blocking), self.create(make))
    }

    /// As `call`, for the caller's own code.
    #[track_caller]
    pub fn call_raw<T>(&self, work: impl FnOnce(&Api) -> Result<T, CallError>) -> Result<T> {
        let watch = self.watch(Call::Raw);
        let result = self.call(|api| {
            let result = work(api);
            Generation::forget_binding();
            result
        });
        explained(watch, result)
    }

    #[inline(always)]
    #[track_caller]
    fn watch(&self, kind: Call) -> Option<Watch<'_>> {
        let site = Location::caller();
        Deadline::with_current(|deadline| self.watch_until(deadline?, kind, site))
    }

    #[inline(never)]
    fn watch_until(&self, deadline: &Deadline, kind: Call, site: Site) -> Option<Watch<'_>> {
        let mut at = deadline.at.filter(|_| deadline.on_timeout != OnTimeout::Leave)?;
        if kind == Call::Polling {
            at = at.checked_add(deadline.grace.max(ALLOWANCE))?;
        }
        if !self.may_kill() || crate::fork::is_child() {
            return None;
        }
        let due = at.max(Instant::now() + ALLOWANCE);
        let mut state = lock(&self.watchdog.state);
        if state.thread.is_none() && !state.dismissed {
            let generation = self.watchdog.generation.get()?.upgrade()?;
            let builder = std::thread::Builder::new().name("relight-watchdog".into());
            state.thread = builder.spawn(move || generation.keep_watch()).ok();
        }
        if state.wakes.is_none_or(|wakes| due < wakes) {
            state.wakes = Some(due);
            self.watchdog.changed.notify_one();
        }
        let call = Watched { due, site, kind, fired: false };
        Some(Watch(self, state.calls.insert(call)))
    }

    fn keep_watch(&self) {
        let mut state = lock(&self.watchdog.state);
        while !state.dismissed {
            drop(state);
            // With nothing running the call is merely slow, and a kill would not hurry it.
            let is_busy = self.queues.is_busy();
            state = lock(&self.watchdog.state);
            let now = Instant::now();
            let mut overdue = state.calls.values_mut().filter(|call| call.due <= now);
            if let Some(call) = overdue.find(|call| is_busy || call.kind == Call::Raw) {
                call.fired = true;
                let site = call.site;
                drop(state);
                self.kill("a deadline", site);
                return;
            }
            // A wake-up outlasts its call, so that a run of calls costs one notification.
            let planned = state.wakes.filter(|&wakes| wakes > now);
            let next = |call: &Watched| if call.due > now { call.due } else { now + ALLOWANCE };
            state.wakes = state.calls.values().map(next).chain(planned).min();
            let pause = state.wakes.map_or(Duration::from_secs(3600), |wakes| wakes - now);
            if !state.dismissed {
                let woken = self.watchdog.changed.wait_timeout(state, pause);
                state = woken.unwrap_or_else(PoisonError::into_inner).0;
            }
        }
    }
}

impl Watchdog {
    /// Returns the thread, which ends once it has announced any fault.
    pub fn dismiss(&self) -> Option<JoinHandle<()>> {
        let mut state = lock(&self.state);
        state.dismissed = true;
        self.changed.notify_one();
        state.thread.take()
    }
}
