//! Following what a program does to its graphs: after each change, what it touched is read again.

use super::call::Call;
use super::user_objects;
use crate::carried::code;
use crate::carried::graphs::conditions::{self, Variable};
use crate::carried::graphs::known;
use crate::carried::graphs::node::{self, Node, Nodes, Work};
use crate::driver::types::*;
use crate::driver::{Outcome, state};
use crate::fault::culprit::{captured, shadows};
use crate::fault::suspects;

/// Reads all of a graph that the driver has just made or filled.
pub fn read_graph(call: &Call, graph: CUgraph) {
    // SAFETY: the graph is alive.
    let nodes = unsafe { node::read_graph(graph) };
    known::lock().note_graph(graph, call.context(), nodes);
}

pub fn create(call: &Call, made: Out<CUgraph>) -> Outcome {
    call.forward()?;
    read_graph(call, made.read()?);
    Ok(())
}

pub fn destroy(call: &Call, graph: CUgraph) -> Outcome {
    // It is taken out first, since another thread may be given its handle at once.
    let mut graphs = known::lock();
    let is_gone = graphs.graphs.get(&graph).is_some_and(|graph| graph.object.is_gone());
    let parts = graphs.with_bodies(graph);
    graphs.forget_graph(graph);
    drop(graphs);
    conditions::forget_graphs(&parts);
    parts.iter().for_each(|&part| captured::pass_on(0, part));
    user_objects::ending(&parts, || if is_gone { Ok(()) } else { call.forward_release() })
}

/// Reads a node of `graph` again. A graph that is still being captured is read when that ends.
fn read_node(graph: CUgraph, node: CUgraphNode) {
    if known::lock().graphs.contains_key(&graph) {
        // SAFETY: the driver has just accepted or made the node.
        let node = unsafe { Node::read(node) };
        known::lock().note_node(graph, node);
    }
}

pub fn add_node(call: &Call, made: Out<CUgraphNode>, graph: CUgraph) -> Outcome {
    call.forward()?;
    read_node(graph, made.read()?);
    Ok(())
}

/// A call that adds a node of the kind that `work` names.
///
/// # Safety
/// `work` must be a `CUgraphNodeParams`.
pub unsafe fn add_any_node(
    call: &Call,
    made: Out<CUgraphNode>,
    graph: CUgraph,
    work: Pointer,
) -> Outcome {
    call.forward()?;
    // SAFETY: passed on to the caller, and the driver has just filled in what is its to say.
    unsafe {
        let mut added: CUgraphNodeParams = work.to().read()?;
        if added.type_ == CU_GRAPH_NODE_TYPE_CONDITIONAL {
            conditions::note_node(made.read()?, graph, &mut added.conditional);
            work.to().write(added)?;
        }
        read_node(graph, made.read()?);
        user_objects::add_node(graph, work)
    }
}

/// A call that makes the variable of a conditional node.
pub fn add_variable(
    call: &Call,
    made: Out<u64>,
    graph: CUgraph,
    context: CUcontext,
    default: u32,
    flags: u32,
) -> Outcome {
    call.forward()?;
    conditions::note_variable(graph, Variable { handle: made.read()?, context, default, flags });
    Ok(())
}

fn home_of(node: CUgraphNode) -> CUgraph {
    known::lock().homes.get(&node).map_or(0, |home| home.0)
}

pub fn change_node(call: &Call, node: CUgraphNode) -> Outcome {
    call.forward()?;
    read_node(home_of(node), node);
    Ok(())
}

pub fn destroy_node(call: &Call, node: CUgraphNode) -> Outcome {
    call.forward_release()?;
    let (mut graphs, condition) = (known::lock(), conditions::of(node));
    let bodies = condition.iter().flat_map(|it| it.bodies.iter());
    let bodies: Vec<_> = bodies.flat_map(|&body| graphs.with_bodies(body)).collect();
    graphs.forget_node(node);
    drop(graphs);
    conditions::forget_node(node);
    conditions::forget_graphs(&bodies);
    user_objects::ending(&bodies, || Ok(()))
}

/// `ends` are the nodes that the edges lead to.
pub fn change_edges(call: &Call, graph: CUgraph, ends: &[CUgraphNode]) -> Outcome {
    call.forward()?;
    ends.iter().for_each(|&node| read_node(graph, node));
    Ok(())
}

/// The program can change a child graph through its handle, unseen.
pub fn open_child(call: &Call, node: CUgraphNode) -> Outcome {
    call.forward()?;
    let home = home_of(node);
    if let Some(graph) = known::lock().graphs.get_mut(&home) {
        graph.object.give_up("a graph whose child graph the program has a handle of");
    }
    Ok(())
}

/// The graph must be one that the driver has just read.
fn nodes_of(graph: CUgraph) -> Outcome<Nodes> {
    let known = known::lock().nodes_of(graph);
    // SAFETY: the graph is alive.
    known.map_or_else(|| unsafe { node::read_graph(graph) }, Ok)
}

pub fn instantiate(call: &Call, made: Out<CUgraphExec>, graph: CUgraph, flags: u64) -> Outcome {
    call.forward()?;
    let (handle, nodes) = (made.read()?, nodes_of(graph));
    captured::pass_on(graph, handle);
    user_objects::copy(handle, graph);
    let kept_flags = flags & !u64::from(CUDA_GRAPH_INSTANTIATE_FLAG_UPLOAD);
    let mut graphs = known::lock();
    let object = graphs.note_executable(handle, call.context(), graph, kept_flags, nodes);
    if flags & u64::from(CUDA_GRAPH_INSTANTIATE_FLAG_DEVICE_LAUNCH) != 0 {
        object.give_up("a graph that kernels can launch");
    }
    Ok(())
}

pub fn destroy_executable(call: &Call, graph: CUgraphExec) -> Outcome {
    if state::is_down() {
        suspects::name();
    }
    code::forget_launched(graph);
    shadows::forget(graph);
    captured::pass_on(0, graph);
    let known = known::lock().executables.remove(&graph);
    if known.is_some_and(|it| it.object.is_gone()) { Ok(()) } else { call.forward_release() }
}

pub fn update(call: &Call, graph: CUgraphExec, source: CUgraph) -> Outcome {
    call.forward()?;
    user_objects::copy(graph, source);
    let nodes = nodes_of(source);
    known::lock().note_update(graph, nodes);
    captured::pass_on(source, graph);
    code::forget_launched(graph);
    Ok(())
}

/// A call that gives a node of an executable graph new parameters, which the driver cannot be asked
/// for. They are read from the node that `add` makes of them in a scratch graph.
pub fn update_node(
    call: &Call,
    graph: CUgraphExec,
    node: CUgraphNode,
    add: impl FnOnce(Out<CUgraphNode>, CUgraph) -> Outcome,
) -> Outcome {
    call.forward()?;
    let (mut scratch, mut added) = (0usize, 0usize);
    // SAFETY: the pointer is to a live word, and the graph and its node are ours.
    let work = unsafe {
        cu!(cuGraphCreate(&mut scratch, 0)).and_then(|()| {
            let work = add((&mut added).pass(), scratch).and_then(|()| Work::read(added));
            cu!(cuGraphDestroy(scratch)).and(work)
        })
    };
    let mut graphs = known::lock();
    let Some(executable) = graphs.changeable(graph) else { return Ok(()) };
    match (node::find_mut(&mut executable.nodes, node), work) {
        (Some(node), Ok(mut work)) => {
            match (&node.work, &mut work) {
                (Work::Kernel(old), Work::Kernel(new)) => {
                    new.attributes.clone_from(&old.attributes);
                    (new.needed.handle != old.needed.handle).then(|| code::forget_launched(graph));
                }
                (_, Work::Child(_)) => code::forget_launched(graph),
                _ => {}
            }
            node.work = work;
        }
        _ => executable.object.give_up("a graph with a change that could not be followed"),
    }
    Ok(())
}

pub fn enable_node(
    call: &Call,
    graph: CUgraphExec,
    node: CUgraphNode,
    is_enabled: bool,
) -> Outcome {
    call.forward()?;
    if let Some(executable) = known::lock().changeable(graph) {
        executable.disabled.retain(|&known| known != node);
        executable.disabled.extend((!is_enabled).then_some(node));
    }
    Ok(())
}
