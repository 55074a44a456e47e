//! Copies and fills that are queued on a stream, and the checks that every copy makes.

use super::slice::indices;
use crate::timeline::{Name, Use, Uses};
use crate::{DeviceSlice, Error, HostBuffer, Result, Stream};
use bytemuck::Pod;
use relight_sys::types::CUstream;
use relight_sys::{Api, CallError};
use std::ops::RangeBounds;

impl Stream {
    /// Queues a copy from pinned memory to the device.
    ///
    /// # Errors
    /// As [`Stream::write`].
    #[doc(alias = "cuMemcpyHtoDAsync")]
    #[track_caller]
    pub fn copy_to_device<'a, T: Pod>(
        &self,
        to: impl Into<DeviceSlice<'a, T>>,
        from: &HostBuffer<T>,
    ) -> Result<()> {
        self.copy_range_to_device(to, from, ..)
    }

    /// Queues a copy of the values in `range` of pinned memory to the device.
    ///
    /// # Errors
    /// As [`Stream::write`], or if the range is no part of `from`.
    #[doc(alias = "cuMemcpyHtoDAsync")]
    #[track_caller]
    pub fn copy_range_to_device<'a, T: Pod>(
        &self,
        to: impl Into<DeviceSlice<'a, T>>,
        from: &HostBuffer<T>,
        range: impl RangeBounds<usize>,
    ) -> Result<()> {
        let range = indices(range, from.len())?;
        let to = self.target(to.into(), range.len())?;
        let (host, on_host) = (self.pinned_pages(from)?, from.pinned.handle.uses.read());
        // SAFETY: the range is within the pages, and both sides have this many bytes.
        self.queue_copy(to.handle.uses.write(), on_host, to.len, |api, stream| unsafe {
            api.cuMemcpyHtoDAsync_v2(to.address, host.add(range.start).cast(), to.bytes(), stream)
        })
    }

    /// Queues a copy from the device to pinned memory.
    ///
    /// # Errors
    /// As [`Stream::read`].
    #[doc(alias = "cuMemcpyDtoHAsync")]
    #[track_caller]
    pub fn copy_to_host<'a, T: Pod>(
        &self,
        to: &mut HostBuffer<T>,
        from: impl Into<DeviceSlice<'a, T>>,
    ) -> Result<()> {
        self.copy_range_to_host(to, .., from)
    }

    /// Queues a copy from the device to the values in `range` of pinned memory.
    ///
    /// # Errors
    /// As [`Stream::read`], or if the range is no part of `to`.
    #[doc(alias = "cuMemcpyDtoHAsync")]
    #[track_caller]
    pub fn copy_range_to_host<'a, T: Pod>(
        &self,
        to: &mut HostBuffer<T>,
        range: impl RangeBounds<usize>,
        from: impl Into<DeviceSlice<'a, T>>,
    ) -> Result<()> {
        let range = indices(range, to.len())?;
        let from = self.source(from.into(), range.len())?;
        let (host, on_host) = (self.pinned_pages(to)?, to.pinned.handle.uses.write());
        self.check_rest(on_host.uses, range.len() == to.len())?;
        // SAFETY: the range is within the pages, both sides have this many bytes, and no slice of
        // the host's side is lent.
        self.queue_copy(on_host, from.handle.uses.read(), from.len, |api, stream| unsafe {
            let to = host.add(range.start);
            api.cuMemcpyDtoHAsync_v2(to.cast(), from.address, from.bytes(), stream)
        })
    }

    /// Queues a copy within the device.
    ///
    /// # Errors
    /// As [`Stream::write`], or if the two overlap.
    #[doc(alias = "cuMemcpyDtoDAsync")]
    #[track_caller]
    pub fn copy<'a, 'b, T: Pod>(
        &self,
        to: impl Into<DeviceSlice<'a, T>>,
        from: impl Into<DeviceSlice<'b, T>>,
    ) -> Result<()> {
        let from = from.into();
        let (to, from) = (self.target(to.into(), from.len)?, self.source(from, from.len)?);
        check_apart(to.address, from.address, to.bytes())?;
        let (written, read) = (to.handle.uses.write(), from.handle.uses.read());
        // SAFETY: both sides have this many bytes.
        self.queue_copy(written, read, to.len, |api, stream| unsafe {
            api.cuMemcpyDtoDAsync_v2(to.address, from.address, to.bytes(), stream)
        })
    }

    /// Queues setting every element to `value`.
    ///
    /// # Errors
    /// If the target is read-only or another context's, or [as usual](Error).
    #[doc(alias = "cuMemsetD8Async", alias = "cuMemsetD32Async")]
    #[track_caller]
    pub fn fill<'a, T: Pod>(&self, to: impl Into<DeviceSlice<'a, T>>, value: T) -> Result<()> {
        let to = to.into();
        let to = self.target(to, to.len)?;
        let pattern = bytemuck::bytes_of(&value);
        if to.is_empty() {
            return self.generation.domain.check();
        }
        let uses = [to.handle.uses.write()];
        // SAFETY: each call stays within the slice.
        self.timeline().submit(&self.queue, Name::NONE, &uses, |api, stream| unsafe {
            match *pattern {
                [first, ref rest @ ..] if rest.iter().all(|&byte| byte == first) => {
                    api.cuMemsetD8Async(to.address, first, to.bytes(), stream)
                }
                [a, b, c, d] if to.address.is_multiple_of(4) => api.cuMemsetD32Async(
                    to.address,
                    u32::from_ne_bytes([a, b, c, d]),
                    to.len,
                    stream,
                ),
                // One column of bytes at a time.
                _ => (to.address..).zip(pattern).try_for_each(|(column, &byte)| {
                    api.cuMemsetD2D8Async(column, pattern.len(), byte, 1, to.len, stream)
                }),
            }
        })
    }

    pub(super) fn source<'a, T>(
        &self,
        slice: DeviceSlice<'a, T>,
        len: usize,
    ) -> Result<DeviceSlice<'a, T>> {
        slice.handle.belongs_to(&self.generation, "buffer")?;
        if slice.len != len {
            let found = slice.len;
            return Error::invalid(format!(
                "one side of the copy has {found} values and the other {len}; slice the longer one"
            ));
        }
        Ok(slice)
    }

    pub(super) fn target<'a, T>(
        &self,
        slice: DeviceSlice<'a, T>,
        len: usize,
    ) -> Result<DeviceSlice<'a, T>> {
        let slice = self.source(slice, len)?;
        if !slice.is_writable {
            return Error::invalid("the buffer is attached read-only; attach it for writing");
        }
        self.check_rest(&slice.handle.uses, slice.is_whole)?;
        Ok(slice)
    }

    /// Comes before a write. The values that it leaves as they are may be those of stopped work,
    /// which the buffer forgets once it has a later write.
    pub(super) fn check_rest(&self, uses: &Uses, writes_all: bool) -> Result<()> {
        if writes_all { Ok(()) } else { self.timeline().report_stopped_write(uses) }
    }

    pub(super) fn pinned_pages<T>(&self, buffer: &HostBuffer<T>) -> Result<*mut T> {
        self.check_not_capturing("the use of a host buffer")?;
        buffer.pinned.handle.belongs_to(&self.generation, "host buffer")?;
        Ok(buffer.pinned.pages.as_mut_ptr().cast())
    }

    /// Queues a copy of `len` values. The driver is not asked to copy none.
    #[track_caller]
    pub(super) fn queue_copy(
        &self,
        to: Use<'_>,
        from: Use<'_>,
        len: usize,
        copy: impl FnMut(&Api, CUstream) -> Result<(), CallError>,
    ) -> Result<()> {
        if len == 0 {
            return self.generation.domain.check();
        }
        self.timeline().report_stopped_write(from.uses)?;
        self.timeline().submit(&self.queue, Name::NONE, &[to, from], copy)
    }
}

/// Refuses two runs of `bytes` that share any.
pub(super) fn check_apart(one: u64, other: u64, bytes: usize) -> Result<()> {
    if one.abs_diff(other) < bytes as u64 {
        return Error::invalid("the source and the target overlap; copy through a third buffer");
    }
    Ok(())
}
