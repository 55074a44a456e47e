//! The types of the table's parameters. Each has the name that `cuda.h` gives it, and handles and
//! addresses are plain words.
#![allow(non_camel_case_types)]

use super::function::Outcome;
use relight::Code;
pub use relight_sys::drop_in_types::*;
pub use relight_sys::types::{
    CUDA_MEMCPY2D, CUlaunchConfig, CUmemAccessDesc, CUmemAllocationProp, CUmemLocation,
    CUmemPoolProps,
};
use std::ffi::CStr;
pub use std::ffi::c_char;
use std::marker::PhantomData;
use std::ops::Range;

pub type CUarray = usize;
pub type CUcontext = usize;
pub type CUdevice = i32;
pub type CUdeviceptr = usize;
pub type CUevent = usize;
pub type CUfunction = usize;
pub type CUgraph = usize;
pub type CUgraphExec = usize;
pub type CUgraphNode = usize;
pub type CUkernel = usize;
pub type CUlaunchAttributeValue = [u64; 8];
pub type CUlibrary = usize;
pub type CUmemGenericAllocationHandle = usize;
pub type CUmemoryPool = usize;
pub type CUmodule = usize;
pub type CUstream = usize;
pub type CUDA_MEMCPY3D_PEER = CUDA_MEMCPY3D;

/// The `bytes` addresses from `start`.
#[inline]
pub fn span(start: usize, bytes: usize) -> Range<usize> {
    start..start.saturating_add(bytes)
}

/// From the first byte of `count` rows to their last.
pub fn rows(start: usize, pitch: usize, width: usize, count: usize) -> Range<usize> {
    let bytes = count.checked_sub(1).map(|more| pitch.saturating_mul(more).saturating_add(width));
    span(start, bytes.unwrap_or(0))
}

/// What a copy of this `extent` touches on one of its sides. That is nothing in an array.
pub fn reach(side: &Side3D, [width, height, depth]: [usize; 3]) -> Range<usize> {
    let base = match side.memoryType {
        CU_MEMORYTYPE_ARRAY => return 0..0,
        relight_sys::types::CU_MEMORYTYPE_HOST => side.host,
        _ => side.device,
    };
    let row = |y: usize, z: usize| side.height.saturating_mul(z).saturating_add(y);
    let [x, y, z, _] = side.position;
    let start = base.saturating_add(x).saturating_add(side.pitch.saturating_mul(row(y, z)));
    rows(start, side.pitch, width, row(height, depth.saturating_sub(1)))
}

/// A pointer whose type does not matter here, or depends on another argument.
#[repr(transparent)]
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Pointer(pub usize);

/// An argument that is null, or points to one `T` or more for as long as the call lasts.
///
/// The program vouches for that, as it does to the driver. Whoever else makes one must make it from
/// a reference that outlives its use.
#[repr(transparent)]
pub struct In<T>(usize, PhantomData<fn() -> T>);

/// The same, for an argument through which a result is stored.
pub type Out<T> = In<T>;

impl<T> Clone for In<T> {
    fn clone(&self) -> In<T> {
        *self
    }
}

impl<T> Copy for In<T> {}

impl Pointer {
    /// # Safety
    /// It must be null or point to a `T`.
    pub unsafe fn to<T>(self) -> In<T> {
        In(self.0, PhantomData)
    }
}

impl<T> In<T> {
    pub const NULL: In<T> = In(0, PhantomData);

    pub fn is_null(self) -> bool {
        self.0 == 0
    }

    #[inline]
    pub fn read(self) -> Outcome<T> {
        // SAFETY: see the type.
        let value = (self.0 != 0).then(|| unsafe { (self.0 as *const T).read_unaligned() });
        value.ok_or(Code::INVALID_VALUE.into())
    }

    #[inline]
    pub fn write(self, value: T) -> Outcome {
        // SAFETY: see the type.
        let done = (self.0 != 0).then(|| unsafe { (self.0 as *mut T).write_unaligned(value) });
        done.ok_or(Code::INVALID_VALUE.into())
    }

    /// Stores a result for which the program may pass null.
    pub fn write_if_wanted(self, value: T) -> Outcome {
        self.write(value).or(Ok(()))
    }

    /// # Safety
    /// It must be null, or have room for all of `values`.
    pub unsafe fn write_list(self, values: &[T]) -> Outcome
    where
        T: Copy,
    {
        // SAFETY: passed on to the caller.
        let copy = || unsafe { (self.0 as *mut T).copy_from(values.as_ptr(), values.len()) };
        (self.0 != 0).then(copy).ok_or(Code::INVALID_VALUE.into())
    }

    /// The values, or none if it is null.
    ///
    /// # Safety
    /// It must point to that many, which outlive the result.
    #[inline]
    pub unsafe fn list<'a>(self, count: usize) -> &'a [T] {
        match self.0 {
            0 => &[],
            // SAFETY: passed on to the caller.
            start => unsafe { std::slice::from_raw_parts(start as *const T, count) },
        }
    }
}

impl In<Pointer> {
    pub fn cast(self) -> In<usize> {
        In(self.0, PhantomData)
    }
}

impl In<usize> {
    pub fn cast(self) -> In<Pointer> {
        In(self.0, PhantomData)
    }
}

impl In<c_char> {
    /// # Safety
    /// It must be null or a C string, which outlives the result.
    pub unsafe fn text<'a>(self) -> &'a CStr {
        // SAFETY: passed on to the caller.
        if self.is_null() { c"" } else { unsafe { CStr::from_ptr(self.0 as _) } }
    }
}

/// What can be passed for a parameter of type `P`.
pub trait Argument<P> {
    fn pass(self) -> P;
}

impl<P> Argument<P> for P {
    #[inline]
    fn pass(self) -> P {
        self
    }
}

macro_rules! references {
    ($([$($generic:ident)?] $reference:ty => $target:ty;)*) => {$(
        impl$(<$generic>)? Argument<In<$target>> for $reference {
            fn pass(self) -> In<$target> {
                In(std::ptr::NonNull::from(self).cast::<()>().as_ptr() as usize, PhantomData)
            }
        }

        impl$(<$generic>)? Argument<Pointer> for $reference {
            fn pass(self) -> Pointer {
                Pointer(Argument::<In<$target>>::pass(self).0)
            }
        }
    )*};
}

references! {
    [T] &T => T;
    [T] &mut T => T;
    [T] &[T] => T;
    [T] &mut [T] => T;
    [] &CStr => c_char;
}

/// A parameter of a `leading` row, as it arrives in an integer register.
pub trait FromWord {
    fn from_word(word: usize) -> Self;
}

impl FromWord for usize {
    fn from_word(word: usize) -> usize {
        word
    }
}

impl FromWord for u32 {
    fn from_word(word: usize) -> u32 {
        word as u32
    }
}

impl FromWord for Pointer {
    fn from_word(word: usize) -> Pointer {
        Pointer(word)
    }
}

impl<T> FromWord for In<T> {
    fn from_word(word: usize) -> In<T> {
        In(word, PhantomData)
    }
}
