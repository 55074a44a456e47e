//! Allocating, registering, copying and filling.

use super::{Call, Out, Outcome};
use crate::address_space::PAGE;
use crate::handles::Id;
use crate::memory::{Backing, READ, Region, WRITE};
use crate::profile::Profile;
use crate::world::{Operation, Thing};
use relight_sys::Code;
use relight_sys::types::*;
use std::ffi::{c_uint, c_void};

const FIRST_ADDRESS: Id = 0x1000_0000_0000;

/// Allocations are this far apart, so that an overrun finds nothing.
const GAP: Id = 1 << 16;

impl Call<'_> {
    pub(super) fn take_addresses(&mut self, bytes: usize) -> Id {
        let memory = &mut self.copy.memory;
        memory.freed.get_mut(&bytes).and_then(Vec::pop).unwrap_or_else(|| {
            let address = FIRST_ADDRESS + memory.spent;
            memory.spent += (bytes as Id).next_multiple_of(GAP) + GAP;
            address
        })
    }

    pub(super) fn add_region(
        &mut self,
        address: Id,
        bytes: usize,
        backing: Backing,
        device: CUdevice,
        context: Option<Id>,
    ) {
        let memory = &mut self.copy.memory;
        memory.regions_made += 1;
        let access = if matches!(backing, Backing::Mapped(..)) { 0 } else { WRITE };
        let region = Region {
            bytes,
            backing,
            device,
            context,
            access,
            readers: Vec::new(),
            identity: memory.regions_made,
        };
        memory.regions.insert(address, region);
    }

    pub(super) fn allocate(&mut self, bytes: usize, context: Option<Id>) -> Outcome<Id> {
        self.allocate_at(bytes, context, |call| call.borrow_pages(bytes))
    }

    /// Allocates a module's variable, where it moves with a restart if the real driver's would.
    pub(super) fn allocate_variable(&mut self, bytes: usize, context: Id) -> Outcome<Id> {
        self.allocate_at(bytes, Some(context), |call| {
            let borrowed = &mut call.copy.memory.borrowed;
            call.machine.borrows_addresses.then(|| borrowed.take_variable(bytes as Id))?
        })
    }

    /// Whole pages share their addresses with variables.
    pub(super) fn borrow_pages(&mut self, bytes: usize) -> Option<Id> {
        let is_whole = self.machine.borrows_addresses && (bytes as Id).is_multiple_of(PAGE);
        is_whole.then(|| self.copy.memory.borrowed.take_pages(bytes as Id))?
    }

    pub(super) fn allocate_at(
        &mut self,
        bytes: usize,
        context: Option<Id>,
        borrow: impl FnOnce(&mut Self) -> Option<Id>,
    ) -> Outcome<Id> {
        let device = self.device()?;
        if bytes == 0 {
            return Err(Code::INVALID_VALUE);
        }
        self.charge(device, bytes)?;
        let Ok(contents) = bytemuck::try_zeroed_vec(bytes) else {
            self.refund(device, bytes);
            return Err(Code::OUT_OF_MEMORY);
        };
        let address = borrow(self).unwrap_or_else(|| self.take_addresses(bytes));
        self.add_region(address, bytes, Backing::Device(contents), device, context);
        Ok(address)
    }

    pub fn release_region(&mut self, address: Id) {
        if let Some(Region { backing: Backing::Device(_), bytes, device, .. }) =
            self.copy.memory.regions.remove(&address)
        {
            self.refund(device, bytes);
            if !self.copy.memory.borrowed.give_back(address) {
                self.copy.memory.freed.entry(bytes).or_default().push(address);
            }
        }
    }

    pub(super) fn is_allocation(&self, address: Id) -> bool {
        matches!(
            self.copy.memory.regions.get(&address),
            Some(Region { backing: Backing::Device(_), .. })
        )
    }

    fn locate(&mut self, address: Id, bytes: usize, access: u32) -> Outcome<*mut u8> {
        self.copy.memory.locate(address, bytes, access).map_err(|_| {
            self.misuse(&format!("{bytes} bytes at {address:#x} are not within an allocation"));
            Code::INVALID_VALUE
        })
    }

    /// A copy with pageable memory waits for the stream and is done at once; one with
    /// registered memory is queued.
    unsafe fn transfer(
        &mut self,
        device: Id,
        host: *mut u8,
        bytes: usize,
        stream: CUstream,
        access: u32,
    ) -> Outcome {
        self.stream(stream)?;
        self.locate(device, bytes, access)?;
        if self.copy.memory.locate(host as Id, bytes, READ) == Ok(host) {
            let (to, from) =
                if access == WRITE { (device, host as Id) } else { (host as Id, device) };
            return self.enqueue(stream, Operation::Copy { to, from, bytes });
        }
        unsafe { self.transfer_now(device, host, bytes, stream, access) }
    }

    unsafe fn transfer_now(
        &mut self,
        device: Id,
        host: *mut u8,
        bytes: usize,
        stream: CUstream,
        access: u32,
    ) -> Outcome {
        self.cuStreamSynchronize(stream)?;
        let device = self.locate(device, bytes, access)?;
        unsafe {
            if access == WRITE {
                device.copy_from(host, bytes)
            } else {
                device.copy_to(host, bytes)
            }
        };
        Ok(())
    }

    fn fill(
        &mut self,
        to: Id,
        pattern: Vec<u8>,
        stride: usize,
        count: usize,
        stream: CUstream,
    ) -> Outcome {
        self.stream(stream)?;
        let Some(last) = count.checked_sub(1) else { return Ok(()) };
        self.locate(to, stride * last + pattern.len(), WRITE)?;
        self.enqueue(stream, Operation::Fill { to, pattern, stride, count })
    }

    pub unsafe fn cuMemGetInfo_v2(&mut self, free: *mut usize, total: *mut usize) -> Outcome {
        let device = self.device()?;
        unsafe { free.put(self.machine.free_on(device)).and(total.put(self.machine.memory)) }
    }

    pub unsafe fn cuMemAlloc_v2(&mut self, address: *mut CUdeviceptr, bytes: usize) -> Outcome {
        let context = self.context()?;
        self.disturb_captures()?;
        unsafe { address.put(self.allocate(bytes, Some(context))?) }
    }

    /// The host cannot reach it: only its life is simulated.
    pub unsafe fn cuMemAllocManaged(
        &mut self,
        address: *mut Id,
        bytes: usize,
        _: c_uint,
    ) -> Outcome {
        unsafe { self.cuMemAlloc_v2(address, bytes) }
    }

    pub fn cuMemFree_v2(&mut self, address: CUdeviceptr) -> Outcome {
        self.bound()?;
        if !self.is_allocation(address) {
            self.misuse(&format!("{address:#x} is not allocated"));
            return Err(Code::INVALID_VALUE);
        }
        self.disturb_captures()?;
        let is_pooled = self.copy.memory.regions[&address].context.is_none();
        let state = if is_pooled { self.context() } else { self.idle_context() };
        // The old driver frees in a poisoned context, though it still returns the fault's code.
        if state.is_ok()
            || state != Err(super::BLOCKED) && self.machine.profile == Profile::OldDriver
        {
            self.release_region(address);
        }
        state.map(drop)
    }

    pub fn cuMemHostRegister_v2(&mut self, host: *mut c_void, bytes: usize, _: c_uint) -> Outcome {
        let (context, device) = (self.context()?, self.device()?);
        self.disturb_captures()?;
        let before = self.copy.memory.regions.range(..host as Id + bytes as Id).next_back();
        if before.is_some_and(|(start, region)| start + region.bytes as Id > host as Id) {
            return Err(Code::HOST_MEMORY_ALREADY_REGISTERED);
        }
        self.add_region(host as Id, bytes, Backing::Host, device, Some(context));
        Ok(())
    }

    pub fn cuMemHostUnregister(&mut self, host: *mut c_void) -> Outcome {
        self.idle_context()?;
        if self.copy.memory.regions.remove(&(host as Id)).is_none() {
            self.misuse("the memory is not registered");
            return Err(Code::HOST_MEMORY_NOT_REGISTERED);
        }
        Ok(())
    }

    pub unsafe fn cuMemHostGetDevicePointer_v2(
        &mut self,
        address: *mut CUdeviceptr,
        host: *mut c_void,
        _: c_uint,
    ) -> Outcome {
        self.context()?;
        self.locate(host as Id, 1, READ)?;
        unsafe { address.put(host as Id) }
    }

    pub unsafe fn cuMemcpyHtoDAsync_v2(
        &mut self,
        to: CUdeviceptr,
        from: *const c_void,
        bytes: usize,
        stream: CUstream,
    ) -> Outcome {
        unsafe { self.transfer(to, from.cast_mut().cast(), bytes, stream, WRITE) }
    }

    pub unsafe fn cuMemcpyDtoHAsync_v2(
        &mut self,
        to: *mut c_void,
        from: CUdeviceptr,
        bytes: usize,
        stream: CUstream,
    ) -> Outcome {
        unsafe { self.transfer(from, to.cast(), bytes, stream, READ) }
    }

    pub unsafe fn cuMemcpyHtoD_v2(&mut self, to: Id, from: *const c_void, bytes: usize) -> Outcome {
        unsafe { self.transfer_now(to, from.cast_mut().cast(), bytes, std::ptr::null_mut(), WRITE) }
    }

    pub unsafe fn cuMemcpyDtoH_v2(&mut self, to: *mut c_void, from: Id, bytes: usize) -> Outcome {
        unsafe { self.transfer_now(from, to.cast(), bytes, std::ptr::null_mut(), READ) }
    }

    pub fn cuMemcpyDtoDAsync_v2(
        &mut self,
        to: CUdeviceptr,
        from: CUdeviceptr,
        bytes: usize,
        stream: CUstream,
    ) -> Outcome {
        self.check_reach(to, from)?;
        self.queue_copy(to, from, bytes, stream)
    }

    /// Between two GPUs, mapped memory must have been opened to the other.
    pub(super) fn check_reach(&self, to: Id, from: Id) -> Outcome {
        let mapping = |address| {
            let (start, region) = self.copy.memory.regions.range(..=address).next_back()?;
            let is_in = address - start < region.bytes as Id;
            (is_in && matches!(region.backing, Backing::Mapped(..))).then_some(&region.readers)
        };
        if let (Some(to), Some(from)) = (mapping(to), mapping(from))
            && !to.iter().any(|device| from.contains(device))
        {
            return Err(Code::INVALID_VALUE);
        }
        Ok(())
    }

    fn queue_copy(&mut self, to: Id, from: Id, bytes: usize, stream: CUstream) -> Outcome {
        self.stream(stream)?;
        self.locate(to, bytes, WRITE)?;
        self.locate(from, bytes, READ)?;
        self.enqueue(stream, Operation::Copy { to, from, bytes })
    }

    /// The first row's address and the pitch, for one side of a copy in two dimensions. Host memory
    /// must be registered.
    fn rows(&mut self, side: Side2D, extent: [usize; 2], access: u32) -> Outcome<(Id, usize)> {
        let (Side2D { position: [x, y], pitch, .. }, [width, height]) = (side, extent);
        let base = match side.memoryType {
            CU_MEMORYTYPE_HOST => side.host,
            CU_MEMORYTYPE_DEVICE => side.device,
            _ => return Err(Code::NOT_SUPPORTED),
        };
        let widest = self.machine.attribute(CU_DEVICE_ATTRIBUTE_MAX_PITCH) as usize;
        if !(x + width..=widest).contains(&pitch) {
            return Err(Code::INVALID_VALUE);
        }
        let first = (base + y * pitch + x) as Id;
        self.locate(first, pitch * height.saturating_sub(1) + width, access)?;
        Ok((first, pitch))
    }

    pub unsafe fn cuMemcpy2DAsync_v2(
        &mut self,
        copy: *const CUDA_MEMCPY2D,
        stream: CUstream,
    ) -> Outcome {
        self.stream(stream)?;
        let CUDA_MEMCPY2D { src, dst, extent: extent @ [width, height] } = unsafe { *copy };
        let (to, from) = (self.rows(dst, extent, WRITE)?, self.rows(src, extent, READ)?);
        self.check_reach(to.0, from.0)?;
        self.enqueue(stream, Operation::CopyRows { to, from, width, height })
    }

    pub fn cuMemcpyPeerAsync(
        &mut self,
        to: CUdeviceptr,
        to_context: CUcontext,
        from: CUdeviceptr,
        from_context: CUcontext,
        bytes: usize,
        stream: CUstream,
    ) -> Outcome {
        for (address, context) in [(to, to_context as Id), (from, from_context as Id)] {
            self.check_context(context)?;
            let region = self.copy.memory.regions.range(..=address).next_back();
            if region.and_then(|(_, region)| region.context).is_some_and(|it| it != context) {
                return Err(self.misuse(&format!("{address:#x} is another context's memory")));
            }
        }
        self.queue_copy(to, from, bytes, stream)
    }

    pub fn cuMemsetD8Async(
        &mut self,
        to: CUdeviceptr,
        value: u8,
        count: usize,
        stream: CUstream,
    ) -> Outcome {
        self.fill(to, vec![value], 1, count, stream)
    }

    pub fn cuMemsetD2D8Async(
        &mut self,
        to: CUdeviceptr,
        pitch: usize,
        value: u8,
        width: usize,
        height: usize,
        stream: CUstream,
    ) -> Outcome {
        self.fill(to, vec![value; width], pitch, height, stream)
    }

    pub fn cuMemsetD32Async(
        &mut self,
        to: CUdeviceptr,
        value: c_uint,
        count: usize,
        stream: CUstream,
    ) -> Outcome {
        self.fill(to, value.to_ne_bytes().into(), 4, count, stream)
    }

    fn check_pool(&mut self, pool: CUmemoryPool) -> Outcome {
        self.thing(pool as Id, |thing| matches!(thing, Thing::Pool).then_some(()))
    }

    pub unsafe fn cuMemPoolCreate(
        &mut self,
        pool: *mut CUmemoryPool,
        _: *const CUmemPoolProps,
    ) -> Outcome {
        self.any_context()?;
        unsafe { pool.put(self.add(None, Thing::Pool) as _) }
    }

    pub fn cuMemPoolDestroy(&mut self, pool: CUmemoryPool) -> Outcome {
        self.remove(pool as Id, |thing| matches!(thing, Thing::Pool)).map(drop)
    }

    pub fn cuMemPoolTrimTo(&mut self, pool: CUmemoryPool, _: usize) -> Outcome {
        self.check_pool(pool)
    }

    pub fn cuMemPoolSetAttribute(
        &mut self,
        pool: CUmemoryPool,
        _: c_uint,
        _: *mut c_void,
    ) -> Outcome {
        self.check_pool(pool)
    }

    /// Pool memory belongs to no context, and so outlives a reset.
    pub unsafe fn cuMemAllocFromPoolAsync(
        &mut self,
        address: *mut CUdeviceptr,
        bytes: usize,
        pool: CUmemoryPool,
        stream: CUstream,
    ) -> Outcome {
        self.check_pool(pool)?;
        self.stream(stream)?;
        unsafe { address.put(self.allocate(bytes, None)?) }
    }

    pub fn cuMemFreeAsync(&mut self, address: CUdeviceptr, stream: CUstream) -> Outcome {
        self.stream(stream)?;
        self.locate(address, 1, READ)?;
        self.enqueue(stream, Operation::Free(address))
    }
}
