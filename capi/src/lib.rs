//! The C interface of relight. `include/relight.h` is generated from these items, and its first
//! lines state the contract that every function here relies on.
#![deny(unsafe_code)]
#![allow(clippy::missing_safety_doc)]

#[allow(unsafe_code)]
mod cancel;
#[allow(unsafe_code)]
mod context;
#[cfg(target_os = "linux")]
#[allow(unsafe_code)]
mod durable;
#[allow(unsafe_code)]
mod event;
#[allow(unsafe_code)]
mod memory;
#[allow(unsafe_code)]
mod message;
#[allow(unsafe_code)]
mod pointers;
#[allow(unsafe_code)]
mod status;
#[allow(unsafe_code)]
mod work;

pub use cancel::*;
pub use context::*;
#[cfg(target_os = "linux")]
pub use durable::*;
pub use event::*;
pub use memory::*;
pub use status::*;
pub use work::*;
