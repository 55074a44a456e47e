//! `cuGetProcAddress`. The driver chooses the function for a name, a version and flags, and the
//! program gets the drop-in's entry point for whichever that is.

use crate::calls::call::Call;
use crate::carried::record::{self, Key, Loss};
use crate::driver::function::SPARE_ENTRIES;
use crate::driver::settings::say;
use crate::driver::types::{In, Out, Pointer, c_char};
use crate::driver::{Function, Outcome, api};
use crate::locks::{Lock, Rank};
use relight::Code;
use relight_sys::hash::WordMap;
use std::ffi::CStr;
use std::sync::OnceLock;

/// The name under which each spare entry point was asked for.
static UNKNOWN: Lock<Vec<&str>> = Lock::new(Rank::Leaf);

/// `ours` gives the address of an entry point by its number.
///
/// # Safety
/// The name must be a C string.
pub unsafe fn find(
    call: &Call,
    name: In<c_char>,
    found: Out<Pointer>,
    ours: fn(usize) -> usize,
) -> Outcome {
    static ENTRIES: OnceLock<WordMap<usize, usize>> = OnceLock::new();
    // The loader may have bound the driver's own references to ours, so those stand for themselves.
    let pairs = |entry| [api::address(entry), ours(entry)].map(|from| (from, entry));
    let entries = ENTRIES.get_or_init(|| (0..Function::COUNT).flat_map(pairs).collect());
    call.forward_always()?;
    let Pointer(theirs @ 1..) = found.read()? else { return Ok(()) };
    // SAFETY: passed on to the caller.
    let entry = entries.get(&theirs).copied().or_else(|| spare_for(theirs, unsafe { name.text() }));
    found.write(Pointer(entry.map_or(0, ours)))?;
    entry.map(drop).ok_or(Code::NOT_SUPPORTED.into())
}

fn spare_for(address: usize, name: &CStr) -> Option<usize> {
    let (mut names, name) = (UNKNOWN.lock(), name.to_string_lossy());
    let mut taken = Function::COUNT..Function::COUNT + names.len();
    let known = taken.find(|&entry| api::address(entry) == address);
    if known.is_none() && names.len() == SPARE_ENTRIES {
        say(format_args!(
            "{name} is left out: over {SPARE_ENTRIES} functions are newer than the drop-in; upgrade relight"
        ));
        return None;
    }
    Some(known.unwrap_or_else(|| {
        api::set_address(taken.end, address);
        names.push(name.into_owned().leak());
        taken.end
    }))
}

/// A call of a function that is not in the table, which may have made anything.
pub fn call_unknown(call: &Call, number: usize) -> Outcome {
    call.forward()?;
    let what = "whatever a function that is newer than the drop-in made";
    let loss = Loss { what, call: UNKNOWN.lock()[number] };
    record::lock().add_loss(loss, Key::Use(Function::COUNT + number, 0), 0);
    Ok(())
}
