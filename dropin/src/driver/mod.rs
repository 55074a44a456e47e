//! The real driver.
//!
//! - `function` numbers its functions, and `types` has their parameters.
//! - `settings` is what the environment asks for.
//! - `state` says what has become of the driver.
//! - `api` calls it.
//! - `printing` hears the failed assertions that it prints.
//! - `library` loads it.
//! - `contexts` knows which contexts are alive, and works in one of them.

#[macro_use]
#[allow(unsafe_code)]
pub mod api;
#[allow(unsafe_code)]
pub mod contexts;
pub mod function;
#[allow(unsafe_code)]
pub mod library;
#[allow(unsafe_code)]
pub mod printing;
pub mod settings;
#[allow(unsafe_code)]
pub mod state;
#[allow(unsafe_code)]
pub mod types;

pub use function::{Failure, Function, Outcome};
