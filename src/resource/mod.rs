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
mod sizes;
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
