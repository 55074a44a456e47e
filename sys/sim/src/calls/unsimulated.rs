//! Functions that the drop-in answers itself, and that are not simulated. They are here because it
//! offers a program only the functions that its driver has.

use super::{Call, Outcome};
use crate::handles::Id;
use relight_sys::Code;
use relight_sys::drop_in_types::{CUipcEventHandle, CUipcMemHandle};
use relight_sys::types::{CUevent, CUstream};

macro_rules! refusing {
    ($($name:ident($($type:ty),*) => $code:ident;)*) => {
        impl Call<'_> {$(
            pub fn $name(&mut self, $(_: $type),*) -> Outcome {
                Err(Code::$code)
            }
        )*}
    };
}

refusing! {
    cuIpcGetMemHandle(*mut CUipcMemHandle, Id) => NOT_SUPPORTED;
    cuIpcGetEventHandle(*mut CUipcEventHandle, CUevent) => NOT_SUPPORTED;
    // The real driver gives these codes for a handle that it did not make.
    cuIpcOpenMemHandle_v2(*mut Id, CUipcMemHandle, u32) => INVALID_VALUE;
    cuIpcOpenEventHandle(*mut CUevent, CUipcEventHandle) => MAP_FAILED;
    cuIpcCloseMemHandle(Id) => INVALID_VALUE;
    cuMemAllocAsync(*mut Id, usize, CUstream) => NOT_SUPPORTED;
    cuMemAllocHost_v2(*mut usize, usize) => NOT_SUPPORTED;
    cuMemHostAlloc(*mut usize, usize, u32) => NOT_SUPPORTED;
    cuMemFreeHost(usize) => NOT_SUPPORTED;
    cuMemGetAddressRange_v2(*mut Id, *mut usize, Id) => NOT_SUPPORTED;
    cuStreamGetFlags(CUstream, *mut u32) => NOT_SUPPORTED;
}
