//! A context's limits and its cache configuration.

use super::{Call, Out, Outcome};
use relight_sys::Code;
use relight_sys::drop_in_types::CU_LIMIT_CIG_ENABLED;
use relight_sys::types::*;
use std::ffi::c_uint;

impl Call<'_> {
    fn default_limit(&self, limit: c_uint) -> Outcome<usize> {
        let major = self.machine.attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
        match limit {
            CU_LIMIT_STACK_SIZE => Ok(1024),
            CU_LIMIT_PRINTF_FIFO_SIZE => Ok(1 << 20),
            CU_LIMIT_MALLOC_HEAP_SIZE => Ok(8 << 20),
            CU_LIMIT_DEV_RUNTIME_SYNC_DEPTH if major < 9 => Ok(2),
            CU_LIMIT_DEV_RUNTIME_PENDING_LAUNCH_COUNT => Ok(2048),
            CU_LIMIT_MAX_L2_FETCH_GRANULARITY => Ok(64),
            CU_LIMIT_PERSISTING_L2_CACHE_SIZE | CU_LIMIT_CIG_ENABLED => Ok(0),
            _ => Err(Code::UNSUPPORTED_LIMIT),
        }
    }

    /// A new stack size waits for running kernels, and is rounded up.
    pub fn cuCtxSetLimit(&mut self, limit: c_uint, mut value: usize) -> Outcome {
        self.context()?;
        self.default_limit(limit)?;
        if value > self.machine.memory {
            return Err(Code::OUT_OF_MEMORY);
        }
        if limit == CU_LIMIT_MALLOC_HEAP_SIZE && self.copy.memory.has_heap {
            return Err(Code::INVALID_VALUE);
        }
        if limit == CU_LIMIT_STACK_SIZE {
            self.idle_context()?;
            value = value.next_multiple_of(16);
        }
        self.current()?.limits.insert(limit, value);
        Ok(())
    }

    pub unsafe fn cuCtxGetLimit(&mut self, value: *mut usize, limit: c_uint) -> Outcome {
        let set = self.current()?.limits.get(&limit).copied();
        unsafe { value.put(set.unwrap_or(self.default_limit(limit)?)) }
    }

    pub fn cuCtxSetCacheConfig(&mut self, config: c_uint) -> Outcome {
        self.current()?.cache_config = known_cache_config(config)?;
        Ok(())
    }

    pub unsafe fn cuCtxGetCacheConfig(&mut self, config: *mut c_uint) -> Outcome {
        unsafe { config.put(self.current()?.cache_config) }
    }

    pub fn cuFuncSetCacheConfig(&mut self, function: CUfunction, config: c_uint) -> Outcome {
        self.kernel(function)?;
        known_cache_config(config).map(drop)
    }
}

fn known_cache_config(config: c_uint) -> Outcome<c_uint> {
    (config <= CU_FUNC_CACHE_PREFER_EQUAL).then_some(config).ok_or(Code::INVALID_VALUE)
}
