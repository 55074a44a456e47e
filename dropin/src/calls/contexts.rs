//! The lives of contexts. Ending one that has faulted is how a program asks for a restart.

use super::call::{Call, FollowUp};
use super::objects::{self, Make};
use super::{current, losses, properties, streams, waits};
use crate::carried::record::{self, Entry, Key, Kind, Life, Making, Recipe};
use crate::carried::variables::groups::{self, Load};
use crate::carried::{KINDS, memory, progress};
use crate::driver::settings::say;
use crate::driver::types::*;
use crate::driver::{Function, Outcome, api, contexts, state};
use crate::fault::{health, machine, suspects, watchdog};
use crate::recovery::reset;
use crate::work::effect::{Span, Ticket};
use crate::work::{captures, tracker};
use std::time::Instant;

pub fn init(call: &Call) -> Outcome {
    extern "C" fn in_child() {
        state::raise(state::FORKED);
    }
    extern "C" fn at_exit() {
        state::raise(state::EXITING);
    }
    static FORK_HANDLER: std::sync::Once = std::sync::Once::new();
    // SAFETY: the handler only changes an atomic. It must be there even if this call fails, after
    // which some drivers crash in a child.
    FORK_HANDLER.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
    if state::is_down() {
        return Ok(());
    }
    call.forward()?;
    if *record::lock().init.get_or_insert(call.tag()) == call.tag() {
        // This takes the place of the driver's own exit handler, which is never run. Without it the
        // runtime's clean-up would wait for kernels, and call back into a profiler that is gone.
        // SAFETY: the handler only changes an atomic, and this library is never unloaded.
        unsafe { libc::atexit(at_exit) };
        machine::examine();
        let complain =
            |error| say(format_args!("there is no deadline: its thread did not start ({error})"));
        watchdog::begin().unwrap_or_else(complain);
    }
    Ok(())
}

/// Makes a context with `open`, after the restart that the end of the last one asked for.
fn opening(call: &mut Call, open: impl FnOnce(&Call, Instant) -> Outcome) -> Outcome {
    if reset::is_restart_owed() {
        call.follow_up = FollowUp::RestartAndRepeat;
        return Err(state::failing_code().into());
    }
    let _changing = contexts::LIVES.write();
    open(call, Instant::now())
}

/// Records a new context, which `recipe` makes again.
fn note_context(call: &Call, recipe: Recipe, kind: Kind, context: CUcontext, device: CUdevice) {
    let mut entry = Entry::new(Making::Call(recipe), kind, call.tag());
    entry.handles = vec![context];
    record::lock().add(entry);
    contexts::add(context, device);
    streams::learn_priorities(context);
    properties::learn_limit(context);
    if !api::loads_lazily() {
        let is_library = |(_, entry): &(_, &Entry)| entry.kind == Kind::Library;
        let makers = record::lock().entries.iter().filter(is_library).map(|it| *it.0).collect();
        let _ = groups::lock().load(|| Ok(Load { makers, made: None, may_be_repeat: true }));
    }
}

/// A context with an affinity or for graphics is not carried; `has_options` says whether it is one.
pub fn create(
    call: &mut Call,
    made: Out<CUcontext>,
    device: CUdevice,
    has_options: bool,
    make: impl Make,
) -> Outcome {
    opening(call, |call, started| {
        call.forward()?;
        let context = made.read()?;
        // SAFETY: the context is new, and nobody else has it.
        unsafe {
            reset::prove(context, started)
                .inspect_err(|_| _ = cu_on_host!(cuCtxDestroy_v2(context)))
        }?;
        call.local.contexts.borrow_mut().push(context);
        match has_options {
            true => losses::note(
                call,
                "a context with an affinity, or for graphics",
                Key::Handle(context),
                0,
            ),
            false => note_context(
                call,
                call.recipe(0, move |made, _| make(made)),
                Kind::Context,
                context,
                device,
            ),
        }
        Ok(())
    })
}

/// Whether the options of `cuCtxCreate_v4` ask for an affinity or for graphics.
///
/// # Safety
/// They must be null, or an array, its length and a pointer.
pub unsafe fn asks_for_more(options: Pointer) -> bool {
    // SAFETY: passed on to the caller.
    let [_, count, graphics] = unsafe { options.to::<[usize; 3]>() }.read().unwrap_or_default();
    count as u32 != 0 || graphics != 0
}

/// The device's primary context, if it is active.
fn active_primary(device: CUdevice) -> Option<CUcontext> {
    let known = record::lock().primaries.get(&device).map(|primary| primary.handle);
    known.filter(|&context| contexts::device_of(context).is_some())
}

pub fn retain_primary(call: &mut Call, made: Out<CUcontext>, device: CUdevice) -> Outcome {
    opening(call, |call, started| {
        let outcome = call.forward_despite_fault();
        let known = active_primary(device).filter(|_| state::is_down());
        let is_held = outcome.is_ok();
        outcome.or_else(|failure| made.write(known.ok_or(failure)?))?;
        let handle = made.read()?;
        if contexts::device_of(handle).is_none() {
            // SAFETY: the reference that was just taken keeps the context alive, or is given back.
            let retain = unsafe {
                reset::prove(handle, started)
                    .inspect_err(|_| _ = cu_on_host!(cuDevicePrimaryCtxRelease_v2(device)))?;
                move |made, _| cu!(cuDevicePrimaryCtxRetain(made, device))
            };
            note_context(call, call.recipe(0, retain), Kind::PrimaryContext, handle, device);
            // It stays current through a reset, which a restarted driver does not know.
            if record::lock().restarts > 0 {
                state::outdate_threads();
            }
        }
        let mut record = record::lock();
        let known = record.primaries.entry(device).or_default();
        let (references, held) = (known.references + 1, known.held + u32::from(is_held));
        *known = record::Primary { handle, references, held };
        Ok(())
    })
}

/// Passes on a call that ends `context`, and forgets all that the context had.
fn ending(call: &mut Call, context: CUcontext) -> Outcome {
    // The driver's call would wait too, but would not tell of a fault.
    // SAFETY: the context is alive.
    unsafe {
        let _ = waits::until_idle(call, context);
        let _ = contexts::within(context, || health::probe(call.name()));
    }
    if state::is_down() {
        suspects::name();
        tracker::lock().lose(call.local, state::failing_code());
    }
    let _changing = contexts::LIVES.write();
    tracker::lock().forget_context(context);
    captures::end_in(|its| its == context);
    progress::finish(Span::Context(context, Ticket::MAX));
    // The runtime learns from the driver that its context is gone, so this is made after a fault too.
    let outcome = call.forward_despite_fault();
    if state::is_down() {
        reset::owe_restart();
        call.follow_up = FollowUp::Restart;
    } else {
        outcome?;
    }
    KINDS.iter().rev().for_each(|kind| kind.forget_context(context));
    state::untaint(|tainted| tainted == context);
    Ok(())
}

pub fn destroy(call: &mut Call, context: CUcontext) -> Outcome {
    let is_own = |entry: &Entry| entry.kind != Kind::PrimaryContext && !entry.is_lost();
    let is_known = record::lock().get(Key::Handle(context)).is_some_and(is_own);
    if is_known { ending(call, context) } else { objects::destroy(call, context) }?;
    call.local.contexts.borrow_mut().pop_if(|top| *top == context);
    Ok(())
}

fn flags_key(device: CUdevice) -> Key {
    Key::Setting(Function::cuDevicePrimaryCtxSetFlags_v2, 0, 0, [device as u32, 0])
}

pub fn reset_primary(call: &mut Call, device: CUdevice) -> Outcome {
    match active_primary(device) {
        Some(context) => ending(call, context)?,
        None => call.forward_release()?,
    }
    record::lock().strike_key(flags_key(device));
    Ok(())
}

pub fn release_primary(call: &mut Call, device: CUdevice) -> Outcome {
    let mut record = record::lock();
    let Some(primary) = record.primaries.get_mut(&device).filter(|it| it.references > 0) else {
        drop(record);
        return call.forward_release();
    };
    primary.references -= 1;
    if primary.held <= primary.references {
        return Ok(());
    }
    primary.held -= 1;
    let is_last = primary.references == 0;
    drop(record);
    match is_last {
        true => reset_primary(call, device),
        false => call.excusing_fault(call.forward_despite_fault()),
    }
}

pub fn set_primary_flags(call: &Call, device: CUdevice, flags: u32) -> Outcome {
    call.forward()?;
    // SAFETY: both are plain numbers.
    let set = move |_, _| unsafe { cu!(cuDevicePrimaryCtxSetFlags_v2(device, flags)) };
    let mut record = record::lock();
    // It keeps its place among the entries, since older drivers take flags only before the context.
    match record.get_mut(flags_key(device)) {
        Some(entry) => {
            (entry.making, entry.kind) = (Making::Call(call.recipe(0, set)), Kind::Flags(flags))
        }
        None => {
            drop(record);
            objects::note_keyed(call, flags_key(device), Kind::Flags(flags), Life::Process, 0, set);
        }
    }
    Ok(())
}

pub fn get_primary_state(
    call: &Call,
    device: CUdevice,
    flags: Out<u32>,
    is_active: Out<i32>,
) -> Outcome {
    current::forward_unless_cut(call, || {
        let known = record::lock().get(flags_key(device)).map(|entry| entry.kind);
        flags.write(if let Some(Kind::Flags(flags)) = known { flags } else { 0 })?;
        is_active.write(active_primary(device).is_some().into())
    })
}

fn peer_key(reader: CUcontext, owner: CUcontext) -> Key {
    Key::Setting(Function::cuCtxEnablePeerAccess, owner, reader, [0, 0])
}

pub fn enable_peer(
    call: &Call,
    owner: CUcontext,
    enable: impl Fn(CUcontext) -> Outcome + Send + Sync + 'static,
) -> Outcome {
    call.forward()?;
    let reader = call.context();
    objects::note_keyed(
        call,
        peer_key(reader, owner),
        Kind::Detail,
        Life::Context,
        owner,
        move |_, owner| enable(owner),
    );
    contexts::device_of(reader)
        .map_or(Ok(()), |device| memory::lock().chunks.add_peer(reader, device, owner))
}

pub fn disable_peer(call: &Call, owner: CUcontext) -> Outcome {
    let reader = call.local.context();
    objects::release(call, peer_key(reader, owner))?;
    memory::lock().chunks.remove_peer(reader, owner);
    Ok(())
}
