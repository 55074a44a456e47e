//! The floor of `relight`: the CUDA driver's types, result codes and function table, the search
//! for its library, and private copies of that library.
//!
//! Nothing here links against the driver or needs the toolkit. Most programs want the `relight`
//! crate, which re-exports what raw calls need.
#![deny(unsafe_code)]

#[allow(unsafe_code)]
mod address;
#[allow(unsafe_code)]
mod api;
mod code;
mod code_table;
#[doc(hidden)]
pub mod drop_in_types;
#[allow(unsafe_code)]
mod file_size;
#[cfg(feature = "restart")]
#[doc(hidden)]
pub mod hash;
#[allow(unsafe_code)]
mod library;
mod load_error;
#[cfg(private_copies)]
#[allow(unsafe_code)]
mod private;
#[doc(hidden)]
pub mod ranges;
mod search;
#[allow(unsafe_code)]
mod source;
#[doc(hidden)]
pub mod tile_ir;
pub mod types;

pub use api::{Api, CallError, Resolver};
pub use code::{Class, Code};
#[doc(hidden)]
pub use file_size::resize;
pub use library::{Library, drop_in_symbol};
pub use load_error::LoadError;
#[cfg(all(private_copies, feature = "restart"))]
#[doc(hidden)]
pub use private::restart;
#[cfg(private_copies)]
#[doc(hidden)]
pub use private::signals;
pub use search::{DRIVER_VARIABLE, Origin};
pub use source::{CopyError, DURABLE_ADDRESSES, PrivateCopy, Retirement, Source};

/// Locks a mutex whose data stays valid even if a holder panicked.
#[doc(hidden)]
pub fn lock<T: ?Sized>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
