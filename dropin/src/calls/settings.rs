//! Settings for core dumps.

use super::call::Call;
use super::objects;
use crate::carried::record::Life;
use crate::driver::Outcome;
use crate::driver::types::*;

/// A call that sets how cores are dumped in the current context. `set` makes it with
/// another value and length.
///
/// # Safety
/// The value and its length must be the call's.
pub unsafe fn set_for_dumps(
    call: &Call,
    which: u32,
    value: Pointer,
    length: Out<usize>,
    set: impl Fn(Pointer, Out<usize>) -> Outcome + Send + Sync + 'static,
) -> Outcome {
    // Without a value, the call only asks for the length.
    if value.0 == 0 || length.is_null() {
        return call.forward();
    }
    // SAFETY: passed on to the caller.
    let mut copy = unsafe { value.to::<u8>().list(length.read()?) }.to_vec();
    let length = copy.len();
    // The length of a file's name need not count its end.
    copy.push(0);
    objects::set(call, 0, Life::Context, [which, 0], move |_| {
        set(copy[..].pass(), (&mut { length }).pass())
    })
}
