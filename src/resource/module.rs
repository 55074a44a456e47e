//! Modules, their kernels and their globals.

use super::argument::Shape;
use super::debug_as;
use super::image::Image;
use crate::context::{Generation, Handle, Name, Object, Raw};
use crate::device::c_text;
use crate::{Code, Context, Deadline, DeviceBuffer, Error, Result};
use bytemuck::Pod;
use relight_sys::types::*;
use relight_sys::{Api, CallError};
use std::ffi::{CString, c_void};
use std::ptr::null_mut;
use std::sync::Arc;

/// Loaded device code. It stays loaded while any of its functions or globals is held.
#[derive(Clone)]
pub struct Module {
    pub(super) handle: Arc<Handle>,
    pub(super) raw: Raw<CUmod_st>,
}

/// A kernel.
#[derive(Clone)]
pub struct Function {
    pub(super) handle: Arc<Handle>,
    pub(super) raw: Raw<CUfunc_st>,
    pub(super) name: Arc<str>,
    pub(super) index: Name,
    pub(super) max_threads: u32,
    pub(super) shape: Shape,
    pub(super) parameters: Option<Arc<[usize]>>,
}

debug_as!(Module);
debug_as!(Function, name);

impl Context {
    /// Compiles and loads PTX. Line endings, a byte-order mark and a final NUL do not matter.
    ///
    /// # Errors
    /// [`Error::Invalid`] if it is not PTX; [`Error::Module`], with the compiler's log, if it
    /// does not compile; or [as usual](Error).
    #[doc(alias = "cuModuleLoadDataEx")]
    #[track_caller]
    pub fn load_module(&self, ptx: impl AsRef<[u8]>) -> Result<Module> {
        load(&self.current()?, &Image::ptx(ptx.as_ref())?)
    }

    /// Loads a cubin, a fatbin or PTX. One that is truncated or not for a GPU is refused before
    /// the driver sees it.
    ///
    /// # Errors
    /// As [`Context::load_module`].
    ///
    /// # Safety
    /// A binary image must be a compiler's output. relight checks its outer structure, but the
    /// driver trusts what is inside.
    #[doc(alias = "cuModuleLoadData", alias = "cuModuleLoadFatBinary")]
    #[track_caller]
    pub unsafe fn load_binary(&self, image: impl AsRef<[u8]>) -> Result<Module> {
        load(&self.current()?, &Image::any(image.as_ref())?)
    }
}

/// The driver holds a load behind running kernels. Where no kill could end that, a deadline is
/// kept by waiting for them first.
#[track_caller]
fn before_loading(generation: &Generation) -> Result<()> {
    let has_deadline = Deadline::with_current(|deadline| deadline.is_some());
    if has_deadline && !generation.may_kill() { generation.drain() } else { Ok(()) }
}

#[track_caller]
fn load(generation: &Arc<Generation>, image: &Image) -> Result<Module> {
    before_loading(generation)?;
    let mut log = vec![0u8; 16 << 10];
    let loaded = generation.create_blocking(|api| {
        let mut raw = null_mut();
        let mut options = [CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES];
        let mut values = [log.as_mut_ptr().cast(), (log.len() - 1) as *mut c_void];
        // SAFETY: the image is checked and ends in NUL, and the log has the stated room.
        unsafe {
            api.cuModuleLoadDataEx(
                &mut raw,
                image.as_ptr(),
                2,
                options.as_mut_ptr(),
                values.as_mut_ptr(),
            )
        }?;
        Ok((Object::Module(Raw(raw)), Raw(raw)))
    });
    match loaded {
        Ok((handle, raw)) => Ok(Module { handle: Arc::new(handle), raw }),
        Err(Error::Driver { code, .. }) => Err(Error::Module { code, log: c_text(&log) }),
        Err(other) => Err(other),
    }
}

impl Module {
    /// Finds a kernel, and has the driver load it now.
    ///
    /// # Errors
    /// If there is none of that name, or [as usual](Error).
    #[doc(alias = "cuModuleGetFunction")]
    #[track_caller]
    pub fn function(&self, name: &str) -> Result<Function> {
        let (mut raw, mut max_threads) = (null_mut(), 0);
        // SAFETY: the module is alive inside the gate, and each pointer is to a live value.
        let parameters = self.look_up("kernel", name, |api, name| unsafe {
            api.cuModuleGetFunction(&mut raw, self.raw.0, name.as_ptr())?;
            api.cuFuncGetAttribute(&mut max_threads, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, raw)?;
            parameter_sizes(api, raw)
        })?;
        Ok(Function {
            handle: self.handle.clone(),
            raw: Raw(raw),
            name: name.into(),
            index: self.handle.generation.queues.name(name),
            max_threads: max_threads.unsigned_abs(),
            shape: parameters.as_deref().map_or(Shape::IRREGULAR, Shape::of),
            parameters,
        })
    }

    /// Finds a global or constant variable, as a buffer of `T`.
    ///
    /// # Errors
    /// If there is none of that name, its size is not a multiple of `T`'s, or [as usual](Error).
    #[doc(alias = "cuModuleGetGlobal")]
    #[track_caller]
    pub fn global<T: Pod>(&self, name: &str) -> Result<DeviceBuffer<T>> {
        let (mut address, mut bytes) = (0, 0);
        // SAFETY: the module is alive inside the gate, and each pointer is to a live value.
        self.look_up("global", name, |api, name| unsafe {
            api.cuModuleGetGlobal_v2(&mut address, &mut bytes, self.raw.0, name.as_ptr())
        })?;
        let size = size_of::<T>();
        if bytes == 0 || !bytes.is_multiple_of(size) {
            return Error::invalid(format!(
                "{name} has {bytes} bytes, no multiple of {size}; read it as another type"
            ));
        }
        Ok(DeviceBuffer::new(Handle::part_of(&self.handle), address, bytes / size))
    }

    #[track_caller]
    fn look_up<T>(
        &self,
        kind: &str,
        name: &str,
        find: impl FnOnce(&Api, &CString) -> Result<T, CallError>,
    ) -> Result<T> {
        let absent = || {
            Error::invalid(format!(
                "the module has no {kind} {name:?}; check the name, which C++ mangles without extern \"C\""
            ))
        };
        let Ok(c_name) = CString::new(name) else { return absent() };
        before_loading(&self.handle.generation)?;
        match self.handle.generation.call_blocking(|api| find(api, &c_name)) {
            Err(Error::Driver { code: Code::NOT_FOUND, .. }) => absent(),
            found => found,
        }
    }
}

/// The driver can tell from CUDA 12.4 on, and refuses the index after the last.
///
/// # Safety
/// The function must be alive.
unsafe fn parameter_sizes(
    api: &Api,
    function: CUfunction,
) -> Result<Option<Arc<[usize]>>, CallError> {
    const MOST: usize = 32 << 10;
    let mut sizes = Vec::new();
    while sizes.len() < MOST {
        let (mut offset, mut size) = (0, 0);
        // SAFETY: passed on to the caller.
        match unsafe { api.cuFuncGetParamInfo(function, sizes.len(), &mut offset, &mut size) } {
            Ok(()) => sizes.push(size),
            Err(error) => match error.code {
                Some(Code::INVALID_VALUE) => return Ok(Some(sizes.into())),
                None | Some(Code::NOT_SUPPORTED) => return Ok(None),
                Some(_) => return Err(error),
            },
        }
    }
    Ok(None)
}

impl Function {
    /// The kernel's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The size of each parameter in bytes, if the driver can tell.
    #[doc(alias = "cuFuncGetParamInfo")]
    pub fn parameter_sizes(&self) -> Option<&[usize]> {
        self.parameters.as_deref()
    }

    /// Reads an attribute, by its `CU_FUNC_ATTRIBUTE_*` number.
    ///
    /// # Errors
    /// [The usual errors](Error).
    #[doc(alias = "cuFuncGetAttribute")]
    #[track_caller]
    pub fn attribute(&self, attribute: u32) -> Result<i32> {
        let mut value = 0;
        // SAFETY: the function is alive inside the gate, and the driver checks the number.
        let read = |api: &Api| unsafe { api.cuFuncGetAttribute(&mut value, attribute, self.raw.0) };
        self.handle.generation.call(read)?;
        Ok(value)
    }

    /// Sets an attribute, by its `CU_FUNC_ATTRIBUTE_*` number.
    ///
    /// # Errors
    /// If the driver refuses the attribute or the value, or [as usual](Error).
    #[doc(alias = "cuFuncSetAttribute")]
    #[track_caller]
    pub fn set_attribute(&self, attribute: u32, value: i32) -> Result<()> {
        // SAFETY: the function is alive inside the gate, and the driver checks both numbers.
        let write = |api: &Api| unsafe { api.cuFuncSetAttribute(self.raw.0, attribute, value) };
        self.handle.generation.call(write)
    }

    /// Allows launches with up to `bytes` of dynamic shared memory, beyond the default 48 KiB.
    ///
    /// # Errors
    /// If the device has less, or [as usual](Error).
    #[track_caller]
    pub fn allow_shared_bytes(&self, bytes: u32) -> Result<()> {
        let bytes = i32::try_from(bytes).unwrap_or(i32::MAX);
        self.set_attribute(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, bytes)
    }
}
