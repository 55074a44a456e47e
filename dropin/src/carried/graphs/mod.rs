//! Graphs. A capture makes its nodes out of the drop-in's sight, so graphs are not replayed from
//! their calls: they are read through the driver's query functions, and built again.
//!
//! - `slots` gives each node its old handle.
//! - `conditions` has what the driver cannot tell of conditional nodes.
//! - `node` reads one node.
//! - `builder` makes a graph of such nodes.
//! - `summary` is what a launch needs to know.
//! - `known` follows the program's graphs.
//! - `scratch` stands in for the memory that they allocate.
//! - `rebuild` makes the graphs and the executable graphs again after a restart.

#[allow(unsafe_code)]
pub mod builder;
#[allow(unsafe_code)]
pub mod conditions;
pub mod known;
#[allow(unsafe_code)]
pub mod node;
#[allow(unsafe_code)]
mod rebuild;
#[allow(unsafe_code)]
pub mod scratch;
#[allow(unsafe_code)]
mod slots;
pub mod summary;

use super::kind::{Carried, Keep};
use super::record::{self, Loss};
use super::replay::Replay;
use crate::driver::Outcome;
use crate::driver::types::CUcontext;
use known::{Object, State};
use relight::Inventory;

pub struct AllGraphs;

impl Carried for AllGraphs {
    fn step(&self) -> Option<&'static str> {
        Some("graphs")
    }

    fn not_carried(&self) -> Vec<Loss> {
        let mut graphs = known::lock();
        graphs.check_against(&record::lock());
        let loss = |object: &mut Object| match object.state {
            State::NotCarried(what) | State::Lost(what) => {
                Some(Loss { what, call: "the graph functions" })
            }
            _ => None,
        };
        graphs.objects().filter_map(loss).collect()
    }

    fn keep(&self, Keep { heap, .. }: &mut Keep) {
        let mut graphs = known::lock();
        heap.handles.extend(graphs.graphs.keys().chain(graphs.executables.keys()));
        heap.pooled.extend(graphs.homes.keys());
        heap.tags.extend(graphs.objects().map(|object| object.tag));
    }

    fn note_restart(&self) {
        scratch::note_restart();
        for object in known::lock().objects() {
            object.state = match object.state {
                State::NotCarried(why) => State::Lost(why),
                State::Orphaned => State::Gone,
                state => state,
            };
        }
    }

    fn bring_back(&self, replay: &Replay) -> Outcome {
        let mut graphs = known::lock();
        if replay.is_right() && scratch::bring_back(&mut graphs, replay)? {
            rebuild::all(&mut graphs, replay)?;
        }
        Ok(())
    }

    fn accept_losses(&self) {
        known::lock().objects().filter(|it| it.is_gone()).for_each(|it| it.state = State::Gone);
    }

    fn forget_context(&self, context: CUcontext) {
        scratch::forget_context(context);
        for object in known::lock().objects().filter(|object| object.context == context) {
            object.state = if object.is_gone() { State::Gone } else { State::Orphaned };
        }
    }

    fn count(&self, inventory: &mut Inventory) {
        let count = known::lock().objects().filter(|graph| !graph.is_gone()).count();
        inventory.objects.extend((count > 0).then(|| ("graph".into(), count)));
    }
}
