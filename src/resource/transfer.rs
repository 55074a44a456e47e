//! Reads and writes of the caller's own memory, which have finished when they return.
//!
//! A small one is staged through the context's pinned memory. For a large one, the caller's memory is
//! lent to the driver.

use crate::context::Slot;
use crate::deadline::pause_after;
use crate::domain::{CallKind, is_ready};
use crate::timeline::Use;
use crate::{Deadline, DeviceBuffer, DeviceSlice, Error, Overdue, Result, Stream};
use bytemuck::Pod;
use relight_sys::types::CUstream;
use relight_sys::{Api, CallError};
use std::panic::Location;
use std::time::{Duration, Instant};

/// A staged copy takes microseconds. After this long it is held up, and is no longer spun for.
const SPIN: Duration = Duration::from_micros(500);

impl Stream {
    /// Allocates a buffer and writes `values` into it.
    ///
    /// # Errors
    /// As [`Context::alloc`](crate::Context::alloc) and [`Stream::write`].
    #[track_caller]
    pub fn upload<T: Pod>(&self, values: &[T]) -> Result<DeviceBuffer<T>> {
        let buffer = DeviceBuffer::allocate(self.generation.clone(), values.len())?;
        self.write(&buffer, values)?;
        Ok(buffer)
    }

    /// Waits for the stream, and copies `values` to the device.
    ///
    /// # Errors
    /// If the lengths differ, the target is read-only or another context's, or [as usual](Error).
    #[doc(alias = "cuMemcpyHtoD")]
    #[track_caller]
    pub fn write<'a, T: Pod>(&self, to: impl Into<DeviceSlice<'a, T>>, values: &[T]) -> Result<()> {
        let to = self.target(to.into(), values.len())?;
        self.wait_before_lending(to.handle.uses.write())?;
        let (host, bytes) = (values.as_ptr().cast::<u8>(), to.bytes());
        match self.slot_for(bytes) {
            // SAFETY: the slot is this call's alone, and all three have this many bytes.
            Some(slot) => self.stage(&slot, |api, staged, stream| unsafe {
                staged.copy_from_nonoverlapping(host, bytes);
                api.cuMemcpyHtoDAsync_v2(to.address, staged.cast(), bytes, stream)
            }),
            // SAFETY: each piece is within both sides.
            None => self.lend(bytes, |api, at, bytes, stream| unsafe {
                api.cuMemcpyHtoDAsync_v2(to.address + at as u64, host.add(at).cast(), bytes, stream)
            }),
        }?;
        self.timeline().note_finished_write(&self.queue, &to.handle.uses);
        Ok(())
    }

    /// Waits for the stream, and copies from the device into `values`.
    ///
    /// # Errors
    /// If the lengths differ, the source is another context's, or [as usual](Error).
    #[doc(alias = "cuMemcpyDtoH")]
    #[track_caller]
    pub fn read<'a, T: Pod>(
        &self,
        values: &mut [T],
        from: impl Into<DeviceSlice<'a, T>>,
    ) -> Result<()> {
        let from = self.source(from.into(), values.len())?;
        self.wait_before_lending(from.handle.uses.read())?;
        let (host, bytes) = (values.as_mut_ptr().cast::<u8>(), from.bytes());
        let Some(slot) = self.slot_for(bytes) else {
            // SAFETY: each piece is within both sides, and any bytes are a valid `T`.
            return self.lend(bytes, |api, at, bytes, stream| unsafe {
                let from = from.address + at as u64;
                api.cuMemcpyDtoHAsync_v2(host.add(at).cast(), from, bytes, stream)
            });
        };
        // SAFETY: the slot is this call's alone, and both sides have this many bytes.
        self.stage(&slot, |api, staged, stream| unsafe {
            api.cuMemcpyDtoHAsync_v2(staged.cast(), from.address, bytes, stream)
        })?;
        // SAFETY: the device has filled the slot, and any bytes are a valid `T`.
        unsafe { host.copy_from_nonoverlapping(slot.as_mut_ptr(), bytes) };
        Ok(())
    }

    /// Waits for the stream, and copies from the device into a new vector.
    ///
    /// # Errors
    /// As [`Stream::read`], or if the host has no room.
    #[track_caller]
    pub fn to_vec<'a, T: Pod>(&self, from: impl Into<DeviceSlice<'a, T>>) -> Result<Vec<T>> {
        let from = from.into();
        let mut values = zeroed_vec(from.len, "allocate a vector")?;
        self.read(&mut values, from)?;
        Ok(values)
    }

    /// Waits for the stream here and not in the driver, which is what keeps a deadline. Only a read
    /// takes results, and so hears of stopped work.
    #[track_caller]
    pub(super) fn wait_before_lending(&self, buffer: Use<'_>) -> Result<()> {
        self.check_not_capturing("a copy that waits")?;
        self.timeline().prepare(&self.queue, &[buffer])?;
        match buffer.writes {
            true => self.timeline().reach_if_busy(&self.queue).map(drop),
            false => self.timeline().wait_to_read(&self.queue, buffer.uses),
        }?;
        self.generation.release_unused()
    }

    /// Copies `bytes` from or to the caller's memory, which the device has let go of on return.
    /// `copy` takes a piece's offset and length. Between two pieces other calls get their turn in
    /// the driver.
    #[track_caller]
    fn lend(
        &self,
        bytes: usize,
        mut copy: impl FnMut(&Api, usize, usize, CUstream) -> Result<(), CallError>,
    ) -> Result<()> {
        // In a forked child, the lock of the turns may be held for good.
        crate::fork::check()?;
        let (copier, mut at) = (self.generation.turns.begin_copy(), 0);
        while at < bytes {
            let (_turn, most) = copier.next_turn();
            let piece = most.min(bytes - at);
            self.copy_piece(at, |api, stream| copy(api, at, piece, stream))?;
            at += piece;
        }
        self.generation.domain.check()
    }

    /// Runs `copy`, which queues the piece at offset `at`, and waits until the device has let go of it.
    #[track_caller]
    pub(super) fn copy_piece(
        &self,
        at: usize,
        copy: impl FnOnce(&Api, CUstream) -> Result<(), CallError>,
    ) -> Result<()> {
        let (domain, stream) = (&self.generation.domain, self.queue.raw.0);
        if at > 0 {
            self.admit_next_piece()?;
        }
        // SAFETY: the stream is alive inside the gate.
        let copied = domain.call_as(CallKind::Copy, Location::caller(), |api| unsafe {
            finish(api, stream, copy(api, stream))
        });
        copied.inspect_err(|_| domain.await_release_of_host_memory())
    }

    /// Ends a copy between two pieces, if its deadline has passed or it has been cancelled.
    pub(super) fn admit_next_piece(&self) -> Result<()> {
        Deadline::current().check().map_err(|error| match error {
            Error::Timeout { .. } => self.generation.domain.timeout(Overdue::Stopped),
            other => other,
        })
    }

    /// An empty copy needs no slot, since the driver is not asked to make it.
    fn slot_for(&self, bytes: usize) -> Option<Slot<'_>> {
        (bytes > 0).then(|| self.generation.staging_slot(bytes))?
    }

    /// Runs `copy`, which queues a copy with the memory of `slot`, and waits until that has finished.
    /// Unless the context is lost, the device has let go of the slot on return.
    #[track_caller]
    fn stage(
        &self,
        slot: &Slot<'_>,
        copy: impl FnOnce(&Api, *mut u8, CUstream) -> Result<(), CallError>,
    ) -> Result<()> {
        let (domain, queue) = (&self.generation.domain, &self.queue);
        domain.call_as(CallKind::Copy, Location::caller(), |api| {
            let (stream, position, start) = (queue.raw.0, queue.position(), Instant::now());
            let mut look = copy(api, slot.as_mut_ptr(), stream).map(|()| false);
            // Unlike a wait in the driver, this loop ends as soon as the context is lost. It gives
            // up on a stream that another thread feeds, since that may never be idle.
            while look == Ok(false) && queue.position() == position {
                if domain.gate.state().is_lost() {
                    // The gate turns this into the context's fault.
                    return Ok(());
                }
                if start.elapsed() > SPIN {
                    std::thread::sleep(pause_after(start.elapsed()));
                }
                // SAFETY: the stream is alive inside the gate.
                look = is_ready(unsafe { api.cuStreamQuery(stream) });
            }
            // SAFETY: as above.
            if look == Ok(true) { Ok(()) } else { unsafe { finish(api, stream, look.map(drop)) } }
        })
    }
}

/// `action` names the allocation in the error, if the host has no room.
pub(super) fn zeroed_vec<T: Pod>(len: usize, action: &str) -> Result<Vec<T>> {
    bytemuck::try_zeroed_vec(len)
        .map_err(|()| Error::system(action)(std::io::ErrorKind::OutOfMemory.into()))
}

/// Waits in the driver until the device has let go of what was `copied`, even if a call fails.
///
/// # Safety
/// The stream must be alive, as it is inside the gate.
pub(super) unsafe fn finish(
    api: &Api,
    stream: CUstream,
    copied: Result<(), CallError>,
) -> Result<(), CallError> {
    // SAFETY: passed on to the caller.
    unsafe {
        api.cuStreamSynchronize(stream).and(copied).inspect_err(|_| {
            while is_ready(api.cuStreamQuery(stream)) == Ok(false) {
                std::thread::yield_now();
            }
        })
    }
}
