//! What programs call.
//!
//! - `dispatch` takes a call through the gate to its handler.
//! - `lookup` answers `cuGetProcAddress`.
//! - `redirect` is `dlopen`, and `loader` corrects what the loader finds.
//! - `profiler` looks after NVIDIA's profiling library.
//! - `entry` has the driver's functions.
//! - `interface` has the functions that relight adds.
//! - `digest`, `guard`, `own_work` and `precise` serve the Python package.

#[allow(unsafe_code)]
mod digest;
mod dispatch;
#[allow(unsafe_code)]
mod entry;
#[allow(unsafe_code)]
mod guard;
#[allow(unsafe_code)]
mod interface;
#[allow(unsafe_code)]
mod loader;
#[allow(unsafe_code)]
mod lookup;
#[allow(unsafe_code)]
mod own_work;
#[allow(unsafe_code)]
mod precise;
#[allow(unsafe_code)]
mod profiler;
#[allow(unsafe_code)]
mod redirect;
