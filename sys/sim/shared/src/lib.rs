//! The simulated driver as a shared library, for `RELIGHT_DRIVER` and for testing the loader.
//!
//! Like libcuda it keeps its state in globals, and starting it takes a thread, descriptors,
//! mappings, a thread key and a socket name, none of which it ever gives back.
//! `relight_sim::Sim::from_env` lists the variables that configure it.
#![cfg(target_os = "linux")]
#![deny(unsafe_code)]

#[allow(unsafe_code)]
mod exports;
#[allow(unsafe_code)]
mod footprint;
