//! Copies and fills, in the order of a stream.

use crate::context::{Name, is_ready};
use crate::{DeviceBuffer, DeviceSlice, Error, HostBuffer, Result, Stream};
use bytemuck::Pod;
use relight_sys::types::CUstream;
use relight_sys::{Api, CallError};

impl Stream {
    /// Allocates a buffer and writes `values` into it.
    ///
    /// # Errors
    /// As [`Context::alloc`](crate::Context::alloc) and [`Stream::write`].
    #[track_caller]
    pub fn upload<T: Pod>(&self, values: &[T]) -> Result<DeviceBuffer<T>> {
        let buffer = DeviceBuffer::allocate(self.generation(), values.len())?;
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
        // SAFETY: both sides have this many bytes.
        self.lend(to.bytes(), |api, stream| unsafe {
            api.cuMemcpyHtoDAsync_v2(to.address, values.as_ptr().cast(), to.bytes(), stream)
        })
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
        // SAFETY: both sides have this many bytes, and any bytes are a valid `T`.
        self.lend(from.bytes(), |api, stream| unsafe {
            api.cuMemcpyDtoHAsync_v2(values.as_mut_ptr().cast(), from.address, from.bytes(), stream)
        })
    }

    /// Waits for the stream, and copies from the device into a new vector.
    ///
    /// # Errors
    /// As [`Stream::read`], or if the host has no room.
    #[track_caller]
    pub fn to_vec<'a, T: Pod>(&self, from: impl Into<DeviceSlice<'a, T>>) -> Result<Vec<T>> {
        let from = from.into();
        let mut values = bytemuck::try_zeroed_vec(from.len).map_err(|()| {
            Error::system("allocate a vector")(std::io::ErrorKind::OutOfMemory.into())
        })?;
        self.read(&mut values, from)?;
        Ok(values)
    }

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
        let to = self.target(to.into(), from.len())?;
        // SAFETY: both sides have this many bytes.
        self.use_pinned(from, |api, host, stream| unsafe {
            api.cuMemcpyHtoDAsync_v2(to.address, host.cast(), to.bytes(), stream)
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
        let from = self.source(from.into(), to.len())?;
        // SAFETY: both sides have this many bytes, and no slice of the host's side is lent.
        self.use_pinned(to, |api, host, stream| unsafe {
            api.cuMemcpyDtoHAsync_v2(host.cast(), from.address, from.bytes(), stream)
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
        if to.address.abs_diff(from.address) < to.bytes() as u64 {
            return Error::invalid(
                "the source and the target overlap; copy through a third buffer",
            );
        }
        if to.is_empty() {
            return self.generation().check();
        }
        // SAFETY: both sides have this many bytes.
        self.queue.submit(Name::NONE, |api, stream| unsafe {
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
            return self.generation().check();
        }
        // SAFETY: each call stays within the slice.
        self.queue.submit(Name::NONE, |api, stream| unsafe {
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

    fn source<'a, T>(&self, slice: DeviceSlice<'a, T>, len: usize) -> Result<DeviceSlice<'a, T>> {
        slice.handle.belongs_to(self.generation(), "buffer")?;
        if slice.len != len {
            let found = slice.len;
            return Error::invalid(format!(
                "one side of the copy has {found} values and the other {len}; slice the longer one"
            ));
        }
        Ok(slice)
    }

    fn target<'a, T>(&self, slice: DeviceSlice<'a, T>, len: usize) -> Result<DeviceSlice<'a, T>> {
        let slice = self.source(slice, len)?;
        if !slice.is_writable {
            return Error::invalid("the buffer is attached read-only; attach it for writing");
        }
        Ok(slice)
    }

    /// Runs a copy that uses the caller's memory, which the device has let go of on return.
    #[track_caller]
    fn lend(
        &self,
        bytes: usize,
        copy: impl FnOnce(&Api, CUstream) -> Result<(), CallError>,
    ) -> Result<()> {
        self.check_not_capturing("a copy that waits")?;
        // Waiting here, not in the driver, is what keeps a deadline.
        if !self.queue.is_idle() || bytes == 0 {
            self.queue.wait()?;
        }
        if bytes == 0 {
            return Ok(());
        }
        let stream = self.queue.raw.0;
        // SAFETY: the stream is alive inside the gate.
        self.generation().call_blocking(|api| unsafe {
            let copied = copy(api, stream);
            api.cuStreamSynchronize(stream).and(copied).inspect_err(|_| {
                while is_ready(api.cuStreamQuery(stream)) == Ok(false) {
                    std::thread::yield_now();
                }
            })
        })
    }

    #[track_caller]
    fn use_pinned<T>(
        &self,
        buffer: &HostBuffer<T>,
        copy: impl FnOnce(&Api, *mut u8, CUstream) -> Result<(), CallError>,
    ) -> Result<()> {
        self.check_not_capturing("the use of a host buffer")?;
        buffer.pinned.handle.belongs_to(self.generation(), "host buffer")?;
        self.generation().check()?;
        let host = buffer.pinned.pages.as_mut_ptr();
        let queued = self.queue.submit(Name::NONE, |api, stream| copy(api, host, stream));
        buffer.uses.note(&self.queue);
        queued
    }
}
