//! What the test suites share.
//!
//! - `common` has assertions, the places of the built libraries, and a kit of kernels.
//! - `harness` runs each test in a process of its own.
//! - `fork` and `footprint` check a forked child, and what a process holds.
//! - `cuda` calls the driver as a program that knows nothing of relight does.
//! - `operations` and `timeline` are checks that run both on the simulator and on a GPU.
#![allow(missing_docs, clippy::missing_errors_doc, clippy::new_without_default)]

pub mod common;
pub mod cuda;
pub mod footprint;
pub mod fork;
pub mod harness;
pub mod operations;
pub mod timeline;
