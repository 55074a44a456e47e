//! Making a context current on the calling thread, and putting the thread back as it was.

use relight_sys::types::*;
use relight_sys::{Api, CallError};
use std::cell::Cell;
use std::ptr::null_mut;

thread_local! {
    /// The private domain that this thread last made current. Nobody else calls that copy, so
    /// there is no context to restore in it, and none to set a second time.
    static PRIVATE: Cell<u64> = const { Cell::new(0) };
    /// The shared domain whose [`Scope`] this thread is in.
    static SCOPED: Cell<u64> = const { Cell::new(0) };
}

#[inline(always)]
pub(super) fn is_bound_privately(domain: u64) -> bool {
    PRIVATE.get() == domain
}

/// Whether this thread is in the [`Scope`] of `domain`.
#[inline(always)]
pub(super) fn is_in_scope(domain: u64) -> bool {
    SCOPED.get() == domain
}

/// Whether this thread has `context` current. Within a scope, another library may have changed that.
#[inline(always)]
pub(super) fn is_current(api: &Api, context: CUcontext) -> bool {
    let mut current = null_mut();
    // SAFETY: the pointer is to a live value.
    unsafe { api.cuCtxGetCurrent(&mut current) }.is_ok() && current == context
}

/// For after code that may have changed this thread's context in a private copy.
pub(crate) fn forget_binding() {
    PRIVATE.set(0);
}

/// Undoes a binding when it is dropped, even by a panic.
pub(crate) struct Binding<'a> {
    api: &'a Api,
    previous: Option<CUcontext>,
    capture_mode: Option<u32>,
}

impl<'a> Binding<'a> {
    /// # Safety
    /// `context` must be alive in the private copy of `domain`.
    pub(super) unsafe fn private(
        api: &'a Api,
        domain: u64,
        context: CUcontext,
    ) -> Result<Self, CallError> {
        // SAFETY: passed on to the caller.
        unsafe { api.cuCtxSetCurrent(context) }?;
        PRIVATE.set(domain);
        Ok(Binding { api, previous: None, capture_mode: None })
    }

    /// In the default capture mode, a query or an allocation spoils other threads' captures. So
    /// the mode is relaxed, unless the call `only_queues` work.
    ///
    /// # Safety
    /// `context` must be alive.
    #[inline(always)]
    pub(super) unsafe fn shared(
        api: &'a Api,
        domain: u64,
        context: CUcontext,
        only_queues: bool,
    ) -> Result<Self, CallError> {
        let (mut binding, mut current) =
            (Binding { api, previous: None, capture_mode: None }, null_mut());
        // SAFETY: the pointer is to a live value, and the caller vouches for the context.
        unsafe {
            // It is asked even in a scope, where another library may have changed it.
            api.cuCtxGetCurrent(&mut current)?;
            if current != context {
                api.cuCtxSetCurrent(context)?;
                binding.previous = Some(current);
            }
        }
        if !only_queues && SCOPED.get() != domain {
            binding.relax_capture_mode()?;
        }
        Ok(binding)
    }

    fn relax_capture_mode(&mut self) -> Result<(), CallError> {
        let mut mode = CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the pointer is to a live value.
        unsafe { self.api.cuThreadExchangeStreamCaptureMode(&mut mode) }?;
        self.capture_mode = Some(mode);
        Ok(())
    }
}

/// Nothing can be done about a failure to restore the thread, but to try once more.
fn twice(restore: impl Fn() -> Result<(), CallError>) {
    let _ = restore().or_else(|_| restore());
}

impl Drop for Binding<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: both values came from the driver, on this thread.
        unsafe {
            if let Some(mode) = self.capture_mode {
                twice(|| self.api.cuThreadExchangeStreamCaptureMode(&mut { mode }));
            }
            if let Some(previous) = self.previous {
                twice(|| self.api.cuCtxSetCurrent(previous));
            }
        }
    }
}

/// Keeps a context of the shared copy bound over many calls. It is pushed on the thread's stack,
/// since the context beneath may be destroyed meanwhile, and could not then be set again.
pub(crate) struct Scope<'a> {
    binding: Binding<'a>,
    outer: u64,
}

impl<'a> Scope<'a> {
    /// # Safety
    /// `context` must be alive in the shared copy, which is never unloaded.
    pub(super) unsafe fn new(
        api: &'a Api,
        domain: u64,
        context: CUcontext,
    ) -> Result<Self, CallError> {
        let mut binding = Binding { api, previous: None, capture_mode: None };
        binding.relax_capture_mode()?;
        // SAFETY: passed on to the caller.
        unsafe { api.cuCtxPushCurrent_v2(context) }?;
        Ok(Scope { binding, outer: SCOPED.replace(domain) })
    }
}

impl Drop for Scope<'_> {
    fn drop(&mut self) {
        SCOPED.set(self.outer);
        if crate::fork::is_child() {
            self.binding.capture_mode = None;
            return;
        }
        // SAFETY: the pointer is to a live value. Popping needs no live context.
        twice(|| unsafe { self.binding.api.cuCtxPopCurrent_v2(&mut null_mut()) });
    }
}
