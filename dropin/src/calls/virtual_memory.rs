//! The calls with which a program manages virtual memory itself.

use super::call::Call;
use super::{losses, objects};
use crate::carried::memory::{self, store};
use crate::carried::record::{Key, Life};
use crate::driver::settings::SETTINGS;
use crate::driver::types::*;
use crate::driver::{Outcome, library};
use relight::Code;
use relight_sys::types::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR as DESCRIPTOR;
use std::ops::Range;
use std::os::fd::{BorrowedFd, IntoRawFd};

type Handle = CUmemGenericAllocationHandle;

pub fn reserve(
    call: &Call,
    made: Out<CUdeviceptr>,
    bytes: usize,
    alignment: usize,
    hint: usize,
    flags: u64,
) -> Outcome {
    let is_aligned =
        (bytes | hint).is_multiple_of(4096) && (alignment == 0 || alignment.is_power_of_two());
    if SETTINGS.plain_memory || made.is_null() || bytes == 0 || flags != 0 || !is_aligned {
        return losses::make(call, losses::DRIVERS_MEMORY, made, Key::Allocation, Life::Process);
    }
    let memory = &mut *memory::lock();
    made.write(memory.mapped.reserve(&mut memory.store, bytes, alignment, hint)?)
}

pub fn unreserve(call: &Call, range: Range<usize>) -> Outcome {
    if !memory::lock().mapped.is_reserved(range.start) {
        return objects::release(call, Key::Allocation(range.start));
    }
    let memory = &mut *memory::lock();
    memory.mapped.unreserve(&mut memory.store, range)
}

pub fn create(
    call: &Call,
    made: Out<Handle>,
    bytes: usize,
    properties: CUmemAllocationProp,
    flags: u64,
) -> Outcome {
    // Tiles are mapped into arrays, by calls that name the driver's handle.
    let is_for_tiles = u32::from(properties.allocFlags[2]) & CU_MEM_CREATE_USAGE_TILE_POOL != 0;
    if !SETTINGS.plain_memory && !is_for_tiles && !made.is_null() && flags == 0 {
        let memory = &mut *memory::lock();
        match memory.mapped.create(&mut memory.store, bytes, properties) {
            // Not every kind of memory can have a descriptor.
            Err(failure) if [Code::INVALID_VALUE, Code::NOT_SUPPORTED].contains(&failure.code) => {}
            handle => return made.write(handle?),
        }
    }
    losses::make(call, losses::DRIVERS_MEMORY, made, Key::Handle, Life::Process)
}

/// `exported` is what `kind` says.
pub fn import(call: &Call, made: Out<Handle>, exported: Pointer, kind: u32) -> Outcome {
    let number = exported.0 as i32;
    if SETTINGS.plain_memory || kind != DESCRIPTOR || made.is_null() || number < 0 {
        return losses::make(
            call,
            "imported memory that is left to the driver",
            made,
            Key::Handle,
            Life::Process,
        );
    }
    let memory = &mut *memory::lock();
    // SAFETY: the program passes an open descriptor.
    let descriptor = unsafe { BorrowedFd::borrow_raw(number) };
    made.write(memory.mapped.import(&mut memory.store, descriptor)?)
}

pub fn release(call: &Call, handle: Handle) -> Outcome {
    if memory::lock().mapped.get(handle)?.is_none() {
        return objects::destroy(call, handle);
    }
    let memory = &mut *memory::lock();
    memory.mapped.release(&mut memory.store, handle);
    Ok(())
}

pub fn retain(call: &Call, found: Out<Handle>, address: usize) -> Outcome {
    let mut memory = memory::lock();
    // Libraries tell ordinary allocations from mapped ones by this error.
    if found.is_null() || memory.chunks.find(address).is_some() {
        return Err(Code::INVALID_VALUE.into());
    }
    memory.mapped.retain_at(address).map_or_else(|| call.forward(), |handle| found.write(handle))
}

/// The driver's handle for one that may be ours.
pub fn drivers_handle(handle: Handle) -> Outcome<Handle> {
    Ok(memory::lock().mapped.get(handle)?.map_or(handle, |made| made.handle))
}

/// `map` makes the call with the driver's handle.
pub fn map(
    range: Range<usize>,
    offset: usize,
    handle: Handle,
    map: impl FnOnce(Handle) -> Outcome,
) -> Outcome {
    // To the driver, all of our addresses are one reservation.
    if store::ADDRESSES.contains(&range.start) && !memory::lock().mapped.is_reserved(range.start) {
        return Err(Code::INVALID_VALUE.into());
    }
    map(drivers_handle(handle)?)?;
    memory::lock().mapped.note_mapping(range, offset, handle);
    Ok(())
}

pub fn unmap(call: &Call, range: Range<usize>) -> Outcome {
    let memory = &mut *memory::lock();
    if memory.chunks.find(range.start).is_some() {
        return Err(Code::INVALID_VALUE.into());
    }
    // A mapping that a restart has taken is as good as unmapped.
    if memory.mapped.has_lost_any && !memory.mapped.has_mapping_in(range.clone()) {
        return Ok(());
    }
    let outcome = call.forward();
    if outcome.is_err_and(|failure| failure.code.class() == relight::Class::CallerMistake) {
        return outcome;
    }
    memory.mapped.note_unmapping(&mut memory.store, range, outcome.is_err());
    Ok(())
}

pub fn set_access(call: &Call, range: Range<usize>, changes: &[CUmemAccessDesc]) -> Outcome {
    call.forward()?;
    memory::lock().mapped.note_access(range, changes);
    Ok(())
}

/// The drop-in has a descriptor already, and a restarted driver has only imported the memory.
/// Otherwise `export` makes the call with the driver's handle.
///
/// # Safety
/// `exported` must be null or have room for what `kind` says.
pub unsafe fn export(
    exported: Pointer,
    handle: Handle,
    kind: u32,
    export: impl FnOnce(Handle) -> Outcome,
) -> Outcome {
    let memory = memory::lock();
    // SAFETY: passed on to the caller.
    unsafe {
        if let Some(made) =
            memory.mapped.get(handle)?.filter(|_| kind == DESCRIPTOR && exported.0 != 0)
        {
            return exported.to().write(memory.store.descriptor_of(&made.physical)?.into_raw_fd());
        }
        drop(memory);
        export(drivers_handle(handle)?).map(|()| disown(exported, kind))
    }
}

/// Keeps a restart from closing a descriptor that the driver has given to the program. `kind` is 1
/// if it is one.
///
/// # Safety
/// The driver must just have stored through `exported`.
pub unsafe fn disown(exported: Pointer, kind: u32) {
    // SAFETY: passed on to the caller.
    if let (1, Ok(descriptor)) = (kind, unsafe { exported.to() }.read()) {
        library::copy().inspect(|copy| copy.disown(descriptor));
    }
}

/// `ask` makes the call with the driver's handle.
pub fn get_properties(
    properties: Out<CUmemAllocationProp>,
    handle: Handle,
    ask: impl FnOnce(Handle) -> Outcome,
) -> Outcome {
    let known = memory::lock().mapped.get(handle)?.and_then(|made| made.properties);
    known.map_or_else(|| ask(drivers_handle(handle)?), |known| properties.write(known))
}
