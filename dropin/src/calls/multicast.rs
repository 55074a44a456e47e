//! Multicast objects. Their handles are ours, like those of physical memory. Each `real` parameter
//! makes the program's call with the driver's handles.

use super::call::Call;
use super::losses;
use super::virtual_memory::drivers_handle;
use crate::carried::memory::multicast::{Binding, Bound};
use crate::carried::memory::{self, Memory};
use crate::carried::record::{Key, Life};
use crate::driver::settings::SETTINGS;
use crate::driver::types::*;
use crate::driver::{Outcome, api};
use relight_sys::types::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR as DESCRIPTOR;
use std::ops::Range;
use std::os::fd::AsFd;

type Handle = CUmemGenericAllocationHandle;

/// Where a binding goes, as its call says.
pub struct Target {
    pub object: Handle,
    pub device: Option<CUdevice>,
    pub range: Range<usize>,
    pub flags: u64,
}

pub fn create(call: &Call, made: Out<Handle>, properties: Pointer) -> Outcome {
    // SAFETY: the properties are the number of devices, the size, and then the kinds of handle.
    let [_, _, kinds] = unsafe { properties.to::<[u64; 3]>() }.read()?;
    if SETTINGS.plain_memory || kinds & u64::from(DESCRIPTOR) == 0 {
        let what = "a multicast object without a descriptor";
        return losses::make(call, what, made, Key::Handle, Life::Process);
    }
    call.forward()?;
    let Memory { store, mapped, .. } = &mut *memory::lock();
    made.write(mapped.take_over(store, made.read()?)?)
}

pub fn add_device(
    object: Handle,
    device: CUdevice,
    real: impl FnOnce(Handle) -> Outcome,
) -> Outcome {
    real(drivers_handle(object)?)?;
    memory::lock().mapped.team_of(object).into_iter().for_each(|team| team.devices.push(device));
    Ok(())
}

impl Target {
    /// `found` is the device that the memory is on.
    fn note(self, memory: &mut Memory, found: CUdevice, bound: Bound) {
        let Target { object, device, range, flags } = self;
        let (device, names_device) = (device.unwrap_or(found), device.is_some());
        if let Some(team) = memory.mapped.team_of(object) {
            team.bindings.push(Binding { device, names_device, range, bound, flags });
        }
    }
}

pub fn bind_memory(
    target: Target,
    handle: Handle,
    offset: usize,
    real: impl FnOnce(Handle, Handle) -> Outcome,
) -> Outcome {
    let (theirs, mut properties) = (drivers_handle(handle)?, CUmemAllocationProp::default());
    real(drivers_handle(target.object)?, theirs)?;
    let memory = &mut *memory::lock();
    // With a handle of the driver's on either side, a recovery refuses anyway.
    let (Some(_), Some(made)) = (memory.mapped.get(target.object)?, memory.mapped.get(handle)?)
    else {
        return Ok(());
    };
    match made.properties {
        Some(known) => properties = known,
        // SAFETY: the pointer is to a live value.
        None => unsafe { cu!(cuMemGetAllocationPropertiesFromHandle(&mut properties, theirs)) }?,
    }
    let descriptor = memory.store.descriptor_of(&made.physical)?;
    let physical = memory.store.hold(descriptor.as_fd())?;
    target.note(memory, properties.location.id, Bound::Memory(physical, offset));
    Ok(())
}

pub fn bind_address(target: Target, start: usize, real: impl FnOnce(Handle) -> Outcome) -> Outcome {
    real(drivers_handle(target.object)?)?;
    let [device] = api::pointer_attributes([CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL], start)?;
    target.note(&mut memory::lock(), device as CUdevice, Bound::Address(start));
    Ok(())
}

/// It works after a fault too.
pub fn unbind(
    call: &Call,
    object: Handle,
    device: CUdevice,
    range: Range<usize>,
    real: impl FnOnce(Handle) -> Outcome,
) -> Outcome {
    call.excusing_fault(real(drivers_handle(object)?))?;
    let Memory { store, mapped, .. } = &mut *memory::lock();
    if let Some(team) = mapped.team_of(object) {
        team.unbind(store, |it| it.device == device && range.contains(&it.range.start));
    }
    Ok(())
}
