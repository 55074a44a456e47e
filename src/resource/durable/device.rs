//! Device memory that a descriptor holds.

use super::addresses::{Reservation, span};
use super::store::{Backing, Store};
use crate::context::{Handle, Mapping, Object};
use crate::resource::debug_as;
use crate::resource::sizes::bytes_for;
use crate::{Context, DeviceBuffer, Error, Result};
use bytemuck::Pod;
use relight_sys::types::*;
use relight_sys::{Api, CallError, Code};
use std::marker::PhantomData;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::Arc;

/// What kernels may do with durable device memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Access {
    /// A store to it is a fault, so no wild store can damage it.
    ReadOnly,
    /// After a fault or a kill it is [suspect](DurableBuffer::is_suspect).
    ReadWrite,
}

/// Device memory that outlives its context. Any later context on that GPU can attach it, at the
/// same address and without a copy. Clones share it.
///
/// It is freed when the last clone and attachment have gone. Until then it holds the GPU open.
#[derive(Clone)]
pub struct DurableBuffer<T> {
    pub(crate) store: Arc<Store>,
    address: u64,
    len: usize,
    values: PhantomData<T>,
}

debug_as!(DurableBuffer<T>, address, len);

impl<T: Pod> DurableBuffer<T> {
    /// Allocates room for `len` values on the context's GPU, in whole pages of typically 2 MiB.
    /// Their contents are unspecified.
    ///
    /// # Errors
    /// As [`Context::alloc`], or if the device cannot export memory.
    #[doc(alias = "cuMemCreate", alias = "cuMemExportToShareableHandle")]
    #[track_caller]
    pub fn new(context: &Context, len: usize) -> Result<Self> {
        let (generation, bytes) = (context.current()?, bytes_for::<T>(len)?);
        if context.attribute(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED)? == 0
        {
            return Error::invalid("this GPU cannot export memory; use DurableHost instead");
        }
        let properties = CUmemAllocationProp {
            type_: CU_MEM_ALLOCATION_TYPE_PINNED,
            requestedHandleTypes: CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
            location: generation.location(),
            ..Default::default()
        };
        let mut page = 0;
        generation.domain.call(|api| {
            // SAFETY: both pointers are to live values.
            unsafe { api.cuMemGetAllocationGranularity(&mut page, &properties, 0) }
        })?;
        let mapped_bytes = bytes.next_multiple_of(page.max(1));
        let Some(reservation) = Reservation::anywhere(mapped_bytes) else {
            return Error::invalid("durable memory has 10 TiB of addresses in all; ask for less");
        };
        let (_in_ledger, allocation) = Handle::create(generation.clone(), |api| {
            let mut allocation = 0;
            // SAFETY: both pointers are to live values.
            unsafe { api.cuMemCreate(&mut allocation, mapped_bytes, &properties, 0) }?;
            let unmapped =
                Mapping { allocation: Some(allocation), bytes: mapped_bytes, ..Default::default() };
            Ok((Object::Mapping(Box::new(unmapped)), allocation))
        })?;
        crate::stdio::fill_closed_streams();
        let descriptor = generation.domain.call_blocking(|api| {
            let (mut fd, kind) = (-1, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
            // SAFETY: the allocation is alive, and on success the driver hands over a descriptor,
            // which a private copy is told no longer to count as its own.
            unsafe {
                api.cuMemExportToShareableHandle((&raw mut fd).cast(), allocation, kind, 0)?;
                if fd < 0 {
                    CallError::check("cuMemExportToShareableHandle", Code::OPERATING_SYSTEM)?;
                }
                generation.domain.copy.iter().for_each(|copy| copy.disown(fd));
                libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC);
                Ok(OwnedFd::from_raw_fd(fd))
            }
        })?;
        let (address, uuid) = (reservation.address(), generation.device.uuid.clone());
        let backing = Backing::Device { address, mapped_bytes, uuid };
        let store = Store::reserved(descriptor, bytes, backing, true, Some(reservation));
        Ok(DurableBuffer::of(store, address))
    }

    /// Allocates a buffer and writes `values` into it. A supervisor's first set-up can do this, and
    /// keep the buffer for the later ones, as `examples/server` does.
    ///
    /// # Errors
    /// As [`DurableBuffer::new`] and [`Stream::write`](crate::Stream::write).
    #[track_caller]
    pub fn upload(context: &Context, values: &[T]) -> Result<Self> {
        let buffer = DurableBuffer::new(context, values.len())?;
        context.create_stream()?.write(&buffer.attach(context, Access::ReadWrite)?, values)?;
        Ok(buffer)
    }

    pub(crate) fn of(store: Arc<Store>, address: u64) -> Self {
        DurableBuffer { len: store.bytes / size_of::<T>(), store, address, values: PhantomData }
    }

    /// How many values it holds. It is never empty.
    #[allow(clippy::len_without_is_empty)]
    pub fn len(&self) -> usize {
        self.len
    }

    /// The device address that it has wherever [`DurableBuffer::attach`] maps it.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// Maps it into `context`, at its own address, so that pointers into it stay valid.
    ///
    /// # Errors
    /// If the context is on another GPU; if the address is taken, as it is while the buffer is
    /// attached in this copy of the driver or in the shared one; or [as usual](Error).
    #[doc(alias = "cuMemImportFromShareableHandle", alias = "cuMemMap")]
    #[track_caller]
    pub fn attach(&self, context: &Context, access: Access) -> Result<DeviceBuffer<T>> {
        // An attachment that was dropped during a kernel may still have the address.
        let generation = context.current()?;
        if generation.ledger.sum_dropped(|it| usize::from(matches!(it, Object::Mapping(_)))) > 0 {
            generation.reclaim()?;
        }
        let attached = self.map(context, access, self.address)?;
        if attached.address != self.address {
            return Error::invalid(format!(
                "the address {:#x} is taken; drop the buffer's other attachment, or use attach_anywhere",
                self.address
            ));
        }
        Ok(attached)
    }

    /// Maps it into `context`, at an address that the driver chooses.
    ///
    /// # Errors
    /// If the context is on another GPU, or [as usual](Error).
    #[track_caller]
    pub fn attach_anywhere(&self, context: &Context, access: Access) -> Result<DeviceBuffer<T>> {
        self.map(context, access, 0)
    }

    /// Whether a context that could write it has faulted or been killed. It may then hold
    /// partial results, or a wild store.
    pub fn is_suspect(&self) -> bool {
        self.store.is_suspect()
    }

    /// Declares the contents good again.
    pub fn clear_suspect(&self) {
        self.store.set_suspect(false);
    }

    #[track_caller]
    fn map(&self, context: &Context, access: Access, hint: u64) -> Result<DeviceBuffer<T>> {
        let generation = context.current()?;
        let bytes = match &self.store.backing {
            Backing::Device { mapped_bytes, uuid, .. } if *uuid == generation.device.uuid => {
                *mapped_bytes
            }
            _ => {
                return Error::invalid(
                    "the buffer is on another GPU; attach it to a context there",
                );
            }
        };
        let is_writable = access == Access::ReadWrite;
        if is_writable && !self.store.may_write {
            return Error::invalid("the buffer was shared read-only; share it for writing");
        }
        let rights = CUmemAccessDesc {
            location: generation.location(),
            flags: if is_writable {
                CU_MEM_ACCESS_FLAGS_PROT_READWRITE
            } else {
                CU_MEM_ACCESS_FLAGS_PROT_READ
            },
        };
        let (handle, (address, outcome)) = Handle::create(generation.clone(), |api| {
            let mut mapping = Box::new(Mapping { bytes, ..Default::default() });
            let (mut allocation, mut address) = (0, 0);
            let shareable = self.store.descriptor.as_raw_fd() as usize as _;
            // SAFETY: the descriptor is an exported allocation of this size, and each stage is
            // recorded before the next begins, so that a failure is undone like any other drop.
            let mut stages = || unsafe {
                let kind = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
                api.cuMemImportFromShareableHandle(&mut allocation, shareable, kind)?;
                mapping.allocation = Some(allocation);
                address = reserve(api, span(bytes), hint)?;
                mapping.reserved = Some((address, span(bytes)));
                api.cuMemMap(address, bytes, 0, allocation, 0)?;
                mapping.is_mapped = true;
                mapping._guard = self.store.attachment(is_writable.then_some(&generation.domain));
                api.cuMemSetAccess(address, bytes, &rights, 1)
            };
            match stages() {
                Err(error) if mapping.allocation.is_none() => Err(error),
                outcome => Ok((Object::Mapping(mapping), (address, outcome))),
            }
        })?;
        if outcome.is_err() {
            generation.domain.call(|_| outcome)?;
        }
        let mut buffer = DeviceBuffer::new(handle, address, self.len);
        buffer.is_writable = is_writable;
        Ok(buffer)
    }
}

/// Reserves addresses, at `hint` if that can be done. The driver fills a gap among its own
/// addresses before it heeds a hint, so each miss is held while it is asked again.
///
/// # Safety
/// It must be called inside the gate.
unsafe fn reserve(api: &Api, bytes: usize, hint: u64) -> Result<u64, CallError> {
    const MOST_GAP_BYTES: usize = 64 << 30;
    let mut misses = Vec::new();
    // SAFETY: the pointer is to a live integer, and nothing is mapped at a miss.
    unsafe {
        let found = loop {
            let mut address = 0;
            match api.cuMemAddressReserve(&mut address, bytes, 0, hint, 0) {
                Ok(()) if hint != 0 && address != hint && misses.len() * bytes < MOST_GAP_BYTES => {
                    misses.push(address);
                }
                outcome => break outcome.map(|()| address),
            }
        };
        for miss in misses {
            // A refusal costs only addresses, and the reservation that was found is still good.
            let _ = api.cuMemAddressFree(miss, bytes);
        }
        found
    }
}
