//! Texture objects. They can be made and asked about, but no kernel reads one.

use super::{Call, Out, Outcome};
use crate::handles::Id;
use crate::memory::READ;
use relight_sys::Code;
use relight_sys::drop_in_types::*;
use std::collections::BTreeMap;

impl Call<'_> {
    fn textures(&mut self) -> Outcome<&mut BTreeMap<Id, CUDA_RESOURCE_DESC>> {
        let context = self.context()?;
        Ok(&mut self.copy.contexts.entry(context).or_default().textures)
    }

    /// As in the real driver, it gets the lowest number that is free.
    pub unsafe fn cuTexObjectCreate(
        &mut self,
        texture: *mut Id,
        resource: *const CUDA_RESOURCE_DESC,
        _: usize,
        _: usize,
    ) -> Outcome {
        let resource = unsafe { *resource };
        let address = match resource.resType {
            CU_RESOURCE_TYPE_ARRAY => self.array(resource.res[0] as Id)?.0,
            CU_RESOURCE_TYPE_MIPMAPPED_ARRAY => {
                self.levels(resource.res[0] as Id).and_then(|levels| self.array(levels[0]))?.0
            }
            _ => resource.res[0] as Id,
        };
        self.copy.memory.locate(address, 1, READ).map_err(|_| Code::INVALID_VALUE)?;
        let textures = self.textures()?;
        let number = (1..).find(|it| !textures.contains_key(it)).ok_or(Code::OUT_OF_MEMORY)?;
        textures.insert(number, resource);
        unsafe { texture.put(number) }
    }

    pub unsafe fn cuTexObjectGetResourceDesc(
        &mut self,
        resource: *mut CUDA_RESOURCE_DESC,
        texture: Id,
    ) -> Outcome {
        unsafe { resource.put(*self.textures()?.get(&texture).ok_or(Code::INVALID_VALUE)?) }
    }

    pub fn cuTexObjectDestroy(&mut self, texture: Id) -> Outcome {
        self.textures()?.remove(&texture).map(drop).ok_or(Code::INVALID_VALUE)
    }
}
