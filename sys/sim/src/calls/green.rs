//! Green contexts. Each has its count of multiprocessors and its streams, and limits no kernel.

use super::{Call, Out, Outcome};
use crate::handles::Id;
use crate::world::{Stream, Thing};
use relight_sys::Code;
use relight_sys::drop_in_types::{CU_DEV_RESOURCE_TYPE_SM, CUdevResource};
use relight_sys::types::*;
use std::ffi::{c_int, c_uint};

impl Call<'_> {
    /// Its opaque part is a handle, so a restarted driver does not know it.
    fn new_resource(&mut self, count: u32) -> CUdevResource {
        let (id, mut resource) = (self.add(None, Thing::Share(count)), CUdevResource::default());
        resource.words[0][..3].copy_from_slice(&[
            CU_DEV_RESOURCE_TYPE_SM,
            id as u32,
            (id >> 32) as u32,
        ]);
        resource.words[2][0] = count;
        resource
    }

    fn share(&mut self, id: Id) -> Outcome<u32> {
        self.thing(id, |thing| if let Thing::Share(count) = *thing { Some(count) } else { None })
    }

    fn share_of(&mut self, CUdevResource { words: [opaque, ..] }: CUdevResource) -> Outcome<u32> {
        self.share(Id::from(opaque[1]) | Id::from(opaque[2]) << 32)
    }

    pub unsafe fn cuDeviceGetDevResource(
        &mut self,
        _: CUdevice,
        resource: *mut CUdevResource,
        _: c_uint,
    ) -> Outcome {
        let count = self.machine.attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
        unsafe { resource.put(self.new_resource(count as u32)) }
    }

    pub unsafe fn cuGreenCtxGetDevResource(
        &mut self,
        green: Id,
        resource: *mut CUdevResource,
        _: c_uint,
    ) -> Outcome {
        let count = self.share(green)?;
        unsafe { resource.put(self.new_resource(count)) }
    }

    pub unsafe fn cuDevSmResourceSplitByCount(
        &mut self,
        groups: *mut CUdevResource,
        count: *mut c_uint,
        whole: *const CUdevResource,
        remainder: *mut CUdevResource,
        _: c_uint,
        least: c_uint,
    ) -> Outcome {
        unsafe {
            let whole = self.share_of(*whole)?;
            *count = whole.checked_div(least).ok_or(Code::INVALID_VALUE)?.min(*count);
            (0..*count as usize).try_for_each(|at| groups.add(at).put(self.new_resource(least)))?;
            remainder.put(self.new_resource(whole - *count * least)).or(Ok(()))
        }
    }

    pub unsafe fn cuDevResourceGenerateDesc(
        &mut self,
        description: *mut Id,
        resources: *const CUdevResource,
        count: c_uint,
    ) -> Outcome {
        let shares = (0..count as usize).map(|at| self.share_of(unsafe { *resources.add(at) }));
        let sum = shares.sum::<Outcome<u32>>()?;
        unsafe { description.put(self.add(None, Thing::Share(sum))) }
    }

    pub unsafe fn cuGreenCtxCreate(
        &mut self,
        green: *mut Id,
        description: Id,
        _: CUdevice,
        _: c_uint,
    ) -> Outcome {
        let count = self.share(description)?;
        unsafe { green.put(self.add(None, Thing::Share(count))) }
    }

    pub fn cuGreenCtxDestroy(&mut self, green: Id) -> Outcome {
        let converted = self.converted(green);
        self.remove(green, |thing| matches!(thing, Thing::Share(_)))?;
        converted.map_or(Ok(()), |id| {
            self.copy.streams.remove(&id);
            self.remove(id, |_| true).map(drop)
        })
    }

    fn converted(&self, green: Id) -> Option<Id> {
        self.copy.things.keys().copied().find(|&id| self.green_of(id) == Some(green))
    }

    /// The green context, if `context` is the ordinary handle of one.
    pub(super) fn green_of(&self, context: Id) -> Option<Id> {
        match self.copy.things.get(&context)? {
            (_, Thing::Converted(green)) => Some(*green),
            _ => None,
        }
    }

    /// The green context that this thread has made current, or zero.
    pub(super) fn current_green(&mut self) -> Id {
        let top = self.thread().stack.last().copied();
        top.and_then(|it| self.green_of(it)).unwrap_or(0)
    }

    /// Every green context is on the first device.
    pub unsafe fn cuCtxFromGreenCtx(&mut self, context: *mut Id, green: Id) -> Outcome {
        self.share(green)?;
        let id = self.converted(green).unwrap_or_else(|| {
            let (id, context) = (self.add(None, Thing::Converted(green)), self.primary(0).0);
            self.copy.streams.insert(id, Stream { context, green, ..Stream::default() });
            id
        });
        unsafe { context.put(id) }
    }

    pub unsafe fn cuGreenCtxStreamCreate(
        &mut self,
        stream: *mut CUstream,
        green: Id,
        flags: c_uint,
        priority: c_int,
    ) -> Outcome {
        self.share(green)?;
        unsafe {
            self.cuStreamCreateWithPriority(stream, flags, priority)?;
            self.stream(*stream).map(|stream| stream.green = green)
        }
    }

    pub unsafe fn cuStreamGetGreenCtx(&mut self, stream: CUstream, green: *mut Id) -> Outcome {
        unsafe { green.put(self.stream(stream)?.green) }
    }
}
