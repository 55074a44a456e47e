//! CUDA IPC. The driver's own handles are only for its own memory, and end with a restart. So between
//! processes that have the drop-in, a handle says where to ask for a descriptor, which outlives both.
//!
//! - `peers` are the sockets by which processes ask each other.
//! - `events` say in shared pages how far each record of an event has got.
//! - `handles` are what programs pass on, and what their owners answer.

#[allow(unsafe_code)]
pub mod events;
pub mod handles;
#[allow(unsafe_code)]
pub mod peers;
