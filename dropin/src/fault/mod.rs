//! Finding a fault, making one, and explaining it.
//!
//! - `health` finds out whether the driver has a fault.
//! - `suspects` names the kernels that may not have run.
//! - `machine` says whether kernels may be ended by force here.
//! - `kill` ends them.
//! - `activity` asks whether the GPU has work, and `ages` for how long something has lasted.
//! - `interrupt` hears Ctrl-C while Python cannot.
//! - `deadline` and `guards` are the two limits on waiting.
//! - `watchdog` is the thread that enforces both.

pub mod activity;
mod ages;
pub mod deadline;
pub mod guards;
pub mod health;
pub mod interrupt;
pub mod kill;
pub mod machine;
pub mod suspects;
pub mod watchdog;
