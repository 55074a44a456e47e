//! Conditional nodes that branch. No kernel can set a variable here, so its default value decides,
//! and it must have been made for the outermost graph.

use super::{Call, Out, Outcome};
use crate::handles::Id;
use crate::world::Operation;
use relight_sys::Code;
use relight_sys::drop_in_types::*;
use std::ffi::c_uint;

impl Call<'_> {
    pub unsafe fn cuGraphConditionalHandleCreate(
        &mut self,
        variable: *mut u64,
        graph: Id,
        _: Id,
        default: c_uint,
        _: c_uint,
    ) -> Outcome {
        self.graph(graph)?;
        let defaults = self.copy.conditions.entry(graph).or_default();
        defaults.push(default);
        unsafe { variable.put(defaults.len() as u64) }
    }

    pub unsafe fn cuGraphAddNode(
        &mut self,
        node: *mut Id,
        graph: Id,
        after: *const Id,
        count: usize,
        work: *mut CUgraphNodeParams,
    ) -> Outcome {
        let CUgraphNodeParams { type_, conditional, .. } = unsafe { &mut *work };
        let is_switch = match (*type_, conditional.type_) {
            (CU_GRAPH_NODE_TYPE_CONDITIONAL, CU_GRAPH_COND_TYPE_IF) => false,
            (CU_GRAPH_NODE_TYPE_CONDITIONAL, CU_GRAPH_COND_TYPE_SWITCH) => true,
            _ => return Err(Code::NOT_SUPPORTED),
        };
        let bodies = (0..conditional.size).map(|_| self.build_graph(Vec::new()));
        let bodies = bodies.collect::<Outcome<Vec<_>>>()?;
        conditional.phGraph_out = bodies.as_ptr() as usize;
        let operation = Operation::Conditional { variable: conditional.handle, is_switch, bodies };
        unsafe { self.add_listed(node, graph, after, count, operation) }
    }

    /// Nothing, if `operation` is no conditional node, or runs none of its bodies.
    pub(super) fn chosen_body(&self, operation: &Operation, outermost: Id) -> Outcome<Option<Id>> {
        let Operation::Conditional { variable, is_switch, bodies } = operation else {
            return Ok(None);
        };
        let defaults = self.copy.conditions.get(&outermost);
        let value = defaults.and_then(|it| it.get(variable.checked_sub(1)? as usize));
        let value = *value.ok_or(Code::INVALID_VALUE)?;
        Ok(bodies.get(if *is_switch { value as usize } else { (value == 0).into() }).copied())
    }

    pub(super) fn destroy_bodies(&mut self, node: Id) -> Outcome {
        let Operation::Conditional { bodies, .. } = self.node(node)?.operation.clone() else {
            return Ok(());
        };
        bodies.into_iter().try_for_each(|body| self.cuGraphDestroy(body as _))
    }
}
