//! The floor of `relight`: the CUDA driver's types, result codes and function table, the search
//! for its library, and private copies of that library.
//!
//! Nothing here links against the driver or needs the toolkit. Most programs want the `relight`
//! crate, which re-exports what raw calls need.

mod api;
mod code;
mod code_table;
mod library;
#[cfg(private_copies)]
mod private;
mod search;
mod source;
pub mod types;

pub use api::{Api, CallError, Resolver};
pub use code::{Class, Code};
pub use library::{Library, LoadError};
pub use search::{DRIVER_VARIABLE, Origin};
pub use source::{CopyError, DURABLE_ADDRESSES, PrivateCopy, Retirement, Source};

/// Locks a mutex whose data stays valid even if a holder panicked.
#[doc(hidden)]
pub fn lock<T: ?Sized>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
