//! A thin, safe layer over the CUDA driver API that keeps a program alive when its GPU context
//! dies.
//!
//! A kernel fault poisons the loaded copy of the driver, not just its context, so destroying and
//! creating the context does not help. A [private](Isolation::Private) context has a copy of the
//! driver to itself, which [`Context::recover`] replaces, in the same process.
//!
//! ```
//! use relight::{Context, Driver, Isolation, kernels};
//!
//! # let driver = Driver::simulated(&Default::default());
//! # #[cfg(any())]
//! let driver = Driver::load()?;
//! let context = Context::new(&driver, Isolation::Private)?;
//! let stream = context.create_stream()?;
//! let put = context.load_module(kernels::WORK)?.function("work_put")?;
//!
//! // SAFETY: the kernel stores to address 8, which faults and touches no host memory.
//! unsafe { stream.launch(&put).arg(8u64).arg(1u64).run() }?;
//! assert!(stream.synchronize().unwrap_err().is_sticky());
//!
//! context.recover()?;
//! let stream = context.create_stream()?;
//! assert_eq!(stream.to_vec(&stream.upload(&[1, 2, 3])?)?, [1, 2, 3]);
//! # Ok::<(), relight::Error>(())
//! ```
//!
//! | To | Start at |
//! |---|---|
//! | have recovery, retries and standbys done for you | [`Supervisor`] |
//! | await jobs, streams and events | [`future`] |
//! | stop a kernel and keep its results | [`Deadline`], `DurableHost`, `DurableBuffer` |
//! | know whether an error is sticky, and what to do | [`Error::is_sticky`], [`Context::probe`] |
//! | survive faults in cuBLAS or the runtime API | `dropin`, or `process::Workers` |
//! | live inside another runtime | [`ContextBuilder::borrowed`], [`Context::with_raw`] |
//! | notice a driver that went away or came back | [`Watch`] |
//! | test recovery code without a GPU | `sim::Sim` |
//!
//! # Features
//!
//! | Feature | Adds |
//! |---|---|
//! | `sim` | the simulated driver |
//! | `serde` | serialisable reports, and incident bundles |
//! | `process` | worker processes and the probe in a child, on Linux |
//! | `nvml` | Xid events, ECC state and the recovery action in verdicts |
//! | `dropin` | recovery for cudarc, candle and other programs under `relight run` |
//! | `cuda-driver-sys` | handle conversions for programs built on that crate |
//! | `cli` (default) | the `relight` program, and the first five above |
#![deny(unsafe_code)]

#[allow(unsafe_code)]
mod attribute;
#[cfg(all(feature = "process", target_os = "linux"))]
#[allow(unsafe_code)]
mod checkup;
#[cfg(feature = "cuda-driver-sys")]
pub mod compat;
mod context;
#[allow(unsafe_code)]
mod deadline;
#[allow(unsafe_code)]
mod device;
mod domain;
#[allow(unsafe_code)]
mod driver;
#[cfg(feature = "dropin")]
#[allow(unsafe_code)]
pub mod dropin;
mod error;
#[allow(unsafe_code)]
mod fork;
pub mod future;
mod hint;
pub mod kernels;
mod mps;
mod pages;
#[cfg(all(feature = "process", target_os = "linux"))]
pub mod process;
mod recovery;
mod release;
mod report;
mod resource;
#[allow(unsafe_code)]
mod stdio;
mod supervisor;
mod sync;
mod task;
mod timeline;

pub use bytemuck::{Pod, Zeroable};
#[cfg(all(feature = "process", target_os = "linux"))]
pub use checkup::{Checkup, Diagnosis, GpuCheck};
pub use context::{CachePreference, Context, ContextBuilder, Isolation, Limit, Monitor};
pub use deadline::{Cancel, Deadline, OnTimeout};
pub use device::{ComputeMode, Device};
pub use driver::{Driver, Version};
pub use error::{Error, Overdue, Result};
#[cfg(feature = "nvml")]
pub use recovery::Nvml;
pub use recovery::{Change, Host, KernelModule, Watch};
#[cfg(feature = "sim")]
pub use relight_sim as sim;
pub use relight_sys::{Class, Code, CopyError, LoadError, Origin, Retirement};
pub use report::{Action, Cause, Fault, GpuStatus, Inventory, Recovery, Step, Suspect};
pub use report::{Teardown, Verdict};
#[cfg(target_os = "linux")]
pub use resource::{Access, Commits, DurableBuffer, DurableHost};
pub use resource::{Argument, DeviceBuffer, DeviceSlice, Dim, Event, Function, Graph};
pub use resource::{BlockSize, Copy2d};
pub use resource::{HostBuffer, Launch, Module, Pool, StopFlag, Stream, Tracked};
pub use supervisor::{Control, Counters, Failure, Health, Job, Outcome, Policy, Supervisor};
#[cfg(feature = "serde")]
pub use supervisor::{Incident, Incidents};

/// The driver's function table, types and constants, for [`Context::with_raw`].
pub mod sys {
    pub use relight_sys::types::*;
    pub use relight_sys::{Api, CallError};
}

/// Runs the Rust samples of the manual as doctests. `tests/samples` checks that none is left out.
#[cfg(all(doctest, feature = "sim", target_os = "linux"))]
mod manual {
    #[doc = include_str!("../docs/cudarc.md")]
    mod cudarc {}
    #[doc = include_str!("../docs/deadlines.md")]
    mod deadlines {}
    #[doc = include_str!("../docs/supervisor.md")]
    mod supervisor {}
    #[doc = include_str!("../docs/testing.md")]
    mod testing {}
}
