//! What programs call.
//!
//! - `dispatch` takes a call through the gate to its handler.
//! - `lookup` answers `cuGetProcAddress`.
//! - `redirect` is `dlopen`, and `loader` corrects what the loader finds.
//! - `profiler` looks after NVIDIA's profiling library.
//! - `entry` has the driver's functions.
//! - `interface` has the functions that relight adds.
//! - `digest`, `guard`, `own_work` and `precise` serve the Python package.

mod digest;
mod dispatch;
mod entry;
mod guard;
mod interface;
mod loader;
mod lookup;
mod own_work;
mod precise;
mod profiler;
mod redirect;
