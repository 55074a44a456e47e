//! The handlers that the table names. Each does for a call what the drop-in must, and passes it on.
//!
//! Their `unsafe` blocks use what the program has passed, and hold because the program passes what
//! the driver's function requires.
//!
//! - `call` is one call, as its handler sees it.
//! - `objects` records what is made or set, and `losses` what is not carried.
//! - `green` serves green contexts, and `current` follows each thread's contexts.
//! - `images` and `code` load code, and `kernels` finds its parts.
//! - `settings` serves core dumps, and `properties` remembers what never changes.
//! - `user_objects`, `textures`, `graphs`, `captures` and `streams` follow those.
//! - `waits` are the ways to wait for work.
//! - `memory`, `pools`, `virtual_memory`, `multicast` and `pointers` serve memory, and `ipc` shares it.
//! - `events` follows events, and `queueing` is what all queued work goes through.
//! - `launches`, `arrays` and `copies` say what each kind of work does.
//! - `cudnn` keeps that library from remembering a fault.
//! - `contexts` makes and ends contexts.

#[allow(unsafe_code)]
pub mod arrays;
pub mod call;
#[allow(unsafe_code)]
pub mod captures;
#[allow(unsafe_code)]
pub mod code;
#[allow(unsafe_code)]
pub mod contexts;
#[allow(unsafe_code)]
pub mod copies;
pub mod cudnn;
pub mod current;
#[allow(unsafe_code)]
pub mod events;
#[allow(unsafe_code)]
pub mod graphs;
#[allow(unsafe_code)]
pub mod green;
#[allow(unsafe_code)]
pub mod images;
#[allow(unsafe_code)]
pub mod ipc;
#[allow(unsafe_code)]
pub mod kernels;
#[allow(unsafe_code)]
pub mod launches;
pub mod losses;
#[allow(unsafe_code)]
pub mod memory;
#[allow(unsafe_code)]
pub mod multicast;
#[allow(unsafe_code)]
pub mod objects;
#[allow(unsafe_code)]
pub mod pointers;
#[allow(unsafe_code)]
pub mod pools;
#[allow(unsafe_code)]
pub mod properties;
#[allow(unsafe_code)]
mod queueing;
#[allow(unsafe_code)]
pub mod settings;
#[allow(unsafe_code)]
pub mod streams;
pub mod textures;
#[allow(unsafe_code)]
pub mod user_objects;
#[allow(unsafe_code)]
pub mod virtual_memory;
#[allow(unsafe_code)]
pub mod waits;
