//! Libraries and their kernels, which belong to no context. A context gets a module of a library
//! when it first uses it.

use super::{Call, Out, Outcome};
use crate::handles::Id;
use crate::ptx;
use crate::world::Thing;
use relight_sys::Code;
use relight_sys::drop_in_types::CU_MODULE_LAZY_LOADING;
use relight_sys::types::*;
use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_int, c_uint, c_void};

type Parts<'a> = (&'a [u8], &'a mut BTreeMap<String, Id>, &'a mut BTreeMap<Id, Id>);

impl Call<'_> {
    fn library(&mut self, library: Id) -> Outcome<Parts<'_>> {
        self.thing(library, |thing| match thing {
            Thing::Library { image, kernels, modules } => Some((&**image, kernels, modules)),
            _ => None,
        })
    }

    fn library_kernel(&mut self, kernel: Id) -> Outcome<(Id, String, &mut Option<c_int>)> {
        self.thing(kernel, |thing| match thing {
            Thing::Kernel { library, name, most_shared } => {
                Some((*library, name.clone(), most_shared))
            }
            _ => None,
        })
    }

    fn module_of(&mut self, library: Id) -> Outcome<CUmodule> {
        let context = self.context()?;
        let known = self.library(library)?.2.get(&context).copied();
        // A reset takes the module, and leaves the context its handle.
        let is_loaded =
            |id: &Id| matches!(self.copy.things.get(id), Some((_, Thing::Module { .. })));
        if let Some(module) = known.filter(is_loaded) {
            return Ok(module as _);
        }
        let image = self.library(library)?.0.to_vec();
        let module = self.load(image, context)?;
        self.library(library)?.2.insert(context, module);
        Ok(module as _)
    }

    pub(super) fn function_of(&mut self, kernel: Id) -> Outcome<CUfunction> {
        let (library, name, &mut most_shared) = self.library_kernel(kernel)?;
        let module = self.module_of(library)?;
        let function = self.function(module, &name)?;
        let attribute = CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        most_shared.map_or(Ok(()), |bytes| self.cuFuncSetAttribute(function, attribute, bytes))?;
        Ok(function)
    }

    pub unsafe fn cuModuleGetLoadingMode(&mut self, mode: *mut c_uint) -> Outcome {
        unsafe { mode.put(CU_MODULE_LAZY_LOADING) }
    }

    pub unsafe fn cuLibraryLoadData(
        &mut self,
        library: *mut Id,
        image: *const c_void,
        _: usize,
        _: usize,
        _: c_uint,
        _: usize,
        _: usize,
        _: c_uint,
    ) -> Outcome {
        let image = unsafe { ptx::copy_image(image.cast()) };
        ptx::check(&image).map_err(|(code, _)| code)?;
        let (kernels, modules) = Default::default();
        unsafe { library.put(self.add(None, Thing::Library { image, kernels, modules })) }
    }

    pub fn cuLibraryUnload(&mut self, library: Id) -> Outcome {
        let modules = std::mem::take(self.library(library)?.2);
        modules.into_values().for_each(|module| self.unload(module));
        for id in std::mem::take(self.library(library)?.1).into_values().chain([library]) {
            self.remove(id, |_| true)?;
        }
        Ok(())
    }

    pub unsafe fn cuLibraryGetKernel(
        &mut self,
        kernel: *mut Id,
        library: Id,
        name: *const c_char,
    ) -> Outcome {
        let name = unsafe { CStr::from_ptr(name) }.to_string_lossy().into_owned();
        let (image, kernels, _) = self.library(library)?;
        let id = match kernels.get(&name) {
            Some(&known) => known,
            None if !ptx::has_kernel(image, &name) => return Err(Code::NOT_FOUND),
            None => {
                self.add(None, Thing::Kernel { library, name: name.clone(), most_shared: None })
            }
        };
        self.library(library)?.1.insert(name, id);
        unsafe { kernel.put(id) }
    }

    pub unsafe fn cuLibraryGetGlobal(
        &mut self,
        address: *mut Id,
        bytes: *mut usize,
        library: Id,
        name: *const c_char,
    ) -> Outcome {
        let module = self.module_of(library)?;
        unsafe { self.cuModuleGetGlobal_v2(address, bytes, module, name) }
    }

    pub unsafe fn cuLibraryGetModule(&mut self, module: *mut CUmodule, library: Id) -> Outcome {
        unsafe { module.put(self.module_of(library)?) }
    }

    pub unsafe fn cuKernelGetFunction(&mut self, function: *mut CUfunction, kernel: Id) -> Outcome {
        unsafe { function.put(self.function_of(kernel)?) }
    }

    /// Only the attribute that can be set is simulated.
    pub unsafe fn cuKernelGetAttribute(
        &mut self,
        value: *mut c_int,
        attribute: c_uint,
        kernel: Id,
        _: CUdevice,
    ) -> Outcome {
        let most_shared = self.library_kernel(kernel)?.2.unwrap_or(48 << 10);
        match attribute {
            CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES => unsafe { value.put(most_shared) },
            _ => Err(Code::NOT_SUPPORTED),
        }
    }

    pub fn cuKernelSetAttribute(
        &mut self,
        attribute: c_uint,
        value: c_int,
        kernel: Id,
        _: CUdevice,
    ) -> Outcome {
        let most_shared = self.library_kernel(kernel)?.2;
        if attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES {
            *most_shared = Some(value);
        }
        Ok(())
    }
}
