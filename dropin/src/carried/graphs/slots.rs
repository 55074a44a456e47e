//! Giving each node its old handle. The driver cuts nodes from larger blocks, and uses a destroyed
//! node's place again. So empty nodes hold all the old places, and each gives way in its turn.

use crate::driver::Outcome;
use crate::driver::api::tagged;
use crate::driver::types::{CUgraph, CUgraphNode, In};
use relight_sys::hash::WordSet;
use relight_sys::restart::heap::{self, POOLED};

/// No block has more places than this.
const MOST_IN_A_BLOCK: usize = 4096;

#[derive(Default)]
pub struct Slots {
    /// The graph of the empty nodes, or zero.
    graph: CUgraph,
    held: WordSet<CUgraphNode>,
}

impl Slots {
    /// Takes the places in `wanted`, as far as the driver hands them out.
    pub fn hold(mut wanted: WordSet<CUgraphNode>) -> Outcome<Slots> {
        let (mut slots, mut tries_left) = (Slots::default(), MOST_IN_A_BLOCK);
        if !wanted.is_empty() {
            // SAFETY: the pointer is to a live word.
            unsafe { cu!(cuGraphCreate(&mut slots.graph, 0)) }?;
        }
        let mut blocks = heap::pooled_blocks();
        while !wanted.is_empty() && tries_left > 0 {
            let node = slots.add()?;
            slots.held.extend(wanted.take(&node));
            let before = std::mem::replace(&mut blocks, heap::pooled_blocks());
            tries_left = if blocks < before { MOST_IN_A_BLOCK } else { tries_left - 1 };
        }
        Ok(slots)
    }

    fn add(&self) -> Outcome<CUgraphNode> {
        let mut node = 0usize;
        // SAFETY: the graph is ours, and the pointer is to a live word.
        tagged(POOLED, || unsafe { cu!(cuGraphAddEmptyNode(&mut node, self.graph, In::NULL, 0)) })?;
        Ok(node)
    }

    /// Makes `node` the handle that the next new node gets. Returns false if it is not held.
    pub fn vacate(&mut self, node: CUgraphNode) -> Outcome<bool> {
        // SAFETY: the node is one of the empty ones.
        let destroy = || unsafe { cu!(cuGraphDestroyNode(node)) };
        if !self.held.remove(&node) {
            return Ok(false);
        }
        destroy()?;
        // Other places may be free, which the driver would use first.
        for _ in 0..MOST_IN_A_BLOCK {
            if self.add()? == node {
                return destroy().map(|()| true);
            }
        }
        Ok(false)
    }
}

impl Drop for Slots {
    fn drop(&mut self) {
        // SAFETY: the graph is ours.
        let _ = (self.graph != 0).then(|| unsafe { cu!(cuGraphDestroy(self.graph)) });
    }
}
