//! Finding a fault, making one, and explaining it.
//!
//! - `ages` tells for how long something has lasted.
//! - `culprit` gathers and weighs the evidence of which launch has faulted.
//! - `suspects` holds the result until it is reported.
//! - `health` finds out whether the driver has a fault.
//! - `machine` says whether kernels may be ended by force here.
//! - `kill` ends them.
//! - `activity` asks whether the GPU has work.
//! - `interrupt` hears Ctrl-C while Python cannot.
//! - `deadline` and `guards` are the two limits on waiting.
//! - `watchdog` is the thread that enforces both.

#[allow(unsafe_code)]
pub mod activity;
mod ages;
pub mod culprit;
pub mod deadline;
pub mod guards;
#[allow(unsafe_code)]
pub mod health;
#[allow(unsafe_code)]
pub mod interrupt;
pub mod kill;
pub mod machine;
#[allow(unsafe_code)]
pub mod suspects;
pub mod watchdog;
