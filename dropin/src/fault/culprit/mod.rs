//! The evidence from which a fault's culprit is named.
//!
//! - `markers` has streams write how far they have got.
//! - `python` and `native` read the launching thread's stack, and `launcher` says whose launch it is.
//! - `detail` is what precise mode keeps of each launch.
//! - `captured` keeps that for the launches which go into graphs.
//! - `shadows` are copies of graphs, with a marker after each node.
//! - `stalls` tells a hung kernel from one that only happened to be running at a kill.
//! - `arguments` says where a launch's pointers point.
//! - `incident` saves a launch for a replay.
//! - `verdict` weighs all of that.

#[allow(unsafe_code)]
pub mod arguments;
pub mod captured;
#[allow(unsafe_code)]
pub mod detail;
#[allow(unsafe_code)]
mod incident;
#[allow(unsafe_code)]
pub mod launcher;
#[allow(unsafe_code)]
pub mod markers;
#[allow(unsafe_code)]
mod native;
#[allow(unsafe_code)]
pub mod python;
#[allow(unsafe_code)]
pub mod shadows;
pub mod stalls;
pub mod verdict;
