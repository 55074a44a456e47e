//! The one gate for driver calls.

use super::builder::Ownership;
use super::generation::Generation;
use super::turnstile::State;
use crate::device::c_text;
use crate::{Cause, Error, Fault, Result, fork};
use relight_sys::types::*;
use relight_sys::{Api, CallError, Code};
use std::cell::Cell;
use std::panic::Location;
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

pub(crate) type Site = &'static Location<'static>;

thread_local! {
    /// The private generation that this thread last made current. Nobody else calls that copy,
    /// so there is no context to restore in it, and none to set a second time.
    static BOUND: Cell<u64> = const { Cell::new(0) };
}

/// Puts the thread back as it was, even if the call panics.
pub(super) struct Binding<'a> {
    api: &'a Api,
    previous: Option<CUcontext>,
    capture_mode: Option<u32>,
}

impl Drop for Binding<'_> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: both values came from the driver, on this thread. A failure is tried once
        // more, since nothing else can be done about it.
        unsafe {
            if let Some(mode) = self.capture_mode {
                let restore = || self.api.cuThreadExchangeStreamCaptureMode(&mut { mode });
                let _ = restore().or_else(|_| restore());
            }
            if let Some(previous) = self.previous {
                let restore = || self.api.cuCtxSetCurrent(previous);
                let _ = restore().or_else(|_| restore());
            }
        }
    }
}

/// How a call failed, as far as can be told from inside the gate.
enum Failure {
    Plain(CallError),
    Fatal(Fault),
}

/// Whether a query found its work finished.
#[inline]
pub(crate) fn is_ready(query: Result<(), CallError>) -> Result<bool, CallError> {
    match query {
        Err(error) if error.code == Some(Code::NOT_READY) => Ok(false),
        other => other.map(|()| true),
    }
}

impl Generation {
    /// Checks fork, generation and health, makes the context current, runs `work`, judges its
    /// result, and restores the thread's context. Teardown waits until it has returned.
    #[inline(always)]
    #[track_caller]
    pub fn call<T>(&self, work: impl FnOnce(&Api) -> Result<T, CallError>) -> Result<T> {
        self.call_at(Location::caller(), work)
    }

    /// The driver's own code pushes this out of the processor's caches between calls, so the
    /// usual case is kept short and straight, and all else out of line.
    #[inline(always)]
    pub fn call_at<T>(
        &self,
        site: Site,
        work: impl FnOnce(&Api) -> Result<T, CallError>,
    ) -> Result<T> {
        fork::check()?;
        let pass = self.turnstile.enter().map_err(|state| self.refusal(state))?;
        let api = self.api();
        let outcome = if BOUND.get() == self.number {
            work(api).map_err(|error| self.judge(api, error, site))
        } else {
            self.bind_and_call(site, work)
        };
        match outcome {
            Ok(value) => match pass.leave() {
                state if state.is_lost() => Err(self.lost_meanwhile(state)),
                _ => Ok(value),
            },
            Err(failure) => Err(self.fail(pass, *failure)),
        }
    }

    #[inline(never)]
    fn bind_and_call<T>(
        &self,
        site: Site,
        work: impl FnOnce(&Api) -> Result<T, CallError>,
    ) -> Result<T, Box<Failure>> {
        let api = self.api();
        let _binding = self.bind(api).map_err(|error| Box::new(Failure::Plain(error)))?;
        match self.was_reset(api) {
            Ok(false) => work(api).map_err(|error| self.judge(api, error, site)),
            Ok(true) => Err(reset(site)),
            Err(error) => Err(self.judge(api, error, site)),
        }
    }

    /// What the gate would say, without calling the driver.
    pub fn check(&self) -> Result<()> {
        fork::check()?;
        let state = self.turnstile.state();
        if state.is_open() { Ok(()) } else { Err(self.refusal(state)) }
    }

    #[inline]
    pub(super) fn bind<'a>(&self, api: &'a Api) -> Result<Binding<'a>, CallError> {
        let mut binding = Binding { api, previous: None, capture_mode: None };
        // SAFETY: the context is alive, as the caller is inside the turnstile or is its teardown.
        unsafe {
            if self.copy.is_some() {
                api.cuCtxSetCurrent(self.context())?;
                BOUND.set(self.number);
                return Ok(binding);
            }
            let mut current = null_mut();
            api.cuCtxGetCurrent(&mut current)?;
            if current != self.context() {
                api.cuCtxSetCurrent(self.context())?;
                binding.previous = Some(current);
            }
            // In the default mode, a query or an allocation spoils other threads' captures.
            let mut mode = CU_STREAM_CAPTURE_MODE_RELAXED;
            api.cuThreadExchangeStreamCaptureMode(&mut mode)?;
            binding.capture_mode = Some(mode);
        }
        Ok(binding)
    }

    /// For after code that may have changed this thread's context in a private copy.
    pub fn forget_binding() {
        BOUND.set(0);
    }

    /// A primary context keeps its address through a reset, but its allocations do not keep
    /// their identities.
    #[inline]
    pub(super) fn was_reset(&self, api: &Api) -> Result<bool, CallError> {
        let Some(&(address, identity)) = self.sentinel.get() else { return Ok(false) };
        match buffer_id(api, address).or_else(|_| buffer_id(api, address)) {
            Ok(now) => Ok(now != identity),
            Err(error) => match error.code {
                Some(Code::INVALID_VALUE | Code::INVALID_CONTEXT | Code::CONTEXT_IS_DESTROYED) => {
                    // A driver that refuses everything says nothing of a reset by refusing this.
                    // SAFETY: the pointer is to a live integer.
                    unsafe { api.cuDeviceGetCount(&mut 0) }.map(|()| true)
                }
                _ => Err(error),
            },
        }
    }

    /// A second query, of a stream that only relight uses, decides whether an error is sticky.
    #[cold]
    fn judge(&self, api: &Api, error: CallError, site: Site) -> Box<Failure> {
        let plain = Box::new(Failure::Plain(error));
        let (Some(_), Some(service)) = (error.code, self.service.get()) else { return plain };
        if self.turnstile.state().is_lost() {
            return plain;
        }
        let Err(second) = service.is_idle(api) else { return plain };
        let mut fault = if self.trapping.load(SeqCst) {
            Fault::new(Cause::Killed, second.code, "a deadline", site)
        } else {
            Fault::new(Cause::Sticky, second.code, error.call, site)
        };
        fault.driver_log = driver_log(api);
        Box::new(Failure::Fatal(fault))
    }

    #[cold]
    fn fail(&self, pass: super::turnstile::Pass<'_>, failure: Failure) -> Error {
        match failure {
            Failure::Plain(error) => match pass.leave() {
                state if state.is_lost() => self.lost_meanwhile(state),
                _ => Error::unjudged(error),
            },
            Failure::Fatal(fault) => {
                let (fault, is_first) = self.latch(fault);
                self.await_cut(pass.leave());
                if is_first {
                    self.announce(&fault);
                    self.warn_siblings(&fault);
                }
                Error::Lost(fault)
            }
        }
    }

    #[cold]
    fn refusal(&self, state: State) -> Error {
        let fault = self.fault().inspect(|fault| fault.count_follow_on());
        match fault {
            Some(fault) if !state.is_closed() => Error::Lost(fault),
            fault => Error::Stale { fault },
        }
    }

    /// A call that was in flight at a kill returns success for work that never finished.
    #[cold]
    fn lost_meanwhile(&self, state: State) -> Error {
        self.await_cut(state);
        self.fault().map_or(Error::Stale { fault: None }, Error::Lost)
    }

    /// The caller may have lent its own memory to the device, and gets it back on return.
    fn await_cut(&self, state: State) {
        if let Some(copy) = self.copy.as_ref().filter(|_| state.is_cut()) {
            copy.cut_off();
        }
    }

    /// Marks the generation as lost. Whoever was first must call `announce`, outside the gate.
    pub fn latch(&self, mut fault: Fault) -> (Arc<Fault>, bool) {
        self.queues.name_suspects(&mut fault);
        self.latch_shared(Arc::new(fault))
    }

    fn latch_shared(&self, fault: Arc<Fault>) -> (Arc<Fault>, bool) {
        let (first, is_first) = self.turnstile.trip(fault);
        self.darken();
        (first.clone(), is_first)
    }

    pub fn darken(&self) {
        if let Some(beacon) = self.beacon.get() {
            beacon.darken(self.number);
        }
    }

    pub fn announce(&self, fault: &Fault) {
        tracing::warn!(generation = self.number, %fault, "context lost");
        if let Some(beacon) = self.beacon.get() {
            beacon.announce(fault);
        }
    }

    /// Other contexts on the shared copy may be poisoned too. Each is asked, not assumed.
    fn warn_siblings(&self, fault: &Arc<Fault>) {
        if self.copy.is_some() {
            return;
        }
        for sibling in Generation::all_on(&self.recipe.driver) {
            let may_be_hit = sibling.copy.is_none() && sibling.is_open();
            let Some(service) = sibling.service.get().filter(|_| may_be_hit) else { continue };
            let query = sibling.call(|api| Ok(service.is_idle(api)));
            if matches!(query, Ok(Err(_))) && sibling.latch_shared(fault.clone()).1 {
                sibling.announce(fault);
            }
        }
    }

    /// Whether others hold this context too, so that it outlives its teardown here.
    pub fn is_held_by_others(&self) -> bool {
        !matches!(self.recipe.ownership, Ownership::Owned) && self.copy.is_none()
    }
}

#[cold]
fn reset(site: Site) -> Box<Failure> {
    Box::new(Failure::Fatal(Fault::new(Cause::Reset, None, "cuPointerGetAttribute", site)))
}

pub(super) fn buffer_id(api: &Api, address: u64) -> Result<u64, CallError> {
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
