//! Modules, their kernels and their globals.

use super::argument::Shape;
use super::debug_as;
use super::image::Image;
use crate::context::{Generation, Handle, Object};
use crate::device::c_text;
use crate::domain::{CallKind, Raw, Site};
use crate::task::Task;
use crate::timeline::Name;
use crate::{CachePreference, Code, Context, Deadline, DeviceBuffer, Error, Result};
use bytemuck::Pod;
use relight_sys::types::*;
use relight_sys::{Api, CallError};
use std::ffi::{CString, c_void};
use std::panic::Location;
use std::ptr::null_mut;
use std::sync::Arc;

/// Loaded device code. It stays loaded while any of its functions or globals is held.
#[derive(Clone)]
pub struct Module {
    pub(super) handle: Arc<Handle>,
    pub(super) raw: Raw<CUmod_st>,
    image_bytes: usize,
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
    /// The driver loads code only once running kernels have ended. It compiles on a helper thread,
    /// where it goes on to its end if the current [`Deadline`] passes.
    ///
    /// # Errors
    /// [`Error::Invalid`] if it is not PTX, or has a name or a string of over 24 KiB;
    /// [`Error::Module`], with the compiler's log, if it does not compile; or [as usual](Error).
    #[doc(alias = "cuModuleLoadDataEx")]
    #[track_caller]
    pub fn load_module(&self, ptx: impl AsRef<[u8]>) -> Result<Module> {
        load(&self.current()?, Image::ptx(ptx.as_ref())?)
    }

    /// Loads a cubin, a fatbin, Tile IR or PTX. One that is truncated, over 4 GiB or not for a GPU
    /// is refused before the driver sees it.
    ///
    /// # Errors
    /// As [`Context::load_module`].
    ///
    /// # Safety
    /// A binary image must be a compiler's output. relight checks its outer structure, but the
    /// driver trusts what is inside. PTX may have names of any length here, so if it has one of
    /// over 24 KiB it must compile without an error or a warning.
    #[doc(alias = "cuModuleLoadData", alias = "cuModuleLoadFatBinary")]
    #[track_caller]
    pub unsafe fn load_binary(&self, image: impl AsRef<[u8]>) -> Result<Module> {
        load(&self.current()?, Image::any(image.as_ref())?)
    }
}

/// The most bytes in a name that is looked up.
const LONGEST_NAME: usize = 1 << 20;

/// The stack for the thread that gives the driver this many bytes of code and names. The compiler
/// copies names onto it, and can need ten times their length there; a fatbin compresses them too.
/// Only the pages that it touches take memory, but valgrind takes seconds over the largest size.
fn compiler_stack(input_bytes: usize) -> usize {
    (8 << 20) + 1024 * input_bytes.min(248 << 10)
}

/// Runs `work`, which may compile or load code, on a helper thread and under the current deadline.
#[track_caller]
fn on_loading_thread<T: Send + 'static>(
    generation: &Arc<Generation>,
    input_bytes: usize,
    work: impl FnOnce(Arc<Generation>, Site) -> Result<T> + Send + 'static,
) -> Result<T> {
    let (timeline, site) = (&generation.timeline, Location::caller());
    generation.domain.check()?;
    if Deadline::with_current(|deadline| deadline.is_some()) {
        match generation.domain.may_kill() {
            // The driver may not answer queries while it compiles.
            true => timeline.refresh(),
            // Nothing could free a thread that the driver holds behind a kernel.
            false => timeline.reach_all(),
        }?;
    }
    let thread = std::thread::Builder::new().name("relight-load".into());
    let thread = thread.stack_size(compiler_stack(input_bytes));
    let owned = generation.clone();
    let load = move |_: &_| {
        let _slow = owned.domain.watchdog.expect_slow_work();
        work(owned.clone(), site)
    };
    match Task::spawn_on(thread, load).wait(&Deadline::current()) {
        Err(error @ Error::Timeout { .. }) if timeline.is_running() => {
            Err(timeline.stop_overdue(error, &timeline.busy_streams(), site))
        }
        answer => answer?,
    }
}

#[track_caller]
fn load(generation: &Arc<Generation>, image: Image) -> Result<Module> {
    on_loading_thread(generation, image.bytes(), move |generation, site| {
        load_here(generation, &image, site)
    })
}

fn load_here(generation: Arc<Generation>, image: &Image, site: Site) -> Result<Module> {
    let mut log = vec![0u8; 16 << 10];
    let loaded = Handle::create_as(CallKind::Blocking, site, generation, |api| {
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
        Ok((handle, raw)) => {
            Ok(Module { handle: Arc::new(handle), raw, image_bytes: image.bytes() })
        }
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
        // SAFETY: the module is alive inside the gate, and each pointer is to a live value.
        let (raw, max_threads, parameters) =
            self.look_up("kernel", name, |api, module, name| unsafe {
                let (mut raw, mut max_threads) = (null_mut(), 0);
                api.cuModuleGetFunction(&mut raw, module, name.as_ptr())?;
                api.cuFuncGetAttribute(
                    &mut max_threads,
                    CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK,
                    raw,
                )?;
                Ok((Raw(raw), max_threads, parameter_sizes(api, raw)?))
            })?;
        Ok(Function {
            handle: self.handle.clone(),
            raw,
            name: name.into(),
            index: self.handle.generation.timeline.name(name),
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
        // SAFETY: the module is alive inside the gate, and each pointer is to a live value.
        let (address, bytes) = self.look_up("global", name, |api, module, name| unsafe {
            let (mut address, mut bytes) = (0, 0);
            api.cuModuleGetGlobal_v2(&mut address, &mut bytes, module, name.as_ptr())?;
            Ok((address, bytes))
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
    fn look_up<T: Send + 'static>(
        &self,
        kind: &str,
        name: &str,
        find: impl FnOnce(&Api, CUmodule, &CString) -> Result<T, CallError> + Send + 'static,
    ) -> Result<T> {
        if name.len() > LONGEST_NAME {
            return Error::invalid(format!("a name has at most {LONGEST_NAME} bytes; check it"));
        }
        let absent = || {
            Error::invalid(format!(
                "the module has no {kind} {name:?}; check the name, which C++ mangles without extern \"C\""
            ))
        };
        let Ok(c_name) = CString::new(name) else { return absent() };
        let (module, bytes) = (self.clone(), self.image_bytes + name.len());
        let found = on_loading_thread(&self.handle.generation, bytes, move |generation, site| {
            // The whole module moves here, and stays loaded even if the caller gives up.
            let module = module;
            generation
                .domain
                .call_as(CallKind::Blocking, site, |api| find(api, module.raw.0, &c_name))
        });
        match found {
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
        self.handle.generation.domain.call(read)?;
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
        self.handle.generation.domain.call(write)
    }

    /// Says how this kernel would like on-chip memory to be divided, in place of
    /// [the context's preference](Context::set_cache_preference).
    ///
    /// # Errors
    /// [The usual errors](Error).
    #[doc(alias = "cuFuncSetCacheConfig")]
    #[track_caller]
    pub fn set_cache_preference(&self, preference: CachePreference) -> Result<()> {
        // SAFETY: the function is alive inside the gate.
        let write = |api: &Api| unsafe { api.cuFuncSetCacheConfig(self.raw.0, preference.raw()) };
        self.handle.generation.domain.call(write)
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
