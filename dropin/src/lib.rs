//! The drop-in driver: a `libcuda.so.1` that stands in front of the real one, so that a program
//! that was not written for relight can go on after a fault with its handles and its memory.
//!
//! Programs do not link this crate. `relight run` loads it, `include/relight_dropin.h` declares
//! what it adds to the driver, and `relight::dropin` is the same for Rust. `docs/drop-in.md` says
//! what survives, and `docs/architecture.md` how a recovery works.
//!
//! Each module uses only those listed before it, and so does each file of a folder.
//!
//! - `table` lists the driver's functions.
//! - `locks` has the order in which locks are taken.
//! - `driver` is the real driver, and its state.
//! - `gate` knows who is in the driver, and whether anybody may be.
//! - `work` knows what has finished, what was lost, and who must hear of that.
//! - `carried` has each kind of thing that must come back.
//! - `fault` finds a fault, or makes one at a deadline.
//! - `recovery` has the steps of a reset and of a recovery.
//! - `calls` has the handlers of the driver's functions.
//! - `exports` is what programs call.
#![cfg(all(target_os = "linux", target_env = "gnu"))]
#![deny(unsafe_code)]

#[macro_use]
mod table;
mod locks;
#[macro_use]
mod driver;

mod calls;
mod carried;
mod exports;
mod fault;
mod gate;
mod recovery;
mod work;
