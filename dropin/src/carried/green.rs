//! How a green context was made. Its resources are opaque structures of the driver's, which a
//! restarted one need not understand, so what is kept is the calls that gave them.

use crate::driver::Outcome;
use crate::driver::api::tagged;
use crate::driver::types::*;
use relight::Code;
use relight_sys::restart::heap::NO_TAG;
use std::sync::Arc;

/// Where some multiprocessors came from.
#[derive(Clone)]
pub enum Resource {
    OfDevice(CUdevice),
    OfGreen(Arc<Green>),
    /// The group of this number, or with the number after the last, the remainder.
    Part(Arc<Split>, usize),
}

/// A call of `cuDevSmResourceSplitByCount`.
pub struct Split {
    pub whole: Resource,
    pub groups: u32,
    pub has_remainder: bool,
    pub flags: u32,
    pub least: u32,
}

pub struct Green {
    pub resources: Vec<Resource>,
    pub device: CUdevice,
    pub flags: u32,
}

/// What is made on the way to a green context, until this is dropped.
#[derive(Default)]
struct Workings {
    /// The parts that one description has must come from one call.
    splits: Vec<(Arc<Split>, Vec<CUdevResource>)>,
    contexts: Vec<Pointer>,
}

impl Workings {
    fn find(&mut self, resource: &Resource) -> Outcome<CUdevResource> {
        let mut found = CUdevResource::default();
        // SAFETY: the pointers are to live values, and the green context is ours.
        unsafe {
            match resource {
                Resource::OfDevice(device) => {
                    cu!(cuDeviceGetDevResource(*device, &mut found, CU_DEV_RESOURCE_TYPE_SM))?
                }
                Resource::OfGreen(green) => {
                    let (description, mut made) = (self.describe(green)?, Pointer(0));
                    cu!(cuGreenCtxCreate(&mut made, description, green.device, green.flags))?;
                    self.contexts.push(made);
                    cu!(cuGreenCtxGetDevResource(made, &mut found, CU_DEV_RESOURCE_TYPE_SM))?
                }
                Resource::Part(split, number) => found = self.split(split)?[*number],
            }
        }
        Ok(found)
    }

    fn split(&mut self, split: &Arc<Split>) -> Outcome<Vec<CUdevResource>> {
        if let Some((_, parts)) = self.splits.iter().find(|it| Arc::ptr_eq(&it.0, split)) {
            return Ok(parts.clone());
        }
        let (whole, mut count) = (self.find(&split.whole)?, split.groups);
        let mut parts = vec![CUdevResource::default(); count as usize + 1];
        let (groups, rest) = parts.split_at_mut(count as usize);
        let rest: Out<CUdevResource> = if split.has_remainder { rest.pass() } else { Out::NULL };
        let Split { flags, least, .. } = **split;
        // SAFETY: the pointers are to live values, with room for that many groups.
        unsafe {
            cu!(cuDevSmResourceSplitByCount(groups, &mut count, &whole, rest, flags, least))
        }?;
        if count != split.groups {
            return Err(Code::INVALID_VALUE.into());
        }
        self.splits.push((split.clone(), parts.clone()));
        Ok(parts)
    }

    fn describe(&mut self, green: &Green) -> Outcome<Pointer> {
        let mut all =
            green.resources.iter().map(|it| self.find(it)).collect::<Outcome<Vec<_>>>()?;
        let (mut description, count) = (Pointer(0), all.len() as u32);
        // SAFETY: the pointers are to live values.
        unsafe { cu!(cuDevResourceGenerateDesc(&mut description, &mut all[..], count)) }?;
        Ok(description)
    }
}

impl Drop for Workings {
    fn drop(&mut self) {
        // SAFETY: they are ours.
        self.contexts.drain(..).rev().for_each(|it| _ = unsafe { cu!(cuGreenCtxDestroy(it)) });
    }
}

impl Green {
    /// Makes the green context from a new description.
    pub fn make(&self, made: Out<Pointer>) -> Outcome {
        let mut workings = Workings::default();
        // Only the last call may get the blocks that the context had in the driver's heap.
        let description = tagged(NO_TAG, || workings.describe(self))?;
        // SAFETY: the description is new, and the place is the caller's.
        let outcome = unsafe { cu!(cuGreenCtxCreate(made, description, self.device, self.flags)) };
        tagged(NO_TAG, || drop(workings));
        outcome
    }
}
