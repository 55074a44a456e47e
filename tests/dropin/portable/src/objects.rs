//! User objects and textures.

use relight_sys::drop_in_types::*;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;
use support::common::eventually;
use support::cuda::*;

/// How often each object has been destroyed.
static DESTROYED: [AtomicUsize; 4] = [const { AtomicUsize::new(0) }; 4];

fn user_object(number: usize) -> usize {
    extern "C" fn destroy(number: usize) {
        DESTROYED[number].fetch_add(1, SeqCst);
    }
    made!(cuUserObjectCreate(number, destroy as *const () as usize, 1, 1))
}

/// The driver runs destructors on a thread of its own, so one that is too early gets time to show.
#[track_caller]
fn assert_destroyed(expected: [usize; 4]) {
    let counts = || DESTROYED.each_ref().map(|count| count.load(SeqCst));
    eventually("the destructors have run", || counts().iter().zip(expected).all(|(a, b)| *a >= b));
    std::thread::sleep(Duration::from_millis(20));
    assert_eq!(counts(), expected);
}

/// A graph that has taken over the program's reference to `object`, and its executable graph.
fn graphs_with(kit: Kit, object: usize) -> [usize; 2] {
    let (stream, mut graph) = (made!(cuStreamCreate(1)), 0usize);
    cu!(cuStreamBeginCapture_v2(stream, 0));
    launch(kit.put, stream, &[kit.cell, 7]);
    cu!(cuStreamEndCapture(stream, &mut graph));
    cu!(cuGraphRetainUserObject(graph, object, 1, CU_GRAPH_USER_OBJECT_MOVE as usize));
    [graph, made!(cuGraphInstantiateWithFlags(graph, 0))]
}

pub fn a_user_object_is_destroyed_once_with_its_last_holder() {
    let kit = Kit::in_primary();
    let [own, of_both, of_executable, added_later] = [0, 1, 2, 3].map(user_object);
    let [graph, executable] = graphs_with(kit, of_both);
    cu!(cuGraphRetainUserObject(graph, added_later, 1, CU_GRAPH_USER_OBJECT_MOVE as usize));
    let [source, orphan] = graphs_with(kit, of_executable);
    cu!(cuGraphDestroy(source));
    cu!(cuUserObjectRetain(own, 2));
    for _ in 0..2 {
        kit.fault();
        assert_eq!(recover().kept.objects["user object"], 4);
        cu!(cuUserObjectRelease(own, 1));
    }
    assert_destroyed([0; 4]);
    cu!(cuGraphDestroy(graph));
    assert_destroyed([0, 0, 0, 1]);
    cu!(cuGraphExecDestroy(orphan));
    assert_destroyed([0, 0, 1, 1]);
    cu!(cuGraphExecDestroy(executable));
    cu!(cuUserObjectRelease(own, 1));
    assert_destroyed([1; 4]);
}

pub fn a_user_object_is_destroyed_after_a_fault_without_any_recovery() {
    let kit = Kit::in_primary();
    let (own, [graph, executable]) = (user_object(0), graphs_with(kit, user_object(1)));
    kit.fault();
    cu!(cuUserObjectRelease(own, 1));
    cu!(cuGraphDestroy(graph));
    assert_destroyed([1, 0, 0, 0]);
    cu!(cuGraphExecDestroy(executable));
    assert_destroyed([1, 1, 0, 0]);
    recover();
    assert_destroyed([1, 1, 0, 0]);
}

pub fn textures_keep_their_numbers() {
    const ONE_FLOAT: usize = 0x20 | 1 << 32;
    let kit = Kit::in_primary();
    let texture = |address: usize| {
        let mut resource =
            CUDA_RESOURCE_DESC { resType: CU_RESOURCE_TYPE_LINEAR, ..Default::default() };
        resource.res[..3].copy_from_slice(&[address, ONE_FLOAT, 1024]);
        made!(cuTexObjectCreate(&resource, &CUDA_TEXTURE_DESC::default(), 0))
    };
    let memory_of = |texture: usize| {
        let mut resource = CUDA_RESOURCE_DESC::default();
        cu!(cuTexObjectGetResourceDesc(&mut resource, texture));
        resource.res[0]
    };
    let memory = [(); 5].map(|()| made!(cuMemAlloc_v2(2 << 20)));
    let textures = memory.map(texture);
    cu!(cuTexObjectDestroy(textures[0]));
    cu!(cuTexObjectDestroy(textures[2]));
    cu!(cuMemFree_v2(memory[3]));
    kit.fault();
    assert_eq!(recover().kept.objects["texture"], 3);
    assert_eq!([1, 4].map(|at| memory_of(textures[at])), [memory[1], memory[4]]);
    assert_eq!(texture(memory[0]), textures[0]);
    cu!(cuTexObjectDestroy(textures[3]));
}
