//! The addresses and the physical memory that all kept device memory is made of.

use super::holder::{Held, Holder};
use crate::driver::settings::{SETTINGS, say};
use crate::driver::types::Pointer;
use crate::driver::{Failure, Function, Outcome, api, library, state};
use relight::Code;
use relight_sys::drop_in_types::*;
use relight_sys::ranges::Ranges;
use relight_sys::types::*;
use std::collections::BTreeMap;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// 16 TiB, above the crate's durable addresses. Linux places nothing here unasked, except in its
/// legacy layout.
pub const ADDRESSES: Range<usize> = 0x3000_0000_0000..0x4000_0000_0000;

const DESCRIPTOR: u32 = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

static SPANS_DEVICES: AtomicBool = AtomicBool::new(false);

/// Whether memory has been asked for on more than one device.
#[inline]
pub fn spans_devices() -> bool {
    SPANS_DEVICES.load(Relaxed)
}

/// Physical memory that a restart cannot take away.
pub struct Physical(Held);

/// How to make ordinary memory on a device.
#[derive(Clone, Copy)]
pub struct Device {
    pub properties: CUmemAllocationProp,
    pub page: usize,
}

pub struct Store {
    free: Ranges,
    /// Whether any address has been handed out, and whether the present driver has them reserved.
    is_used: bool,
    is_reserved: bool,
    /// Ranges that a driver with a fault would not unmap. They are free after its restart.
    stranded: Vec<Range<usize>>,
    holder: Holder,
    devices: BTreeMap<i32, Option<Device>>,
}

impl Default for Store {
    fn default() -> Store {
        let free = Ranges::from(ADDRESSES);
        let (stranded, holder, devices) = Default::default();
        Store { free, is_used: false, is_reserved: false, stranded, holder, devices }
    }
}

pub fn read_write(device: i32) -> CUmemAccessDesc {
    let location = CUmemLocation { type_: CU_MEM_LOCATION_TYPE_DEVICE, id: device };
    CUmemAccessDesc { location, flags: CU_MEM_ACCESS_FLAGS_PROT_READWRITE }
}

/// Replaces what `access` says of each of these places.
pub fn update_access(access: &mut Vec<CUmemAccessDesc>, changes: &[CUmemAccessDesc]) {
    for change in changes {
        let place = |it: &CUmemAccessDesc| (it.location.type_, it.location.id);
        access.retain(|known| place(known) != place(change));
        access.extend(Some(change).filter(|change| change.flags != 0));
    }
}

/// # Safety
/// The range must be mapped.
pub unsafe fn set_access(range: &Range<usize>, access: &[CUmemAccessDesc]) -> Outcome {
    match access.len() {
        0 => Ok(()),
        // SAFETY: passed on to the caller.
        count => unsafe { cu!(cuMemSetAccess(range.start, range.len(), access, count)) },
    }
}

/// A code cannot say that the process is out of descriptors, so a message does.
fn without_descriptor(error: std::io::Error) -> Failure {
    say(format_args!(
        "the descriptor of kept memory could not be held or passed: {error}; raise the limit on \
         open files, or run with --plain-memory"
    ));
    Code::OPERATING_SYSTEM.into()
}

impl Store {
    /// Nothing, if memory on this device is left to the driver.
    pub fn device(&mut self, device: i32) -> Option<Device> {
        if SETTINGS.plain_memory {
            return None;
        }
        if let Some(&known) = self.devices.get(&device) {
            return known;
        }
        let has = |attribute| api::attribute(attribute, device) != 0;
        let properties = CUmemAllocationProp {
            type_: CU_MEM_ALLOCATION_TYPE_PINNED,
            location: read_write(device).location,
            // Network cards can reach the driver's own allocations, so they must reach these.
            allocFlags: [
                0,
                has(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED).into(),
                0,
                0,
                0,
                0,
                0,
                0,
            ],
            ..CUmemAllocationProp::default()
        };
        let mut page = 0usize;
        // SAFETY: the pointers are to live values.
        let is_able = has(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED)
            && unsafe { cu!(cuMemGetAllocationGranularity(&mut page, &properties, 0)) }.is_ok();
        let found = (is_able && page > 0).then_some(Device { properties, page });
        // A driver that went down meanwhile has said nothing of the device.
        if !state::is_down() {
            self.devices.insert(device, found);
            SPANS_DEVICES.store(self.devices.len() > 1, Relaxed);
        }
        found
    }

    fn reserve(&mut self) -> Outcome {
        if !self.is_reserved {
            reserve_at(&ADDRESSES).inspect_err(|failure| {
                if failure.code == Code::OUT_OF_MEMORY {
                    say("the addresses of kept memory could not be reserved; lift the limit on \
                         address space (ulimit -v), do without setarch -L, or run with --plain-memory");
                }
            })?;
            (self.is_used, self.is_reserved) = (true, true);
        }
        Ok(())
    }

    /// Takes `bytes` of addresses, at `hint` if that is free.
    pub fn take_addresses(
        &mut self,
        bytes: usize,
        alignment: usize,
        hint: usize,
    ) -> Outcome<usize> {
        self.reserve()?;
        if ADDRESSES.contains(&hint) && self.free.take_exactly(hint..hint.saturating_add(bytes)) {
            return Ok(hint);
        }
        self.free.take(bytes, alignment).ok_or(Code::OUT_OF_MEMORY.into())
    }

    pub fn give_back_addresses(&mut self, range: Range<usize>, is_unmapped: bool) {
        if is_unmapped { _ = self.free.add(range) } else { self.stranded.push(range) }
    }

    /// Returns the memory, and the driver's handle of it, which the caller must release.
    pub fn create(
        &mut self,
        bytes: usize,
        mut properties: CUmemAllocationProp,
    ) -> Outcome<(Physical, usize)> {
        properties.requestedHandleTypes |= DESCRIPTOR;
        let mut handle = 0usize;
        // SAFETY: the pointers are to live values.
        unsafe { cu!(cuMemCreate(&mut handle, bytes, &properties, 0)) }?;
        Ok((self.export(handle)?, handle))
    }

    /// Keeps what a new handle stands for. If that fails, the handle is released.
    pub fn export(&mut self, handle: usize) -> Outcome<Physical> {
        let mut exported = -1i32;
        // SAFETY: the pointer is to a live value, and a descriptor that is exported is new.
        unsafe {
            let held = cu!(cuMemExportToShareableHandle(&mut exported, handle, DESCRIPTOR, 0))
                .and_then(|()| {
                    library::copy().inspect(|copy| copy.disown(exported));
                    let descriptor = OwnedFd::from_raw_fd(exported);
                    // A kill that came before the descriptor was ours has replaced it.
                    if state::has(state::CUT) {
                        return Err(state::failing_code().into());
                    }
                    self.hold(descriptor.as_fd())
                });
            held.inspect_err(|_| _ = cu!(cuMemRelease(handle)))
        }
    }

    /// Keeps the memory that a descriptor stands for.
    pub fn hold(&mut self, descriptor: BorrowedFd<'_>) -> Outcome<Physical> {
        self.holder.keep(descriptor).map(Physical).map_err(without_descriptor)
    }

    /// As `create`, for memory that exists, and that may be another process's.
    pub fn adopt(&mut self, descriptor: BorrowedFd<'_>) -> Outcome<(Physical, usize)> {
        let handle = import(descriptor)?;
        // SAFETY: the handle is new.
        let release = |_: &_| _ = unsafe { cu!(cuMemRelease(handle)) };
        Ok((self.hold(descriptor).inspect_err(release)?, handle))
    }

    pub fn descriptor_of(&self, physical: &Physical) -> Outcome<OwnedFd> {
        self.holder.lend(&physical.0).map_err(without_descriptor)
    }

    /// Gives a restarted driver the memory, and returns its handle.
    pub fn import(&self, physical: &Physical) -> Outcome<usize> {
        import(self.descriptor_of(physical)?.as_fd())
    }

    /// `import` for many, each at the time that its handle is taken.
    pub fn import_each<'a>(
        &'a mut self,
        all: impl Iterator<Item = &'a Physical>,
    ) -> impl Iterator<Item = Outcome<usize>> {
        let loans = self.holder.lend_each(all.map(|physical| &physical.0).collect());
        loans.map(|loan| import(loan.map_err(without_descriptor)?.as_fd()))
    }

    pub fn destroy(&mut self, physical: Physical) {
        self.holder.close(physical.0);
    }

    pub fn note_restart(&mut self) {
        self.is_reserved = false;
        self.stranded.drain(..).for_each(|range| _ = self.free.add(range));
    }

    pub fn restore(&mut self) -> Outcome {
        if self.is_used { self.reserve() } else { Ok(()) }
    }
}

fn import(descriptor: BorrowedFd<'_>) -> Outcome<usize> {
    let (number, mut handle) = (Pointer(descriptor.as_raw_fd() as usize), 0usize);
    // SAFETY: the pointer is to a live value, and the descriptor is open.
    unsafe { cu!(cuMemImportFromShareableHandle(&mut handle, number, DESCRIPTOR)) }.map(|()| handle)
}

/// Reserves just these addresses, or fails.
pub fn reserve_at(range: &Range<usize>) -> Outcome {
    let mut start = 0usize;
    // SAFETY: the pointer is to a live word, and only what was just reserved is freed.
    unsafe {
        cu!(cuMemAddressReserve(&mut start, range.len(), 0, range.start, 0))?;
        if start != range.start {
            cu!(cuMemAddressFree(start, range.len()))?;
            return Function::cuMemAddressReserve.check(Code::OUT_OF_MEMORY);
        }
    }
    Ok(())
}
