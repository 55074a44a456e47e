//! Reading one attribute of a GPU.

use relight_sys::types::CUdevice;
use relight_sys::{Api, CallError};

pub(crate) fn attribute(api: &Api, device: CUdevice, which: u32) -> Result<i32, CallError> {
    let mut value = 0;
    // SAFETY: the pointer is to a live integer, and the driver checks the two numbers.
    unsafe { api.cuDeviceGetAttribute(&mut value, which, device) }?;
    Ok(value)
}
