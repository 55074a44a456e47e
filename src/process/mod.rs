//! Process isolation: jobs run in a supervised copy of the program itself.
//!
//! It serves code that uses the runtime API, cuBLAS or anything else that binds to the system's
//! driver, and machines where private copies cannot work. A worker is started by `exec`, never by
//! a bare fork, so `main` must begin by offering its jobs:
//!
//! ```no_run
//! use relight::process::{Service, Workers};
//! use relight::{Driver, Job, Policy};
//!
//! fn main() -> Result<(), Box<dyn std::error::Error>> {
//!     Service::new("sums", |start| start.context().create_stream())
//!         .job("sum", |_, stream, values: Vec<u32>| {
//!             Ok(stream.to_vec(&stream.upload(&values)?)?.iter().sum::<u32>())
//!         })
//!         .serve_if_worker();
//!
//!     let workers = Workers::builder("sums", &Driver::load()?).start(Policy::new().standbys(1))?;
//!     let sum: u32 = workers.run(&Job::new("sum"), &[1, 2, 3])?;
//!     assert_eq!(sum, 6);
//!     Ok(())
//! }
//! ```

mod builder;
mod channel;
#[allow(unsafe_code)]
mod child;
#[allow(unsafe_code)]
mod message;
mod output;
#[allow(unsafe_code)]
mod service;
mod worker;
mod workers;

pub use builder::WorkersBuilder;
pub(crate) use channel::{Channel, Trouble};
pub(crate) use child::{Child, Program, leave};
pub(crate) use message::DriverChoice;
pub use service::{Service, Start};
pub use workers::Workers;
