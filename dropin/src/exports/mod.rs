//! What programs call.
//!
//! - `dispatch` takes a call through the gate to its handler.
//! - `lookup` answers `cuGetProcAddress`.
//! - `entry` has the driver's functions.
//! - `interface` has the functions that relight adds.
//! - `digest` and `guard` serve the Python package, and `precise` its precise mode.
//! - `redirect` is `dlopen`.

mod digest;
mod dispatch;
mod entry;
mod guard;
mod interface;
mod lookup;
mod precise;
mod redirect;
