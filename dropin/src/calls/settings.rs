//! Settings for core dumps, and the descriptions from which green contexts are made.

use super::call::Call;
use super::{losses, objects};
use crate::carried::record::{self, Key, Life};
use crate::driver::Outcome;
use crate::driver::settings::say;
use crate::driver::types::*;
use crate::locks::{Lock, Rank};
use relight::Code;
use relight_sys::hash::WordMap;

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

/// How often the driver had been restarted when it made each description of a GPU's resources. No
/// call destroys one, so they must not stand in the way of a recovery.
static DESCRIPTIONS: Lock<WordMap<usize, u64>> = Lock::new(Rank::Leaf);

pub fn describe_resources(call: &Call, made: Out<Pointer>) -> Outcome {
    call.forward()?;
    let restarts = record::lock().restarts;
    DESCRIPTIONS.lock().insert(made.read()?.0, restarts);
    Ok(())
}

pub fn create_green_context(call: &Call, made: Out<Pointer>, description: Pointer) -> Outcome {
    let restarts = record::lock().restarts;
    if DESCRIPTIONS.lock().get(&description.0).is_some_and(|&then| then != restarts) {
        say(
            "a green context cannot be made from a description that is older than a recovery; call \
             cuDevResourceGenerateDesc again",
        );
        return Err(Code::INVALID_HANDLE.into());
    }
    losses::make(call, "a green context", made.cast(), Key::Handle, Life::Process)
}
