//! The gate that every call passes, so that the driver is never restarted under one.
//!
//! - `barrier` runs a memory barrier on every thread.
//! - `protocol` is how a thread goes in and out, and how the gate closes.
//! - `threads` is what is known of each thread.
//! - `passage` takes a call through the gate.
//! - `control` is the right to kill or to recover.
//! - `processors` waits until each thread has had its turn to run.
//! - `strays` holds back threads that enter the driver by another way than the gate.

#[allow(unsafe_code)]
mod barrier;
pub mod control;
pub mod passage;
#[allow(unsafe_code)]
mod processors;
pub mod protocol;
#[allow(unsafe_code)]
pub mod strays;
#[allow(unsafe_code)]
pub mod threads;
