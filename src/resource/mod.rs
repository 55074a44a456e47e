//! What a context holds: memory, streams, events, modules, launches and graphs.

#[allow(unsafe_code)]
mod argument;
#[allow(unsafe_code)]
mod buffer;
#[allow(unsafe_code)]
mod copy;
#[allow(unsafe_code)]
mod copy_2d;
#[cfg(target_os = "linux")]
pub(crate) mod durable;
#[allow(unsafe_code)]
mod event;
#[allow(unsafe_code)]
mod graph;
#[allow(unsafe_code)]
mod host;
mod image;
#[allow(unsafe_code)]
mod launch;
#[allow(unsafe_code)]
mod module;
#[allow(unsafe_code)]
mod occupancy;
mod owner;
#[allow(unsafe_code)]
mod peer;
#[allow(unsafe_code)]
mod pool;
#[allow(unsafe_code)]
mod raw;
#[allow(unsafe_code)]
mod sizes;
mod slice;
#[allow(unsafe_code)]
mod stream;
#[allow(unsafe_code)]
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
