//! Seeing inside a graph. In precise mode a copy is launched in its place, in which each node is
//! followed by one that raises a flag in host memory.

use super::detail::{self, Inputs};
use super::launcher::Origin;
use super::markers;
use crate::carried::graphs::builder::Builder;
use crate::carried::graphs::known::{self, State};
use crate::carried::graphs::node::{self, Node, Nodes, Work};
use crate::carried::graphs::summary::Summary;
use crate::carried::parameters::{self, Passed};
use crate::driver::api::tagged;
use crate::driver::types::*;
use crate::driver::{Outcome, contexts};
use crate::locks::{Lock, Rank};
use crate::work::board::{Board, Words};
use crate::work::tracker;
use relight_sys::hash::WordMap;
use relight_sys::restart::heap::NO_TAG;
use relight_sys::types::{CUlaunchAttribute, CUlaunchAttributeValue};
use std::sync::Arc;

/// A node of the program's graph.
pub struct Part {
    /// Its kernel, or zero for other work on memory. A node that cannot fault has none.
    pub launched: Option<usize>,
    pub inputs: Inputs,
    /// The parts that it follows.
    after: Vec<usize>,
}

pub struct Shadow {
    pub executable: CUgraphExec,
    /// One for each part.
    flags: Words,
    pub parts: Vec<Part>,
}

pub struct GraphLaunch {
    pub origin: Origin,
    /// Nothing, if the graph could not be copied.
    pub shadow: Option<Arc<Shadow>>,
}

/// A shadow is of one state of a graph, and lasts as long as its context's board.
struct Known {
    of: Arc<Summary>,
    context: CUcontext,
    board: Arc<Board>,
    shadow: Option<Arc<Shadow>>,
}

static SHADOWS: Lock<WordMap<CUgraphExec, Known>> = Lock::new(Rank::Leaf);

impl Shadow {
    pub fn is_done(&self, part: usize) -> bool {
        self.flags.read(part) != 0
    }

    /// Whether the part may have been running.
    pub fn has_reached(&self, part: usize) -> bool {
        !self.is_done(part) && self.parts[part].after.iter().all(|&before| self.is_done(before))
    }
}

/// Forgets the shadow of a graph that is being destroyed or has changed.
pub fn forget(graph: CUgraphExec) {
    let known = SHADOWS.lock().remove(&graph);
    let Some(Known { context, board, shadow: Some(shadow), .. }) = known else { return };
    let is_alive =
        tracker::lock().ledger.boards.get(&context).is_some_and(|it| Arc::ptr_eq(it, &board));
    // SAFETY: the handle is the present driver's, which lets launches that are under way finish.
    let _ = is_alive.then(|| unsafe { cu!(cuGraphExecDestroy(shadow.executable)) });
}

/// The shadow of a graph that the program is launching, which is made if this is the first time.
pub fn of(graph: CUgraphExec, summary: &Arc<Summary>) -> Option<Arc<Shadow>> {
    let context = known::lock().executables.get(&graph)?.object.context;
    let board = markers::board_of(context)?;
    let is_current = |it: &&Known| Arc::ptr_eq(&it.of, summary) && Arc::ptr_eq(&it.board, &board);
    if let Some(known) = SHADOWS.lock().get(&graph).filter(is_current) {
        return known.shadow.clone();
    }
    forget(graph);
    let shadow = make(graph, context, &board).map(Arc::new);
    SHADOWS
        .lock()
        .insert(graph, Known { of: summary.clone(), context, board, shadow: shadow.clone() });
    shadow
}

/// The nodes of a graph and of its children, as one list.
#[derive(Default)]
struct Flat {
    work: Vec<Work>,
    after: Vec<Vec<usize>>,
}

impl Flat {
    fn push(&mut self, work: Work, after: Vec<usize>) -> usize {
        self.work.push(work);
        self.after.push(after);
        self.work.len() - 1
    }

    /// Adds `nodes` behind those in `start`, and returns their places. Any edge becomes an ordinary
    /// one, which only orders more.
    fn add(&mut self, nodes: &Nodes, disabled: &[usize], start: &[usize]) -> Option<Vec<usize>> {
        let ends: WordMap<_, _> =
            nodes.iter().map(|node| (node.handle, self.push(Work::Empty, Vec::new()))).collect();
        for node in nodes {
            let before = node.after.iter().map(|edge| ends.get(&edge.0).copied());
            let (end, mut after) = (ends[&node.handle], before.collect::<Option<Vec<_>>>()?);
            after.extend(if after.is_empty() { start } else { &[] });
            match &node.work {
                Work::Allocate(..)
                | Work::Free(_)
                | Work::Conditional(..)
                | Work::NotCarried(_) => return None,
                _ if disabled.contains(&node.handle) => {}
                Work::Child(inner) if !inner.is_empty() => after = self.add(inner, &[], &after)?,
                Work::Child(_) => {}
                work => self.work[end] = work.clone(),
            }
            after.sort_unstable();
            after.dedup();
            self.after[end] = after;
        }
        Some(ends.into_values().collect())
    }
}

fn make(graph: CUgraphExec, context: CUcontext, board: &Arc<Board>) -> Option<Shadow> {
    let (mut flat, graphs) = (Flat::default(), known::lock());
    let known = graphs.executables.get(&graph).filter(|it| it.object.state == State::Carried)?;
    let options = flat.add(&known.nodes, &known.disabled, &[]).map(|_| known.flags)?;
    drop(graphs);
    let count = Some(flat.work.len()).filter(|&count| count > 0)?;
    let flags = board.take(count)?;
    let fill = |first: usize, width: usize, value: u32| {
        let (dst, pitch) = (flags.device_address(first), width * size_of::<u32>());
        let fill = CUDA_MEMSET_NODE_PARAMS { dst, pitch, value, elementSize: 4, width, height: 1 };
        Work::Fill(fill, context)
    };
    // Part `n` is node `2n + 1`, and its flag's is `2n + 2`. Node 0 lowers all the flags.
    let node = |handle, after: Vec<usize>, work| {
        Arc::new(Node { handle, after: after.into_iter().map(|it| (it, 0)).collect(), work })
    };
    let mut nodes = vec![node(0, Vec::new(), fill(0, count, 0))];
    for (part, (work, after)) in flat.work.iter().zip(&flat.after).enumerate() {
        let flags = after.iter().map(|before| 2 * before + 2).chain(after.is_empty().then_some(0));
        nodes.push(node(2 * part + 1, flags.collect(), work.clone()));
        nodes.push(node(2 * part + 2, vec![2 * part + 1], fill(part, 1, 1)));
    }
    let build = || {
        let (copy, handles) = Builder::default().graph(&nodes, NO_TAG)?;
        let part = |(index, (work, after)): (usize, (&Work, Vec<usize>))| {
            // SAFETY: the node has just been made from this work.
            unsafe { read_part(handles[&(2 * index + 1)], work, after) }
        };
        let parts = flat.work.iter().zip(flat.after).enumerate().map(part).collect();
        let mut executable = 0usize;
        // SAFETY: the pointer is to a live word, and the graph is ours.
        unsafe {
            cu!(cuGraphInstantiateWithFlags(&mut executable, copy, options))
                .and(cu!(cuGraphDestroy(copy)))?;
        }
        Ok((executable, parts))
    };
    // SAFETY: a graph that is carried has its context.
    let built = unsafe {
        contexts::within(context, || contexts::beside_captures(|| tagged(NO_TAG, build)))
    };
    built.ok().map(|(executable, parts)| Shadow { executable, flags, parts })
}

/// # Safety
/// `handle` must be a live node that does `work`.
unsafe fn read_part(handle: CUgraphNode, work: &Work, after: Vec<usize>) -> Part {
    let (launched, inputs) = match work {
        Work::Kernel(kernel) => {
            // SAFETY: passed on to the caller.
            (Some(kernel.needed.handle), unsafe { inputs_of(handle, kernel) }.ok())
        }
        Work::Copy(..) | Work::Fill(..) | Work::Batch(..) => (Some(0), None),
        _ => (None, None),
    };
    Part { launched, inputs: inputs.unwrap_or_default(), after }
}

unsafe fn inputs_of(handle: CUgraphNode, kernel: &node::Kernel) -> Outcome<Inputs> {
    let attribute = |&(id, [low, high, ..]): &(u32, [u64; 8])| {
        let mut value = CUlaunchAttributeValue::default();
        value.0[..3].copy_from_slice(&[low as u32, (low >> 32) as u32, high as u32]);
        CUlaunchAttribute { id, value }
    };
    let mut attributes: Vec<_> = kernel.attributes.iter().map(attribute).collect();
    let mut launch = CUDA_KERNEL_NODE_PARAMS_v2::default();
    // SAFETY: the node is alive, and owns the arguments that the query points to.
    unsafe {
        cu!(cuGraphKernelNodeGetParams_v2(handle, &mut launch))?;
        let shape = detail::shape_of(&CUlaunchConfig {
            gridDim: launch.gridDim,
            blockDim: launch.blockDim,
            sharedMemBytes: launch.sharedMemBytes,
            hStream: std::ptr::null_mut(),
            attrs: attributes.as_mut_ptr(),
            numAttrs: attributes.len() as u32,
        });
        let passed =
            Passed { list: Pointer(launch.kernelParams).to(), extra: Pointer(launch.extra).to() };
        let layout = parameters::layout_of(kernel.needed.handle)?;
        Ok(Inputs::copy(Some(shape), passed, Some(layout.into())))
    }
}
