//! Pinned host memory that hands out slices.

use super::debug_as;
use super::sizes::{bytes_or_zero_for, host_bytes_for};
use crate::context::Pinned;
use crate::{Context, Error, Result};
use bytemuck::Pod;
use std::marker::PhantomData;

/// Pinned host memory, for copies that do not block and for kernels to reach directly.
///
/// The pages are relight's own, so a slice stays valid whatever becomes of the context. No slice
/// is given while the device may be using them, nor after a fault: for results that must outlive
/// one, use `DurableHost`.
///
/// While a slice is held, nothing that writes the buffer can be queued:
/// ```compile_fail,E0502
/// # fn f(stream: relight::Stream, mut host: relight::HostBuffer<u8>, device: relight::DeviceBuffer<u8>) -> relight::Result<u8> {
/// let values = host.as_slice()?;
/// stream.copy_to_host(&mut host, &device)?;
/// Ok(values[0])
/// # }
/// ```
/// A kernel may write it, so it cannot take a shared reference:
/// ```compile_fail,E0277
/// # fn f(stream: relight::Stream, kernel: relight::Function, host: relight::HostBuffer<u8>) {
/// stream.launch(&kernel).arg(&host);
/// # }
/// ```
/// A slice cannot outlive the buffer:
/// ```compile_fail,E0505
/// # fn f(host: relight::HostBuffer<u8>) -> relight::Result<u8> {
/// let values = host.as_slice()?;
/// drop(host);
/// Ok(values[0])
/// # }
/// ```
pub struct HostBuffer<T> {
    pub(super) pinned: Pinned,
    len: usize,
    values: PhantomData<T>,
}

debug_as!(HostBuffer<T>, len);

impl Context {
    /// Allocates `len` zeroed values of pinned host memory.
    ///
    /// # Errors
    /// If `T` has no bytes, the size is too large, or [as usual](Error).
    #[doc(alias = "cuMemHostAlloc", alias = "cuMemHostRegister")]
    #[track_caller]
    pub fn alloc_host<T: Pod>(&self, len: usize) -> Result<HostBuffer<T>> {
        if align_of::<T>() > 4096 {
            return Error::invalid("host buffers are aligned to 4,096 bytes; use a plainer type");
        }
        let mut pinned = match bytes_or_zero_for::<T>(len)? {
            0 => Pinned::empty(self.current()?),
            _ => Pinned::zeroed(&self.current()?, host_bytes_for::<T>(len)?),
        }?;
        pinned.handle.uses.conceal();
        Ok(HostBuffer { pinned, len, values: PhantomData })
    }
}

impl<T: Pod> HostBuffer<T> {
    /// How many values it holds.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it holds none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Waits for the work that uses the buffer, and lends its values.
    ///
    /// # Errors
    /// [The usual errors](Error).
    #[track_caller]
    pub fn as_slice(&self) -> Result<&[T]> {
        // SAFETY: the pages are aligned, initialised and idle, and work that writes them can
        // only be queued through `&mut self`.
        Ok(unsafe { std::slice::from_raw_parts(self.when_idle()?, self.len) })
    }

    /// Waits for the work that uses the buffer, and lends its values for writing.
    ///
    /// # Errors
    /// [The usual errors](Error).
    #[track_caller]
    pub fn as_mut_slice(&mut self) -> Result<&mut [T]> {
        // SAFETY: as in `as_slice`, and the borrow is exclusive.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.when_idle()?, self.len) })
    }

    #[track_caller]
    fn when_idle(&self) -> Result<*mut T> {
        let handle = &self.pinned.handle;
        handle.generation.domain.check()?;
        handle.generation.timeline.wait_for_uses(&handle.uses)?;
        // Work that a kill or a teardown ended has not been seen to finish.
        handle.generation.domain.check()?;
        handle.generation.release_unused()?;
        Ok(self.pinned.pages.as_mut_ptr().cast())
    }
}
