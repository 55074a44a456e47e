//! Graphs of kernels, copies and fills: building them, reading them back and running them.

use super::{Call, Out, Outcome};
use crate::handles::Id;
use crate::memory::WRITE;
use crate::world::{Node, Operation, Thing};
use relight_sys::Code;
use relight_sys::drop_in_types::*;
use relight_sys::types::*;
use std::ffi::c_uint;

const FIRST_GRAPH_ADDRESS: Id = 0x3_0200_0000;

/// Stores how many `values` there are, and the values if there is a list for them.
unsafe fn put_list(values: &[Id], list: *mut Id, count: *mut usize) -> Outcome {
    unsafe {
        if !list.is_null() {
            list.copy_from(values.as_ptr(), values.len().min(*count));
        }
        count.put(values.len())
    }
}

impl Call<'_> {
    pub(super) fn graph(&mut self, graph: Id) -> Outcome<&mut Vec<Id>> {
        self.thing(graph, |thing| if let Thing::Graph(nodes) = thing { Some(nodes) } else { None })
    }

    pub(super) fn node(&mut self, node: Id) -> Outcome<&mut Node> {
        self.thing(node, |thing| if let Thing::Node(node) = thing { Some(node) } else { None })
    }

    fn executable(&mut self, id: Id) -> Outcome<&mut Vec<(Id, Operation)>> {
        self.thing(id, |thing| if let Thing::Executable(work) = thing { Some(work) } else { None })
    }

    fn add_node(&mut self, graph: Id, operation: Operation, after: Vec<Id>) -> Outcome<Id> {
        self.graph(graph)?;
        let pointers = match &operation {
            Operation::Kernel(launch) => {
                launch.arguments.iter().map(|it| it.as_ptr() as usize).collect()
            }
            &Operation::Fill { to, .. } => {
                self.copy.memory.locate(to, 1, WRITE).map_err(|_| Code::INVALID_VALUE)?;
                Vec::new()
            }
            _ => Vec::new(),
        };
        let context = self.context()?;
        let node = match self.machine.borrows_addresses {
            true => self.copy.handles.next_of_pool(),
            false => self.new_handle(),
        };
        let thing = Thing::Node(Node { operation, after, pointers });
        self.copy.things.insert(node, (Some(context), thing));
        self.graph(graph)?.push(node);
        Ok(node)
    }

    pub(super) unsafe fn add_listed(
        &mut self,
        node: *mut Id,
        graph: Id,
        after: *const Id,
        count: usize,
        operation: Operation,
    ) -> Outcome {
        unsafe {
            let after = (0..count).map(|at| *after.add(at)).collect();
            node.put(self.add_node(graph, operation, after)?)
        }
    }

    /// A graph of these operations, each with the indices of the earlier ones that it follows.
    pub(super) fn build_graph(&mut self, operations: Vec<(Operation, Vec<usize>)>) -> Outcome<Id> {
        let context = self.context()?;
        let (graph, mut nodes) = (self.add(Some(context), Thing::Graph(Vec::new())), Vec::new());
        for (operation, after) in operations {
            let after = after.iter().map(|&index| nodes[index]).collect();
            nodes.push(self.add_node(graph, operation, after)?);
        }
        Ok(graph)
    }

    /// Of the nodes that can run, the latest goes first, so that a missing edge shows.
    fn schedule(&mut self, graph: Id, outermost: Id) -> Outcome<Vec<(Id, Operation)>> {
        let mut waiting = Vec::new();
        for id in self.graph(graph)?.clone() {
            let node = self.node(id)?;
            waiting.push((id, node.operation.clone(), node.after.clone()));
        }
        let mut order = Vec::new();
        while !waiting.is_empty() {
            let ready = waiting.iter().rposition(|(.., after)| after.is_empty());
            let (id, operation, _) = waiting.remove(ready.ok_or(Code::INVALID_VALUE)?);
            waiting.iter_mut().for_each(|(.., after)| after.retain(|&before| before != id));
            if let Some(body) = self.chosen_body(&operation, outermost)? {
                order.extend(self.schedule(body, outermost)?);
            }
            order.push((id, operation));
        }
        Ok(order)
    }

    unsafe fn kernel_operation(
        &mut self,
        launch: *const CUDA_KERNEL_NODE_PARAMS_v2,
    ) -> Outcome<Operation> {
        let it = unsafe { *launch };
        let function = if it.func != 0 { it.func } else { it.kern };
        unsafe {
            self.prepare(
                function as _,
                it.gridDim,
                it.blockDim,
                it.sharedMemBytes,
                it.kernelParams as _,
            )
        }
    }

    pub unsafe fn cuGraphCreate(&mut self, graph: *mut Id, _: c_uint) -> Outcome {
        unsafe { graph.put(self.build_graph(Vec::new())?) }
    }

    pub fn cuGraphDestroy(&mut self, graph: CUgraph) -> Outcome {
        let nodes = std::mem::take(self.graph(graph as Id)?);
        self.copy_references(graph as Id, 0)?;
        self.copy.conditions.remove(&(graph as Id));
        nodes.iter().try_for_each(|&node| self.destroy_bodies(node))?;
        nodes
            .into_iter()
            .chain([graph as Id])
            .try_for_each(|id| self.remove(id, |_| true).map(drop))
    }

    pub fn cuGraphDestroyNode(&mut self, node: Id) -> Outcome {
        self.destroy_bodies(node)?;
        self.remove(node, |thing| matches!(thing, Thing::Node(_)))?;
        for (_, thing) in self.copy.things.values_mut() {
            if let Thing::Graph(nodes) | Thing::Node(Node { after: nodes, .. }) = thing {
                nodes.retain(|&other| other != node);
            }
        }
        Ok(())
    }

    pub unsafe fn cuGraphAddEmptyNode(
        &mut self,
        node: *mut Id,
        graph: Id,
        after: *const Id,
        count: usize,
    ) -> Outcome {
        unsafe { self.add_listed(node, graph, after, count, Operation::Await(None)) }
    }

    pub unsafe fn cuGraphAddKernelNode_v2(
        &mut self,
        node: *mut Id,
        graph: Id,
        after: *const Id,
        count: usize,
        launch: *const CUDA_KERNEL_NODE_PARAMS_v2,
    ) -> Outcome {
        unsafe {
            let operation = self.kernel_operation(launch)?;
            self.add_listed(node, graph, after, count, operation)
        }
    }

    pub unsafe fn cuGraphAddMemcpyNode(
        &mut self,
        node: *mut Id,
        graph: Id,
        after: *const Id,
        count: usize,
        copy: *const CUDA_MEMCPY3D,
        _: Id,
    ) -> Outcome {
        let CUDA_MEMCPY3D { src, dst, extent: [bytes, ..] } = unsafe { *copy };
        let operation = Operation::Copy { to: dst.device as Id, from: src.device as Id, bytes };
        unsafe { self.add_listed(node, graph, after, count, operation) }
    }

    pub unsafe fn cuGraphAddMemsetNode(
        &mut self,
        node: *mut Id,
        graph: Id,
        after: *const Id,
        count: usize,
        fill: *const CUDA_MEMSET_NODE_PARAMS,
        _: Id,
    ) -> Outcome {
        let it = unsafe { *fill };
        let pattern = it.value.to_le_bytes()[..it.elementSize as usize].repeat(it.width);
        let operation =
            Operation::Fill { to: it.dst as Id, pattern, stride: it.pitch, count: it.height };
        unsafe { self.add_listed(node, graph, after, count, operation) }
    }

    /// As in the real driver, the address is the first low one that is neither used nor reserved.
    pub unsafe fn cuGraphAddMemAllocNode(
        &mut self,
        node: *mut Id,
        graph: Id,
        after: *const Id,
        count: usize,
        allocation: *mut CUDA_MEM_ALLOC_NODE_PARAMS,
    ) -> Outcome {
        let (context, allocation) = (self.context()?, unsafe { &mut *allocation });
        let bytes = allocation.bytesize;
        let address = self.allocate_at(bytes, Some(context), |call| {
            let is_free = |at: &Id| {
                !call.copy.reserved.contains_key(at) && !call.copy.memory.regions.contains_key(at)
            };
            (FIRST_GRAPH_ADDRESS..).step_by(256 << 20).find(is_free)
        })?;
        allocation.dptr = address as usize;
        let operation = Operation::GraphMemory(address, Some(bytes));
        unsafe { self.add_listed(node, graph, after, count, operation) }
    }

    pub unsafe fn cuGraphAddMemFreeNode(
        &mut self,
        node: *mut Id,
        graph: Id,
        after: *const Id,
        count: usize,
        address: Id,
    ) -> Outcome {
        unsafe { self.add_listed(node, graph, after, count, Operation::GraphMemory(address, None)) }
    }

    pub unsafe fn cuGraphMemAllocNodeGetParams(
        &mut self,
        node: Id,
        allocation: *mut CUDA_MEM_ALLOC_NODE_PARAMS,
    ) -> Outcome {
        let Operation::GraphMemory(address, Some(bytesize)) = self.node(node)?.operation else {
            return Err(Code::INVALID_VALUE);
        };
        let mut found =
            CUDA_MEM_ALLOC_NODE_PARAMS { bytesize, dptr: address as usize, ..Default::default() };
        found.poolProps.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
        found.poolProps.location =
            CUmemLocation { type_: CU_MEM_LOCATION_TYPE_DEVICE, id: self.device()? };
        unsafe { allocation.put(found) }
    }

    pub unsafe fn cuGraphMemFreeNodeGetParams(&mut self, node: Id, address: *mut Id) -> Outcome {
        match self.node(node)?.operation {
            Operation::GraphMemory(freed, None) => unsafe { address.put(freed) },
            _ => Err(Code::INVALID_VALUE),
        }
    }

    pub unsafe fn cuGraphAddDependencies_v2(
        &mut self,
        _: Id,
        from: *const Id,
        to: *const Id,
        _: usize,
        count: usize,
    ) -> Outcome {
        (0..count).try_for_each(|at| unsafe {
            self.node(*to.add(at)).map(|it| it.after.push(*from.add(at)))
        })
    }

    pub unsafe fn cuGraphGetNodes(
        &mut self,
        graph: Id,
        nodes: *mut Id,
        count: *mut usize,
    ) -> Outcome {
        unsafe { put_list(self.graph(graph)?, nodes, count) }
    }

    pub unsafe fn cuGraphNodeGetDependencies_v2(
        &mut self,
        node: Id,
        nodes: *mut Id,
        _: usize,
        count: *mut usize,
    ) -> Outcome {
        unsafe { put_list(&self.node(node)?.after, nodes, count) }
    }

    pub unsafe fn cuGraphNodeGetType(&mut self, node: Id, kind: *mut c_uint) -> Outcome {
        let found = match self.node(node)?.operation {
            Operation::Kernel(_) => CU_GRAPH_NODE_TYPE_KERNEL,
            Operation::Copy { .. } => CU_GRAPH_NODE_TYPE_MEMCPY,
            Operation::Fill { .. } => CU_GRAPH_NODE_TYPE_MEMSET,
            Operation::Await(None) => CU_GRAPH_NODE_TYPE_EMPTY,
            Operation::GraphMemory(_, Some(_)) => CU_GRAPH_NODE_TYPE_MEM_ALLOC,
            Operation::GraphMemory(_, None) => CU_GRAPH_NODE_TYPE_MEM_FREE,
            Operation::Conditional { .. } => CU_GRAPH_NODE_TYPE_CONDITIONAL,
            _ => return Err(Code::NOT_SUPPORTED),
        };
        unsafe { kind.put(found) }
    }

    pub unsafe fn cuGraphKernelNodeGetParams_v2(
        &mut self,
        node: Id,
        out: *mut CUDA_KERNEL_NODE_PARAMS_v2,
    ) -> Outcome {
        let Node { operation: Operation::Kernel(launch), pointers, .. } = self.node(node)? else {
            return Err(Code::INVALID_VALUE);
        };
        let (func, kernelParams) = (launch.function as usize, pointers.as_ptr() as usize);
        unsafe {
            out.put(CUDA_KERNEL_NODE_PARAMS_v2 {
                func,
                gridDim: launch.grid,
                blockDim: launch.block,
                kernelParams,
                ..Default::default()
            })
        }
    }

    pub unsafe fn cuGraphMemcpyNodeGetParams(
        &mut self,
        node: Id,
        copy: *mut CUDA_MEMCPY3D,
    ) -> Outcome {
        let Operation::Copy { to, from, bytes } = self.node(node)?.operation else {
            return Err(Code::INVALID_VALUE);
        };
        let side = |at| Side3D {
            memoryType: CU_MEMORYTYPE_DEVICE,
            device: at as usize,
            ..Side3D::default()
        };
        unsafe { copy.put(CUDA_MEMCPY3D { src: side(from), dst: side(to), extent: [bytes, 1, 1] }) }
    }

    /// A pattern is one element, or one byte many times.
    pub unsafe fn cuGraphMemsetNodeGetParams(
        &mut self,
        node: Id,
        fill: *mut CUDA_MEMSET_NODE_PARAMS,
    ) -> Outcome {
        let Operation::Fill { to, ref pattern, stride, count } = self.node(node)?.operation else {
            return Err(Code::INVALID_VALUE);
        };
        let (value, elementSize, width) = match pattern[..].try_into() {
            Ok(word) => (u32::from_le_bytes(word), 4, 1),
            Err(_) => (pattern.first().map_or(0, |&byte| byte.into()), 1, pattern.len()),
        };
        unsafe {
            fill.put(CUDA_MEMSET_NODE_PARAMS {
                dst: to as usize,
                pitch: stride,
                value,
                elementSize,
                width,
                height: count,
            })
        }
    }

    pub unsafe fn cuGraphInstantiateWithFlags(
        &mut self,
        executable: *mut CUgraphExec,
        graph: CUgraph,
        _: u64,
    ) -> Outcome {
        let (context, work) = (self.context()?, self.schedule(graph as Id, graph as Id)?);
        let made = self.add(Some(context), Thing::Executable(work));
        self.copy_references(made, graph as Id)?;
        unsafe { executable.put(made as _) }
    }

    pub fn cuGraphExecUpdate_v2(&mut self, executable: Id, graph: Id, _: usize) -> Outcome {
        let (new, old) = (self.schedule(graph, graph)?, self.executable(executable)?);
        if new.len() != old.len() {
            return Err(Code::GRAPH_EXEC_UPDATE_FAILURE);
        }
        old.iter_mut().zip(new).for_each(|(old, new)| old.1 = new.1);
        self.copy_references(executable, graph)
    }

    pub unsafe fn cuGraphExecKernelNodeSetParams_v2(
        &mut self,
        executable: Id,
        node: Id,
        launch: *const CUDA_KERNEL_NODE_PARAMS_v2,
    ) -> Outcome {
        let operation = unsafe { self.kernel_operation(launch) }?;
        self.executable(executable)?
            .iter_mut()
            .find(|it| it.0 == node)
            .ok_or(Code::INVALID_VALUE)?
            .1 = operation;
        Ok(())
    }

    pub fn cuGraphExecDestroy(&mut self, executable: CUgraphExec) -> Outcome {
        self.remove(executable as Id, |thing| matches!(thing, Thing::Executable(_)))?;
        self.copy_references(executable as Id, 0)
    }

    pub fn cuGraphUpload(&mut self, executable: CUgraphExec, stream: CUstream) -> Outcome {
        self.executable(executable as Id)?;
        self.stream(stream).map(drop)
    }

    pub fn cuGraphLaunch(&mut self, executable: CUgraphExec, stream: CUstream) -> Outcome {
        let work = self.executable(executable as Id)?.clone();
        self.stream(stream)?.queue.extend(work.into_iter().map(|(_, operation)| operation));
        Ok(())
    }
}
