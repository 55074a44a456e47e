//! Graphs with conditional nodes. Default values choose the bodies here, and kernels do in `state.cu`.

use relight_sys::drop_in_types::*;
use support::cuda::*;

fn variable(graph: usize, default: usize) -> u64 {
    let (context, flags) = (made!(cuCtxGetCurrent()), CU_GRAPH_COND_ASSIGN_DEFAULT as usize);
    made!(cuGraphConditionalHandleCreate(graph, context, default, flags)) as u64
}

/// Adds a conditional node, and returns it with the list of its bodies.
fn branch<const N: usize>(graph: usize, type_: u32, handle: u64) -> (usize, *const [usize; N]) {
    let (size, ctx) = (N as u32, made!(cuCtxGetCurrent()));
    let conditional = CUDA_CONDITIONAL_NODE_PARAMS { handle, type_, size, phGraph_out: 0, ctx };
    let mut work = CUgraphNodeParams {
        type_: CU_GRAPH_NODE_TYPE_CONDITIONAL,
        conditional,
        ..Default::default()
    };
    (made!(cuGraphAddNode(graph, 0, 0, &mut work)), work.conditional.phGraph_out as _)
}

fn bodies<const N: usize>(branch: (usize, *const [usize; N])) -> [usize; N] {
    // SAFETY: the list lasts as long as its node.
    unsafe { *branch.1 }
}

/// Gives `call` the parameters of a kernel that stores `value` in the kit's cell.
fn storing<T>(kit: Kit, value: usize, call: impl FnOnce(&CUDA_KERNEL_NODE_PARAMS_v2) -> T) -> T {
    let arguments = [(&kit.cell).word(), (&value).word()];
    call(&CUDA_KERNEL_NODE_PARAMS_v2 {
        func: kit.put,
        gridDim: [1; 3],
        blockDim: [1; 3],
        kernelParams: (&arguments).word(),
        ..Default::default()
    })
}

fn add_store(kit: Kit, body: usize, value: usize) -> usize {
    storing(kit, value, |launch| made!(cuGraphAddKernelNode_v2(body, 0, 0, launch)))
}

fn result_of(kit: Kit, executable: usize) -> usize {
    cu!(cuMemcpyHtoD_v2(kit.cell, &0usize, 8));
    cu!(cuGraphLaunch(executable, 0));
    read(kit.cell)
}

pub fn an_executable_graph_keeps_its_nested_conditions_and_its_changes() {
    let (kit, graph) = (Kit::in_primary(), made!(cuGraphCreate(0)));
    // The inner node has the older variable.
    let [inner, outer] = [0, 2].map(|default| variable(graph, default));
    let [first, second, third] = bodies(branch(graph, CU_GRAPH_COND_TYPE_SWITCH, outer));
    let [then, otherwise] = bodies(branch(third, CU_GRAPH_COND_TYPE_IF, inner));
    let stores = [(first, 1), (second, 2), (then, 3), (otherwise, 4)];
    let [.., chosen] = stores.map(|(body, value)| add_store(kit, body, value));
    let executable = made!(cuGraphInstantiateWithFlags(graph, 0));
    for value in 4..6 {
        kit.fault();
        assert_eq!(recover().kept.objects["graph"], 2);
        assert_eq!(result_of(kit, executable), value);
        storing(kit, value + 1, |it| {
            cu!(cuGraphExecKernelNodeSetParams_v2(executable, chosen, it))
        });
    }
    cu!(cuGraphDestroy(graph));
    kit.fault();
    assert_eq!(recover().kept.objects["graph"], 1);
    assert_eq!(result_of(kit, executable), 6);
}

pub fn a_graph_that_is_half_built_can_be_finished_after_each_recovery() {
    let (kit, graph) = (Kit::in_primary(), made!(cuGraphCreate(0)));
    let [outer, inner] = [0, 1].map(|default| variable(graph, default));
    let outer = branch(graph, CU_GRAPH_COND_TYPE_IF, outer);
    add_store(kit, bodies::<2>(outer)[0], 1);
    kit.fault();
    recover();
    let inner = branch(bodies(outer)[1], CU_GRAPH_COND_TYPE_IF, inner);
    kit.fault();
    recover();
    add_store(kit, bodies::<1>(inner)[0], 2);
    let executable = made!(cuGraphInstantiateWithFlags(graph, 0));
    assert_eq!(result_of(kit, executable), 2);
    cu!(cuGraphExecDestroy(executable));
    cu!(cuGraphDestroy(graph));
    kit.fault();
    assert!(!recover().kept.objects.contains_key("graph"));
}
