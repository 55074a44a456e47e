//! What needs the simulator: failures at each step, several GPUs, and long runs.

use relight::dropin::{Options, Outcome};
use relight::{Action, Code, kernels};
use relight_sys::types::{
    CUDA_MEMCPY2D, CUmemAccessDesc, CUmemAllocationProp, CUmemLocation, Side2D,
};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};
use support::common::{assert_has, eventually};
use support::cuda::*;
use support::footprint::Footprint;
use support::harness::skip;

/// Makes one of each kind of thing, and returns a check that all of them are there.
fn furnish() -> (Kit, impl Fn()) {
    let (kit, stream) = (Kit::in_primary(), made!(cuStreamCreate(1)));
    let library = made!(cuLibraryLoadData(&*image(kernels::WORK)));
    let put = made!(cuKernelGetFunction(made!(cuLibraryGetKernel(library, c"work_put"))));
    let variable = made!(cuLibraryGetGlobal(&mut 0usize, library, c"work_counter"));
    let (event, pinned) = (made!(cuEventCreate(0)), made!(cuMemAllocHost_v2(8)));
    let (pooled, mut graph) = (made!(cuMemAllocAsync(8, stream)), 0usize);
    cu!(cuMemcpyHtoD_v2(variable, &5u32, 4));
    write(pooled, 6);
    cu!(cuStreamBeginCapture_v2(stream, 0));
    launch(put, stream, &[kit.cell, 7]);
    cu!(cuMemcpyDtoDAsync_v2(pinned, kit.cell, 8, stream));
    cu!(cuStreamEndCapture(stream, &mut graph));
    let executable = made!(cuGraphInstantiateWithFlags(graph, 0));
    (kit, move || {
        write(pinned, 0);
        cu!(cuGraphLaunch(executable, stream));
        cu!(cuEventRecord(event, stream));
        cu!(cuEventSynchronize(event));
        assert_eq!([made!(cuMemcpyDtoH_v2(variable, 4)), read(pooled), read(pinned)], [5, 6, 7]);
    })
}

pub fn a_function_pointer_that_the_program_has_read_is_lost_only_by_consent() {
    const PTX: &str = ".version 6.0\n.target sm_50\n.address_size 64
        .func callback() { ret; }
        .visible .global .align 8 .u64 pointer = callback;
        .visible .global .align 8 .u64 number;";
    let (kit, module) = (Kit::in_primary(), made!(cuModuleLoadData(&*image(PTX))));
    let [pointer, number] =
        [c"pointer", c"number"].map(|name| made!(cuModuleGetGlobal_v2(&mut 0usize, module, name)));
    write(number, 5);
    assert_eq!(read(number), 5);
    assert_eq!(recover_with(Options::default().force()).not_carried, []);
    let copies: [&dyn Fn(); 2] =
        [&|| _ = read(pointer), &|| cu!(cuMemcpyDtoDAsync_v2(kit.cell, pointer, 8, 0))];
    for copy in copies {
        copy();
        let refusal = try_recover(Options::default().force()).unwrap_err();
        assert_eq!(refusal.outcome, Outcome::Refused);
        assert_has(refusal, "a pointer to a device function");
        assert_has(recover_with(Options::default().accept_loss()), "lost: a pointer to a device");
        assert_eq!(recover_with(Options::default().force()).not_carried, []);
        assert_eq!(read(number), 5);
    }
}

pub fn a_failure_at_any_call_of_a_recovery_loses_nothing() {
    const SWEEP: usize = 700;
    let (kit, assert_whole) = furnish();
    // Each call fails once, with one of the codes.
    for (first, code) in [999, 2, 1].into_iter().enumerate() {
        let mut failures = 0;
        for skipped in (first..SWEEP).step_by(3) {
            kit.fault();
            set_env(FAIL, &format!("{skipped}={code}"));
            let attempt = try_recover(Options::default());
            set_env(FAIL, "");
            match attempt {
                // The call did not matter, or is yet to come.
                Ok(_) => (0..skipped).for_each(|_| _ = code!(cuDeviceGetCount(&mut 0))),
                Err(report) => {
                    failures += 1;
                    assert_eq!(
                        (report.outcome, suspects(&report)),
                        (Outcome::Failed, vec!["work_put"])
                    );
                    assert_ne!(report.verdict.action, Action::Continue);
                    assert_eq!(
                        [code!(cuCtxSynchronize()), try_launch(kit.put, 0, &[8, 1])],
                        [700; 2]
                    );
                    assert!(skipped < SWEEP - 10, "the sweep is shorter than a recovery");
                    assert_eq!(suspects(&recover()), ["work_put"]);
                }
            }
            assert_whole();
        }
        assert!(failures > 40, "{failures}");
    }
}

pub fn a_sandbox_that_forbids_membarrier_changes_nothing() {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET};
    let step = |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut steps = [
        step(BPF_LD | BPF_ABS, 0, 0),
        step(BPF_JMP | BPF_JEQ, 1, libc::SYS_membarrier as u32),
        step(BPF_RET, 0, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32),
        step(BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let filter = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    // SAFETY: the filter is whole, and restricts only this process.
    unsafe {
        assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
        assert_eq!(libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &filter), 0);
        assert_eq!(libc::syscall(libc::SYS_membarrier, 0, 0, 0), -1);
    }
    portable::other_threads::threads_that_keep_calling_get_a_right_value_or_an_error();
}

pub fn a_recovery_that_hangs_is_cut_off_at_its_limit() {
    set_env("RELIGHT_RECOVERY_LIMIT_MS", "2000");
    let (kit, assert_whole) = furnish();
    kit.fault();
    set_env(FAIL, "cuLibraryLoadData=stall");
    assert_has(try_recover(Options::default()).unwrap_err(), "RELIGHT_RECOVERY_LIMIT_MS");
    set_env(FAIL, "");
    recover();
    assert_whole();
}

pub fn a_signal_handler_waits_for_the_end_of_a_recovery() {
    static RAN_AT: OnceLock<Instant> = OnceLock::new();
    extern "C" fn handler(_: i32) {
        let _ = RAN_AT.set(Instant::now());
    }
    set_env("RELIGHT_RECOVERY_LIMIT_MS", "1500");
    Kit::in_primary().fault();
    set_env(FAIL, "cuModuleLoadData=stall");
    let start = Instant::now();
    // SAFETY: the handler only stores the time, and its thread outlives the one that sends the signal.
    unsafe {
        libc::signal(libc::SIGUSR1, handler as *const () as usize);
        let recovering = libc::pthread_self();
        std::thread::spawn(move || {
            eventually("the recovery has begun", || has_thread("relight-limit"));
            libc::pthread_kill(recovering, libc::SIGUSR1)
        });
    }
    try_recover(Options::default()).unwrap_err();
    assert!(*RAN_AT.get().unwrap() - start >= Duration::from_millis(1500));
}

fn has_thread(name: &str) -> bool {
    let name_of = |it: std::fs::DirEntry| std::fs::read_to_string(it.path().join("comm")).ok();
    std::fs::read_dir("/proc/self/task")
        .unwrap()
        .flatten()
        .filter_map(name_of)
        .any(|it| it.trim() == name)
}

/// The runtime calls the driver through export tables, which the gate does not see.
pub fn a_call_through_an_export_table_never_meets_a_restarting_driver() {
    if !std::fs::read_to_string("/proc/cpuinfo").unwrap().contains(" ospke") {
        skip("this processor has no protection keys");
    }
    let (_kit, is_over) = (Kit::in_primary(), AtomicBool::new(false));
    let table = made!(cuGetExportTable(0));
    let keep_calling = || {
        let mut calls = 0;
        while !is_over.load(SeqCst) {
            // SAFETY: the table has one function, and is read anew for each call, as the runtime does.
            let is_whole = unsafe { (table as *const extern "C" fn() -> bool).read_volatile() };
            assert!(is_whole());
            (0..2000).for_each(|turn| _ = std::hint::black_box(turn));
            calls += 1;
        }
        calls
    };
    std::thread::scope(|scope| {
        let callers = [(); 3].map(|()| scope.spawn(keep_calling));
        let recovered = (0..20).all(|_| try_recover(Options::default().force()).is_ok());
        is_over.store(true, SeqCst);
        assert!(recovered && callers.into_iter().all(|caller| caller.join().unwrap() > 0));
    });
}

pub fn a_reset_whose_restart_fails_is_done_by_the_next_context() {
    Kit::in_primary().fault();
    set_env(FAIL, "cuInit=803");
    assert_eq!(code!(cuDevicePrimaryCtxReset_v2(0)), 700);
    assert_eq!(drop_in().report().verdict.code, Some(Code::SYSTEM_DRIVER_MISMATCH));
    assert_eq!(code!(cuDevicePrimaryCtxRetain(&mut 0usize, 0)), 700);
    set_env(FAIL, "");
    Kit::in_primary().assert_works();
}

pub fn a_gpu_that_cannot_run_the_canary_is_no_recovery() {
    Kit::in_primary().fault();
    // The launch says that it worked, and does nothing.
    set_env(FAIL, "cuLaunchKernel=0");
    let report = try_recover(Options::default()).unwrap_err();
    assert_eq!(report.verdict.action, Action::CallOperator);
    assert_has(report, "wrong answer");
    cu!(cuDevicePrimaryCtxReset_v2(0));
    assert_ne!(code!(cuDevicePrimaryCtxRetain(&mut 0usize, 0)), 0);
}

pub fn handles_that_a_replay_moves_are_put_right() {
    let kit = Kit::in_primary();
    let mut events: Vec<_> = (0..10).map(|_| made!(cuEventCreate(1))).collect();
    for gone in [0, 3, 5] {
        cu!(cuEventDestroy_v2(events.remove(gone)));
        kit.fault();
        let restarts = recover().steps.iter().filter(|step| step.name == "restart").count();
        assert_eq!(restarts, 2);
        events.iter().for_each(|&event| cu!(cuEventRecord(event, 0)));
    }
}

pub fn what_is_not_carried_is_named_and_lost_only_by_consent() {
    let kit = Kit::in_primary();
    let managed = [(); 2].map(|()| made!(cuMemAllocManaged(64, 1)));
    kit.fault();
    let refusal = try_recover(Options::default()).unwrap_err();
    assert_eq!(refusal.outcome, Outcome::Refused);
    assert_has(refusal, "managed memory (2 from cuMemAllocManaged)");
    cu!(cuMemFree_v2(managed[0]));
    assert_has(recover_with(Options::default().accept_loss()), "lost: managed memory (1 from");
    kit.fault();
    assert_eq!(recover().not_carried, []);
    cu!(cuMemFree_v2(managed[1]));
    kit.assert_works();
}

pub fn a_lookup_gives_the_drivers_choice_and_an_unknown_function_is_not_carried() {
    let look_up = |name: &std::ffi::CStr| {
        let mut found = 0usize;
        cu!(cuGetProcAddress_v2(name, &mut found, 13000, 0, 0));
        found
    };
    assert_eq!([c"cuMemAlloc", c"cuNothing"].map(look_up), [address_of("cuMemAlloc_v2"), 0]);
    let (kit, unknown) = (Kit::in_primary(), look_up(c"cuSimulatedFuture"));
    recover_with(Options::default().force());
    assert_eq!([call(unknown, &[]), call(look_up(c"cuSimulatedFuture"), &[])], [0; 2]);
    kit.fault();
    assert_has(try_recover(Options::default()).unwrap_err(), "(1 from cuSimulatedFuture)");
}

pub fn both_gpus_come_back_with_their_peer_access() {
    set_env("RELIGHT_SIM_DEVICES", "2");
    let (first, near) = (primary(), Kit::new());
    cu!(cuCtxSetCurrent(made!(cuDevicePrimaryCtxRetain(1))));
    let far = Kit::new();
    cu!(cuCtxEnablePeerAccess(first, 0));
    write(far.cell, 8);
    far.fault();
    assert_eq!(recover().kept.objects["context"], 2);
    let access =
        |id, address: usize| made!(cuMemGetAccess(&CUmemLocation { type_: 1, id }, address));
    assert_eq!([access(1, near.cell), access(0, far.cell), read(far.cell)], [3, 0, 8]);
    assert_eq!(code!(cuCtxEnablePeerAccess(first, 0)), 704);
    cu!(cuCtxSetCurrent(first));
    near.assert_works();
}

pub fn each_kind_of_copy_works_between_gpus_without_peer_access() {
    set_env("RELIGHT_SIM_DEVICES", "2");
    let near = Kit::in_primary();
    write(near.cell, 8);
    cu!(cuCtxSetCurrent(made!(cuDevicePrimaryCtxRetain(1))));
    let far = Kit::new();
    cu!(cuMemcpyDtoDAsync_v2(far.cell, near.cell, 8, 0));
    assert_eq!(read(far.cell), 8);

    write(near.cell, 9);
    let side = |device| Side2D { memoryType: 2, device, pitch: 8, ..Default::default() };
    let rows = CUDA_MEMCPY2D { src: side(near.cell), dst: side(far.cell), extent: [8, 1] };
    cu!(cuMemcpy2DAsync_v2(&rows, 0));
    assert_eq!(read(far.cell), 9);

    let pinned = made!(cuMemAllocHost_v2(8));
    write(pinned, 11);
    write(near.cell, 10);
    let (to, from) = ([far.cell, far.cell + 8], [near.cell, pinned]);
    cu!(cuMemcpyBatchAsync_v2(&to, &from, &[8usize; 2], 2, 0, 0, 0, 0));
    assert_eq!(to.map(read), [10, 11]);
}

/// One rank makes the object, and the others import it.
pub fn a_multicast_object_comes_back_as_nccl_uses_it() {
    const PAGE: usize = 2 << 20;
    let (kit, location) = (Kit::in_primary(), CUmemLocation { type_: 1, id: 0 });
    let map = |handle: usize| {
        let start = made!(cuMemAddressReserve(PAGE, 0, 0, 0));
        cu!(cuMemMap(start, PAGE, 0, handle, 0));
        cu!(cuMemSetAccess(start, PAGE, &CUmemAccessDesc { location, flags: 3 }, 1));
        start
    };
    let own = made!(cuMulticastCreate(&[1, PAGE, 1, 0]));
    let imported =
        made!(cuMemImportFromShareableHandle(made!(cuMemExportToShareableHandle(own, 1, 0)), 1));
    for object in [own, imported] {
        let memory = made!(cuMemCreate(
            PAGE,
            &CUmemAllocationProp { type_: 1, location, ..Default::default() },
            0
        ));
        cu!(cuMulticastAddDevice(object, 0));
        cu!(cuMulticastBindMem(object, 0, memory, 0, PAGE, 0));
        let (direct, through) = (map(memory), map(object));
        cu!(cuMemRelease(memory));
        for value in 1..3 {
            kit.fault();
            recover();
            launch(kit.put, 0, &[through, value]);
            assert_eq!(read(direct), value);
        }
        kit.fault();
        cu!(cuMulticastUnbind(object, 0, 0, PAGE));
        recover();
        launch(kit.put, 0, &[through, 9]);
        assert_eq!(read(direct), 2);
    }
}

pub fn a_function_that_the_driver_lacks_is_not_found() {
    primary();
    // SAFETY: it is loaded already, and only addresses are taken.
    let has = |name| unsafe {
        libloading::Library::new("libcuda.so").unwrap().get::<usize>(name).is_ok()
    };
    let names = ["cuCtxSynchronize_v2", "cuGreenCtxGetId", "cuCtxSynchronize", "relight_recover"];
    assert_eq!(names.map(has), [false, false, true, true]);
}

pub fn making_and_destroying_things_keeps_the_record_bounded() {
    let kit = Kit::in_primary();
    let cycle = |turn: usize| {
        let (stream, event) = (made!(cuStreamCreate(0)), made!(cuEventCreate(0)));
        let library = made!(cuLibraryLoadData(&*image(kernels::WORK)));
        let put = made!(cuKernelGetFunction(made!(cuLibraryGetKernel(library, c"work_put"))));
        let (memory, pooled) = (made!(cuMemAlloc_v2(64)), made!(cuMemAllocAsync(64, stream)));
        made!(cuLibraryGetGlobal(&mut 0usize, library, c"work_counter"));
        cu!(cuFuncSetAttribute(kit.put, 8, turn));
        launch(put, stream, &[memory, turn]);
        cu!(cuEventRecord(event, stream));
        cu!(cuStreamWaitEvent(0, event, 0));
        cu!(cuMemFreeAsync(pooled, stream));
        cu!(cuStreamDestroy_v2(stream));
        cu!(cuMemFree_v2(memory));
        cu!(cuEventDestroy_v2(event));
        cu!(cuLibraryUnload(library));
    };
    (0..500).for_each(cycle);
    let kept = recover_with(Options::default().force()).kept;
    (0..500).for_each(cycle);
    // Resident memory would not do, since it also grows as pages of files are read ahead.
    let heap_in_use = || {
        // SAFETY: it has no preconditions.
        let heap = unsafe { libc::mallinfo2() };
        heap.uordblks + heap.hblkhd
    };
    let before = heap_in_use();
    (0..10_000).for_each(cycle);
    let growth = heap_in_use().saturating_sub(before) >> 10;
    assert!(growth < 64, "{growth} KiB");
    assert_eq!(recover_with(Options::default().force()).kept, kept);
}

pub fn two_hundred_recoveries_leave_nothing() {
    let (kit, assert_whole) = furnish();
    let cycle = |_| {
        kit.fault();
        recover();
        assert_whole();
    };
    (0..10).for_each(cycle);
    let tenth = Footprint::now();
    (10..200).for_each(cycle);
    let last = Footprint::now();
    eventually("the threads end", || Footprint::now().threads <= tenth.threads);
    assert_eq!(last.descriptors.len(), tenth.descriptors.len());
    assert!(last.resident_kib - tenth.resident_kib < 4 << 10, "{tenth:?}, then {last:?}");
}
