//! User objects, and how graphs pass their references on.

use super::call::Call;
use crate::carried::graphs::known;
use crate::carried::user_objects::{self, lock};
use crate::driver::types::*;
use crate::driver::{Outcome, state};
use relight::Code;

pub fn create(
    call: &Call,
    made: Out<Pointer>,
    data: Pointer,
    destructor: Pointer,
    references: u32,
    flags: u32,
) -> Outcome {
    if made.is_null() || destructor.0 == 0 {
        return call.forward();
    }
    made.write(Pointer(lock().create(data.0, destructor.0, references, flags)?))
}

/// Makes a call that only counts references, which works after a fault too. `count` makes it with
/// the driver's handle.
fn counting(call: &Call, object: Pointer, count: impl FnOnce(Pointer) -> Outcome) -> Outcome {
    let handle = lock().get(object.0)?.handle;
    call.excusing_fault(count(handle))
}

/// Follows a call that may have dropped the last reference to something.
fn settle() {
    if state::is_down() {
        user_objects::destroy_unused();
    }
}

/// A call that changes the program's own references by `change`.
pub fn share(
    call: &Call,
    object: Pointer,
    change: i64,
    count: impl FnOnce(Pointer) -> Outcome,
) -> Outcome {
    let is_valid = |references: u32| u32::try_from(i64::from(references) + change).is_ok();
    if !is_valid(lock().get(object.0)?.references) {
        return Err(Code::INVALID_VALUE.into());
    }
    counting(call, object, count)?;
    if let Ok(object) = lock().get(object.0) {
        object.references = object.references.saturating_add_signed(change as i32);
    }
    settle();
    Ok(())
}

/// A call that changes a graph's references by `change`. With the flag, they are the program's.
pub fn share_with_graph(
    call: &Call,
    graph: CUgraph,
    object: Pointer,
    change: i64,
    flags: u32,
    count: impl FnOnce(Pointer) -> Outcome,
) -> Outcome {
    counting(call, object, count)?;
    let mut objects = lock();
    let held = objects.held.entry(graph).or_default().entry(object.0).or_default();
    *held = held.saturating_add_signed(change as i32);
    if let (Ok(object), true) = (objects.get(object.0), flags & CU_GRAPH_USER_OBJECT_MOVE != 0) {
        object.references = object.references.saturating_sub(change as u32);
    }
    drop(objects);
    settle();
    Ok(())
}

/// Notes that a clone or an executable graph now has just the references of `source`.
pub fn copy(holder: usize, source: CUgraph) {
    lock().held.remove(&holder);
    let parts = known::lock().with_bodies(source);
    parts.into_iter().for_each(|part| add(holder, part));
}

/// Notes that `holder` has a copy of `child` as a node.
pub fn add(holder: usize, child: CUgraph) {
    let mut objects = lock();
    for (object, count) in objects.held_by(child) {
        objects.held.entry(holder).or_default().entry(object).or_insert(count);
    }
}

/// The same for a node of any kind.
///
/// # Safety
/// `work` must be a `CUgraphNodeParams`.
pub unsafe fn add_node(holder: usize, work: Pointer) -> Outcome {
    // SAFETY: it begins with the kind, three reserved integers and, for a child, the graph.
    let [kind, _, child] = unsafe { work.to::<[usize; 3]>() }.read()?;
    if kind as u32 == CU_GRAPH_NODE_TYPE_GRAPH {
        add(holder, child);
    }
    Ok(())
}

/// # Safety
/// As for `add_node`.
pub unsafe fn change_node(node: CUgraphNode, work: Pointer) -> Outcome {
    let home = known::lock().homes.get(&node).map(|home| home.0);
    // SAFETY: passed on to the caller.
    home.map_or(Ok(()), |graph| unsafe { add_node(graph, work) })
}

/// Runs `destroy`, which destroys these graphs or executable graphs.
pub fn ending(holders: &[usize], destroy: impl FnOnce() -> Outcome) -> Outcome {
    // They are taken out first, since another thread may be given their handles at once.
    let had_any = holders.iter().filter_map(|holder| lock().held.remove(holder)).count() > 0;
    destroy().map(|()| had_any.then(settle).unwrap_or(()))
}
