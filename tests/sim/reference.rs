//! Our codes, constants, layouts and signatures against `cuda-driver-sys`, which bindgen made
//! from CUDA 10.2's header. `tests/nvidia` compares the rest with later headers.

use cuda_driver_sys as theirs;
use relight::{Code, sys as ours};
use std::mem::offset_of;

#[test]
fn codes_and_constants_agree() {
    macro_rules! codes {
        ($($ours:ident $theirs:ident,)*) => {$(
            assert_eq!((Code::$ours.0, Code::$ours.name()), (theirs::CUresult::$theirs as u32, Some(stringify!($theirs))));
        )*};
    }
    codes! {
        SUCCESS CUDA_SUCCESS, INVALID_VALUE CUDA_ERROR_INVALID_VALUE, OUT_OF_MEMORY CUDA_ERROR_OUT_OF_MEMORY,
        NO_DEVICE CUDA_ERROR_NO_DEVICE, NOT_FOUND CUDA_ERROR_NOT_FOUND, NOT_READY CUDA_ERROR_NOT_READY,
        ILLEGAL_ADDRESS CUDA_ERROR_ILLEGAL_ADDRESS, ASSERT CUDA_ERROR_ASSERT, UNKNOWN CUDA_ERROR_UNKNOWN,
        LAUNCH_FAILED CUDA_ERROR_LAUNCH_FAILED, SYSTEM_DRIVER_MISMATCH CUDA_ERROR_SYSTEM_DRIVER_MISMATCH,
    }
    macro_rules! constants {
        ($($kind:ident: $($name:ident)*;)*) => {$($(assert_eq!(ours::$name, theirs::$kind::$name as u32);)*)*};
    }
    constants! {
        CUdevice_attribute: CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X
            CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT
            CU_DEVICE_ATTRIBUTE_KERNEL_EXEC_TIMEOUT CU_DEVICE_ATTRIBUTE_COMPUTE_MODE
            CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR;
        CUcomputemode: CU_COMPUTEMODE_PROHIBITED CU_COMPUTEMODE_EXCLUSIVE_PROCESS;
        CUfunction_attribute: CU_FUNC_ATTRIBUTE_NUM_REGS CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        CUjit_option: CU_JIT_ERROR_LOG_BUFFER CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES;
        CUpointer_attribute: CU_POINTER_ATTRIBUTE_BUFFER_ID;
        CUstream_flags: CU_STREAM_NON_BLOCKING;
        CUevent_flags: CU_EVENT_DISABLE_TIMING;
        CUstreamCaptureMode: CU_STREAM_CAPTURE_MODE_GLOBAL CU_STREAM_CAPTURE_MODE_RELAXED;
    }
}

#[test]
fn layouts_agree() {
    macro_rules! layouts {
        ($($name:ident: $($field:ident)*;)*) => {$(
            assert_eq!(size_of::<ours::$name>(), size_of::<theirs::$name>(), stringify!($name));
            $(assert_eq!(offset_of!(ours::$name, $field), offset_of!(theirs::$name, $field));)*
        )*};
    }
    layouts! { CUuuid: bytes; CUdevice: ; CUdeviceptr: ; CUcontext: ; CUstream: ; }
}

/// The size of each parameter of a function pointer.
trait Signature {
    fn sizes() -> Vec<usize>;
}

macro_rules! signatures {
    () => {};
    ($first:ident $($rest:ident)*) => {
        impl<$first, $($rest),*> Signature for unsafe extern "C" fn($first, $($rest),*) -> theirs::CUresult {
            fn sizes() -> Vec<usize> {
                vec![size_of::<$first>(), $(size_of::<$rest>()),*]
            }
        }
        signatures!($($rest)*);
    };
}

signatures!(A B C D E F G H I J K);

/// The closure is never called, so nothing has to be linked.
fn sizes_of<F: Signature>(_: impl Fn() -> F) -> Vec<usize> {
    F::sizes()
}

#[test]
fn signatures_agree() {
    use ours::*;
    use std::ffi::{c_char, c_int, c_uint, c_void};
    macro_rules! table {
        ($($name:ident($($param:ident: $type:ty),*);)*) => {
            std::collections::HashMap::from([$((stringify!($name), vec![$(size_of::<$type>()),*])),*])
        };
    }
    let table = relight_sys::with_functions!(table);
    macro_rules! compare {
        ($($name:ident($($hole:tt)*))*) => {$(
            let found = sizes_of(|| theirs::$name as unsafe extern "C" fn($($hole),*) -> _);
            assert_eq!(table[stringify!($name)], found, stringify!($name));
        )*};
    }
    compare! {
        cuInit(_) cuDriverGetVersion(_) cuDeviceGetCount(_) cuDeviceGet(_ _) cuDeviceGetName(_ _ _)
        cuDeviceTotalMem_v2(_ _) cuDeviceGetAttribute(_ _ _) cuDevicePrimaryCtxRetain(_ _)
        cuCtxCreate_v2(_ _ _) cuCtxDestroy_v2(_) cuCtxGetCurrent(_) cuCtxSetCurrent(_) cuMemGetInfo_v2(_ _)
        cuMemAlloc_v2(_ _) cuMemFree_v2(_) cuMemHostRegister_v2(_ _ _) cuMemHostUnregister(_)
        cuMemHostGetDevicePointer_v2(_ _ _) cuPointerGetAttribute(_ _ _) cuMemcpyHtoDAsync_v2(_ _ _ _)
        cuMemcpyDtoHAsync_v2(_ _ _ _) cuMemcpyDtoDAsync_v2(_ _ _ _) cuMemsetD8Async(_ _ _ _)
        cuMemsetD32Async(_ _ _ _) cuMemsetD2D8Async(_ _ _ _ _ _) cuStreamCreateWithPriority(_ _ _)
        cuStreamDestroy_v2(_) cuStreamQuery(_) cuStreamWaitEvent(_ _ _) cuEventCreate(_ _) cuEventRecord(_ _)
        cuEventElapsedTime(_ _ _) cuModuleLoadDataEx(_ _ _ _ _) cuModuleGetFunction(_ _ _)
        cuModuleGetGlobal_v2(_ _ _ _) cuFuncSetAttribute(_ _ _) cuLaunchKernel(_ _ _ _ _ _ _ _ _ _ _)
        cuLaunchCooperativeKernel(_ _ _ _ _ _ _ _ _ _)
    }
}

#[cfg(feature = "cuda-driver-sys")]
#[test]
fn handles_convert_both_ways() {
    use relight::compat::Convert;
    let lab = crate::Lab::new();
    let (context, _kit) = lab.open(relight::Isolation::Shared);
    let foreign: theirs::CUcontext = context.as_raw().unwrap().convert();
    assert_eq!(foreign.convert(), context.as_raw().unwrap());
    assert_eq!(theirs::CUresult::CUDA_ERROR_ASSERT.convert(), Code::ASSERT);
}
