//! Graphs that allocate memory.

use relight::dropin::Options;
use relight_sys::drop_in_types::*;
use relight_sys::types::{CU_MEMORYTYPE_DEVICE, CUmemLocation, CUmemPoolProps};
use support::common::assert_has;
use support::cuda::*;

/// Adds a node that allocates a word, and returns it with that word's address.
fn allocate(graph: usize) -> [usize; 2] {
    let location = CUmemLocation { type_: 1, id: 0 };
    let mut allocation = CUDA_MEM_ALLOC_NODE_PARAMS {
        poolProps: CUmemPoolProps { allocType: 1, location, ..Default::default() },
        bytesize: 8,
        ..Default::default()
    };
    [made!(cuGraphAddMemAllocNode(graph, 0, 0, &mut allocation)), allocation.dptr]
}

/// A graph that passes `value` to the kit's cell through memory of its own.
fn graph_with_scratch(kit: Kit, context: usize, value: usize) -> usize {
    let graph = made!(cuGraphCreate(0));
    let [allocation, scratch] = allocate(graph);
    let arguments = [(&scratch).word(), (&value).word()];
    let launch = CUDA_KERNEL_NODE_PARAMS_v2 {
        func: kit.put,
        gridDim: [1; 3],
        blockDim: [1; 3],
        kernelParams: (&arguments).word(),
        ..Default::default()
    };
    let kernel = made!(cuGraphAddKernelNode_v2(graph, &allocation, 1, &launch));
    let side = |device| Side3D { memoryType: CU_MEMORYTYPE_DEVICE, device, ..Default::default() };
    let copy = CUDA_MEMCPY3D { src: side(scratch), dst: side(kit.cell), extent: [8, 1, 1] };
    let copied = made!(cuGraphAddMemcpyNode(graph, &kernel, 1, &copy, context));
    made!(cuGraphAddMemFreeNode(graph, &copied, 1, scratch));
    graph
}

fn free_memory() -> usize {
    made!(cuMemGetInfo_v2(&mut 0usize))
}

pub fn a_graph_that_frees_what_it_allocates_comes_back() {
    let (context, kit) = (primary(), Kit::new());
    let assert_gives = |executable: usize, value| {
        cu!(cuGraphLaunch(executable, 0));
        assert_eq!(read(kit.cell), value);
    };
    let [source, late] = [5, 6].map(|value| graph_with_scratch(kit, context, value));
    let early = made!(cuGraphInstantiateWithFlags(source, 0));
    cu!(cuGraphDestroy(source));
    assert_gives(early, 5);
    kit.fault();
    recover();
    let [of_late, newer] = [late, graph_with_scratch(kit, context, 7)]
        .map(|graph| made!(cuGraphInstantiateWithFlags(graph, 0)));
    for _ in 0..2 {
        [(early, 5), (of_late, 6), (newer, 7)].into_iter().for_each(|it| assert_gives(it.0, it.1));
        kit.fault();
        recover();
    }
    cu!(cuGraphExecDestroy(early));
    assert_gives(of_late, 6);
}

/// Only the simulator runs this, since a GPU's free memory depends on other programs too.
pub fn what_stands_in_for_a_graphs_memory_goes_with_the_graph() {
    let (context, kit) = (primary(), Kit::new());
    let graph = graph_with_scratch(kit, context, 5);
    let executable = made!(cuGraphInstantiateWithFlags(graph, 0));
    kit.fault();
    recover();
    let before = free_memory();
    cu!(cuGraphDestroy(graph));
    assert_eq!(free_memory(), before);
    cu!(cuGraphExecDestroy(executable));
    assert_eq!(free_memory(), before + (2 << 20));
}

pub fn a_graph_whose_memory_outlives_its_launch_is_named() {
    let (kit, graph) = (Kit::in_primary(), made!(cuGraphCreate(0)));
    allocate(graph);
    kit.fault();
    assert_has(try_recover(Options::default()).unwrap_err(), "outlives its launch");
    cu!(cuGraphDestroy(graph));
    recover();
}

/// Only the simulator runs this.
pub fn a_graph_whose_memory_cannot_be_had_is_named_and_a_later_recovery_has_it() {
    let (context, kit) = (primary(), Kit::new());
    let executable = made!(cuGraphInstantiateWithFlags(graph_with_scratch(kit, context, 5), 0));
    kit.fault();
    set_env(FAIL, "cuMemCreate=2");
    assert_has(try_recover(Options::default()).unwrap_err(), "own memory did not come back");
    set_env(FAIL, "");
    recover();
    cu!(cuGraphLaunch(executable, 0));
    assert_eq!(read(kit.cell), 5);
}
