//! Conversions for programs built on `cuda-driver-sys`.
//!
//! That crate calls the shared copy of the driver, so only handles of a shared, primary or
//! borrowed context mean anything to it. relight makes no call through it.

use crate::Code;
use cuda_driver_sys as theirs;
use relight_sys::types as ours;

/// Turns a value of one crate into the same value of the other.
pub trait Convert<T> {
    /// The same handle or code.
    fn convert(self) -> T;
}

macro_rules! handles {
    ($($name:ident)*) => {$(
        impl Convert<theirs::$name> for ours::$name {
            fn convert(self) -> theirs::$name {
                self.cast()
            }
        }

        impl Convert<ours::$name> for theirs::$name {
            fn convert(self) -> ours::$name {
                self.cast()
            }
        }
    )*};
}

handles!(CUcontext CUstream CUevent CUmodule CUfunction);

/// There is no way back, since that enum cannot hold the codes that came after CUDA 10.2.
impl Convert<Code> for theirs::CUresult {
    fn convert(self) -> Code {
        Code(self as u32)
    }
}
