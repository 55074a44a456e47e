//! Calling the driver's functions.

use super::function::{Function, Outcome, SPARE_ENTRIES};
use super::state::{self, CUT, FAULTED};
use super::types::*;
use relight::Code;
use relight_sys::restart::heap::{self, Tag};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

/// The driver's function for each entry point, or zero.
static ADDRESSES: [AtomicUsize; Function::COUNT + SPARE_ENTRIES] =
    [const { AtomicUsize::new(0) }; _];

#[inline]
pub fn address(entry: usize) -> usize {
    ADDRESSES[entry].load(Relaxed)
}

pub fn set_address(entry: usize, address: usize) {
    ADDRESSES[entry].store(address, Relaxed);
}

macro_rules! caller {
    (exact $name:ident ($($parameter:ident: $type:ty),*)) => {
        #[inline]
        #[allow(non_snake_case, clippy::too_many_arguments)]
        pub unsafe fn $name($($parameter: $type),*) -> Code {
            type Real = unsafe extern "C" fn($($type),*) -> Code;
            // SAFETY: the table's types are those of `cuda.h`, and the caller passes what the
            // function requires.
            unsafe {
                std::mem::transmute::<usize, Option<Real>>(address(Function::$name as usize))
                    .map_or(Code::NOT_SUPPORTED, |real| real($($parameter),*))
            }
        }
    };
    (leading $name:ident $parameters:tt) => {};
}

macro_rules! callers {
    (; $([$form:ident $call:ident $real:ident;
        $($needs:ident $($name:ident)+: $parameters:tt => $handler:expr;)*
    ])*) => {
        $($($(caller!($form $name $parameters);)+)*)*
    };
}

with_table!(callers);

/// Every argument that any function could have. Both supported ABIs let a callee ignore the
/// surplus. A structure that is passed by value counts as its words.
pub struct Arguments {
    pub words: [usize; 16],
    pub floats: [f64; 2],
}

/// Calls the driver's function for `entry`, whatever its parameters are.
///
/// # Safety
/// The arguments must be what that function requires.
pub unsafe fn call_untyped(entry: usize, arguments: &Arguments) -> Code {
    #[rustfmt::skip]
    type Any = unsafe extern "C" fn(
        usize, usize, usize, usize, usize, usize, usize, usize,
        usize, usize, usize, usize, usize, usize, usize, usize, f64, f64,
    ) -> Code;
    let [a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p] = arguments.words;
    let [x, y] = arguments.floats;
    // SAFETY: passed on to the caller.
    unsafe {
        match std::mem::transmute::<usize, Option<Any>>(address(entry)) {
            Some(function) => function(a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, x, y),
            None => Code::NOT_SUPPORTED,
        }
    }
}

/// A driver that has a fault is not asked to use the device.
#[inline]
pub fn check_device(function: Function) -> Outcome {
    if state::has(FAULTED | CUT) { function.check(state::failing_code()) } else { Ok(()) }
}

/// A driver that was cut off during a call is not believed: it reports success for killed work.
#[inline]
pub fn judge(function: Function, code: Code) -> Outcome {
    function.check(if state::has(CUT) { state::failing_code() } else { code })
}

/// Writes a call that needs the device as it would be written in C. It needs an `unsafe` block
/// around it, and the thread must be inside the gate.
macro_rules! cu {
    ($name:ident($($argument:expr),* $(,)?)) => {
        match $crate::driver::api::check_device($crate::driver::function::Function::$name) {
            Ok(()) => cu_on_host!($name($($argument),*)),
            refused => refused,
        }
    };
}

/// The same for a call that works in a driver with a fault.
macro_rules! cu_on_host {
    ($name:ident($($argument:expr),*)) => {
        $crate::driver::api::judge(
            $crate::driver::function::Function::$name,
            $crate::driver::api::$name($($crate::driver::types::Argument::pass($argument)),*),
        )
    };
}

/// Runs `work` with the driver's heap blocks named after `tag`.
pub fn tagged<T>(tag: Tag, work: impl FnOnce() -> T) -> T {
    let before = heap::set_tag(tag);
    let result = work();
    heap::set_tag(before);
    result
}

/// A device's attribute, or zero if the driver does not know it.
pub fn attribute(which: u32, device: CUdevice) -> i32 {
    let mut value = 0;
    // SAFETY: the pointer is to a live integer.
    let _ = unsafe { cuDeviceGetAttribute((&mut value).pass(), which, device) };
    value
}

/// Whether a library's code waits for its first use in a context. Otherwise every context loads
/// every library at once. After a fault, this is what the driver last said.
pub fn loads_lazily() -> bool {
    static IS_LAZY: AtomicBool = AtomicBool::new(false);
    let mut mode = 0u32;
    // SAFETY: the pointer is to a live value.
    if unsafe { cu!(cuModuleGetLoadingMode(&mut mode)) }.is_ok() {
        IS_LAZY.store(mode == CU_MODULE_LAZY_LOADING, Relaxed);
    }
    IS_LAZY.load(Relaxed)
}

/// What the driver says of `address` for each of `which`. Where nothing is, that is zeros.
pub fn pointer_attributes<const N: usize>(which: [u32; N], address: usize) -> Outcome<[usize; N]> {
    // A narrow value fills the low half of its word.
    let mut values = [0usize; N];
    let places: [Pointer; N] = values.each_mut().map(Argument::pass);
    // SAFETY: each place has room for any of these attributes.
    unsafe { cu_on_host!(cuPointerGetAttributes(N as u32, &which[..], &places[..], address)) }?;
    Ok(values)
}
