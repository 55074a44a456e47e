//! A fault domain: one driver context in one copy of the driver, and the only way to call it.
//!
//! Each file uses only those above it in this list.
//! - `raw` wraps the driver's handles.
//! - `gate` counts the calls in flight, and keeps the first fault.
//! - `health` is the flag that a context's users read.
//! - `binding` makes the context current on a thread.
//! - `watchdog` times calls that are stuck in the driver.
//! - `state` has the domain itself, and its loss.
//! - `kill` cuts a private copy off, and says what that achieved.
//! - `calls` takes a call through the gate, and judges its error.
//! - `force` ends overdue work that did not stop when it was asked to.

#[allow(unsafe_code)]
mod binding;
#[allow(unsafe_code)]
mod calls;
#[allow(unsafe_code)]
mod force;
mod gate;
mod health;
mod kill;
#[allow(unsafe_code)]
mod raw;
#[allow(unsafe_code)]
mod state;
mod watchdog;

pub(crate) use binding::forget_binding;
pub(crate) use calls::{buffer_id, driver_log, is_ready};
pub(crate) use health::{HealthFlag, OnFault};
pub(crate) use raw::Raw;
pub(crate) use state::{Domain, Probe, Workload};
pub(crate) use watchdog::{CallKind, Site};
