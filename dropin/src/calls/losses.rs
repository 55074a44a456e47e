//! Noting what is not carried, so that a recovery can name it instead of losing it in silence.

use super::call::Call;
use crate::carried::record::{self, Entry, Key, Life, Loss};
use crate::driver::types::{CU_GRAPH_USER_OBJECT_MOVE, Out};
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

/// A call that makes a handle which lasts as long as `whole`.
pub fn make_part(call: &Call, what: &'static str, made: Out<usize>, whole: usize) -> Outcome {
    call.forward()?;
    note(call, what, Key::Handle(made.read()?), whole);
    Ok(())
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

/// A user object is not carried for as long as the program holds a reference to it. One that only
/// graphs hold is never destroyed after a restart, which leaks it and loses nothing.
pub fn make_user_object(call: &Call, made: Out<usize>, references: u32) -> Outcome {
    make(call, "a user object", made, Key::Handle, Life::Process)?;
    count_references(made.read()?, references.into());
    Ok(())
}

pub fn share_user_object(call: &Call, object: usize, change: i64) -> Outcome {
    if !record::lock().get(Key::Handle(object)).is_some_and(Entry::is_lost) {
        call.forward_release()?;
    }
    count_references(object, change);
    Ok(())
}

pub fn give_user_object_to_graph(
    call: &Call,
    object: usize,
    references: u32,
    flags: u32,
) -> Outcome {
    call.forward()?;
    if flags & CU_GRAPH_USER_OBJECT_MOVE != 0 {
        count_references(object, -i64::from(references));
    }
    Ok(())
}

fn count_references(handle: usize, change: i64) {
    let mut record = record::lock();
    let Some(entry) = record.get_mut(Key::Handle(handle)) else { return };
    entry.references = (i64::from(entry.references) + change).clamp(0, u32::MAX.into()) as u32;
    if entry.references == 0 {
        record.strike_key(Key::Handle(handle));
    }
}
