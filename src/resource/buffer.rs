//! Typed device memory.

use super::debug_as;
use super::sizes::bytes_or_zero_for;
#[cfg(doc)]
use crate::Error;
use crate::context::{Generation, Handle, Object, Space};
use crate::{Context, DeviceSlice, Result, Stream};
use bytemuck::Pod;
use std::marker::PhantomData;
use std::ops::RangeBounds;
use std::sync::Arc;

/// Values of `T` that a kernel can reach.
///
/// The host never holds a reference into this memory, so writing it needs no `&mut`. Dropping a
/// buffer never waits: its memory is given back once the work that it was passed to has finished.
/// If its [address](DeviceBuffer::address) was taken, that is all work queued before the drop.
pub struct DeviceBuffer<T> {
    pub(super) handle: Handle,
    pub(super) address: u64,
    pub(super) len: usize,
    pub(super) is_writable: bool,
    pub(super) is_pooled: bool,
    values: PhantomData<T>,
}

debug_as!(DeviceBuffer<T>, address, len);

impl Context {
    /// Allocates room for `len` values. Their contents are unspecified; see
    /// [`Stream::alloc_zeroed`]. An empty buffer takes no memory, and its address is zero.
    ///
    /// # Errors
    /// If `T` has no bytes, the size overflows, the device is out of memory, or
    /// [as usual](Error).
    #[doc(alias = "cuMemAlloc")]
    #[track_caller]
    pub fn alloc<T: Pod>(&self, len: usize) -> Result<DeviceBuffer<T>> {
        DeviceBuffer::allocate(self.current()?, len)
    }
}

#[inline(always)]
#[track_caller]
fn allocate_new(generation: Arc<Generation>, bytes: usize) -> Result<(Handle, u64)> {
    Handle::create(generation, |api| {
        let mut address = 0;
        // SAFETY: the pointer is to a live integer.
        unsafe { api.cuMemAlloc_v2(&mut address, bytes) }?;
        Ok((Object::Memory { address, bytes }, address))
    })
}

/// Dropped memory is used again if it fits, and waited for only if the device is full.
#[cold]
#[track_caller]
fn allocate_beside_dropped(generation: &Arc<Generation>, bytes: usize) -> Result<(Handle, u64)> {
    generation.make_room()?;
    let address_of = |object: &Object| match object {
        Object::Memory { address, .. } => Some(*address),
        _ => None,
    };
    loop {
        if let Some(reused) = Handle::reuse(generation, Space::Device, bytes, address_of)? {
            return Ok(reused);
        }
        match allocate_new(generation.clone(), bytes) {
            Err(error) if generation.could_reclaim_for(&error) => generation.reclaim()?,
            made => return made,
        }
    }
}

impl<T: Pod> DeviceBuffer<T> {
    /// A buffer whose address nobody else knows.
    #[inline(always)]
    pub(super) fn concealed(mut handle: Handle, address: u64, len: usize) -> Self {
        handle.uses.conceal();
        DeviceBuffer::new(handle, address, len)
    }

    #[inline(always)]
    pub(super) fn new(handle: Handle, address: u64, len: usize) -> Self {
        DeviceBuffer {
            handle,
            address,
            len,
            is_writable: true,
            is_pooled: false,
            values: PhantomData,
        }
    }

    #[inline]
    #[track_caller]
    pub(super) fn allocate(generation: Arc<Generation>, len: usize) -> Result<Self> {
        let bytes = bytes_or_zero_for::<T>(len)?;
        if bytes == 0 {
            return DeviceBuffer::empty(generation);
        }
        let (handle, address) = match generation.has_dropped_objects() {
            true => allocate_beside_dropped(&generation, bytes)?,
            false => allocate_new(generation, bytes)?,
        };
        Ok(DeviceBuffer::concealed(handle, address, len))
    }

    /// The driver allocates nothing of size zero, so this has no entry in the ledger.
    #[cold]
    pub(super) fn empty(generation: Arc<Generation>) -> Result<Self> {
        generation.domain.check()?;
        Ok(DeviceBuffer::concealed(Handle::borrowed(generation), 0, 0))
    }

    /// How many values it holds.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it holds none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Its device address, which means nothing once the buffer is stale.
    ///
    /// From then on any work counts as using the buffer. So call this too if a kernel keeps the
    /// pointer that it was passed, for later kernels.
    pub fn address(&self) -> u64 {
        DeviceSlice::from(self).address()
    }

    /// The values in `range`.
    ///
    /// # Errors
    /// If the range is reversed, or reaches past the end.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<DeviceSlice<'_, T>> {
        DeviceSlice::from(self).slice(range)
    }

    /// The values before `middle`, and those from it on.
    ///
    /// # Errors
    /// If `middle` is past the end.
    pub fn split_at(&self, middle: usize) -> Result<(DeviceSlice<'_, T>, DeviceSlice<'_, T>)> {
        DeviceSlice::from(self).split_at(middle)
    }

    /// As [`DeviceSlice::chunks`].
    ///
    /// # Errors
    /// If `len` is zero.
    pub fn chunks(&self, len: usize) -> Result<impl ExactSizeIterator<Item = DeviceSlice<'_, T>>> {
        DeviceSlice::from(self).chunks(len)
    }

    /// The same bytes, as values of `U`.
    ///
    /// # Errors
    /// As [`DeviceSlice::cast`].
    pub fn cast<U: Pod>(&self) -> Result<DeviceSlice<'_, U>> {
        DeviceSlice::from(self).cast()
    }
}

impl<'a, T> From<&'a DeviceBuffer<T>> for DeviceSlice<'a, T> {
    fn from(buffer: &'a DeviceBuffer<T>) -> Self {
        let DeviceBuffer { ref handle, address, len, is_writable, .. } = *buffer;
        DeviceSlice { handle, address, len, is_writable, is_whole: true, values: PhantomData }
    }
}

impl Stream {
    /// Allocates `len` values, and queues setting their bytes to zero. Another stream must first
    /// [wait](Stream::wait_event) for this one, or it may see other values.
    ///
    /// # Errors
    /// As [`Context::alloc`], or if the stream records a graph.
    #[doc(alias = "alloc_zeros")]
    #[track_caller]
    pub fn alloc_zeroed<T: Pod>(&self, len: usize) -> Result<DeviceBuffer<T>> {
        self.check_not_capturing("an allocation")?;
        let buffer = DeviceBuffer::allocate(self.generation.clone(), len)?;
        self.fill(buffer.cast::<u8>()?, 0)?;
        Ok(buffer)
    }

    /// Allocates a buffer, and queues a copy of `from` into it.
    ///
    /// # Errors
    /// As [`Stream::alloc_zeroed`] and [`Stream::copy`].
    #[doc(alias = "try_clone", alias = "clone_dtod")]
    #[track_caller]
    pub fn duplicate<'a, T: Pod>(
        &self,
        from: impl Into<DeviceSlice<'a, T>>,
    ) -> Result<DeviceBuffer<T>> {
        let from = from.into();
        self.check_not_capturing("an allocation")?;
        from.handle.belongs_to(&self.generation, "buffer")?;
        let buffer = DeviceBuffer::allocate(self.generation.clone(), from.len)?;
        self.copy(&buffer, from)?;
        Ok(buffer)
    }
}
