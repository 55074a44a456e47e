//! Questions about an address. The driver would answer them for a whole chunk of kept memory, so
//! the answers are corrected to those for an allocation of its own.

use super::call::Call;
use crate::carried::memory;
use crate::carried::memory::chunks::{Allocation, Owner};
use crate::driver::types::*;
use crate::driver::{Outcome, contexts, state};
use relight_sys::types::{
    CU_MEMHOSTREGISTER_DEVICEMAP, CU_MEMORYTYPE_HOST, CU_POINTER_ATTRIBUTE_BUFFER_ID,
};

fn allocation_at(address: usize) -> Option<Allocation> {
    memory::lock().chunks.find(address)
}

/// Stores the attribute `which` of `address`, where the drop-in knows better than the driver, and
/// returns whether it has. Memory that was pinned after a fault is not known to the driver at all.
///
/// # Safety
/// `value` must have room for that attribute.
unsafe fn correct(allocation: Allocation, address: usize, which: u32, value: Pointer) -> bool {
    /// Sets the drop-in's numbers for buffers apart from the driver's.
    const OURS: usize = 1 << 48;
    // SAFETY: passed on to the caller.
    let (wide, narrow) = unsafe { (value.to::<usize>(), value.to::<u32>()) };
    let stored = match (which, allocation.owner) {
        (
            CU_POINTER_ATTRIBUTE_CONTEXT,
            Owner::Context(context) | Owner::Pinned(context, _) | Owner::Opened(context),
        ) => wide.write(context),
        (CU_POINTER_ATTRIBUTE_BUFFER_ID, _) => wide.write(OURS + allocation.serial as usize),
        (CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, _) => wide.write(allocation.start),
        (CU_POINTER_ATTRIBUTE_RANGE_SIZE, _) => wide.write(allocation.bytes),
        (CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE, Owner::Context(_)) => narrow.write(1),
        (CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES, _) => narrow.write(0),
        (CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE, Owner::Pool(id)) => wide.write(
            memory::lock().pools.by_handle.iter().find(|it| *it.1 == id).map_or(0, |it| *it.0),
        ),
        (CU_POINTER_ATTRIBUTE_MEMORY_TYPE, Owner::Pinned(..)) => narrow.write(CU_MEMORYTYPE_HOST),
        (
            CU_POINTER_ATTRIBUTE_DEVICE_POINTER | CU_POINTER_ATTRIBUTE_HOST_POINTER,
            Owner::Pinned(..),
        ) => wide.write(address),
        (CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, Owner::Pinned(context, _)) => {
            narrow.write(contexts::device_of(context).unwrap_or(0) as u32)
        }
        _ => return false,
    };
    stored.is_ok()
}

/// # Safety
/// `value` must be the call's.
pub unsafe fn get_attribute(call: &Call, value: Pointer, which: u32, address: usize) -> Outcome {
    let outcome = call.forward_to_host();
    let allocation = allocation_at(address).filter(|_| outcome.is_ok() || state::is_down());
    // SAFETY: passed on to the caller.
    if allocation.is_some_and(|it| unsafe { correct(it, address, which, value) }) {
        Ok(())
    } else {
        outcome
    }
}

/// # Safety
/// The lists must be the call's.
pub unsafe fn get_attributes(
    call: &Call,
    which: &[u32],
    values: &[Pointer],
    address: usize,
) -> Outcome {
    call.forward_to_host()?;
    if let Some(allocation) = allocation_at(address) {
        for (&which, &value) in which.iter().zip(values) {
            // SAFETY: passed on to the caller.
            let _ = unsafe { correct(allocation, address, which, value) };
        }
    }
    Ok(())
}

pub fn set_attribute(call: &Call, which: u32, address: usize) -> Outcome {
    // The only attribute that can be set is always on for mapped memory, where it cannot be.
    let is_kept = allocation_at(address).is_some_and(|it| !matches!(it.owner, Owner::Pinned(..)));
    if is_kept && which == CU_POINTER_ATTRIBUTE_SYNC_MEMOPS { Ok(()) } else { call.forward() }
}

pub fn get_range(
    call: &Call,
    start: Out<CUdeviceptr>,
    bytes: Out<usize>,
    address: usize,
) -> Outcome {
    let Some(allocation) = allocation_at(address) else { return call.forward() };
    start.write_if_wanted(allocation.start).and(bytes.write_if_wanted(allocation.bytes))
}

pub fn get_pinned_flags(call: &Call, flags: Out<u32>, address: usize) -> Outcome {
    match allocation_at(address).map(|allocation| allocation.owner) {
        // Pinned memory is always mapped.
        Some(Owner::Pinned(_, asked)) => flags.write(asked | CU_MEMHOSTREGISTER_DEVICEMAP),
        _ => call.forward(),
    }
}

/// Pinned and registered memory is carried only where the device has the host's addresses.
pub fn get_device_address(call: &Call, found: Out<CUdeviceptr>, address: usize) -> Outcome {
    call.forward_or(|| found.write(address))
}
