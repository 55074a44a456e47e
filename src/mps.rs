//! Telling whether a GPU is shared through NVIDIA's Multi-Process Service.
//!
//! There a fault reaches every client of the GPU, and none is told whose it was. New clients are
//! refused until all of those have gone. Ending a client while its kernel runs can corrupt the others.

use crate::attribute::attribute;
use relight_sys::types::{CU_DEVICE_ATTRIBUTE_MPS_ENABLED, CUdevice};
use relight_sys::{Api, CallError, Code};

pub(crate) fn is_client(api: &Api, device: CUdevice) -> Result<bool, CallError> {
    match attribute(api, device, CU_DEVICE_ATTRIBUTE_MPS_ENABLED) {
        // Drivers before CUDA 12.3 do not know the attribute.
        Err(error) if error.code == Some(Code::INVALID_VALUE) => Ok(has_control_socket()),
        enabled => Ok(enabled? != 0),
    }
}

/// Whether the socket is there by which a driver finds the daemon. One that was killed leaves it
/// behind, so this errs on the side of MPS.
pub(crate) fn has_control_socket() -> bool {
    let folder = std::env::var_os("CUDA_MPS_PIPE_DIRECTORY").unwrap_or("/tmp/nvidia-mps".into());
    cfg!(target_os = "linux") && std::path::Path::new(&folder).join("control").exists()
}
