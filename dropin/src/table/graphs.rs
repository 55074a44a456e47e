//! Graphs and executable graphs.

macro_rules! graph_rows {
    ($next:ident $($later:ident)*; $($groups:tt)*) => {
        $next! { $($later)*; $($groups)* [exact call real;
            Device cuGraphCreate: (made: Out<CUgraph>, flags: u32) => graphs::create(call, made);
            Device cuGraphClone: (made: Out<CUgraph>, original: CUgraph)
                => graphs::create(call, made).and_then(|()| made.read())
                    .map(|clone| user_objects::copy(clone, original));
            Record cuGraphDestroy: (graph: CUgraph)
                => graphs::destroy(call, graph).map(|()| memory::free_graph_memory(call));

            // Adding nodes.
            Device cuGraphAddEmptyNode:
                (made: Out<CUgraphNode>, graph: CUgraph, after: In<CUgraphNode>, count: usize)
                => graphs::add_node(call, made, graph);
            Device cuGraphAddBatchMemOpNode cuGraphAddExternalSemaphoresSignalNode
                cuGraphAddExternalSemaphoresWaitNode cuGraphAddHostNode cuGraphAddKernelNode
                cuGraphAddKernelNode_v2 cuGraphAddMemAllocNode:
                (made: Out<CUgraphNode>, graph: CUgraph, after: In<CUgraphNode>, count: usize,
                    work: Pointer)
                => graphs::add_node(call, made, graph);
            Device cuGraphAddNode:
                (made: Out<CUgraphNode>, graph: CUgraph, after: In<CUgraphNode>, count: usize,
                    work: Pointer)
                => graphs::add_any_node(call, made, graph, work);
            Device cuGraphAddMemcpyNode cuGraphAddMemsetNode:
                (made: Out<CUgraphNode>, graph: CUgraph, after: In<CUgraphNode>, count: usize,
                    work: Pointer, context: CUcontext)
                => graphs::add_node(call, made, graph);
            Device cuGraphAddChildGraphNode:
                (made: Out<CUgraphNode>, graph: CUgraph, after: In<CUgraphNode>, count: usize,
                    child: CUgraph)
                => graphs::add_node(call, made, graph).map(|()| user_objects::add(graph, child));
            Device cuGraphAddEventRecordNode cuGraphAddEventWaitNode:
                (made: Out<CUgraphNode>, graph: CUgraph, after: In<CUgraphNode>, count: usize,
                    event: CUevent)
                => graphs::add_node(call, made, graph);
            Device cuGraphAddMemFreeNode:
                (made: Out<CUgraphNode>, graph: CUgraph, after: In<CUgraphNode>, count: usize,
                    address: CUdeviceptr)
                => graphs::add_node(call, made, graph);
            Device cuGraphAddNode_v2 cuGraphAddNode_v3:
                (made: Out<CUgraphNode>, graph: CUgraph, after: In<CUgraphNode>, edges: In<u64>,
                    count: usize, work: Pointer)
                => graphs::add_any_node(call, made, graph, work);
            Device cuGraphConditionalHandleCreate:
                (made: Out<u64>, graph: CUgraph, context: CUcontext, default: u32, flags: u32)
                => graphs::add_variable(call, made, graph, context, default, flags);

            // Changing them.
            Device cuGraphBatchMemOpNodeSetParams cuGraphEventRecordNodeSetEvent
                cuGraphEventWaitNodeSetEvent cuGraphExternalSemaphoresSignalNodeSetParams
                cuGraphExternalSemaphoresWaitNodeSetParams cuGraphHostNodeSetParams
                cuGraphKernelNodeCopyAttributes cuGraphKernelNodeSetParams
                cuGraphKernelNodeSetParams_v2 cuGraphMemcpyNodeSetParams cuGraphMemsetNodeSetParams:
                (node: CUgraphNode, work: Pointer)
                => graphs::change_node(call, node);
            Device cuGraphNodeSetParams cuGraphNodeSetParams_v2: (node: CUgraphNode, work: Pointer)
                => graphs::change_node(call, node).and_then(|()| user_objects::change_node(node, work));
            Device cuGraphKernelNodeSetAttribute:
                (node: CUgraphNode, which: u32, value: In<CUlaunchAttributeValue>)
                => graphs::change_node(call, node);
            Record cuGraphDestroyNode: (node: CUgraphNode) => graphs::destroy_node(call, node);
            Device cuGraphAddDependencies cuGraphRemoveDependencies:
                (graph: CUgraph, from: In<CUgraphNode>, to: In<CUgraphNode>, count: usize)
                => graphs::change_edges(call, graph, to.list(count));
            Device cuGraphAddDependencies_v2 cuGraphRemoveDependencies_v2:
                (graph: CUgraph, from: In<CUgraphNode>, to: In<CUgraphNode>, edges: In<u64>,
                    count: usize)
                => graphs::change_edges(call, graph, to.list(count));

            // Reading them.
            Device cuGraphChildGraphNodeGetGraph: (node: CUgraphNode, child: Out<CUgraph>)
                => graphs::open_child(call, node);
            Device cuGraphGetNodes: (graph: CUgraph, nodes: Out<CUgraphNode>, count: Out<usize>)
                => call.forward();
            Device cuGraphNodeGetDependencies_v2:
                (node: CUgraphNode, nodes: Out<CUgraphNode>, edges: Out<u64>, count: Out<usize>)
                => call.forward();
            Device cuGraphNodeGetType: (node: CUgraphNode, kind: Out<u32>) => call.forward();
            Device cuGraphBatchMemOpNodeGetParams cuGraphEventRecordNodeGetEvent
                cuGraphEventWaitNodeGetEvent
                cuGraphHostNodeGetParams cuGraphKernelNodeGetParams_v2 cuGraphMemAllocNodeGetParams
                cuGraphMemFreeNodeGetParams cuGraphMemcpyNodeGetParams cuGraphMemsetNodeGetParams:
                (node: CUgraphNode, work: Pointer)
                => call.forward();
            Device cuGraphKernelNodeGetAttribute:
                (node: CUgraphNode, which: u32, value: Out<CUlaunchAttributeValue>)
                => call.forward();

            // Executable graphs.
            Device cuGraphInstantiate cuGraphInstantiate_v2:
                (made: Out<CUgraphExec>, graph: CUgraph, failed: Out<CUgraphNode>, log: Pointer,
                    room: usize)
                => graphs::instantiate(call, made, graph, 0);
            Device cuGraphInstantiateWithFlags: (made: Out<CUgraphExec>, graph: CUgraph, flags: u64)
                => graphs::instantiate(call, made, graph, flags);
            // The options begin with the flags.
            Device cuGraphInstantiateWithParams cuGraphInstantiateWithParams_ptsz:
                (made: Out<CUgraphExec>, graph: CUgraph, options: Pointer)
                => graphs::instantiate(call, made, graph, options.to().read()?);
            Record cuGraphExecDestroy: (graph: CUgraphExec)
                => user_objects::ending(&[graph], || graphs::destroy_executable(call, graph))
                    .map(|()| memory::free_graph_memory(call));
            Device cuGraphExecUpdate:
                (graph: CUgraphExec, source: CUgraph, failed: Out<CUgraphNode>, result: Out<u32>)
                => graphs::update(call, graph, source);
            Device cuGraphExecUpdate_v2: (graph: CUgraphExec, source: CUgraph, result: Pointer)
                => graphs::update(call, graph, source);
            Device cuGraphNodeSetEnabled: (graph: CUgraphExec, node: CUgraphNode, is_enabled: u32)
                => graphs::enable_node(call, graph, node, is_enabled != 0);
            Device cuGraphExecNodeSetParams: (graph: CUgraphExec, node: CUgraphNode, work: Pointer)
                => graphs::update_node(call, graph, node, |made, scratch| cu!(cuGraphAddNode(made,
                    scratch, In::NULL, 0, work))).and_then(|()| user_objects::add_node(graph, work));
            Device cuGraphExecKernelNodeSetParams:
                (graph: CUgraphExec, node: CUgraphNode, work: Pointer)
                => graphs::update_node(call, graph, node, |made, scratch|
                    cu!(cuGraphAddKernelNode(made, scratch, In::NULL, 0, work)));
            Device cuGraphExecKernelNodeSetParams_v2:
                (graph: CUgraphExec, node: CUgraphNode, work: Pointer)
                => graphs::update_node(call, graph, node, |made, scratch|
                    cu!(cuGraphAddKernelNode_v2(made, scratch, In::NULL, 0, work)));
            Device cuGraphExecMemcpyNodeSetParams:
                (graph: CUgraphExec, node: CUgraphNode, work: Pointer, context: CUcontext)
                => graphs::update_node(call, graph, node, |made, scratch|
                    cu!(cuGraphAddMemcpyNode(made, scratch, In::NULL, 0, work, context)));
            Device cuGraphExecMemsetNodeSetParams:
                (graph: CUgraphExec, node: CUgraphNode, work: Pointer, context: CUcontext)
                => graphs::update_node(call, graph, node, |made, scratch|
                    cu!(cuGraphAddMemsetNode(made, scratch, In::NULL, 0, work, context)));
            Device cuGraphExecHostNodeSetParams:
                (graph: CUgraphExec, node: CUgraphNode, work: Pointer)
                => graphs::update_node(call, graph, node, |made, scratch|
                    cu!(cuGraphAddHostNode(made, scratch, In::NULL, 0, work)));
            Device cuGraphExecBatchMemOpNodeSetParams:
                (graph: CUgraphExec, node: CUgraphNode, work: Pointer)
                => graphs::update_node(call, graph, node, |made, scratch|
                    cu!(cuGraphAddBatchMemOpNode(made, scratch, In::NULL, 0, work)));
            Device cuGraphExecExternalSemaphoresSignalNodeSetParams:
                (graph: CUgraphExec, node: CUgraphNode, work: Pointer)
                => graphs::update_node(call, graph, node, |made, scratch|
                    cu!(cuGraphAddExternalSemaphoresSignalNode(made, scratch, In::NULL, 0, work)));
            Device cuGraphExecExternalSemaphoresWaitNodeSetParams:
                (graph: CUgraphExec, node: CUgraphNode, work: Pointer)
                => graphs::update_node(call, graph, node, |made, scratch|
                    cu!(cuGraphAddExternalSemaphoresWaitNode(made, scratch, In::NULL, 0, work)));
            Device cuGraphExecChildGraphNodeSetParams:
                (graph: CUgraphExec, node: CUgraphNode, child: CUgraph)
                => graphs::update_node(call, graph, node, |made, scratch|
                    cu!(cuGraphAddChildGraphNode(made, scratch, In::NULL, 0, child)))
                    .map(|()| user_objects::add(graph, child));
            Device cuGraphExecEventRecordNodeSetEvent:
                (graph: CUgraphExec, node: CUgraphNode, event: CUevent)
                => graphs::update_node(call, graph, node, |made, scratch|
                    cu!(cuGraphAddEventRecordNode(made, scratch, In::NULL, 0, event)));
            Device cuGraphExecEventWaitNodeSetEvent:
                (graph: CUgraphExec, node: CUgraphNode, event: CUevent)
                => graphs::update_node(call, graph, node, |made, scratch|
                    cu!(cuGraphAddEventWaitNode(made, scratch, In::NULL, 0, event)));

            // User objects.
            Device cuUserObjectCreate:
                (made: Out<Pointer>, data: Pointer, destructor: Pointer, count: u32, flags: u32)
                => user_objects::create(call, made, data, destructor, count, flags);
            Record cuUserObjectRetain: (object: Pointer, count: u32)
                => user_objects::share(call, object, count.into(), |it| real(it, count));
            Record cuUserObjectRelease: (object: Pointer, count: u32)
                => user_objects::share(call, object, -i64::from(count), |it| real(it, count));
            Record cuGraphRetainUserObject: (graph: CUgraph, object: Pointer, count: u32, flags: u32)
                => user_objects::share_with_graph(call, graph, object, count.into(), flags, |it|
                    real(graph, it, count, flags));
            Record cuGraphReleaseUserObject: (graph: CUgraph, object: Pointer, count: u32)
                => user_objects::share_with_graph(call, graph, object, -i64::from(count), 0, |it|
                    real(graph, it, count));
        ] }
    };
}
