//! Conditional nodes. The driver has no query for them, so they are noted as the program adds them.
//!
//! Each has *bodies*, which are graphs that the program fills, and a *variable* that chooses among
//! those. A variable's handle is a number that counts up within the outermost graph. Kernels have that
//! number, so a graph that is built again makes its variables in their old order.

use crate::driver::Outcome;
use crate::driver::types::*;
use crate::locks::{Lock, Rank};
use relight::Code;
use relight_sys::hash::WordMap;
use relight_sys::restart::heap;
use std::sync::Arc;

/// If a graph has not reached a variable's number after this many, its handles are no such numbers.
const MOST_SKIPPED: usize = 4096;

#[derive(Clone, Copy)]
pub struct Variable {
    pub handle: u64,
    pub context: CUcontext,
    pub default: u32,
    pub flags: u32,
}

#[derive(Clone)]
pub struct Condition {
    pub variable: Variable,
    kind: u32,
    /// The program is given this list in place of the driver's, which a restart would take.
    pub bodies: Arc<[CUgraph]>,
}

#[derive(Default)]
struct Conditions {
    /// Each with the graph that it is in.
    nodes: WordMap<CUgraphNode, (CUgraph, Condition)>,
    /// The variables that no node has yet, by the graph that they were made for.
    unused: WordMap<CUgraph, Vec<Variable>>,
}

static CONDITIONS: Lock<Conditions> = Lock::new(Rank::Leaf);

pub fn note_variable(graph: CUgraph, variable: Variable) {
    let unused = &mut CONDITIONS.lock().unused;
    let unused = unused.entry(graph).or_default();
    // A capture that failed may have left one behind, in a graph that had this handle.
    unused.retain(|known| known.handle != variable.handle);
    unused.push(variable);
}

/// Notes a node that the driver has just added to `graph`.
///
/// # Safety
/// `added` must be as that call left it.
pub unsafe fn note_node(
    node: CUgraphNode,
    graph: CUgraph,
    added: &mut CUDA_CONDITIONAL_NODE_PARAMS,
) {
    let Conditions { nodes, unused } = &mut *CONDITIONS.lock();
    nodes.remove(&node);
    let around = |body: &_| nodes.values().find(|it| it.1.bodies.contains(body)).map(|it| it.0);
    let mut outwards = std::iter::successors(Some(graph), around).take(nodes.len() + 1);
    let take = |it| unused.get_mut(&it)?.extract_if(.., |it| it.handle == added.handle).next();
    let Some(variable) = outwards.find_map(take) else { return };
    // SAFETY: the driver's list has this many.
    let bodies = unsafe { Pointer(added.phGraph_out).to().list(added.size as usize) };
    let condition = Condition { variable, kind: added.type_, bodies: bodies.into() };
    added.phGraph_out = condition.bodies.as_ptr() as usize;
    nodes.insert(node, (graph, condition));
}

pub fn of(node: CUgraphNode) -> Option<Condition> {
    CONDITIONS.lock().nodes.get(&node).map(|it| it.1.clone())
}

pub fn unused_in(graphs: &[CUgraph]) -> Vec<Variable> {
    let unused = &CONDITIONS.lock().unused;
    graphs.iter().filter_map(|graph| unused.get(graph)).flatten().copied().collect()
}

/// Forgets what is in `graphs`, which are being destroyed.
pub fn forget_graphs(graphs: &[CUgraph]) {
    let Conditions { nodes, unused } = &mut *CONDITIONS.lock();
    nodes.retain(|_, (graph, _)| !graphs.contains(graph));
    graphs.iter().for_each(|graph| _ = unused.remove(graph));
}

pub fn forget_node(node: CUgraphNode) {
    CONDITIONS.lock().nodes.remove(&node);
}

/// Gives a new graph these variables, with their old numbers.
///
/// # Safety
/// The graph must be alive.
pub unsafe fn make_variables(graph: CUgraph, mut variables: Vec<Variable>) -> Outcome {
    variables.sort_by_key(|variable| variable.handle);
    for Variable { handle, context, default, flags } in variables {
        let mut made = 0u64;
        for _ in 0..=MOST_SKIPPED {
            // SAFETY: passed on to the caller, and the pointer is to a live value.
            unsafe {
                cu!(cuGraphConditionalHandleCreate(&mut made, graph, context, default, flags))
            }?;
            if made >= handle {
                break;
            }
        }
        if made != handle {
            return Err(Code::INVALID_VALUE.into());
        }
    }
    Ok(())
}

impl Condition {
    /// Adds the node to `graph`, and returns its bodies, which are empty. With `is_old` they are to
    /// have their old handles.
    ///
    /// # Safety
    /// The graph must be alive, and must have the variable.
    pub unsafe fn add_to(
        &self,
        graph: CUgraph,
        made: Out<CUgraphNode>,
        is_old: bool,
    ) -> Outcome<Vec<CUgraph>> {
        let conditional = CUDA_CONDITIONAL_NODE_PARAMS {
            handle: self.variable.handle,
            type_: self.kind,
            size: self.bodies.len() as u32,
            phGraph_out: 0,
            ctx: self.variable.context,
        };
        let type_ = CU_GRAPH_NODE_TYPE_CONDITIONAL;
        let mut node = CUgraphNodeParams { type_, conditional, ..Default::default() };
        if is_old {
            heap::add_to_pool(&self.bodies);
        }
        // SAFETY: passed on to the caller, and the driver lists as many bodies as it was asked for.
        unsafe {
            cu!(cuGraphAddNode(made, graph, In::NULL, 0, &mut node))?;
            Ok(Pointer(node.conditional.phGraph_out).to().list(self.bodies.len()).to_vec())
        }
    }
}
