//! Raw handles going in and out, and raw calls through the gate.

use super::debug_as;
use super::sizes::bytes_or_zero_for;
use crate::context::{Handle, Object};
use crate::domain::{CallKind, buffer_id};
use crate::timeline::StreamKind;
use crate::{Code, Context, DeviceBuffer, Error, Event, Function, Graph, Module, Result, Stream};
use bytemuck::Pod;
use relight_sys::types::*;
use relight_sys::{Api, CallError};
use std::panic::Location;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// `CU_STREAM_PER_THREAD`.
const STREAM_PER_THREAD: usize = 2;

/// A foreign resource in a context's ledger. Its clean-up runs when this is dropped and the work
/// queued before then has ended, or at teardown if that comes first.
#[must_use = "dropping this runs the clean-up"]
pub struct Tracked {
    _handle: Handle,
}

debug_as!(Tracked);

impl Context {
    /// Runs `work` inside the gate, with the context current and this copy's functions at hand.
    /// [`Api::symbol`] reaches those that the table lacks, and [`CallError::check`] wraps their
    /// results.
    ///
    /// An error is judged like any other, and under a [`Deadline`](crate::Deadline) a private
    /// copy is cut off if `work` stays inside. Work that it queues should go through
    /// [`Stream::with_raw`] instead, so that nothing is freed under it.
    ///
    /// The functions go with their copy, so they cannot leave the gate:
    /// ```compile_fail
    /// # fn f(context: relight::Context) {
    /// let escaped = context.with_raw(|api| Ok(api));
    /// # }
    /// ```
    ///
    /// # Errors
    /// [The usual errors](Error).
    #[track_caller]
    pub fn with_raw<T>(&self, work: impl FnOnce(&Api) -> Result<T, CallError>) -> Result<T> {
        self.current()?.domain.call_raw(work)
    }

    /// The driver's handle. It means something only to this context's copy of the driver.
    ///
    /// # Errors
    /// If the context is lost or closed.
    pub fn as_raw(&self) -> Result<CUcontext> {
        let generation = self.current()?;
        generation.domain.check().map(|()| generation.domain.context.0)
    }

    /// Enters a foreign resource in the ledger. Clean-ups run inside the gate, the latest first,
    /// before anything of relight's is freed. If a private copy has been cut off they are dropped
    /// without running, since the copy takes everything with it.
    ///
    /// # Errors
    /// [The usual errors](Error), after which `clean_up` is not run.
    #[track_caller]
    pub fn track(
        &self,
        clean_up: impl FnOnce(&Api) -> Result<(), CallError> + Send + 'static,
    ) -> Result<Tracked> {
        static SEQUENCE: AtomicU64 = AtomicU64::new(0);
        let sequence = SEQUENCE.fetch_add(1, Relaxed);
        let object = Object::Foreign { sequence, clean_up: Some(Box::new(clean_up)) };
        let (generation, site) = (self.current()?, Location::caller());
        let (handle, ()) =
            Handle::create_as(CallKind::Quick, site, generation, |_| Ok((object, ())))?;
        Ok(Tracked { _handle: handle })
    }

    /// Adopts a host's stream, which relight never destroys. Null is the default stream.
    ///
    /// # Errors
    /// For `CU_STREAM_PER_THREAD`, or if the context is lost or closed.
    ///
    /// # Safety
    /// The stream must be of this context, and live until the result is dropped and its work has
    /// been waited for. While the host captures it, no host memory may be copied through it.
    pub unsafe fn borrow_stream(&self, stream: CUstream) -> Result<Stream> {
        let generation = self.current()?;
        generation.domain.check()?;
        if stream as usize == STREAM_PER_THREAD {
            return Error::invalid(
                "CU_STREAM_PER_THREAD is another stream on each thread; create one instead",
            );
        }
        Ok(Stream::of(Handle::borrowed(generation), stream, StreamKind::Borrowed))
    }

    /// Adopts a host's device memory, which relight never frees.
    ///
    /// # Errors
    /// If `T` has no bytes, the size overflows, a private copy does not know the memory, or
    /// [as usual](Error).
    ///
    /// # Safety
    /// `len` values at `address` must be device memory of this context while they are used.
    pub unsafe fn borrow_memory<T: Pod>(
        &self,
        address: u64,
        len: usize,
    ) -> Result<DeviceBuffer<T>> {
        let generation = self.current()?;
        generation.domain.check()?;
        let bytes = bytes_or_zero_for::<T>(len)?;
        if bytes == 0 {
            return DeviceBuffer::empty(generation);
        }
        if address == 0 || address.checked_add(bytes as u64).is_none() {
            return Error::invalid(format!(
                "{address:#x} is no device address; pass the host's own"
            ));
        }
        if generation.domain.is_private() {
            match generation.domain.call(|api| buffer_id(api, address)) {
                Err(Error::Driver { code: Code::INVALID_VALUE, .. }) => {
                    return Error::invalid(format!(
                        "{address:#x} is not memory of this private copy; use shared isolation for \
                         a host's memory, or pass it in a DurableBuffer"
                    ));
                }
                known => known?,
            };
        }
        Ok(DeviceBuffer::new(Handle::borrowed(generation), address, len))
    }
}

impl Stream {
    /// As [`Context::with_raw`], for work that is queued on this stream, such as a cuBLAS call on
    /// the shared copy. It is listed under `name` among a fault's suspects.
    ///
    /// # Errors
    /// [The usual errors](Error).
    #[track_caller]
    pub fn with_raw<T>(
        &self,
        name: &str,
        work: impl FnOnce(&Api, CUstream) -> Result<T, CallError>,
    ) -> Result<T> {
        let (timeline, queue, site) = (self.timeline(), &self.queue, Location::caller());
        timeline.prepare(queue, &[])?;
        self.generation.domain.call_raw(|api| {
            // It is a suspect even if it fails, since it may have launched many kernels by then.
            let queue_work = || Ok(work(api, queue.raw.0));
            timeline.count(queue, timeline.name(name), site, queue_work).0?
        })
    }
}

macro_rules! as_raw {
    ($($type:ident -> $raw:ident: $this:ident => $owner:expr, $value:expr;)*) => {$(
        impl $type {
            /// The driver's handle. It means something only to this context's copy of the driver.
            ///
            /// # Errors
            /// If the context is lost, or this is stale.
            pub fn as_raw(&$this) -> Result<$raw> {
                $owner.generation.domain.check().map(|()| $value.0)
            }
        }
    )*};
}

as_raw! {
    Stream -> CUstream: self => self, self.queue.raw;
    Event -> CUevent: self => self, self.marker.raw;
    Graph -> CUgraphExec: self => self.handle, self.raw;
    Module -> CUmodule: self => self.handle, self.raw;
    Function -> CUfunction: self => self.handle, self.raw;
}
