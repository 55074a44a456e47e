//! Questions about an address.

use super::{Call, Out, Outcome};
use crate::handles::Id;
use crate::memory::Backing;
use relight_sys::Code;
use relight_sys::drop_in_types::*;
use relight_sys::types::*;
use std::ffi::{c_uint, c_void};

impl Call<'_> {
    pub unsafe fn cuPointerGetAttribute(
        &mut self,
        value: *mut c_void,
        attribute: c_uint,
        address: CUdeviceptr,
    ) -> Outcome {
        let memory = &self.copy.memory;
        let before = memory.regions.range(..=address).next_back();
        let (&start, region) = before
            .filter(|(start, region)| address - **start < region.bytes as Id)
            .ok_or(Code::INVALID_VALUE)?;
        let block = memory.borrowed.block_of(start);
        let is_allocated = matches!(region.backing, Backing::Device(_)) && block.is_none();
        let mapping = block.unwrap_or(start..start + region.bytes as Id);
        let narrow = |number: c_uint| unsafe { value.cast::<c_uint>().put(number) };
        let wide = |number: Id| unsafe { value.cast::<Id>().put(number) };
        match (attribute, &region.backing) {
            (CU_POINTER_ATTRIBUTE_CONTEXT, _) => wide(region.context.unwrap_or(0)),
            (CU_POINTER_ATTRIBUTE_MEMORY_TYPE, Backing::Host) => narrow(CU_MEMORYTYPE_HOST),
            (CU_POINTER_ATTRIBUTE_MEMORY_TYPE, _) => narrow(CU_MEMORYTYPE_DEVICE),
            (CU_POINTER_ATTRIBUTE_BUFFER_ID, _) => wide(region.identity),
            (CU_POINTER_ATTRIBUTE_IS_MANAGED, _) => narrow(0),
            (CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, _) => narrow(region.device as c_uint),
            (CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE, _) => narrow(is_allocated.into()),
            (CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, _) => wide(start),
            (CU_POINTER_ATTRIBUTE_RANGE_SIZE, _) => wide(region.bytes as Id),
            (CU_POINTER_ATTRIBUTE_MAPPING_SIZE, _) => wide(mapping.end - mapping.start),
            (CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR, _) => wide(mapping.start),
            _ => Err(Code::INVALID_VALUE),
        }
    }

    /// Where nothing is, it gives no error, and leaves the values as they are.
    pub unsafe fn cuPointerGetAttributes(
        &mut self,
        count: c_uint,
        attributes: *const c_uint,
        values: *const *mut c_void,
        address: CUdeviceptr,
    ) -> Outcome {
        for at in 0..count as usize {
            let _ = unsafe {
                self.cuPointerGetAttribute(*values.add(at), *attributes.add(at), address)
            };
        }
        Ok(())
    }
}
