//! Starting the driver, and describing devices.

use super::{Call, Out, Outcome};
use crate::profile::Profile;
use relight_sys::Code;
use relight_sys::types::*;
use std::ffi::{c_char, c_int, c_uint};

/// Writes as much of `text` as fits, and a NUL. Returns how much that was.
///
/// # Safety
/// `to` must have room for `capacity` bytes.
pub(super) unsafe fn put_text(to: *mut c_char, capacity: usize, text: &str) -> Outcome<usize> {
    let length = text.len().min(capacity.checked_sub(1).ok_or(Code::INVALID_VALUE)?);
    // SAFETY: passed on to the caller.
    unsafe {
        to.cast::<u8>().copy_from(text.as_ptr(), length);
        to.add(length).write(0);
    }
    Ok(length)
}

impl Call<'_> {
    pub(super) fn check_device(&self, device: CUdevice) -> Outcome {
        (0..self.machine.devices).contains(&device).then_some(()).ok_or(Code::INVALID_DEVICE)
    }

    pub fn cuInit(&mut self, _: c_uint) -> Outcome {
        if self.machine.devices == 0 {
            self.log("no device was found");
            return Err(Code::NO_DEVICE);
        }
        self.copy.is_started = true;
        // The driver has the handles of the primary contexts from the start.
        (0..self.machine.devices).for_each(|device| _ = self.primary(device));
        Ok(())
    }

    pub unsafe fn cuDriverGetVersion(&mut self, version: *mut c_int) -> Outcome {
        let number = if self.machine.profile == Profile::OldDriver { 11040 } else { 13000 };
        unsafe { version.put(number) }
    }

    pub unsafe fn cuLogsDumpToMemory(
        &mut self,
        _: *mut c_uint,
        buffer: *mut c_char,
        size: *mut usize,
        _: c_uint,
    ) -> Outcome {
        unsafe { size.put(put_text(buffer, *size, &self.copy.log)?) }
    }

    pub unsafe fn cuDeviceGetCount(&mut self, count: *mut c_int) -> Outcome {
        unsafe { count.put(self.machine.devices) }
    }

    pub unsafe fn cuDeviceGet(&mut self, device: *mut CUdevice, ordinal: c_int) -> Outcome {
        self.check_device(ordinal)?;
        unsafe { device.put(ordinal) }
    }

    pub unsafe fn cuDeviceGetName(
        &mut self,
        name: *mut c_char,
        capacity: c_int,
        device: CUdevice,
    ) -> Outcome {
        self.check_device(device)?;
        unsafe { put_text(name, capacity.max(0) as usize, "Simulated GPU") }.map(drop)
    }

    pub unsafe fn cuDeviceGetUuid_v2(&mut self, uuid: *mut CUuuid, device: CUdevice) -> Outcome {
        self.check_device(device)?;
        let mut bytes = *b"simulated gpu\0\0\0";
        bytes[15] = device as u8;
        unsafe { uuid.put(CUuuid { bytes }) }
    }

    pub unsafe fn cuDeviceTotalMem_v2(&mut self, bytes: *mut usize, device: CUdevice) -> Outcome {
        self.check_device(device)?;
        unsafe { bytes.put(self.machine.memory) }
    }

    pub unsafe fn cuDeviceGetAttribute(
        &mut self,
        value: *mut c_int,
        attribute: c_uint,
        device: CUdevice,
    ) -> Outcome {
        self.check_device(device)?;
        let last = if self.machine.profile == Profile::OldDriver { 119 } else { 147 };
        if !(1..=last).contains(&attribute) || self.machine.unknown_attributes.contains(&attribute)
        {
            return Err(Code::INVALID_VALUE);
        }
        unsafe { value.put(self.machine.attribute(attribute)) }
    }
}
