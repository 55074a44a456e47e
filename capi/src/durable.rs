//! Device memory that outlives its context.

use crate::pointers::{free, given, make};
use crate::{RelightBuffer, RelightContext, RelightStatus};
use relight::{Access, DurableBuffer, Error};

/// Device memory that any context on its GPU can attach, without a copy. Linux only.
pub struct RelightDurable(DurableBuffer<u8>);

/// A store to the memory is a fault, so that no wild store can damage it.
pub const RELIGHT_ATTACH_READ_ONLY: u32 = 1;
/// The driver chooses the address, as it must while the memory is attached elsewhere.
pub const RELIGHT_ATTACH_ANYWHERE: u32 = 2;

/// Allocates durable memory on the context's GPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn relight_durable_create(
    context: Option<&RelightContext>,
    bytes: usize,
    out: *mut *mut RelightDurable,
) -> RelightStatus {
    let create = || DurableBuffer::new(&given(context, "context")?.0, bytes).map(RelightDurable);
    // SAFETY: the header's contract.
    unsafe { make(out, create) }
}

/// Maps it into a context, by default writable and at the address that it always has. `flags` is
/// a sum of `RELIGHT_ATTACH_*`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn relight_durable_attach(
    durable: Option<&RelightDurable>,
    context: Option<&RelightContext>,
    flags: u32,
    out: *mut *mut RelightBuffer,
) -> RelightStatus {
    let attach = || {
        let (durable, context) = (&given(durable, "durable")?.0, &given(context, "context")?.0);
        let is_writable = flags & RELIGHT_ATTACH_READ_ONLY == 0;
        let access = if is_writable { Access::ReadWrite } else { Access::ReadOnly };
        match flags & !RELIGHT_ATTACH_READ_ONLY {
            0 => durable.attach(context, access),
            RELIGHT_ATTACH_ANYWHERE => durable.attach_anywhere(context, access),
            _ => Err(Error::Invalid(format!(
                "the flags {flags:#x} are unknown; use RELIGHT_ATTACH_*"
            ))),
        }
    };
    // SAFETY: the header's contract.
    unsafe { make(out, || attach().map(RelightBuffer)) }
}

/// Whether a context that could write it has faulted or been killed.
#[unsafe(no_mangle)]
pub extern "C" fn relight_durable_is_suspect(durable: Option<&RelightDurable>) -> bool {
    durable.is_some_and(|durable| durable.0.is_suspect())
}

/// Declares the contents good again.
#[unsafe(no_mangle)]
pub extern "C" fn relight_durable_clear_suspect(durable: Option<&RelightDurable>) {
    durable.iter().for_each(|durable| durable.0.clear_suspect());
}

/// Frees the handle, and the memory once nothing has it attached.
#[unsafe(no_mangle)]
pub extern "C" fn relight_durable_free(durable: Option<Box<RelightDurable>>) {
    free(durable);
}
