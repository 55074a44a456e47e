//! Waiting for work by polling, so that no thread sleeps where a deadline cannot reach it.

use super::gate::is_ready;
use super::generation::Generation;
use super::queue::{Kind, Marker, Queue};
use crate::{Deadline, Error, Overdue, Result};
use relight_sys::types::CU_EVENT_DISABLE_TIMING;
use relight_sys::{Api, CallError};
use std::panic::Location;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

impl Generation {
    /// Polls `is_done` through the gate, until the current deadline.
    #[inline]
    #[track_caller]
    pub fn poll(&self, mut is_done: impl FnMut(&Api) -> Result<bool, CallError>) -> Result<()> {
        let site = Location::caller();
        let mut has_begun = false;
        let look = || {
            let found = self.call_at(site, &mut is_done).map_err(|error| match error {
                // Recovery by another thread must not hide the root cause from a waiter.
                Error::Stale { fault: Some(fault) } if has_begun => Error::Lost(fault),
                other => other,
            });
            has_begun = true;
            Ok(found?.then_some(()))
        };
        Deadline::with_current(|deadline| deadline.unwrap_or(&Deadline::never()).poll(look))
    }

    /// Waits for all the work that has been queued so far.
    #[track_caller]
    pub fn drain(&self) -> Result<()> {
        self.drain_where(|_| true)
    }

    #[track_caller]
    pub fn drain_where(&self, is_wanted: impl Fn(&Queue) -> bool) -> Result<()> {
        crate::fork::check()?;
        let mut busy = self.queues.busy();
        busy.retain(|queue| is_wanted(queue));
        for queue in &busy {
            queue.finish().map_err(|error| self.escalate(error, &busy))?;
        }
        Ok(())
    }
}

impl Queue {
    /// Refuses a launch once the deadline has passed, so that a loop of short kernels ends too.
    #[inline(always)]
    #[track_caller]
    pub fn admit(self: &Arc<Self>) -> Result<()> {
        if Deadline::with_current(|deadline| deadline.is_none()) {
            Ok(())
        } else {
            self.admit_in_time()
        }
    }

    #[inline(never)]
    #[track_caller]
    fn admit_in_time(self: &Arc<Self>) -> Result<()> {
        match Deadline::with_current(|deadline| deadline.map_or(Ok(()), Deadline::check)) {
            Err(Error::Timeout { .. }) if self.kind == Kind::Capturing => Ok(()),
            Err(Error::Timeout { .. }) => self.wait().and(Err(Error::overdue(Overdue::Stopped))),
            other => other,
        }
    }

    /// Waits for everything queued so far, and deals with a missed deadline.
    #[inline]
    #[track_caller]
    pub fn wait(self: &Arc<Self>) -> Result<()> {
        let generation = self.generation();
        self.finish().map_err(|error| generation.escalate(error, std::slice::from_ref(self)))?;
        generation.reclaim_if_idle()
    }

    /// Waits for `marker`, which was recorded when the queue had got to `position`.
    #[track_caller]
    pub fn wait_for_marker(self: &Arc<Self>, marker: &Marker, position: u64) -> Result<()> {
        let stops = self.stops.load(SeqCst);
        let reached = self.reach(marker, position);
        reached.map_err(|error| self.generation().escalate(error, std::slice::from_ref(self)))?;
        self.check_not_stopped(stops)
    }

    #[inline]
    #[track_caller]
    pub(super) fn finish(&self) -> Result<()> {
        if self.kind == Kind::Capturing {
            return Error::invalid("a stream cannot be waited for while it records a graph");
        }
        let (stops, position) = (self.stops.load(SeqCst), self.position());
        let mut is_idle = false;
        self.generation().poll_work(|api| {
            // SAFETY: this is inside the gate.
            is_idle = unsafe { self.query(api) }?;
            Ok(is_idle || self.kind == Kind::Owned && self.position() != position)
        })?;
        if is_idle {
            self.confirm(position);
        } else {
            // Another thread is feeding the stream, which may never be idle.
            let marker = self.generation().marker(CU_EVENT_DISABLE_TIMING)?;
            self.record(&marker)?;
            self.reach(&marker, position)?;
        }
        self.check_not_stopped(stops)
    }

    #[track_caller]
    fn reach(&self, marker: &Marker, position: u64) -> Result<()> {
        // SAFETY: the event is alive in this generation.
        self.generation().poll_work(|api| is_ready(unsafe { api.cuEventQuery(marker.raw.0) }))?;
        self.confirm(position);
        Ok(())
    }

    /// Work that ended while the stop flag was up may be partial, and every waiter is told.
    #[inline]
    fn check_not_stopped(&self, stops_before: u64) -> Result<()> {
        if stops_before.is_multiple_of(2) && self.stops.load(SeqCst) == stops_before {
            return Ok(());
        }
        if self.is_idle() {
            self.set_flag(false);
        }
        Err(Error::overdue(Overdue::Stopped))
    }
}
