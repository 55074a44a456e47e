//! Where the kernels of a graph were captured, if that was in precise mode. A node is known again by
//! its kernel and its inputs.

use super::detail::Inputs;
use super::launcher::Origin;
use crate::locks::{Lock, Rank};
use relight_sys::hash::WordMap;
use std::sync::Arc;

struct Captured {
    kernel: usize,
    inputs: Inputs,
    origin: Origin,
}

#[derive(Default)]
struct Captures {
    /// The launches of all captures that are under way.
    open: Vec<Arc<Captured>>,
    /// By the handle of a graph, or of an executable graph.
    of_graphs: WordMap<usize, Arc<[Arc<Captured>]>>,
}

static CAPTURES: Lock<Captures> = Lock::new(Rank::Leaf);

pub fn note_launch(kernel: usize, inputs: Inputs, origin: Origin) {
    CAPTURES.lock().open.push(Arc::new(Captured { kernel, inputs, origin }));
}

/// Forgets the launches so far. No capture may be under way.
pub fn start_afresh() {
    CAPTURES.lock().open = Vec::new();
}

/// Notes that a capture has ended in `graph`.
pub fn note_end(graph: usize) {
    let Captures { open, of_graphs } = &mut *CAPTURES.lock();
    of_graphs.extend((!open.is_empty()).then(|| (graph, open[..].into())));
}

/// Notes that `graph` now has the nodes of `source`, or with zero that it is gone.
pub fn pass_on(source: usize, graph: usize) {
    let of_graphs = &mut CAPTURES.lock().of_graphs;
    let launches = of_graphs.get(&source).cloned();
    of_graphs.remove(&graph);
    of_graphs.extend(launches.map(|launches| (graph, launches)));
}

/// Nothing, if the same launch was captured in several places.
pub fn origin(
    graph: usize,
    inputs: &Inputs,
    mut is_kernel: impl FnMut(usize) -> bool,
) -> Option<Origin> {
    let launches = CAPTURES.lock().of_graphs.get(&graph).cloned()?;
    let mut same = launches.iter().filter(|it| it.inputs.are_same(inputs) && is_kernel(it.kernel));
    let first = same.next()?;
    same.all(|other| other.origin.has_stack_of(&first.origin)).then(|| first.origin.clone())
}
