//! All that a restart must bring back. Each kind of thing is a [`Carried`], and [`KINDS`] has them
//! in the order of their dependencies.
//!
//! - `record` has the calls that made what is alive, and `replay` makes them again.
//! - `kind` is what each kind must be able to do.
//! - `objects` are contexts, streams, events and whatever else one call makes.
//! - `memory` is kept memory.
//! - `sharing` is memory and events that other processes use.
//! - `tools` are the drop-in's own stream and kernel in each context.
//! - `variables` are the modules' variables.
//! - `parameters` reads a kernel's arguments.
//! - `code` is libraries and modules with their parts.
//! - `heap` notices memory from a kernel's `malloc`, which is not carried.
//! - `times` are the times of events.
//! - `arrays`, `textures` and `user_objects` are those, and `green` makes green contexts again.
//! - `graphs` are graphs and executable graphs.
//! - `progress` keeps all of them up to date as work is seen to finish.

#[allow(unsafe_code)]
pub mod arrays;
#[allow(unsafe_code)]
pub mod code;
pub mod graphs;
#[allow(unsafe_code)]
pub mod green;
#[allow(unsafe_code)]
pub mod heap;
pub mod kind;
pub mod memory;
pub mod objects;
#[allow(unsafe_code)]
pub mod parameters;
#[allow(unsafe_code)]
pub mod progress;
pub mod record;
#[allow(unsafe_code)]
pub mod replay;
pub mod sharing;
#[allow(unsafe_code)]
pub mod textures;
#[allow(unsafe_code)]
pub mod times;
#[allow(unsafe_code)]
mod tools;
#[allow(unsafe_code)]
pub mod user_objects;
pub mod variables;

use kind::Carried;

pub const KINDS: [&dyn Carried; 11] = [
    &objects::Objects,
    &memory::KeptMemory,
    &sharing::events::SharedEvents,
    &tools::OwnTools,
    &variables::ModuleVariables,
    &code::LoadedCode,
    &times::EventTimes,
    // Textures come first, since the driver may take their numbers for its copies into arrays.
    &textures::Textures,
    &arrays::ArrayBytes,
    &graphs::AllGraphs,
    &user_objects::UserObjects,
];
