//! Building graphs again in a restarted driver.

use super::known::{Executable, Graphs, Object, State};
use super::node::{Node, Nodes, build};
use super::slots::Slots;
use super::summary::Summary;
use crate::carried::memory;
use crate::carried::replay::Replay;
use crate::carried::user_objects;
use crate::driver::api::tagged;
use crate::driver::types::{CUgraph, CUgraphExec};
use crate::driver::{Outcome, contexts};
use relight::Class;
use relight_sys::restart::heap::NO_TAG;
use std::sync::Arc;

pub fn all(graphs: &mut Graphs, replay: &Replay) -> Outcome {
    let carried = || graphs.graphs.values().filter(|it| it.object.state == State::Carried);
    let wanted = carried().flat_map(|it| it.nodes.values().map(|node| node.handle)).collect();
    let context = carried().next().map_or(0, |graph| graph.object.context);
    // SAFETY: a graph is orphaned when its context goes.
    unsafe {
        contexts::within(context, || {
            let mut slots = Slots::hold(wanted)?;
            graphs.graphs.iter_mut().try_for_each(|(&handle, graph)| {
                let (tag, nodes) = (graph.object.tag, graph.nodes.values().cloned().collect());
                rebuild(&mut graph.object, &Summary::of(&nodes), replay, || {
                    let (made, nodes) = build(&nodes, tag, &mut slots)?;
                    replay.compare(nodes.into_iter().chain([(handle, made)]), "a graph");
                    user_objects::give(made, handle)
                })
            })
        })
    }?;
    let handles: Vec<_> =
        graphs.executables.keys().copied().filter(|_| replay.is_right()).collect();
    for handle in handles {
        let source = graphs.nodes_of(graphs.executables[&handle].source);
        let Some(executable) = graphs.executables.get_mut(&handle) else { continue };
        let both = executable.nodes.iter().chain(source.iter().flatten()).cloned().collect();
        let mut object = Object { ..executable.object };
        rebuild(&mut object, &Summary::of(&both), replay, || {
            let made = instantiate(handle, executable, source)?;
            replay.compare([(handle, made)], "an executable graph");
            Ok(())
        })?;
        executable.object = object;
    }
    Ok(())
}

/// Runs `work` in the object's context, with stand-ins for the memory that it names and that has
/// been freed. A graph that the driver still rejects is lost, if the replay may lose things.
fn rebuild(
    object: &mut Object,
    summary: &Summary,
    replay: &Replay,
    work: impl FnOnce() -> Outcome,
) -> Outcome {
    if object.state != State::Carried {
        return Ok(());
    }
    let stand_ins = memory::stand_in_for(object.context, &summary.named)?;
    // SAFETY: a graph is orphaned when its context goes.
    let outcome = unsafe { contexts::within(object.context, work) };
    drop(stand_ins);
    match outcome {
        Err(failure) if replay.may_lose && failure.code.class() == Class::CallerMistake => {
            object.state = State::Lost("a graph that the driver would not build again");
            Ok(())
        }
        outcome => outcome,
    }
}

/// `source` has the nodes of the graph that it was made from, which must be back, if that is alive.
fn instantiate(
    handle: CUgraphExec,
    executable: &Executable,
    source: Option<Nodes>,
) -> Outcome<CUgraphExec> {
    let Executable { flags, nodes, disabled, object, .. } = executable;
    let edges = |node: &Arc<Node>| (node.handle, node.after.clone());
    let source = source.filter(|source| source.iter().map(edges).eq(nodes.iter().map(edges)));
    let is_same = |source: &Nodes| source.iter().zip(nodes).all(|(a, b)| Arc::ptr_eq(a, b));
    let [held, held_by_source] =
        [handle, executable.source].map(|it| user_objects::lock().held_by(it));
    let needs_own = !source.as_ref().is_some_and(is_same) || held != held_by_source;
    let own = needs_own.then(|| build(nodes, NO_TAG, &mut Slots::default())).transpose()?;
    // Later changes name the source's nodes, so it is instantiated from that if it can be.
    let stand_in = own.as_ref().filter(|_| source.is_none());
    let from: CUgraph = stand_in.map_or(executable.source, |own| own.0);
    let mut made = 0usize;
    // SAFETY: the pointers are to live values, and the graphs have just been built.
    unsafe {
        let mut make = || {
            own.iter().try_for_each(|own| user_objects::give(own.0, handle))?;
            tagged(object.tag, || cu!(cuGraphInstantiateWithFlags(&mut made, from, *flags)))?;
            if let Some((own, _)) = own.as_ref().filter(|_| stand_in.is_none()) {
                cu!(cuGraphExecUpdate_v2(made, *own, &mut [0usize; 3]))?;
            }
            disabled.iter().try_for_each(|node| {
                let node = stand_in.and_then(|own| own.1.get(node)).unwrap_or(node);
                cu!(cuGraphNodeSetEnabled(made, *node, 0))
            })
        };
        make().and(own.as_ref().map_or(Ok(()), |own| cu!(cuGraphDestroy(own.0))))?;
    }
    Ok(made)
}
