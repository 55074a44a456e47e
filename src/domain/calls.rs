//! Calling the driver: through the gate, under the current deadline, and with any error judged.

use super::binding::{self, Binding, Scope};
use super::gate::{Denied, Inside};
use super::state::Domain;
use super::watchdog::{CallKind, Site, TimedCall};
use crate::device::c_text;
use crate::hint::rarely;
use crate::{Cause, Deadline, Error, Fault, Overdue, Result, fork};
use relight_sys::types::*;
use relight_sys::{Api, CallError, Code};
use std::panic::Location;
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

/// Whether a query found its work finished.
#[inline]
pub(crate) fn is_ready(query: Result<(), CallError>) -> Result<bool, CallError> {
    match query {
        Err(error) if error.code == Some(Code::NOT_READY) => Ok(false),
        other => other.map(|()| true),
    }
}

/// What a call needs if it has a deadline, or finds its context not yet bound.
#[derive(Default)]
struct Care<'a> {
    binding: Option<Binding<'a>>,
    timed: Option<TimedCall<'a>>,
    /// The context could not be made current, so no second query can judge the error.
    is_unbound: bool,
    has_found_fault: bool,
}

impl Domain {
    /// Checks for a fork, a fault and a teardown, makes the context current, runs `work`, judges
    /// its error, and restores the thread's context. Teardown waits until it has returned.
    #[inline(always)]
    #[track_caller]
    pub fn call<T>(self: &Arc<Self>, work: impl FnOnce(&Api) -> Result<T, CallError>) -> Result<T> {
        self.call_as(CallKind::Quick, Location::caller(), work)
    }

    /// As `call`, for one that the driver may hold behind a running kernel.
    #[inline(always)]
    #[track_caller]
    pub fn call_blocking<T>(
        self: &Arc<Self>,
        work: impl FnOnce(&Api) -> Result<T, CallError>,
    ) -> Result<T> {
        self.call_as(CallKind::Blocking, Location::caller(), work)
    }

    /// As `call`, for the caller's own code.
    #[track_caller]
    pub fn call_raw<T>(
        self: &Arc<Self>,
        work: impl FnOnce(&Api) -> Result<T, CallError>,
    ) -> Result<T> {
        self.call_as(CallKind::Raw, Location::caller(), |api| {
            let result = work(api);
            binding::forget_binding();
            result
        })
    }

    /// The driver's own code pushes this out of the processor's caches between calls, so the
    /// usual case is kept short and straight, and all else out of line.
    #[inline(always)]
    pub fn call_as<T>(
        self: &Arc<Self>,
        kind: CallKind,
        site: Site,
        work: impl FnOnce(&Api) -> Result<T, CallError>,
    ) -> Result<T> {
        // A series of queries is timed as a whole.
        let is_timed = kind != CallKind::Polling && Deadline::with_current(|it| it.is_some());
        fork::check()?;
        let inside = self.gate.enter().map_err(|state| self.refusal(state))?;
        let mut care = None;
        if is_timed || !self.is_bound(kind) {
            rarely();
            if let Err(error) = self.take_care(care.insert(Care::default()), is_timed, kind, site) {
                let left = self.leave_with_care(inside, care, Some(error), kind, site);
                return left.and(Err(Error::unjudged(error)));
            }
        }
        match work(self.api()) {
            Ok(value) if care.is_none() => {
                // There is nothing in it, but the compiler would call its destructor.
                std::mem::forget(care);
                match inside.leave() {
                    true => Ok(value),
                    false => Err(self.explain(Denied::LostMeanwhile, false)),
                }
            }
            result => {
                rarely();
                self.leave_with_care(inside, care, result.as_ref().err().copied(), kind, site)?;
                result.map_err(Error::unjudged)
            }
        }
    }

    /// Repeats `is_done` through the gate, until it is so or the current deadline passes.
    #[inline]
    pub fn poll(
        self: &Arc<Self>,
        site: Site,
        mut is_done: impl FnMut(&Api) -> Result<bool, CallError>,
    ) -> Result<()> {
        let (timed, mut has_begun) = (self.time(CallKind::Polling, site), false);
        let look = || {
            let found = self.call_as(CallKind::Polling, site, &mut is_done);
            let found = found.map_err(|error| match error {
                // Recovery by another thread must not hide the root cause from a waiter.
                Error::Stale { fault: Some(fault) } if has_begun => Error::Lost(fault),
                other => other,
            });
            has_begun = true;
            Ok(found?.then_some(()))
        };
        let polled = Deadline::with_current(|it| it.unwrap_or(&Deadline::never()).poll(look));
        self.blame_deadline(timed, polled)
    }

    /// Has the watchdog time a call, if there is a deadline and a kill could keep it.
    #[inline(always)]
    fn time(self: &Arc<Self>, kind: CallKind, site: Site) -> Option<TimedCall<'_>> {
        Deadline::with_current(|deadline| {
            let deadline = deadline.filter(|_| self.may_kill() && !fork::is_child())?;
            self.watchdog.time(self, deadline, kind, site)
        })
    }

    /// Turns a loss that the watchdog caused for this call into the caller's timeout.
    #[inline(always)]
    fn blame_deadline<T>(&self, timed: Option<TimedCall<'_>>, result: Result<T>) -> Result<T> {
        match (timed, result) {
            (Some(timed), Err(Error::Lost(_))) if timed.has_caused_kill() => {
                // The watchdog may not have got as far as the cut-off.
                self.kill("a deadline", Location::caller());
                Err(self.timeout(Overdue::StillRunning))
            }
            (_, result) => result,
        }
    }

    /// Whether a call can be made on this thread as it is. It must be asked inside the gate.
    #[inline(always)]
    fn is_bound(&self, kind: CallKind) -> bool {
        binding::is_bound_privately(self.number)
            || self.sentinel.get().is_none()
                && binding::is_in_scope(self.number)
                && (kind.trusts_scope() || binding::is_current(self.api(), self.context.0))
    }

    /// Binds the context until the result is dropped, if another library has taken the thread over
    /// within a scope. This must be inside the gate.
    pub fn bind_if_taken(&self) -> Option<impl Sized + use<'_>> {
        let is_taken =
            binding::is_in_scope(self.number) && !binding::is_current(self.api(), self.context.0);
        // SAFETY: the context is alive inside the gate.
        is_taken.then(|| unsafe { self.bind(true) }.ok())?
    }

    /// Makes a call that has failed once more, if the thread had been taken over. To ask before each
    /// launch or free would cost a hundredth of it.
    #[cold]
    pub fn again_if_taken(
        &self,
        error: CallError,
        call: impl FnOnce() -> Result<(), CallError>,
    ) -> Result<(), CallError> {
        self.bind_if_taken().map_or(Err(error), |_binding| call())
    }

    /// Times and binds a call that is inside the gate.
    #[inline(never)]
    fn take_care<'a>(
        self: &'a Arc<Self>,
        care: &mut Care<'a>,
        is_timed: bool,
        kind: CallKind,
        site: Site,
    ) -> Result<(), CallError> {
        care.timed = is_timed.then(|| self.time(kind, site)).flatten();
        if binding::is_bound_privately(self.number) {
            return Ok(());
        }
        // SAFETY: the context is alive inside the gate.
        let bound = unsafe { self.bind(kind.is_launch()) };
        care.binding = Some(bound.inspect_err(|_| care.is_unbound = true)?);
        self.check_reset(site, &mut care.has_found_fault)
    }

    /// Judges the call's `error`, puts the thread back, and leaves the gate. It fails if the context
    /// has been lost.
    #[inline(never)]
    fn leave_with_care(
        &self,
        inside: Inside<'_>,
        care: Option<Care<'_>>,
        error: Option<CallError>,
        kind: CallKind,
        site: Site,
    ) -> Result<()> {
        let Care { binding, timed, is_unbound, mut has_found_fault } = care.unwrap_or_default();
        if let Some(error) = error.filter(|_| !is_unbound) {
            has_found_fault |= self.judge(error, kind, site);
        }
        drop(binding);
        if inside.leave() {
            return Ok(());
        }
        self.blame_deadline(timed, Err(self.explain(Denied::LostMeanwhile, has_found_fault)))
    }

    /// Makes the context current until the result is dropped.
    ///
    /// # Safety
    /// The context must be alive, as it is inside the gate and for its teardown.
    #[inline(always)]
    pub unsafe fn bind(&self, only_queues: bool) -> Result<Binding<'_>, CallError> {
        // SAFETY: passed on to the caller.
        unsafe {
            match self.is_private() {
                true => Binding::private(self.api(), self.number, self.context.0),
                false => Binding::shared(self.api(), self.number, self.context.0, only_queues),
            }
        }
    }

    /// Keeps a context on the shared copy bound until the result is dropped.
    pub fn bind_for_scope(&self) -> Result<Option<Scope<'_>>> {
        if self.is_private() {
            return self.check().map(|()| None);
        }
        fork::check()?;
        // SAFETY: the context is alive inside the gate.
        match self.gate.pass(|| unsafe { Scope::new(self.api(), self.number, self.context.0) }) {
            Ok(scope) => scope.map(Some).map_err(Error::unjudged),
            Err(denied) => Err(self.explain(denied, false)),
        }
    }

    /// Fails, and loses the domain, if someone else has reset its context.
    #[inline(always)]
    fn check_reset(&self, site: Site, is_first_fault: &mut bool) -> Result<(), CallError> {
        const ASKED: &str = "cuPointerGetAttribute";
        if !self.was_reset()? {
            return Ok(());
        }
        *is_first_fault = self.latch(Fault::new(Cause::Reset, None, ASKED, site)).1;
        CallError::check(ASKED, Code::CONTEXT_IS_DESTROYED)
    }

    /// A primary context keeps its address through a reset, but its allocations do not keep
    /// their identities. The context must be current.
    #[inline]
    pub fn was_reset(&self) -> Result<bool, CallError> {
        let Some(&(address, identity)) = self.sentinel.get() else { return Ok(false) };
        let api = self.api();
        match buffer_id(api, address).or_else(|_| buffer_id(api, address)) {
            Ok(now) => Ok(now != identity),
            Err(error) => match error.code {
                Some(Code::INVALID_VALUE | Code::INVALID_CONTEXT | Code::CONTEXT_IS_DESTROYED) => {
                    // A sick driver refuses everything, so this counts only if it answers another.
                    // SAFETY: the pointer is to a live integer.
                    unsafe { api.cuDeviceGetCount(&mut 0) }.map(|()| true)
                }
                _ => Err(error),
            },
        }
    }

    /// Whether relight's own stream is idle. It must be asked inside the gate.
    pub fn query_probe(&self, api: &Api) -> Result<bool, CallError> {
        // SAFETY: the stream is alive inside the gate.
        self.probe.get().map_or(Ok(true), |it| is_ready(unsafe { api.cuStreamQuery(it.stream.0) }))
    }

    /// Has the driver report a fault that nobody has noticed yet. It waits for no work.
    #[inline]
    #[track_caller]
    pub fn ask_for_fault(self: &Arc<Self>) -> Result<()> {
        self.call(|api| self.query_probe(api)).map(drop)
    }

    /// Finds out by a second query whether `error` is sticky, and if so loses the domain. Returns
    /// whether that was its first fault.
    #[cold]
    fn judge(&self, error: CallError, kind: CallKind, site: Site) -> bool {
        if error.code.is_none() || self.gate.state().is_lost() {
            return false;
        }
        // A launch was bound without relaxing the capture mode, which a query needs, and a call that
        // trusts its scope may not be bound at all.
        // SAFETY: the context is alive inside the gate.
        let _binding =
            (kind.is_launch() || kind.trusts_scope()).then(|| unsafe { self.bind(false) });
        let Err(second) = self.query_probe(self.api()) else { return false };
        let mut fault = if self.is_trapping.load(SeqCst) {
            Fault::new(Cause::Killed, second.code, "a deadline", site)
        } else {
            Fault::new(Cause::Sticky, second.code, error.call, site)
        };
        fault.driver_log = driver_log(self.api());
        self.latch(fault).1
    }

    /// The error for a call that the gate denied. Whoever found the fault also spreads the news.
    #[cold]
    fn explain(&self, denied: Denied, has_found_fault: bool) -> Error {
        let fault = match (denied, self.fault()) {
            (Denied::Refused(state), _) => return self.refusal(state),
            (Denied::LostMeanwhile, None) => return Error::Stale { fault: None },
            (Denied::LostMeanwhile, Some(fault)) => fault,
        };
        self.await_cut();
        if has_found_fault {
            self.announce(&fault);
            self.warn_siblings(&fault);
        }
        Error::Lost(fault)
    }

    /// Other contexts on the shared copy may be poisoned too. Each is asked, not assumed.
    fn warn_siblings(&self, fault: &Arc<Fault>) {
        for sibling in self.siblings() {
            let query = sibling.call(|api| Ok(sibling.query_probe(api)));
            if matches!(query, Ok(Err(_))) && sibling.latch_as_is(fault.clone()).1 {
                sibling.announce(fault);
            }
        }
    }
}

/// The number by which the driver knows the allocation at `address`. No other ever has it.
pub(crate) fn buffer_id(api: &Api, address: u64) -> Result<u64, CallError> {
    let mut id = 0u64;
    // SAFETY: the attribute is 64 bits wide, and the driver checks the address.
    unsafe {
        api.cuPointerGetAttribute((&raw mut id).cast(), CU_POINTER_ATTRIBUTE_BUFFER_ID, address)
    }?;
    Ok(id)
}

/// The driver's own error log, where it keeps one.
pub(crate) fn driver_log(api: &Api) -> Option<String> {
    const LONGEST: usize = 25_600;
    let mut buffer = vec![0u8; LONGEST + 1];
    let mut size = LONGEST;
    // SAFETY: the buffer has the stated room.
    unsafe { api.cuLogsDumpToMemory(null_mut(), buffer.as_mut_ptr().cast(), &mut size, 0) }.ok()?;
    Some(c_text(&buffer[..size.min(LONGEST)])).filter(|log| !log.is_empty())
}
