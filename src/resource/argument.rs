//! A launch's arguments, stored inline so that all but the largest launches allocate nothing.

use crate::context::Handle;
use crate::timeline::{StreamKind, Use};
use crate::{DeviceBuffer, DeviceSlice, Error, HostBuffer, Result, StopFlag, Stream};
use bytemuck::Pod;
use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::sync::Arc;

/// What fits without an allocation.
const INLINE_ARGUMENTS: usize = 128;
const INLINE_BYTES: usize = 4096;

/// The driver's limit for a kernel's parameters.
const MOST_BYTES: usize = 32_764;

/// What [`Launch::arg`](crate::Launch::arg) takes: a number, a `bool`, a device buffer or slice, a
/// host buffer, or a stop flag. Memory is passed as its device address.
pub trait Argument<'a>: Sealed<'a> {}

impl<'a, T: Sealed<'a>> Argument<'a> for T {}

pub trait Sealed<'a> {
    fn push_to(self, arguments: &mut Arguments<'a>) -> Result<()>;
}

/// Up to 15 sizes of up to 14 bytes, four bits to each, so that one comparison checks them all.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Shape(u64);

impl Shape {
    const EMPTY: Shape = Shape(0);
    /// For any other list, which must be compared size by size.
    pub const IRREGULAR: Shape = Shape(u64::MAX);

    pub fn of(sizes: &[usize]) -> Shape {
        sizes.iter().copied().fold(Shape::EMPTY, Shape::and)
    }

    #[inline]
    fn and(self, size: usize) -> Shape {
        let fits = (1..15).contains(&size) && self.0 >> 56 == 0;
        if fits { Shape(self.0 << 4 | size as u64) } else { Shape::IRREGULAR }
    }
}

pub struct Arguments<'a> {
    pub(super) shape: Shape,
    pub(super) stream: &'a Stream,
    count: usize,
    words_used: usize,
    buffer_count: usize,
    /// Once there is one, it has every argument, and the arrays below are out of use.
    spill: Option<Box<Spill<'a>>>,
    sizes: [MaybeUninit<u16>; INLINE_ARGUMENTS],
    buffers: [MaybeUninit<Use<'a>>; INLINE_ARGUMENTS],
    /// Each argument starts a new word.
    words: [MaybeUninit<u64>; INLINE_BYTES / 8 + INLINE_ARGUMENTS],
}

/// The same lists on the heap.
struct Spill<'a> {
    /// The sum of the sizes.
    bytes: usize,
    sizes: Vec<u16>,
    buffers: Vec<Use<'a>>,
    words: Vec<MaybeUninit<u64>>,
}

/// Copies the bytes of `value`, padding and all, to the start of `room`.
#[inline(always)]
fn store<T: ?Sized>(value: &T, room: &mut [MaybeUninit<u64>]) {
    let bytes = size_of_val(value);
    let room = room[..bytes.div_ceil(8)].as_mut_ptr().cast::<u8>();
    // SAFETY: the room holds at least this many bytes, and they need not be initialised.
    unsafe { room.copy_from_nonoverlapping(std::ptr::from_ref(value).cast(), bytes) };
}

/// Where in `words` each argument of these `sizes` begins.
#[inline(always)]
fn starts(words: &[MaybeUninit<u64>], sizes: &[u16]) -> impl Iterator<Item = *const c_void> {
    sizes.iter().scan(0, |at, &size| {
        let start = words[*at..].as_ptr().cast();
        *at += usize::from(size).div_ceil(8);
        Some(start)
    })
}

impl<'a> Arguments<'a> {
    #[inline(always)]
    pub(super) fn new(stream: &'a Stream) -> Self {
        Arguments {
            shape: Shape::EMPTY,
            stream,
            count: 0,
            words_used: 0,
            buffer_count: 0,
            spill: None,
            sizes: [MaybeUninit::uninit(); _],
            buffers: [MaybeUninit::uninit(); _],
            words: [MaybeUninit::uninit(); _],
        }
    }

    /// Adds the bytes of `value` as one argument.
    #[inline]
    pub(super) fn push<T: ?Sized>(&mut self, value: &T) -> Result<()> {
        let bytes = size_of_val(value);
        let end = self.words_used + bytes.div_ceil(8);
        if self.count == INLINE_ARGUMENTS || end > self.words.len() {
            return self.spill(bytes).map(|room| store(value, room));
        }
        store(value, &mut self.words[self.words_used..end]);
        self.sizes[self.count].write(bytes as u16);
        (self.count, self.words_used) = (self.count + 1, end);
        self.shape = self.shape.and(bytes);
        Ok(())
    }

    /// Makes room on the heap for one more argument, after moving the others there.
    #[cold]
    fn spill(&mut self, bytes: usize) -> Result<&mut [MaybeUninit<u64>]> {
        let spill = match self.spill.take() {
            Some(spill) => spill,
            None => Box::new(Spill {
                bytes: self.sizes().iter().copied().map(usize::from).sum(),
                sizes: self.sizes().into(),
                buffers: self.uses().into(),
                words: self.words[..self.words_used].into(),
            }),
        };
        // The inline arrays count as full, so that every later argument comes here too.
        (self.count, self.shape) = (INLINE_ARGUMENTS, Shape::IRREGULAR);
        let spill = self.spill.insert(spill);
        if bytes > MOST_BYTES - spill.bytes || spill.sizes.len() == MOST_BYTES {
            return Error::invalid(format!(
                "a launch takes at most {MOST_BYTES} bytes of arguments; pass the rest in a buffer"
            ));
        }
        let start = spill.words.len();
        spill.bytes += bytes;
        spill.sizes.push(bytes as u16);
        spill.words.resize(start + bytes.div_ceil(8), MaybeUninit::uninit());
        Ok(&mut spill.words[start..])
    }

    #[inline]
    fn push_buffer(&mut self, handle: &'a Handle, address: u64, writes: bool) -> Result<()> {
        handle.belongs_to(&self.stream.generation, "buffer")?;
        self.push(&address)?;
        let used = Use { uses: &handle.uses, writes };
        if let Some(spill) = &mut self.spill {
            spill.buffers.push(used);
        } else {
            self.buffers[self.buffer_count].write(used);
            self.buffer_count += 1;
        }
        Ok(())
    }

    #[inline(always)]
    pub(super) fn sizes(&self) -> &[u16] {
        match &self.spill {
            Some(spill) => &spill.sizes,
            // SAFETY: without a spill, `push` wrote this many.
            None => unsafe { std::slice::from_raw_parts(self.sizes.as_ptr().cast(), self.count) },
        }
    }

    /// Lends the list of pointers that the driver takes.
    #[inline(always)]
    pub(super) fn with_pointers<T>(&self, launch: impl FnOnce(*mut *mut c_void) -> T) -> T {
        let mut inline = [MaybeUninit::<*const c_void>::uninit(); INLINE_ARGUMENTS];
        let mut spilled: Vec<_>;
        let list = if let Some(spill) = &self.spill {
            crate::hint::rarely();
            spilled = starts(&spill.words, &spill.sizes).collect();
            spilled.as_mut_ptr().cast()
        } else {
            for (pointer, start) in inline.iter_mut().zip(starts(&self.words, self.sizes())) {
                pointer.write(start);
            }
            inline.as_mut_ptr().cast()
        };
        launch(if self.count == 0 { std::ptr::null_mut() } else { list })
    }

    /// How the kernel may use each buffer among the arguments.
    #[inline(always)]
    pub(super) fn uses(&self) -> &[Use<'a>] {
        match &self.spill {
            Some(spill) => &spill.buffers,
            // SAFETY: this many were written.
            None => unsafe {
                std::slice::from_raw_parts(self.buffers.as_ptr().cast(), self.buffer_count)
            },
        }
    }
}

macro_rules! numbers {
    ($($number:ty)*) => {$(
        impl<'a> Sealed<'a> for $number {
            #[inline]
            fn push_to(self, arguments: &mut Arguments<'a>) -> Result<()> {
                arguments.push(&self)
            }
        }
    )*};
}

numbers!(bool u8 u16 u32 u64 u128 usize i8 i16 i32 i64 i128 isize f32 f64);

impl<'a, T> Sealed<'a> for &'a DeviceBuffer<T> {
    #[inline]
    fn push_to(self, arguments: &mut Arguments<'a>) -> Result<()> {
        arguments.push_buffer(&self.handle, self.address, self.is_writable)
    }
}

impl<'a, T> Sealed<'a> for DeviceSlice<'a, T> {
    #[inline]
    fn push_to(self, arguments: &mut Arguments<'a>) -> Result<()> {
        arguments.push_buffer(self.handle, self.address, self.is_writable)
    }
}

impl<'a, T: Pod> Sealed<'a> for &'a mut HostBuffer<T> {
    fn push_to(self, arguments: &mut Arguments<'a>) -> Result<()> {
        if arguments.stream.queue.kind == StreamKind::Capturing {
            return Error::invalid(
                "a graph cannot record the use of a host buffer; use DurableHost",
            );
        }
        arguments.push_buffer(&self.pinned.handle, self.pinned.address, true)
    }
}

impl<'a> Sealed<'a> for &'a StopFlag {
    fn push_to(self, arguments: &mut Arguments<'a>) -> Result<()> {
        let Stream { generation, queue } = arguments.stream;
        generation.require(&self.generation, "stop flag")?;
        arguments.push(&self.address)?;
        if !Arc::ptr_eq(&self.queue, queue) && queue.kind != StreamKind::Capturing {
            return Error::invalid(
                "the stop flag is another stream's; ask this stream for its own",
            );
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::Shape;
    use proptest::prelude::*;

    proptest! {
        #[test]
        fn only_equal_lists_share_a_regular_shape(
            sizes in prop::collection::vec(prop::sample::select(&[0, 1, 4, 4, 8, 8, 8, 14, 15, 24][..]), 0..6),
            repeats in 1..6usize,
            extra in 0..20usize,
        ) {
            let list = sizes.repeat(repeats);
            let shape = Shape::of(&list);
            for other in [[&[extra], &list[..]].concat(), [&list[..], &[extra]].concat()] {
                prop_assert!(shape == Shape::IRREGULAR || shape != Shape::of(&other));
            }
        }
    }
}
