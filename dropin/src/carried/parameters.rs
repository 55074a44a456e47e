//! A kernel's arguments, and where each lies.

use super::memory::store::ADDRESSES;
use super::record;
use super::variables::copies;
use crate::driver::Outcome;
use crate::driver::types::*;
use relight::Code;
use std::ops::Range;

/// Where each parameter of a kernel lies in the buffer of all of them.
pub type Layout = [Range<usize>];

/// It needs CUDA 12.4.
///
/// # Safety
/// `kernel` must be a live function, or a library's kernel.
pub unsafe fn layout_of(kernel: usize) -> Outcome<Vec<Range<usize>>> {
    let (is_kernel, mut layout) = (record::lock().is_kernel(kernel), Vec::new());
    loop {
        let (index, mut offset, mut size) = (layout.len(), 0usize, 0usize);
        // SAFETY: the pointers are to live words, and the caller vouches for the handle.
        let found = unsafe {
            match is_kernel {
                true => cu!(cuKernelGetParamInfo(kernel, index, &mut offset, &mut size)),
                false => cu!(cuFuncGetParamInfo(kernel, index, &mut offset, &mut size)),
            }
        };
        match found {
            Ok(()) => layout.push(offset..offset + size),
            Err(failure) if failure.code == Code::INVALID_VALUE => return Ok(layout),
            Err(failure) => return Err(failure),
        }
    }
}

/// The words of an argument that point to device memory.
#[inline]
pub fn addresses_in(value: &[u8]) -> impl Iterator<Item = Range<usize>> {
    let bytes = value.as_chunks().0.iter().map(|&word| span(usize::from_ne_bytes(word), 1));
    bytes.filter(|byte| ADDRESSES.contains(&byte.start) || copies::may_be_in(byte))
}

/// The arguments of a launch, as the program passes them: a list of pointers, or else an `extra`
/// list that names one buffer.
#[derive(Clone, Copy)]
pub struct Passed {
    pub list: In<Pointer>,
    pub extra: In<Pointer>,
}

impl Passed {
    /// For a launch that takes its arguments from earlier calls.
    pub const UNSEEN: Passed = Passed { list: In::NULL, extra: In::NULL };

    /// Each argument's bytes.
    ///
    /// # Safety
    /// These must be valid arguments for a kernel of this layout, and outlive the result.
    #[inline]
    pub unsafe fn each(self, layout: &Layout) -> impl Iterator<Item = &[u8]> {
        // SAFETY: passed on to the caller.
        unsafe {
            let list = self.list.list(layout.len());
            let buffer = if list.is_empty() { self.buffer() } else { &[] };
            layout.iter().enumerate().map(move |(at, place)| match list.get(at) {
                Some(pointer) => pointer.to().list(place.len()),
                None => buffer.get(place.clone()).unwrap_or_default(),
            })
        }
    }

    /// The pairs of an `extra` list come in any order, and a null ends it.
    unsafe fn buffer<'a>(self) -> &'a [u8] {
        let (mut start, mut size) = (Pointer(0), 0);
        // SAFETY: passed on to the caller. Nothing past the null is read.
        unsafe {
            let word = |at: usize| self.extra.list(at + 1).get(at).copied().unwrap_or_default();
            for at in (0..).step_by(2).take_while(|&at| word(at).0 != 0) {
                match word(at).0 as u32 {
                    CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT => start = word(at + 1),
                    CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT => {
                        size = word(at + 1).to().read().unwrap_or(0)
                    }
                    _ => {}
                }
            }
            start.to().list(size)
        }
    }

    /// # Safety
    /// These must be valid arguments for a kernel of this layout.
    pub unsafe fn copy(self, layout: &Layout) -> Copied {
        let whole = |(given, place): (&[u8], &Range<usize>)| {
            let mut value = given.to_vec();
            value.resize(place.len(), 0);
            value
        };
        // SAFETY: passed on to the caller.
        Copied(unsafe { self.each(layout) }.zip(layout).map(whole).collect())
    }
}

/// A copy of each argument.
#[derive(Clone)]
pub struct Copied(Vec<Vec<u8>>);

impl Copied {
    /// The first byte of each piece of device memory that they point to.
    pub fn addresses(&self) -> impl Iterator<Item = Range<usize>> {
        self.0.iter().flat_map(|value| addresses_in(value))
    }

    /// The list that a launch takes. It points into this value.
    pub fn list(&self) -> Vec<*const u8> {
        self.0.iter().map(|value| value.as_ptr()).collect()
    }
}
