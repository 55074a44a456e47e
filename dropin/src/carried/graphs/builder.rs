//! Making a graph of nodes that were read from another.

use super::conditions::{self, Variable};
use super::node::{self, Node, Nodes, Work};
use super::slots::Slots;
use crate::driver::Outcome;
use crate::driver::api::tagged;
use crate::driver::types::*;
use relight::Code;
use relight_sys::hash::WordMap;
use relight_sys::restart::heap::{NO_TAG, POOLED, Tag};

/// The new handle of each node and of each body, by its old one.
pub type Handles = WordMap<usize, usize>;

#[derive(Default)]
pub struct Builder<'a> {
    /// Each node gets its old handle if that is among these.
    slots: Option<&'a mut Slots>,
    /// The variables for conditions that no node has.
    unused: Vec<Variable>,
    handles: Handles,
}

impl<'a> Builder<'a> {
    /// For a graph that the program has handles into.
    pub fn in_place(slots: &'a mut Slots, unused: Vec<Variable>) -> Builder<'a> {
        Builder { slots: Some(slots), unused, handles: Handles::default() }
    }

    /// The graph's own block is asked for under `tag`.
    pub fn graph(mut self, nodes: &Nodes, tag: Tag) -> Outcome<(CUgraph, Handles)> {
        let (mut graph, mut variables) = (0usize, std::mem::take(&mut self.unused));
        variables.extend(node::with_inner(nodes).iter().filter_map(|node| match &node.work {
            Work::Conditional(condition, _) => Some(condition.variable),
            _ => None,
        }));
        // SAFETY: the pointer is to a live word, and the graph has just been made.
        unsafe {
            tagged(tag, || cu!(cuGraphCreate(&mut graph, 0)))?;
            conditions::make_variables(graph, variables)
                .and_then(|()| self.fill(graph, nodes))
                .inspect_err(|_| _ = cu!(cuGraphDestroy(graph)))?;
        }
        Ok((graph, self.handles))
    }

    /// # Safety
    /// The graph must be alive.
    unsafe fn fill(&mut self, graph: CUgraph, nodes: &Nodes) -> Outcome {
        // SAFETY: passed on to the caller, and each node has just been made.
        unsafe {
            let made = nodes.iter().map(|node| Ok((node.handle, self.add(graph, node)?)));
            let made = made.collect::<Outcome<Handles>>()?;
            for node in nodes {
                for (before, data) in &node.after {
                    let from = made.get(before).ok_or(Code::INVALID_VALUE)?;
                    cu!(cuGraphAddDependencies_v2(graph, from, &made[&node.handle], data, 1))?;
                }
            }
            self.handles.extend(made);
        }
        Ok(())
    }

    /// Returns the new node, which has no edges yet.
    ///
    /// # Safety
    /// The graph must be alive.
    unsafe fn add(&mut self, graph: CUgraph, old: &Node) -> Outcome<CUgraphNode> {
        let child = match &old.work {
            Work::Child(nodes) => Builder::default().graph(nodes, NO_TAG)?.0,
            _ => 0,
        };
        let is_old = self.slots.as_mut().map_or(Ok(false), |slots| slots.vacate(old.handle))?;
        let (mut node, none, mut bodies) = (0usize, In::NULL, Vec::new());
        let made: Out<CUgraphNode> = (&mut node).pass();
        // SAFETY: passed on to the caller. Each pointer is to a live value, and each handle is
        // checked.
        unsafe {
            tagged(if is_old { POOLED } else { NO_TAG }, || match &old.work {
                Work::Kernel(kernel) => kernel.add_to(graph, made),
                Work::Copy(copy, context) => {
                    cu!(cuGraphAddMemcpyNode(made, graph, none, 0, &**copy, *context))
                }
                Work::Fill(fill, context) => {
                    cu!(cuGraphAddMemsetNode(made, graph, none, 0, fill, *context))
                }
                Work::Host(host) => cu!(cuGraphAddHostNode(made, graph, none, 0, host)),
                Work::Batch(batch, steps) => {
                    let steps = steps.as_ptr() as usize;
                    let batch = CUDA_BATCH_MEM_OP_NODE_PARAMS { paramArray: steps, ..*batch };
                    cu!(cuGraphAddBatchMemOpNode(made, graph, none, 0, &batch))
                }
                Work::Child(_) => cu!(cuGraphAddChildGraphNode(made, graph, none, 0, child))
                    .and(cu!(cuGraphDestroy(child))),
                Work::Conditional(condition, _) => {
                    condition.add_to(graph, made, is_old).map(|made| bodies = made)
                }
                Work::Empty | Work::Allocate(..) | Work::Free(_) => {
                    cu!(cuGraphAddEmptyNode(made, graph, none, 0))
                }
                Work::Wait(event) => {
                    cu!(cuGraphAddEventWaitNode(made, graph, none, 0, event.get()?))
                }
                Work::Record(event) => {
                    cu!(cuGraphAddEventRecordNode(made, graph, none, 0, event.get()?))
                }
                Work::NotCarried(_) => Err(Code::NOT_SUPPORTED.into()),
            })?;
            if let Work::Conditional(condition, contents) = &old.work {
                bodies
                    .iter()
                    .zip(contents)
                    .try_for_each(|(&body, nodes)| self.fill(body, nodes))?;
                self.handles.extend(condition.bodies.iter().copied().zip(bodies));
            }
        }
        Ok(node)
    }
}
