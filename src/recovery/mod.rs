//! From a probe to a verdict, and from a verdict to a working context.

mod diagnose;
mod host;
mod ladder;
#[cfg(feature = "nvml")]
mod nvml;
mod probe;
mod watch;
mod weigh;

pub use host::{Host, KernelModule};
#[cfg(feature = "nvml")]
pub use nvml::Nvml;
pub use watch::{Change, Watch};
pub(crate) use diagnose::Situation;
pub(crate) use ladder::Climb;
