//! Recording the calls that make an object or change a setting, and striking them out again.

use super::call::Call;
use crate::carried::record::{self, Entry, Id, Key, Kind, Life, Making, Recipe, Remake};
use crate::driver::types::Out;
use crate::driver::{Function, Outcome, contexts, state};
use crate::locks::{Lock, Rank};
use relight::Code;
use relight_sys::hash::WordMap;
use relight_sys::restart::heap::{self, Name};

/// A call again that takes only the place for its handle.
pub trait Make: Fn(Out<usize>) -> Outcome + Send + Sync + 'static {}

impl<F: Fn(Out<usize>) -> Outcome + Send + Sync + 'static> Make for F {}

/// Records that `recipe` has made or found `handle`.
pub fn note_made(call: &Call, recipe: Recipe, handle: usize, kind: Kind, life: Life) -> Id {
    let (context, mut record) = (call.owner(life), record::lock());
    let mut entry = record.entry(recipe, kind, call.tag(), context);
    entry.handles = vec![handle];
    record.add(entry)
}

/// A call that makes an object of the process from plain numbers.
pub fn make(call: &Call, made: Out<usize>, kind: Kind, make: impl Make) -> Outcome {
    call.forward()?;
    note_made(call, call.recipe(0, move |made, _| make(made)), made.read()?, kind, Life::Process);
    Ok(())
}

/// How the driver has asked for the block of each function's latest handle.
static NAMES: Lock<WordMap<Function, Name>> = Lock::new(Rank::Leaf);

/// Answers a call that has met a fault with the handle that its object will have, once the recovery
/// has made that in the current context.
pub fn promise(call: &Call, made: Out<usize>) -> Outcome<usize> {
    contexts::device_of(call.context()).ok_or(state::failing_code())?;
    let like = NAMES.lock().get(&call.function).copied();
    let handle = heap::promise(call.tag(), like).ok_or(Code::OUT_OF_MEMORY)?;
    made.write(handle).map(|()| handle)
}

/// A call that makes an object of the current context, and must work after a fault too. `green` is
/// the green context that it belongs to, or zero.
pub fn make_or_promise(
    call: &Call,
    made: Out<usize>,
    kind: Kind,
    green: usize,
    make: impl Make,
) -> Outcome<usize> {
    call.forward_or(|| promise(call, made).map(drop))?;
    let handle = made.read()?;
    heap::name_of(handle).inspect(|&name| _ = NAMES.lock().insert(call.function, name));
    // SAFETY: a replay brings the green context back first.
    let remake = move |made, green| unsafe { contexts::within(green, || make(made)) };
    note_made(call, call.recipe(green, remake), handle, kind, Life::Context);
    Ok(handle)
}

/// Records the call that has found `handle`, which exists and may be found any number of times.
/// Returns its entry if this is the first time.
pub fn note_found(
    call: &Call,
    handle: usize,
    kind: Kind,
    life: Life,
    recipe: impl FnOnce() -> Recipe,
) -> Option<Id> {
    let is_new = || handle != 0 && record::lock().find(Key::Handle(handle)).is_none();
    let context = is_new().then(|| call.owner(life))?;
    let mut record = record::lock();
    let mut entry = record.entry(recipe(), kind, call.tag(), context);
    entry.handles = vec![handle];
    record.find(Key::Handle(handle)).is_none().then(|| record.add(entry))
}

/// Records a call that has changed a setting of its recipe's parent, or of the current context. It
/// replaces the call that last changed the setting `which`.
pub fn note_setting(call: &Call, recipe: Recipe, life: Life, which: [u32; 2]) {
    let context = call.owner(life);
    let key = Key::Setting(recipe.function, recipe.parent, context, which);
    let mut record = record::lock();
    match record.get_mut(key) {
        Some(Entry { making: Making::Call(known), .. }) => *known = recipe,
        Some(_) => {}
        None => {
            let mut entry = record.entry(recipe, Kind::Detail, call.tag(), context);
            entry.keys.push(key);
            record.add(entry);
        }
    }
}

/// Records a call that has made something without a handle, which `key` is to find.
pub fn note_keyed(
    call: &Call,
    key: Key,
    kind: Kind,
    life: Life,
    parent: usize,
    remake: impl Remake,
) {
    let (context, mut record) = (call.owner(life), record::lock());
    record.strike_key(key);
    let mut entry = record.entry(call.recipe(parent, remake), kind, call.tag(), context);
    entry.keys.push(key);
    record.add(entry);
}

/// A call that changes a setting of `target`, or with zero of the current context. `set` does that
/// again.
pub fn set(
    call: &Call,
    target: usize,
    life: Life,
    which: [u32; 2],
    set: impl Fn(usize) -> Outcome + Send + Sync + 'static,
) -> Outcome {
    call.forward()?;
    note_setting(call, call.recipe(target, move |_, target| set(target)), life, which);
    Ok(())
}

/// Passes on a call that destroys the object which the record knows as `key`, and returns the entry
/// to strike out. `forward` is left out for an object that the driver no longer knows.
pub fn pass_release(key: Key, forward: impl FnOnce() -> Outcome) -> Outcome<Option<Id>> {
    let record = record::lock();
    let (id, is_lost) = (record.find(key), record.get(key).is_some_and(Entry::is_lost));
    let was_restarted = record.restarts > 0;
    drop(record);
    // A handle from before a reset is not even a block of the restarted driver's heap.
    if let (None, Key::Handle(handle @ 3..)) = (id, key)
        && was_restarted
        && heap::tag_of(handle).is_none()
    {
        return state::fault_code().map(|_| None).ok_or(Code::INVALID_HANDLE.into());
    }
    if is_lost { Ok(id) } else { forward().map(|()| id) }
}

/// A call that destroys the object which the record knows as `key`.
pub fn release(call: &Call, key: Key) -> Outcome {
    pass_release(key, || call.forward_release())?.inspect(|&id| record::lock().strike(id));
    Ok(())
}

pub fn destroy(call: &Call, handle: usize) -> Outcome {
    release(call, Key::Handle(handle))
}

/// A call that gives the unique number of the object `handle`. A restarted driver numbers from the
/// start again, so the program would take a new object for an old one, and an old one for new.
pub fn give_id(call: &Call, handle: usize, id: Out<u64>) -> Outcome {
    /// Sets the numbers that stand in after a fault apart from the driver's.
    const OURS: u64 = 1 << 39;
    call.forward_or(|| id.write(OURS + record::lock().find(Key::Handle(handle)).unwrap_or(0)))?;
    let mut record = record::lock();
    let fresh = id.read()?.wrapping_add(record.restarts << 40);
    let known = record.get_mut(Key::Handle(handle)).map(|it| *it.public_id.get_or_insert(fresh));
    id.write(known.unwrap_or(fresh))
}
