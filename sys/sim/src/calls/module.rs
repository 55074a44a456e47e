//! Modules, kernels and launches.

use super::device::put_text;
use super::{Call, Out, Outcome};
use crate::handles::Id;
use crate::kernel::{Launch, Twin};
use crate::ptx;
use crate::world::{Operation, Thing};
use relight_sys::Code;
use relight_sys::types::*;
use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr::null_mut;
use std::sync::Arc;
use std::time::UNIX_EPOCH;

const DEFAULT_SHARED: u32 = 48 << 10;
const MOST_SHARED: c_int = 227 << 10;
pub(super) const MOST_IN_CLUSTER: u32 = 8;

type Globals = BTreeMap<String, (Id, usize)>;

impl Call<'_> {
    fn module(
        &mut self,
        module: CUmodule,
    ) -> Outcome<(&[u8], &Globals, &mut BTreeMap<String, Id>)> {
        self.thing(module as Id, |thing| match thing {
            Thing::Module { image, globals, functions } => Some((&**image, &*globals, functions)),
            _ => None,
        })
    }

    pub(super) fn kernel(
        &mut self,
        function: CUfunction,
    ) -> Outcome<(Arc<Twin>, &mut u32, CUmodule)> {
        self.thing(function as Id, |thing| match thing {
            Thing::Function { twin, most_shared, module } => {
                Some((twin.clone(), most_shared, *module as _))
            }
            _ => None,
        })
    }

    pub unsafe fn cuModuleLoadDataEx(
        &mut self,
        module: *mut CUmodule,
        image: *const c_void,
        count: c_uint,
        options: *mut c_uint,
        values: *mut *mut c_void,
    ) -> Outcome {
        let context = self.idle_context()?;
        let image = unsafe { ptx::copy_image(image.cast()) };
        if let Err((code, log)) = ptx::check(&image) {
            let value = |option| {
                (0..count as usize)
                    .find(|&at| unsafe { *options.add(at) } == option)
                    .map(|at| unsafe { *values.add(at) })
            };
            if let Some((buffer, size)) =
                value(CU_JIT_ERROR_LOG_BUFFER).zip(value(CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES))
            {
                unsafe { put_text(buffer.cast(), size as usize, log) }?;
            }
            return Err(code);
        }
        unsafe { module.put(self.load(image, context)? as _) }
    }

    pub unsafe fn cuModuleLoadData(
        &mut self,
        module: *mut CUmodule,
        image: *const c_void,
    ) -> Outcome {
        unsafe { self.cuModuleLoadDataEx(module, image, 0, null_mut(), null_mut()) }
    }

    pub(super) fn load(&mut self, image: Vec<u8>, context: Id) -> Outcome<Id> {
        let mut globals = Globals::new();
        for (name, bytes) in ptx::globals(&image) {
            let address = self.allocate_variable(bytes, context)?;
            if ptx::points_to_function(&image, &name) {
                // Like relocatable code on a GPU, the function is somewhere else after each load.
                let code = UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
                let word = self.copy.memory.locate(address, size_of_val(&code), 0)?;
                unsafe { word.cast::<u64>().write_unaligned(code) };
            }
            globals.insert(name, (address, bytes));
        }
        Ok(self.add(Some(context), Thing::Module { image, globals, functions: BTreeMap::new() }))
    }

    pub(super) fn unload(&mut self, module: Id) {
        self.copy.handles.free(module);
        if let Some((_, Thing::Module { globals, functions, .. })) =
            self.copy.things.remove(&module)
        {
            globals.into_values().for_each(|(address, _)| self.release_region(address));
            for function in functions.into_values() {
                self.copy.things.remove(&function);
                self.copy.handles.free(function);
            }
        }
    }

    pub fn cuModuleUnload(&mut self, module: CUmodule) -> Outcome {
        self.idle_context()?;
        self.module(module)?;
        self.unload(module as Id);
        Ok(())
    }

    /// Whether the allocation at `address` is a module's, and so not the program's to free.
    pub(super) fn is_global(&self, address: Id) -> bool {
        self.copy.things.values().any(|(_, thing)| {
            matches!(thing, Thing::Module { globals, .. } if globals.values().any(|it| it.0 == address))
        })
    }

    pub unsafe fn cuModuleGetFunction(
        &mut self,
        function: *mut CUfunction,
        module: CUmodule,
        name: *const c_char,
    ) -> Outcome {
        unsafe { function.put(self.function(module, &CStr::from_ptr(name).to_string_lossy())?) }
    }

    pub(super) fn function(&mut self, module: CUmodule, name: &str) -> Outcome<CUfunction> {
        let context = self.context()?;
        let (image, _, functions) = self.module(module)?;
        if let Some(&known) = functions.get(name) {
            return Ok(known as _);
        }
        if !ptx::has_kernel(image, name) {
            return Err(Code::NOT_FOUND);
        }
        let Some(twin) = self.machine.twins.get(name).cloned() else {
            self.log(&format!("the kernel {name} has no twin; define one with Sim::twin"));
            return Err(Code::NOT_SUPPORTED);
        };
        let id = self.add(
            Some(context),
            Thing::Function { twin, most_shared: DEFAULT_SHARED, module: module as Id },
        );
        self.module(module)?.2.insert(name.into(), id);
        Ok(id as _)
    }

    pub unsafe fn cuModuleGetGlobal_v2(
        &mut self,
        address: *mut CUdeviceptr,
        bytes: *mut usize,
        module: CUmodule,
        name: *const c_char,
    ) -> Outcome {
        let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
        let found = *self.module(module)?.1.get(&*name).ok_or(Code::NOT_FOUND)?;
        // Either result may be left out.
        let _ = unsafe { (address.put(found.0), bytes.put(found.1)) };
        Ok(())
    }

    pub unsafe fn cuFuncGetAttribute(
        &mut self,
        value: *mut c_int,
        attribute: c_uint,
        function: CUfunction,
    ) -> Outcome {
        let most_shared = *self.kernel(function)?.1 as c_int;
        let found = match attribute {
            CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK => 1024,
            CU_FUNC_ATTRIBUTE_NUM_REGS => 16,
            CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES => most_shared,
            1..16 => 0,
            _ => return Err(Code::INVALID_VALUE),
        };
        unsafe { value.put(found) }
    }

    pub fn cuFuncSetAttribute(
        &mut self,
        function: CUfunction,
        attribute: c_uint,
        value: c_int,
    ) -> Outcome {
        let most_shared = self.kernel(function)?.1;
        match (attribute, value) {
            (CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, 0..=MOST_SHARED) => {
                *most_shared = value as u32
            }
            (9..16, _) => {}
            _ => return Err(Code::INVALID_VALUE),
        }
        Ok(())
    }

    pub unsafe fn cuFuncGetParamInfo(
        &mut self,
        function: CUfunction,
        index: usize,
        offset: *mut usize,
        size: *mut usize,
    ) -> Outcome {
        let twin = self.kernel(function)?.0;
        let own = *twin.parameters.get(index).ok_or(Code::INVALID_VALUE)?;
        let aligned = |at: usize, size: usize| at.next_multiple_of(size.clamp(1, 8));
        let end = twin.parameters[..index].iter().fold(0, |at, &size| aligned(at, size) + size);
        unsafe { offset.put(aligned(end, own)).and(size.put(own)) }
    }

    unsafe fn launch(
        &mut self,
        function: CUfunction,
        grid: [u32; 3],
        block: [u32; 3],
        shared: u32,
        stream: CUstream,
        params: KernelParams,
    ) -> Outcome {
        let launch = unsafe { self.prepare(function, grid, block, shared, params) }?;
        self.enqueue(stream, launch)
    }

    /// `function` may be a library's kernel.
    pub(super) unsafe fn prepare(
        &mut self,
        function: CUfunction,
        grid: [u32; 3],
        block: [u32; 3],
        shared: u32,
        params: KernelParams,
    ) -> Outcome<Operation> {
        let is_kernel =
            matches!(self.copy.things.get(&(function as Id)), Some((_, Thing::Kernel { .. })));
        let function = if is_kernel { self.function_of(function as Id)? } else { function };
        let (twin, &mut most_shared, module) = self.kernel(function)?;
        let threads = block.iter().fold(1, |all: u32, &each| all.saturating_mul(each));
        if grid.contains(&0) || !(1..=1024).contains(&threads) || shared > most_shared {
            return Err(Code::INVALID_VALUE);
        }
        let copy_of = |(at, &size)| {
            unsafe { std::slice::from_raw_parts(params.add(at).read().cast::<u8>(), size) }.to_vec()
        };
        let arguments = twin.parameters.iter().enumerate().map(copy_of).collect();
        let globals =
            self.module(module)?.1.iter().map(|(name, it)| (name.clone(), it.0)).collect();
        let launch = Launch {
            twin,
            function: function as Id,
            grid,
            block,
            arguments,
            globals,
            started: None,
        };
        Ok(Operation::Kernel(launch))
    }

    fn check_resident(&self, grid: [u32; 3]) -> Outcome {
        let room = self.machine.attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT) as u64 * 32;
        let blocks = grid.iter().fold(1, |all: u64, &each| all.saturating_mul(each.into()));
        if blocks > room { Err(Code::COOPERATIVE_LAUNCH_TOO_LARGE) } else { Ok(()) }
    }

    pub unsafe fn cuLaunchKernel(
        &mut self,
        function: CUfunction,
        gx: c_uint,
        gy: c_uint,
        gz: c_uint,
        bx: c_uint,
        by: c_uint,
        bz: c_uint,
        shared: c_uint,
        stream: CUstream,
        params: KernelParams,
        _: KernelParams,
    ) -> Outcome {
        unsafe { self.launch(function, [gx, gy, gz], [bx, by, bz], shared, stream, params) }
    }

    pub unsafe fn cuLaunchCooperativeKernel(
        &mut self,
        function: CUfunction,
        gx: c_uint,
        gy: c_uint,
        gz: c_uint,
        bx: c_uint,
        by: c_uint,
        bz: c_uint,
        shared: c_uint,
        stream: CUstream,
        params: KernelParams,
    ) -> Outcome {
        self.check_resident([gx, gy, gz])?;
        unsafe { self.launch(function, [gx, gy, gz], [bx, by, bz], shared, stream, params) }
    }

    pub unsafe fn cuLaunchKernelEx(
        &mut self,
        config: *const CUlaunchConfig,
        function: CUfunction,
        params: KernelParams,
        _: KernelParams,
    ) -> Outcome {
        let config = unsafe { *config };
        for at in 0..config.numAttrs as usize {
            match unsafe { *config.attrs.add(at) } {
                CUlaunchAttribute { id: CU_LAUNCH_ATTRIBUTE_COOPERATIVE, value }
                    if value.0[0] != 0 =>
                {
                    self.check_resident(config.gridDim)?;
                }
                CUlaunchAttribute { id: CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, value }
                    if value.0[..3].iter().fold(1, |all: u32, &each| all.saturating_mul(each))
                        > MOST_IN_CLUSTER =>
                {
                    return Err(Code::INVALID_CLUSTER_SIZE);
                }
                _ => {}
            }
        }
        unsafe {
            self.launch(
                function,
                config.gridDim,
                config.blockDim,
                config.sharedMemBytes,
                config.hStream,
                params,
            )
        }
    }
}
