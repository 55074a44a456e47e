//! What a graph does, as far as a launch or a rebuild must know.

use super::node::{Nodes, Work};
use crate::carried::memory::store::ADDRESSES;
use crate::driver::types::{CUevent, reach, rows, span};
use std::ops::Range;

#[derive(Default)]
pub struct Summary {
    pub kernels: Vec<usize>,
    pub recorded: Vec<CUevent>,
    pub awaited: Vec<CUevent>,
    /// The memory that its copies and fills name.
    pub named: Vec<Range<usize>>,
    /// The bytes that its kernels' arguments point to, each once.
    pub pointed_to: Vec<Range<usize>>,
    /// Whether it lets the host see how far it has got.
    pub reaches_host: bool,
    /// The graphs' own memory that it allocates, and that it frees.
    pub allocated: Vec<usize>,
    pub freed: Vec<usize>,
}

impl Summary {
    pub fn of(nodes: &Nodes) -> Summary {
        let mut summary = Summary::default();
        summary.add(nodes);
        summary.pointed_to.sort_unstable_by_key(|byte| byte.start);
        summary.pointed_to.dedup();
        summary
    }

    fn add(&mut self, nodes: &Nodes) {
        for node in nodes {
            match &node.work {
                Work::Kernel(kernel) => {
                    self.kernels.push(kernel.needed.handle);
                    self.pointed_to.extend(kernel.arguments.addresses());
                }
                Work::Copy(copy, _) => {
                    let [from, to] = [&copy.src, &copy.dst].map(|side| reach(side, copy.extent));
                    self.reaches_host |= !ADDRESSES.contains(&to.start);
                    self.named.extend([from, to]);
                }
                Work::Fill(it, _) => {
                    let width = it.width.saturating_mul(it.elementSize as usize);
                    self.named.push(rows(it.dst, it.pitch, width, it.height));
                }
                Work::Batch(_, steps) => {
                    // Each step that has an address has it after its kind.
                    self.named.extend(steps.iter().map(|step| span(step.pad[1] as usize, 8)));
                    self.reaches_host = true;
                }
                Work::Host(_) | Work::NotCarried(_) => self.reaches_host = true,
                Work::Child(nodes) => self.add(nodes),
                Work::Conditional(_, bodies) => bodies.iter().for_each(|body| self.add(body)),
                Work::Wait(event) => self.awaited.push(event.handle),
                Work::Record(event) => self.recorded.push(event.handle),
                Work::Allocate(range, _) => self.allocated.push(range.start),
                Work::Free(address) => self.freed.push(*address),
                Work::Empty => {}
            }
        }
    }
}
