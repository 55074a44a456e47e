//! Allocating and freeing device memory and pinned memory, and registering the program's own.

use super::call::Call;
use super::{losses, objects, waits};
use crate::carried::graphs::{known, scratch};
use crate::carried::memory::chunks::{self, Allocation, Owner};
use crate::carried::memory::store::Device;
use crate::carried::memory::{self, Memory};
use crate::carried::record::{self, Key, Kind, Life};
use crate::driver::settings::SETTINGS;
use crate::driver::types::*;
use crate::driver::{Outcome, contexts};
use crate::work::captures;
use relight::Code;

/// How to make memory in `context`, unless that is left to the driver.
pub fn kept_in(context: CUcontext) -> Option<Device> {
    let device = contexts::device_of(context)?;
    memory::lock().store.device(device)
}

/// Tries once more if the device is full, with what pools and deferred frees can give back.
pub fn making_room(
    call: &Call,
    context: CUcontext,
    allocate: impl Fn(&mut Memory) -> Outcome<usize>,
) -> Outcome<usize> {
    let first = allocate(&mut memory::lock());
    if !first.is_err_and(|failure| failure.code == Code::OUT_OF_MEMORY) || captures::count() > 0 {
        return first;
    }
    if !memory::pools::are_used() && memory::lock().chunks.deferred.is_empty() {
        return first;
    }
    free_when_idle(call, context, None)?;
    let memory = &mut *memory::lock();
    memory.pools.trim(&mut memory.store, &mut memory.chunks, None, 0);
    allocate(memory)
}

/// Returns whether the memory is kept. A request that is not valid goes to the driver, which says
/// what is wrong with it.
fn allocate_bytes(call: &Call, made: Out<CUdeviceptr>, bytes: usize) -> Outcome<bool> {
    let context = call.context();
    let Some(device) = kept_in(context).filter(|_| bytes > 0 && !made.is_null()) else {
        return losses::make_memory(call, losses::DRIVERS_MEMORY, made).map(|()| false);
    };
    let owner = Owner::Context(context);
    made.write(making_room(call, context, |it| {
        it.chunks.allocate(&mut it.store, owner, device, bytes)
    })?)?;
    Ok(true)
}

pub fn allocate(call: &Call, made: Out<CUdeviceptr>, bytes: usize) -> Outcome {
    allocate_bytes(call, made, bytes).map(drop)
}

pub fn allocate_pitched(
    call: &Call,
    made: Out<CUdeviceptr>,
    pitch: Out<usize>,
    [width, height]: [usize; 2],
    element: u32,
) -> Outcome {
    let row = chunks::round_up(width, chunks::ALIGNMENT)?;
    let is_valid = [4, 8, 16].contains(&element) && !pitch.is_null();
    let is_kept =
        allocate_bytes(call, made, if is_valid { row.saturating_mul(height) } else { 0 })?;
    if is_kept { pitch.write(row) } else { Ok(()) }
}

pub fn allocate_pinned(call: &Call, made: Out<usize>, bytes: usize, flags: u32) -> Outcome {
    const KNOWN_FLAGS: u32 = 0b111;
    let (context, is_valid) =
        (call.context(), !made.is_null() && bytes > 0 && flags & !KNOWN_FLAGS == 0);
    if !is_valid || SETTINGS.plain_memory || !contexts::shares_addresses(context) {
        return losses::make_memory(call, losses::DRIVERS_MEMORY, made);
    }
    let allocate = || memory::lock().chunks.allocate_pinned(Owner::Pinned(context, flags), bytes);
    // This call may be the first to meet a fault, after which it pins nothing.
    made.write(
        allocate().or_else(
            |failure| if call.is_fault(failure.code) { allocate() } else { Err(failure) },
        )?,
    )
}

/// Waits for `context` as the driver's frees do, and then frees `allocation` and what was deferred.
/// It is freed after a fault too, when nothing more will run.
fn free_when_idle(call: &Call, context: CUcontext, allocation: Option<Allocation>) -> Outcome {
    let is_its = |it: &mut Allocation| it.owner.context() == Some(context);
    let deferred: Vec<_> = memory::lock().chunks.deferred.extract_if(.., is_its).collect();
    // SAFETY: a context's allocations are forgotten when it goes.
    let idle = unsafe { waits::until_idle(call, context) };
    let is_safe = idle.err().is_none_or(|failure| call.is_fault(failure.code));
    let memory = &mut *memory::lock();
    for allocation in deferred.into_iter().chain(allocation) {
        match is_safe {
            true => memory.chunks.free(&mut memory.store, allocation),
            false => memory.chunks.deferred.push(allocation),
        }
    }
    idle
}

/// Takes the allocation that begins at `address`, if that is kept memory.
pub fn take_allocation(address: usize, is_pinned: bool) -> Outcome<Option<Allocation>> {
    let mut memory = memory::lock();
    let is_right = |it: Allocation| match it.owner {
        Owner::Opened(_) => false,
        owner => it.start == address && matches!(owner, Owner::Pinned(..)) == is_pinned,
    };
    match memory.chunks.find(address) {
        Some(allocation) if !is_right(allocation) => Err(Code::INVALID_VALUE.into()),
        _ => Ok(memory.chunks.remove(address)),
    }
}

/// Frees an allocation that has been taken.
pub fn free_taken(call: &Call, allocation: Allocation) {
    match allocation.owner.context() {
        None => {
            let memory = &mut *memory::lock();
            memory.pools.free(&mut memory.chunks, allocation, None);
        }
        Some(_) if captures::count() > 0 => memory::lock().chunks.deferred.push(allocation),
        Some(context) => _ = free_when_idle(call, context, Some(allocation)),
    }
}

pub fn free(call: &Call, address: usize, is_pinned: bool) -> Outcome {
    let Some(allocation) = take_allocation(address, is_pinned)? else {
        return objects::release(call, Key::Allocation(address));
    };
    free_taken(call, allocation);
    Ok(())
}

/// Frees what has stood in for the memory of graphs that are now destroyed. Nobody may wait for the
/// GPU during a capture, so it is then left for the next time.
pub fn free_graph_memory(call: &Call) {
    let unused = (captures::count() == 0).then(|| scratch::take_unused(&mut known::lock()));
    for mapping in unused.into_iter().flatten() {
        // SAFETY: a mapping is forgotten with its context, and is unmapped once that is idle.
        let _ = unsafe { waits::until_idle(call, mapping.1).map(|()| scratch::unmap(&mapping)) };
    }
}

/// After a fault the memory is only recorded, and the recovery registers it.
pub fn register(
    call: &Call,
    address: usize,
    bytes: usize,
    register: impl Fn() -> Outcome + Send + Sync + 'static,
) -> Outcome {
    let (context, key) = (call.context(), Key::Registration(address));
    call.forward_or(|| match record::lock().find(key) {
        Some(_) => Err(Code::HOST_MEMORY_ALREADY_REGISTERED.into()),
        None if address == 0 || bytes == 0 => Err(Code::INVALID_VALUE.into()),
        None => Ok(()),
    })?;
    match contexts::shares_addresses(context) {
        true => {
            objects::note_keyed(call, key, Kind::Registration, Life::Context, 0, move |_, _| {
                register()
            })
        }
        false => {
            losses::note(call, "registered memory whose device address would change", key, context)
        }
    }
    Ok(())
}

pub fn unregister(call: &Call, address: usize) -> Outcome {
    if memory::lock().chunks.find(address).is_some() {
        return Err(Code::INVALID_VALUE.into());
    }
    objects::release(call, Key::Registration(address))
}
