//! The work that is queued: what has finished, what a fault took, and who must hear of that.
//! Nothing here calls the driver.
//!
//! - `effect` describes one call that queues work.
//! - `captures` knows the streams whose work goes into a graph.
//! - `board` is the memory in which markers land, and `trail` one stream's work among its markers.
//! - `ledger` has what nobody has seen finish.
//! - `notices` decides who is told of lost work.
//! - `spoilt` is the memory that isolated calls must not take for computed.
//! - `frameworks` recognises the parts of a framework that ask on behalf of nobody.
//! - `tracker` holds those for the process.
//! - `callbacks` runs the program's host callbacks.
//! - `model` tries the interleavings of work, waits and a recovery.

#[allow(unsafe_code)]
pub mod board;
#[allow(unsafe_code)]
pub mod callbacks;
pub mod captures;
pub mod effect;
#[allow(unsafe_code)]
pub mod frameworks;
pub mod ledger;
#[cfg(test)]
mod model;
pub mod notices;
pub mod spoilt;
pub mod tracker;
pub mod trail;
