//! Stream-ordered allocation.

use super::debug_as;
use super::sizes::bytes_or_zero_for;
use crate::context::{Handle, Object};
use crate::domain::Raw;
use crate::timeline::Name;
use crate::{Context, DeviceBuffer, Error, Result, Stream};
use bytemuck::Pod;
use relight_sys::types::*;
use std::panic::Location;
use std::ptr::null_mut;
use std::sync::Arc;

/// Device memory that is allocated and freed in the order of a stream, without waiting.
///
/// A pool lives on until the last of its buffers is freed. The driver does not free it with its
/// context, so teardown does, or reports the bytes.
pub struct Pool {
    handle: Arc<Handle>,
    raw: Raw<CUmemPoolHandle_st>,
}

debug_as!(Pool);

impl Context {
    /// Makes a pool that keeps up to `keep_bytes` of freed memory for reuse.
    ///
    /// # Errors
    /// If the device has no pools, or [as usual](Error).
    #[doc(alias = "cuMemPoolCreate")]
    #[track_caller]
    pub fn create_pool(&self, mut keep_bytes: u64) -> Result<Pool> {
        let generation = self.current()?;
        let properties = CUmemPoolProps {
            allocType: CU_MEM_ALLOCATION_TYPE_PINNED,
            location: generation.location(),
            ..Default::default()
        };
        let (handle, raw) = Handle::create(generation.clone(), |api| {
            let mut raw = null_mut();
            // SAFETY: both pointers are to live values.
            unsafe { api.cuMemPoolCreate(&mut raw, &properties) }?;
            Ok((Object::Pool(Raw(raw)), Raw(raw)))
        })?;
        // SAFETY: the pool is alive inside the gate, and the attribute is 64 bits wide.
        generation.domain.call(|api| unsafe {
            api.cuMemPoolSetAttribute(
                raw.0,
                CU_MEMPOOL_ATTR_RELEASE_THRESHOLD,
                (&raw mut keep_bytes).cast(),
            )
        })?;
        Ok(Pool { handle: Arc::new(handle), raw })
    }
}

impl Pool {
    /// Gives unused memory back to the device, down to `keep_bytes`.
    ///
    /// # Errors
    /// [The usual errors](Error).
    #[doc(alias = "cuMemPoolTrimTo")]
    #[track_caller]
    pub fn trim(&self, keep_bytes: usize) -> Result<()> {
        // SAFETY: the pool is alive inside the gate.
        self.handle
            .generation
            .domain
            .call_blocking(|api| unsafe { api.cuMemPoolTrimTo(self.raw.0, keep_bytes) })
    }
}

impl Stream {
    /// Allocates from `pool`, for work that is queued from now on. Another stream must first
    /// [wait](Stream::wait_event) for this one, or it may fault.
    ///
    /// # Errors
    /// As [`Context::alloc`], or if the pool is another context's.
    #[doc(alias = "cuMemAllocFromPoolAsync", alias = "cuMemAllocAsync")]
    #[track_caller]
    pub fn alloc_from<T: Pod>(&self, pool: &Pool, len: usize) -> Result<DeviceBuffer<T>> {
        self.check_not_capturing("an allocation")?;
        let (generation, bytes) = (&self.generation, bytes_or_zero_for::<T>(len)?);
        pool.handle.belongs_to(generation, "pool")?;
        if bytes == 0 {
            let mut buffer = DeviceBuffer::empty(generation.clone())?;
            buffer.is_pooled = true;
            return Ok(buffer);
        }
        generation.make_room()?;
        let (timeline, queue, site) = (self.timeline(), &self.queue, Location::caller());
        timeline.prepare(queue, &[])?;
        let (handle, (address, position)) = loop {
            let made = Handle::create(generation.clone(), |api| {
                let mut address = 0;
                // SAFETY: the pool and the stream are alive inside the gate.
                let (result, position) = timeline.count(queue, Name::NONE, site, || unsafe {
                    api.cuMemAllocFromPoolAsync(&mut address, bytes, pool.raw.0, queue.raw.0)
                });
                result?;
                let memory = Object::PoolMemory { address, bytes, _pool: pool.handle.clone() };
                Ok((memory, (address, position)))
            });
            match made {
                Err(error) if generation.could_reclaim_for(&error) => generation.reclaim()?,
                made => break made?,
            }
        };
        let mut buffer = DeviceBuffer::concealed(handle, address, len);
        timeline.note_uses(queue, position, &[buffer.handle.uses.write()], site)?;
        buffer.is_pooled = true;
        Ok(buffer)
    }

    /// Returns a buffer to its pool once the stream has got this far, so that later work on the
    /// stream can reuse it. If another stream may still be using it, this is the same as dropping
    /// it, which returns it later.
    ///
    /// # Errors
    /// If the buffer is not from a pool of this context, or [as usual](Error).
    #[doc(alias = "cuMemFreeAsync")]
    #[track_caller]
    pub fn free<T: Pod>(&self, buffer: DeviceBuffer<T>) -> Result<()> {
        self.check_not_capturing("a free")?;
        buffer.handle.belongs_to(&self.generation, "buffer")?;
        if !buffer.is_pooled {
            return Error::invalid("the buffer is not from a pool; drop it instead");
        }
        self.generation.domain.check()?;
        let uses = self.timeline().unfinished_uses(&buffer.handle.uses);
        if buffer.is_empty() || uses.iter().any(|span| !self.queue.runs(span)) {
            return Ok(());
        }
        // This keeps the pool until the timeline has counted the free, which the pool then waits for.
        let mut _freed = None;
        self.timeline().submit(&self.queue, Name::NONE, &[], |api, stream| {
            // SAFETY: the buffer is alive inside the gate, and leaves the ledger with this call.
            unsafe { api.cuMemFreeAsync(buffer.address, stream) }?;
            _freed = buffer.handle.disown();
            Ok(())
        })
    }
}
