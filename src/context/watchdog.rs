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

/// Its thread starts with the first blocking call under a deadline, and ends at teardown.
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

struct Watched {
    due: Instant,
    site: Site,
    /// The call may have launched work that no queue knows of.
    is_raw: bool,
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

fn explained<T>(watch: Option<Watch<'_>>, result: Result<T>) -> Result<T> {
    match (watch, result) {
        (Some(watch), Err(error)) => Err(watch.explain(error)),
        (_, result) => result,
    }
}

impl Generation {
    /// As `call`, for one that the driver may hold behind a running kernel.
    #[inline]
    #[track_caller]
    pub fn call_blocking<T>(&self, work: impl FnOnce(&Api) -> Result<T, CallError>) -> Result<T> {
        explained(self.watch(false), self.call(work))
    }

    /// As `create`, for one that the driver may hold behind a running kernel.
    #[inline]
    #[track_caller]
    pub fn create_blocking<T>(
        self: &Arc<Self>,
        make: impl FnOnce(&Api) -> Result<(Object, T), CallError>,
    ) -> Result<(Handle, T)> {
        explained(self.watch(false), self.create(make))
    }

    /// As `call`, for the caller's own code.
    #[track_caller]
    pub fn call_raw<T>(&self, work: impl FnOnce(&Api) -> Result<T, CallError>) -> Result<T> {
        let watch = self.watch(true);
        let result = self.call(|api| {
            let result = work(api);
            Generation::forget_binding();
            result
        });
        explained(watch, result)
    }

    #[inline]
    #[track_caller]
    fn watch(&self, is_raw: bool) -> Option<Watch<'_>> {
        let at = Deadline::with_current(|deadline| {
            deadline.filter(|deadline| deadline.on_timeout != OnTimeout::Leave)?.at
        })?;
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
        let call = Watched { due, site: Location::caller(), is_raw, fired: false };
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
            if let Some(call) = overdue.find(|call| is_busy || call.is_raw) {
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
