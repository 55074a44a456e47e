//! Building graphs again in a restarted driver.

use super::builder::Builder;
use super::conditions;
use super::known::{Executable, Graphs, Object, State};
use super::node::{self, Node, Nodes};
use super::slots::Slots;
use super::summary::Summary;
use crate::carried::memory;
use crate::carried::replay::Replay;
use crate::carried::user_objects;
use crate::driver::api::tagged;
use crate::driver::types::{CUgraph, CUgraphExec};
use crate::driver::{Outcome, contexts};
use relight::{Class, Code};
use relight_sys::restart::heap::NO_TAG;
use std::sync::Arc;

pub fn all(graphs: &mut Graphs, replay: &Replay) -> Outcome {
    let handles = graphs.outermost();
    let with_nodes = |handle| Some((handle, graphs.nodes_of(handle)?));
    let carried: Vec<_> = handles.into_iter().filter_map(with_nodes).collect();
    let wanted =
        carried.iter().flat_map(|it| node::with_inner(&it.1)).map(|it| it.handle).collect();
    let context = carried.first().map_or(0, |it| graphs.graphs[&it.0].object.context);
    // SAFETY: a graph is orphaned when its context goes.
    unsafe {
        contexts::within(context, || {
            let mut slots = Slots::hold(wanted)?;
            for (handle, nodes) in &carried {
                let parts = graphs.with_bodies(*handle);
                let Some(graph) = graphs.graphs.get_mut(handle) else { continue };
                let (tag, unused) = (graph.object.tag, conditions::unused_in(&parts));
                rebuild(&mut graph.object, &Summary::of(nodes), replay, || {
                    let (made, mut handles) =
                        Builder::in_place(&mut slots, unused).graph(nodes, tag)?;
                    handles.insert(*handle, made);
                    parts.iter().try_for_each(|part| user_objects::give(handles[part], *part))?;
                    replay.compare(handles, "a graph");
                    Ok(())
                })?;
            }
            Ok(())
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
    let is_same = |source: &Nodes| node::are_same(source, nodes);
    let [held, held_by_source] =
        [handle, executable.source].map(|it| user_objects::lock().held_by(it));
    let needs_own = !source.as_ref().is_some_and(is_same) || held != held_by_source;
    let own = needs_own.then(|| Builder::default().graph(nodes, NO_TAG)).transpose()?;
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
                let node = stand_in.map_or(Some(node), |own| own.1.get(node));
                cu!(cuGraphNodeSetEnabled(made, *node.ok_or(Code::INVALID_VALUE)?, 0))
            })
        };
        make().and(own.as_ref().map_or(Ok(()), |own| cu!(cuGraphDestroy(own.0))))?;
    }
    Ok(made)
}
