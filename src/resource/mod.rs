//! What a context holds: memory, streams, events, modules, launches and graphs.

mod argument;
mod buffer;
mod copy;
mod copy_2d;
#[cfg(target_os = "linux")]
pub(crate) mod durable;
mod event;
mod graph;
mod host;
mod image;
mod launch;
mod module;
mod occupancy;
mod owner;
mod peer;
mod pool;
mod raw;
mod slice;
mod stream;
mod transfer;

pub use argument::Argument;
pub use buffer::DeviceBuffer;
pub use copy_2d::Copy2d;
#[cfg(target_os = "linux")]
pub use durable::{Access, Commits, DurableBuffer, DurableHost};
pub use event::Event;
pub use graph::Graph;
pub use host::HostBuffer;
pub use launch::{Dim, Launch};
pub use module::{Function, Module};
pub use occupancy::BlockSize;
pub use pool::Pool;
pub use raw::Tracked;
pub use slice::DeviceSlice;
pub use stream::{StopFlag, Stream};

use crate::{Error, Result};

/// The size of `len` values of `T`, which may be none, if that can be allocated at all.
fn bytes_or_zero_for<T>(len: usize) -> Result<usize> {
    match len.checked_mul(size_of::<T>()) {
        _ if size_of::<T>() == 0 => {
            Error::invalid("a buffer's values cannot be of size zero; use a type that has bytes")
        }
        Some(bytes) if bytes <= isize::MAX as usize => Ok(bytes),
        _ => Error::invalid(format!(
            "{len} values of {} bytes overflow the address space; ask for fewer",
            size_of::<T>()
        )),
    }
}

/// The same, for memory that cannot be empty.
fn bytes_for<T>(len: usize) -> Result<usize> {
    match bytes_or_zero_for::<T>(len)? {
        0 => Error::invalid("this memory cannot be of size zero; ask for at least one value"),
        bytes => Ok(bytes),
    }
}

/// As `bytes_for`, for memory that will be pinned. Pinning touches every page, so a request
/// beyond the machine's memory would end the process instead of failing.
fn host_bytes_for<T>(len: usize) -> Result<usize> {
    let bytes = bytes_for::<T>(len)?;
    #[cfg(target_os = "linux")]
    {
        // SAFETY: `sysconf` has no preconditions.
        let installed = unsafe {
            libc::sysconf(libc::_SC_PHYS_PAGES).saturating_mul(libc::sysconf(libc::_SC_PAGESIZE))
        };
        if usize::try_from(installed).is_ok_and(|installed| bytes > installed) {
            return Error::invalid(format!(
                "{bytes} bytes cannot be pinned on a machine with {installed}; ask for fewer"
            ));
        }
    }
    Ok(bytes)
}

/// Implements `Debug` for a handle, showing the given fields.
macro_rules! debug_as {
    ($name:ident $(<$($parameter:tt),*>)? $(, $field:ident)*) => {
        impl $(<$($parameter),*>)? std::fmt::Debug for $name $(<$($parameter),*>)? {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_struct(stringify!($name))
                    $(.field(stringify!($field), &self.$field))*
                    .finish_non_exhaustive()
            }
        }
    };
}
pub(crate) use debug_as;
