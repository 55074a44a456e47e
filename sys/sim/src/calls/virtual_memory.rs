//! Virtual memory. An allocation is a memory file, so that it really outlives its copy and can
//! really be passed to another process.

use super::{Call, Out, Outcome};
use crate::handles::Id;
use crate::memory::{Backing, Charge, Region};
use crate::world::Thing;
use relight_sys::Code;
use relight_sys::types::*;
use std::ffi::{c_uint, c_void};
use std::fs::File;
use std::sync::Arc;

const PAGE: usize = 2 << 20;

#[cfg(target_os = "linux")]
mod descriptors {
    use std::fs::File;
    use std::os::fd::{BorrowedFd, FromRawFd, IntoRawFd};

    pub fn create() -> Option<File> {
        // SAFETY: the name is a C string, and a new descriptor is nobody else's.
        unsafe {
            let fd = libc::memfd_create(c"simulated-device-memory".as_ptr(), libc::MFD_CLOEXEC);
            (fd >= 0).then(|| File::from_raw_fd(fd))
        }
    }

    pub fn export(file: &File) -> Option<i32> {
        file.try_clone().ok().map(File::into_raw_fd)
    }

    /// # Safety
    /// The descriptor must be open.
    pub unsafe fn import(fd: i32) -> Option<File> {
        // SAFETY: passed on to the caller.
        unsafe { BorrowedFd::borrow_raw(fd) }.try_clone_to_owned().ok().map(File::from)
    }
}

#[cfg(not(target_os = "linux"))]
mod descriptors {
    use std::fs::File;

    pub fn create() -> Option<File> {
        None
    }

    pub fn export(_: &File) -> Option<i32> {
        None
    }

    pub unsafe fn import(_: i32) -> Option<File> {
        None
    }
}

impl Call<'_> {
    pub(super) fn allocation(&mut self, handle: Id) -> Outcome<(Arc<File>, Arc<Charge>)> {
        self.thing(handle, |thing| match thing {
            Thing::Allocation(file, charge) => Some((file.clone(), charge.clone())),
            _ => None,
        })
    }

    fn let_go(&mut self, charge: Arc<Charge>) {
        Arc::into_inner(charge).inspect(|last| self.refund(last.device, last.bytes));
    }

    pub unsafe fn cuMemGetAllocationGranularity(
        &mut self,
        bytes: *mut usize,
        _: *const CUmemAllocationProp,
        _: c_uint,
    ) -> Outcome {
        unsafe { bytes.put(PAGE) }
    }

    /// It counts against the device only while this handle is held or mapped.
    pub unsafe fn cuMemCreate(
        &mut self,
        handle: *mut CUmemGenericAllocationHandle,
        bytes: usize,
        properties: *const CUmemAllocationProp,
        _: u64,
    ) -> Outcome {
        self.any_context()?;
        let device = unsafe { (*properties).location.id };
        if bytes == 0 || !bytes.is_multiple_of(PAGE) {
            return Err(Code::INVALID_VALUE);
        }
        let file = descriptors::create().filter(|file| file.set_len(bytes as u64).is_ok());
        let file = Arc::new(file.ok_or(Code::OPERATING_SYSTEM)?);
        self.charge(device, bytes)?;
        unsafe {
            handle.put(self.add(None, Thing::Allocation(file, Arc::new(Charge { device, bytes }))))
        }
    }

    pub fn cuMemRelease(&mut self, handle: CUmemGenericAllocationHandle) -> Outcome {
        if let Thing::Allocation(_, charge) =
            self.remove(handle, |it| matches!(it, Thing::Allocation(..)))?
        {
            self.let_go(charge);
        }
        Ok(())
    }

    pub unsafe fn cuMemExportToShareableHandle(
        &mut self,
        shareable: *mut c_void,
        handle: CUmemGenericAllocationHandle,
        _: c_uint,
        _: u64,
    ) -> Outcome {
        let fd = descriptors::export(&self.allocation(handle)?.0).ok_or(Code::OPERATING_SYSTEM)?;
        unsafe { shareable.cast::<i32>().put(fd) }
    }

    pub unsafe fn cuMemImportFromShareableHandle(
        &mut self,
        handle: *mut CUmemGenericAllocationHandle,
        shareable: *mut c_void,
        _: c_uint,
    ) -> Outcome {
        self.any_context()?;
        let charge = Arc::new(Charge { device: 0, bytes: 0 });
        let file =
            unsafe { descriptors::import(shareable as i32) }.ok_or(Code::OPERATING_SYSTEM)?;
        unsafe { handle.put(self.add(None, Thing::Allocation(Arc::new(file), charge))) }
    }

    pub unsafe fn cuMemAddressReserve(
        &mut self,
        address: *mut CUdeviceptr,
        bytes: usize,
        _: usize,
        hint: CUdeviceptr,
        _: u64,
    ) -> Outcome {
        self.any_context()?;
        let before = self.copy.reserved.range(..hint + bytes as Id).next_back();
        let is_free =
            hint != 0 && before.is_none_or(|(start, length)| start + *length as Id <= hint);
        // As in the real driver, a gap among its own addresses is filled before a hint is heeded.
        const OWN_GAP: Id = 0x0F00_0000_0000;
        let start = if let Some(start) = (hint == 0).then(|| self.borrow_pages(bytes)).flatten() {
            start
        } else if bytes <= 64 << 20 && !self.copy.reserved.contains_key(&OWN_GAP) {
            OWN_GAP
        } else if is_free {
            hint
        } else {
            self.take_addresses(bytes)
        };
        self.copy.reserved.insert(start, bytes);
        unsafe { address.put(start) }
    }

    pub fn cuMemAddressFree(&mut self, address: CUdeviceptr, bytes: usize) -> Outcome {
        if self.copy.memory.regions.contains_key(&address)
            || self.copy.reserved.remove(&address) != Some(bytes)
        {
            return Err(self.misuse("the addresses are mapped, or not reserved"));
        }
        self.copy.memory.borrowed.give_back(address);
        Ok(())
    }

    pub fn cuMemMap(
        &mut self,
        address: CUdeviceptr,
        bytes: usize,
        _: usize,
        handle: CUmemGenericAllocationHandle,
        _: u64,
    ) -> Outcome {
        let (file, charge) = self.allocation(handle)?;
        let file = self.copy.teams.get(&handle).cloned().flatten().unwrap_or(file);
        let (device, around) = (charge.device, self.copy.reserved.range(..=address).next_back());
        if around.is_none_or(|(start, &reserved)| start + (reserved as Id) < address + bytes as Id)
        {
            return Err(self.misuse("the addresses are not reserved"));
        }
        let map = memmap2::MmapRaw::map_raw(&*file).ok().filter(|map| map.len() >= bytes);
        self.add_region(
            address,
            bytes,
            Backing::Mapped(map.ok_or(Code::INVALID_VALUE)?, charge),
            device,
            None,
        );
        Ok(())
    }

    pub fn cuMemUnmap(&mut self, address: CUdeviceptr, _: usize) -> Outcome {
        self.copy.poison.map_or(Ok(()), Err)?;
        match self.copy.memory.regions.remove(&address) {
            Some(Region { backing: Backing::Mapped(_, charge), .. }) => self.let_go(charge),
            _ => return Err(self.misuse("the addresses are not mapped")),
        }
        Ok(())
    }

    pub unsafe fn cuMemSetAccess(
        &mut self,
        address: CUdeviceptr,
        _: usize,
        access: *const CUmemAccessDesc,
        count: usize,
    ) -> Outcome {
        self.any_context()?;
        let region = self.copy.memory.regions.get_mut(&address).ok_or(Code::INVALID_VALUE)?;
        for change in unsafe { std::slice::from_raw_parts(access, count) } {
            region.access = change.flags;
            region.readers.push(change.location.id);
        }
        Ok(())
    }

    pub unsafe fn cuMemGetAccess(
        &mut self,
        flags: *mut u64,
        location: *const CUmemLocation,
        address: Id,
    ) -> Outcome {
        let (_, region) =
            self.copy.memory.regions.range(..=address).next_back().ok_or(Code::INVALID_VALUE)?;
        unsafe {
            flags.put(if region.readers.contains(&(*location).id) {
                region.access.into()
            } else {
                0
            })
        }
    }
}
