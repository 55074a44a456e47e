//! Starting the driver afresh, and bringing back all that is carried.
//!
//! - `reports` keeps the latest report.
//! - `attempt` has the steps.
//! - `reset` is the way in for a program's own recipes.
//! - `cublas` makes that library forget what it chose during a fault.
//! - `request` is the way in for a program that asks for a recovery.

#[allow(unsafe_code)]
mod attempt;
#[allow(unsafe_code)]
mod cublas;
pub mod reports;
#[allow(unsafe_code)]
pub mod request;
#[allow(unsafe_code)]
pub mod reset;

pub use attempt::available;
