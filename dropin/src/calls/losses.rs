//! Noting what is not carried, so that a recovery can name it instead of losing it in silence.

use super::call::Call;
use crate::carried::record::{self, Key, Life, Loss};
use crate::driver::types::Out;
use crate::driver::{Outcome, contexts};

pub const DRIVERS_MEMORY: &str = "memory that is left to the driver, as under --plain-memory";

/// Notes a thing that lasts until `key` is released, or until `owner` goes.
pub fn note(call: &Call, what: &'static str, key: Key, owner: usize) {
    record::lock().add_loss(Loss { what, call: call.name() }, key, owner);
}

/// A call that makes a new thing, which `key` turns into its key.
pub fn make(
    call: &Call,
    what: &'static str,
    made: Out<usize>,
    key: fn(usize) -> Key,
    life: Life,
) -> Outcome {
    call.forward()?;
    note(call, what, key(made.read()?), call.owner(life));
    Ok(())
}

/// A call that makes a handle in the current context.
pub fn make_handle(call: &Call, what: &'static str, made: Out<usize>) -> Outcome {
    make(call, what, made, Key::Handle, Life::Context)
}

/// A call that gives an address in the current context.
pub fn make_memory(call: &Call, what: &'static str, made: Out<usize>) -> Outcome {
    make(call, what, made, Key::Allocation, Life::Context)
}

pub fn texture(number: usize) -> Key {
    Key::Texture(number, contexts::current())
}

pub fn surface(number: usize) -> Key {
    Key::Surface(number, contexts::current())
}

/// A call that leaves state which lasts as long as `owner`, or with zero as the current context.
pub fn leave(call: &Call, what: &'static str, owner: usize) -> Outcome {
    call.forward()?;
    let owner = if owner == 0 { call.context() } else { owner };
    note(call, what, Key::Use(call.function as usize, owner), owner);
    Ok(())
}
