//! Memory that outlives faults and kills, because a descriptor holds it and no context does.

mod addresses;
mod commits;
#[allow(unsafe_code)]
mod device;
#[allow(unsafe_code)]
mod host;
mod store;

pub use commits::Commits;
pub use device::{Access, DurableBuffer};
pub use host::DurableHost;
#[cfg(feature = "process")]
pub(crate) use store::{Backing, Store};
