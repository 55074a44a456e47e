//! Parts of device buffers, and views of them as other types.

use super::debug_as;
use crate::context::Handle;
use crate::{Error, Result};
use bytemuck::Pod;
use std::any::type_name;
use std::marker::PhantomData;
use std::ops::{Bound, Range, RangeBounds};

/// A part of a [`DeviceBuffer`](crate::DeviceBuffer). Work that uses it counts as using the whole
/// buffer.
#[derive(Clone, Copy)]
pub struct DeviceSlice<'a, T> {
    pub(super) handle: &'a Handle,
    pub(super) address: u64,
    pub(super) len: usize,
    pub(super) is_writable: bool,
    /// Whether it is all of its buffer.
    pub(super) is_whole: bool,
    pub(super) values: PhantomData<T>,
}

debug_as!(DeviceSlice<'a, T>, address, len);

/// The indices that `range` names among `len` values.
pub(super) fn indices(range: impl RangeBounds<usize>, len: usize) -> Result<Range<usize>> {
    let start = match range.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(&before) => before.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&last) => last.saturating_add(1),
        Bound::Excluded(&end) => end,
        Bound::Unbounded => len,
    };
    if start > end || end > len {
        return Error::invalid(format!("{start}..{end} is no part of 0..{len}; keep within it"));
    }
    Ok(start..end)
}

impl<'a, T> DeviceSlice<'a, T> {
    /// How many values it holds.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it holds none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Its device address. See [`DeviceBuffer::address`](crate::DeviceBuffer::address) for what
    /// taking it means.
    pub fn address(&self) -> u64 {
        self.handle.uses.expose();
        self.address
    }

    /// The values in `range`, which counts from the start of this slice.
    ///
    /// # Errors
    /// If the range is reversed, or reaches past the end.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<DeviceSlice<'a, T>> {
        let range = indices(range, self.len)?;
        Ok(self.view(range.start, range.len()))
    }

    /// The values before `middle`, and those from it on.
    ///
    /// # Errors
    /// If `middle` is past the end.
    pub fn split_at(&self, middle: usize) -> Result<(DeviceSlice<'a, T>, DeviceSlice<'a, T>)> {
        Ok((self.slice(..middle)?, self.slice(middle..)?))
    }

    /// Its values in slices of `len`, of which the last may be shorter.
    ///
    /// # Errors
    /// If `len` is zero.
    pub fn chunks(
        &self,
        len: usize,
    ) -> Result<impl ExactSizeIterator<Item = DeviceSlice<'a, T>> + use<'a, T>> {
        if len == 0 {
            return Error::invalid("a chunk cannot be empty; ask for at least one value in each");
        }
        let whole = self.view::<T>(0, self.len);
        Ok((0..whole.len).step_by(len).map(move |at| whole.view(at, len.min(whole.len - at))))
    }

    /// The same bytes, as values of `U`.
    ///
    /// # Errors
    /// If they are no whole number of such values, or are not aligned for them.
    #[doc(alias = "transmute")]
    pub fn cast<U: Pod>(&self) -> Result<DeviceSlice<'a, U>> {
        let (bytes, size, name) = (self.bytes(), size_of::<U>(), type_name::<U>());
        if size == 0 || !bytes.is_multiple_of(size) {
            return Error::invalid(format!(
                "{bytes} bytes are no whole number of {name}, which has {size}; slice them first"
            ));
        }
        if !self.address.is_multiple_of(align_of::<U>() as u64) {
            return Error::invalid(format!(
                "the slice is not aligned for {name}; begin it at a multiple of {} bytes",
                align_of::<U>()
            ));
        }
        Ok(self.view(0, bytes / size))
    }

    /// `len` values of `U`, from the `T` at index `start`. They must lie within this slice.
    fn view<U>(&self, start: usize, len: usize) -> DeviceSlice<'a, U> {
        let DeviceSlice { handle, is_writable, .. } = *self;
        let address = self.address + (start * size_of::<T>()) as u64;
        let is_whole = self.is_whole && len * size_of::<U>() == self.bytes();
        DeviceSlice { handle, address, len, is_writable, is_whole, values: PhantomData }
    }

    pub(super) fn bytes(&self) -> usize {
        self.len * size_of::<T>()
    }
}
