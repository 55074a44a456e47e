//! What `relight_recover` brings back, and what it says of the rest.

use relight::dropin::{Options, Outcome};
use relight::{Cause, Code, kernels};
use relight_sys::drop_in_types::*;
use relight_sys::types::*;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use support::common::{LONG, assert_has};
use support::cuda::*;

const PAGE: usize = 2 << 20;

pub fn nothing_is_done_while_nothing_is_wrong() {
    let outcome = || try_recover(Options::default()).unwrap().outcome;
    assert_eq!((outcome(), drop_in().fault()), (Outcome::NothingWrong, None));
    let kit = Kit::in_primary();
    assert_eq!(code!(cuMemAlloc_v2(&mut 0usize, 1usize << 42)), 2);
    assert_eq!((outcome(), drop_in().fault()), (Outcome::NothingWrong, None));

    launch(kit.put, 0, &[kit.cell, 5]);
    assert!(recover_with(Options::default().force()).fault.is_none());
    assert_eq!(read(kit.cell), 5);
    launch(kit.put, 0, &[8, 5]);
    assert_eq!(outcome(), Outcome::Recovered, "it finds a fault that nobody has seen");
}

pub fn handles_settings_and_memory_come_back() {
    let (context, kit) = (primary(), Kit::new());
    // The image is gone by the time of the replay.
    let library = made!(cuLibraryLoadData(&*image(kernels::WORK)));
    let kernel = made!(cuLibraryGetKernel(library, c"work_put"));
    let function = made!(cuKernelGetFunction(kernel));
    let (stream, event) = (made!(cuStreamCreate(1)), made!(cuEventCreate(0)));
    let location = CUmemLocation { type_: CU_MEM_LOCATION_TYPE_DEVICE, id: 0 };
    let pool =
        made!(cuMemPoolCreate(&CUmemPoolProps { allocType: 1, location, ..Default::default() }));
    let own_pages = memmap2::MmapMut::map_anon(4096).unwrap();
    let shared_bytes = CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES as usize;
    cu!(cuFuncSetAttribute(kit.put, shared_bytes, 60_000));
    cu!(cuCtxSetLimit(0, 4096));
    cu!(cuMemHostRegister_v2(own_pages.as_ptr() as usize, 4096, 2));
    let places = [
        kit.cell,
        made!(cuMemAlloc_v2(5 * PAGE)) + 4 * PAGE,
        made!(cuMemAllocHost_v2(8)),
        made!(cuMemAllocAsync(8, stream)),
        made!(cuMemAllocFromPoolAsync(8, pool, stream)),
        own_pages.as_ptr() as usize,
    ];
    for (round, put) in [kit.put, kernel, function, kit.put].into_iter().enumerate() {
        places.iter().for_each(|&place| launch(put, stream, &[place, place + round]));
        cu!(cuEventRecord(event, stream));
        cu!(cuEventSynchronize(event));
        kit.fault();
        assert_eq!(suspects(&recover()), ["work_put"]);
        assert_eq!(places.map(read), places.map(|place| place + round));
    }
    assert_eq!([made!(cuCtxGetCurrent()), made!(cuCtxGetLimit(0))], [context, 4096]);
    assert_eq!(made!(cuFuncGetAttribute(shared_bytes, kit.put)), 60_000);
    cu!(cuMemFreeAsync(places[4], stream));
    cu!(cuMemPoolDestroy(pool));
    cu!(cuLibraryUnload(library));
    cu!(cuMemHostUnregister(places[5]));
}

pub fn allocations_on_one_page_keep_identities_of_their_own() {
    let kit = Kit::in_primary();
    let [first, second] = [(); 2].map(|()| made!(cuMemAlloc_v2(64)));
    let identities = || {
        [first, second, second + 8]
            .map(|it| made!(cuPointerGetAttribute(CU_POINTER_ATTRIBUTE_BUFFER_ID as usize, it)))
    };
    let before = identities();
    assert!(before[0] != before[1] && before[1] == before[2], "{before:?}");
    kit.fault();
    recover();
    assert_eq!(identities(), before);
}

pub fn the_programs_own_virtual_memory_comes_back() {
    let kit = Kit::in_primary();
    let location = CUmemLocation { type_: CU_MEM_LOCATION_TYPE_DEVICE, id: 0 };
    let properties = CUmemAllocationProp { type_: 1, location, ..Default::default() };
    let (start, handle) =
        (made!(cuMemAddressReserve(64 * PAGE, 0, 0, 0)), made!(cuMemCreate(PAGE, &properties, 0)));
    let map_at = |address: usize| {
        cu!(cuMemMap(address, PAGE, 0, handle, 0));
        cu!(cuMemSetAccess(address, PAGE, &CUmemAccessDesc { location, flags: 3 }, 1));
    };
    map_at(start);
    write(start, 77);
    kit.fault();
    recover();
    map_at(start + 3 * PAGE);
    assert_eq!([start, start + 3 * PAGE].map(read), [77; 2]);
    cu!(cuMemUnmap(start, PAGE));
    cu!(cuMemUnmap(start + 3 * PAGE, PAGE));
    cu!(cuMemRelease(handle));
    cu!(cuMemAddressFree(start, 64 * PAGE));
}

pub fn events_keep_their_times() {
    let kit = Kit::in_primary();
    let [start, end, later] = [(); 3].map(|()| made!(cuEventCreate(0)));
    let between =
        |start: usize, end: usize| f32::from_bits(made!(cuEventElapsedTime(start, end)) as u32);
    cu!(cuEventRecord(start, 0));
    kit.spin(0, LONG / 200);
    cu!(cuEventRecord(end, 0));
    cu!(cuEventSynchronize(end));
    let before = between(start, end);
    for _ in 0..2 {
        kit.fault();
        recover();
        cu!(cuEventRecord(later, 0));
        cu!(cuEventSynchronize(later));
        assert!((between(start, end) - before).abs() < 0.01, "{before}");
        assert!(between(start, later) > before);
    }
}

pub fn the_nodes_of_many_graphs_keep_their_handles() {
    let (kit, stream) = (Kit::in_primary(), made!(cuStreamCreate(1)));
    let nodes_of = |graph: usize| {
        let mut nodes = [0usize; 70];
        cu!(cuGraphGetNodes(graph, &mut nodes, &mut 70usize));
        nodes
    };
    let capture = |value: usize| {
        let mut graph = 0usize;
        cu!(cuStreamBeginCapture_v2(stream, 0));
        (0..70).for_each(|_| launch(kit.put, stream, &[kit.cell, value]));
        cu!(cuStreamEndCapture(stream, &mut graph));
        (graph, nodes_of(graph), made!(cuGraphInstantiateWithFlags(graph, 0)), value)
    };
    let mut graphs: Vec<_> = (0..5).map(capture).collect();
    for round in 0..2 {
        cu!(cuGraphDestroy(graphs.remove(round).0));
        graphs.push(capture(10 + round));
        recover_with(Options::default().force());
        for &(graph, nodes, executable, value) in &graphs {
            cu!(cuGraphLaunch(executable, 0));
            assert_eq!((nodes_of(graph), read(kit.cell)), (nodes, value));
        }
    }
}

pub fn a_graph_may_name_memory_that_has_been_freed() {
    let (kit, stream, mut graph) = (Kit::in_primary(), made!(cuStreamCreate(1)), 0usize);
    let memory = made!(cuMemAlloc_v2(3 * PAGE));
    cu!(cuStreamBeginCapture_v2(stream, 0));
    cu!(cuMemsetD32Async(memory, 9, 3 * PAGE / 4, stream));
    cu!(cuStreamEndCapture(stream, &mut graph));
    made!(cuGraphInstantiateWithFlags(graph, 0));
    cu!(cuMemFree_v2(memory));
    kit.fault();
    assert_eq!(recover().kept.objects["graph"], 2);
    assert_eq!(made!(cuMemAlloc_v2(3 * PAGE)), memory, "the stand-in is gone");
}

pub fn graphs_come_back_with_their_edges_and_their_changes() {
    let (kit, stream) = (Kit::in_primary(), made!(cuStreamCreate(1)));
    let copy = made!(cuMemAlloc_v2(16));
    cu!(cuStreamBeginCapture_v2(stream, 0));
    cu!(cuMemsetD32Async(kit.cell, 9, 4, stream));
    launch(kit.put, stream, &[kit.cell, 1]);
    cu!(cuMemcpyDtoDAsync_v2(copy, kit.cell, 16, stream));
    let (mut graph, mut nodes) = (0usize, [0usize; 3]);
    cu!(cuStreamEndCapture(stream, &mut graph));
    cu!(cuGraphGetNodes(graph, &mut nodes, &mut 3usize));
    let executables = [(); 2].map(|()| made!(cuGraphInstantiateWithFlags(graph, 0)));
    let change = |value: usize| {
        let list = [(&kit.cell).word(), (&value).word()];

        let launch = CUDA_KERNEL_NODE_PARAMS_v2 {
            func: kit.put,
            gridDim: [1; 3],
            blockDim: [1; 3],
            kernelParams: (&list).word(),
            ..Default::default()
        };
        cu!(cuGraphExecKernelNodeSetParams_v2(executables[1], nodes[1], &launch));
    };
    let results = || {
        executables.map(|executable| {
            cu!(cuGraphLaunch(executable, stream));
            cu!(cuStreamSynchronize(stream));
            assert_eq!(read(copy + 8), 9 << 32 | 9);
            read(copy)
        })
    };
    for value in [2, 3] {
        change(value);
        kit.fault();
        recover();
        assert_eq!(results(), [1, value]);
    }
    cu!(cuGraphDestroy(graph));
    kit.fault();
    assert_eq!(recover().kept.objects["graph"], 2);
    assert_eq!(results(), [1, 3]);
}

pub fn a_capture_that_was_under_way_is_ended_and_counted() {
    let (kit, stream) = (Kit::in_primary(), made!(cuStreamCreate(1)));
    cu!(cuStreamBeginCapture_v2(stream, 2));
    drop_in().kill().unwrap();
    assert_eq!(recover().captures_ended, 1);
    launch(kit.put, stream, &[kit.cell, 6]);
    cu!(cuStreamSynchronize(stream));
    assert_eq!(read(kit.cell), 6);
}

pub fn the_report_names_what_may_not_have_run() {
    static TOLD: AtomicU32 = AtomicU32::new(0);
    extern "C" fn never(_: usize) {
        TOLD.store(1, SeqCst);
    }
    extern "C" fn always(_: usize, code: u32, _: usize) {
        TOLD.fetch_add(code, SeqCst);
    }
    let (kit, stream) = (Kit::in_primary(), made!(cuStreamCreate(1)));
    let nothing = made!(cuModuleGetFunction(kit.module, c"work_nothing"));
    kit.assert_works();
    kit.spin(stream, LONG);
    launch(nothing, stream, &[]);
    cu!(cuLaunchHostFunc(stream, never as *const () as usize, 0));
    cu!(cuStreamAddCallback(stream, always as *const () as usize, 0, 0));
    assert_eq!(drop_in().fault(), None);
    drop_in().kill().unwrap();
    assert_eq!(drop_in().fault(), Some(Code::LAUNCH_TIMEOUT));

    let report = recover();
    assert_eq!(suspects(&report), ["fault_hang", "work_nothing"]);
    assert_eq!(report.fault.as_ref().unwrap().cause, Cause::Killed);
    assert_eq!((report.callbacks_not_run.len(), TOLD.load(SeqCst)), (1, 702));
    assert_eq!(report.steps.last().unwrap().name, "canary");
    assert_has(&report, "kernels that may not have run or finished: fault_hang; work_nothing");
    assert_has(&report, "a wild store may have changed it");
}

pub fn small_allocations_share_pages_and_give_them_back() {
    let (_, free) = (primary(), || made!(cuMemGetInfo_v2(&mut 0usize)));
    let before = free();
    let addresses: Vec<_> = (0..2048).map(|_| made!(cuMemAlloc_v2(4096))).collect();
    assert_eq!(before - free(), 2048 * 4096);
    let mut bytes = 0usize;
    assert_eq!(
        (made!(cuMemGetAddressRange_v2(&mut bytes, addresses[7] + 9)), bytes),
        (addresses[7], 4096)
    );
    assert_eq!(code!(cuMemFree_v2(addresses[7] + 8)), 1);
    addresses.into_iter().for_each(|address| cu!(cuMemFree_v2(address)));
    assert_eq!(free(), before);
}

pub fn thousands_of_allocations_recover_under_a_limit_of_1024_open_files() {
    let limit = libc::rlimit { rlim_cur: 1024, rlim_max: 1024 };
    // SAFETY: the pointer is to a live value.
    assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &limit) }, 0);
    let kit = Kit::in_primary();
    let addresses: Vec<_> = (0..3000).map(|_| made!(cuMemAlloc_v2(PAGE))).collect();
    addresses.iter().for_each(|&address| write(address, address));
    kit.fault();
    assert_eq!(recover().kept.objects["allocation"], 3001);
    assert!(addresses.iter().all(|&address| read(address) == address));
}
