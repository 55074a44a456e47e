//! Multicast objects with one device and one binding. A mapping of one reaches the memory that was
//! bound when it was made. Only the object itself outlives its copy of the driver.

use super::{Call, Outcome};
use crate::handles::Id;
use relight_sys::Code;
use relight_sys::types::*;

impl Call<'_> {
    pub unsafe fn cuMulticastCreate(
        &mut self,
        object: *mut Id,
        properties: *const [usize; 4],
    ) -> Outcome {
        unsafe { self.cuMemCreate(object, (*properties)[1], &CUmemAllocationProp::default(), 0) }
    }

    pub fn cuMulticastAddDevice(&mut self, object: Id, _: CUdevice) -> Outcome {
        self.allocation(object)?;
        self.copy.teams.entry(object).or_default();
        Ok(())
    }

    pub fn cuMulticastBindMem(
        &mut self,
        object: Id,
        _: usize,
        memory: Id,
        _: usize,
        _: usize,
        _: u64,
    ) -> Outcome {
        let (file, _) = self.allocation(memory)?;
        let free = self.copy.teams.get_mut(&object).filter(|bound| bound.is_none());
        *free.ok_or(Code::INVALID_VALUE)? = Some(file);
        Ok(())
    }

    pub fn cuMulticastUnbind(&mut self, object: Id, _: CUdevice, _: usize, _: usize) -> Outcome {
        self.allocation(object)?;
        self.copy.teams.get_mut(&object).and_then(Option::take).map(drop).ok_or(Code::INVALID_VALUE)
    }
}
