//! The handlers that the table names. Each does for a call what the drop-in must, and passes it on.
//!
//! Their `unsafe` blocks use what the program has passed, and hold because the program passes what
//! the driver's function requires.
//!
//! - `call` is one call, as its handler sees it.
//! - `objects` records what is made or set, and `losses` what is not carried.
//! - `green` serves green contexts, and `current` follows each thread's contexts.
//! - `images` and `code` load code.
//! - `settings` serves core dumps.
//! - `waits` are the ways to wait for work.
//! - `user_objects`, `textures`, `graphs`, `captures` and `streams` follow those.
//! - `memory`, `pools`, `virtual_memory`, `multicast` and `pointers` serve memory, and `ipc` shares it.
//! - `events` follows events, and `queueing` is what all queued work goes through.
//! - `launches`, `arrays` and `copies` say what each kind of work does.
//! - `contexts` makes and ends contexts.

pub mod arrays;
pub mod call;
pub mod captures;
pub mod code;
pub mod contexts;
pub mod copies;
pub mod current;
pub mod events;
pub mod graphs;
pub mod green;
pub mod images;
pub mod ipc;
pub mod launches;
pub mod losses;
pub mod memory;
pub mod multicast;
pub mod objects;
pub mod pointers;
pub mod pools;
mod queueing;
pub mod settings;
pub mod streams;
pub mod textures;
pub mod user_objects;
pub mod virtual_memory;
pub mod waits;
