//! A program's own recipes, with no call of relight's.

use relight::dropin::Outcome;
use relight::{Code, Context, Driver, Isolation, kernels};
use std::ffi::CStr;
use support::common::{LONG, assert_has, assert_works};
use support::cuda::*;

pub fn destroy_then_create_works_and_libraries_stay() {
    cu!(cuInit(0));
    let library = made!(cuLibraryLoadData(&*image(kernels::WORK)));
    let put = made!(cuLibraryGetKernel(library, c"work_put"));
    for _ in 0..2 {
        let context = made!(cuCtxCreate_v2(0, 0));
        let kit = Kit { put, ..Kit::new() };
        kit.assert_works();
        kit.fault();
        assert_eq!(code!(cuMemAlloc_v2(&mut 0usize, 8)), 700, "nothing heals unasked");
        cu!(cuCtxDestroy_v2(context));
        assert_ne!(code!(cuMemFree_v2(kit.cell)), 0);
    }
    made!(cuCtxCreate_v2(0, 0));
    Kit { put, ..Kit::new() }.assert_works();
    let report = drop_in().report();
    assert_eq!((report.outcome, suspects(&report)), (Outcome::Reset, vec!["work_put"]));
}

pub fn a_primary_reset_or_the_last_release_works() {
    let first = primary();
    Kit::new().fault();
    cu!(cuDevicePrimaryCtxReset_v2(0));
    assert_eq!(primary(), first);
    let kit = Kit::new();
    kit.assert_works();

    kit.fault();
    cu!(cuDevicePrimaryCtxRelease_v2(0));
    assert_eq!(code!(cuCtxSynchronize()), 700, "one reference is left");
    cu!(cuDevicePrimaryCtxRelease_v2(0));
    Kit::in_primary().assert_works();
}

pub fn frees_and_destroys_succeed_after_a_fault_and_are_not_undone() {
    let kit = Kit::in_primary();
    let (stream, event) = (made!(cuStreamCreate(0)), made!(cuEventCreate(0)));
    let (pinned, pooled) = (made!(cuMemAllocHost_v2(8)), made!(cuMemAllocAsync(8, stream)));
    kit.fault();
    cu!(cuMemFreeAsync(pooled, stream));
    cu!(cuMemFreeHost(pinned));
    cu!(cuMemFree_v2(kit.cell));
    cu!(cuEventDestroy_v2(event));
    cu!(cuStreamDestroy_v2(stream));
    cu!(cuModuleUnload(kit.module));
    let report = recover();
    let kinds: Vec<_> = report.kept.objects.iter().map(|(kind, &count)| (&**kind, count)).collect();
    assert_eq!(kinds, [("context", 1), ("function", 1), ("module", 1)]);
    assert_eq!(suspects(&report), ["work_put"]);
    Kit::new().assert_works();
}

pub fn bookkeeping_works_after_a_fault_and_what_it_made_is_there_after_the_recovery() {
    let (context, kit) = (primary(), Kit::new());
    // The first time, the driver has never made a stream or an event for the program.
    for is_killed in [false, true] {
        if is_killed {
            drop_in().kill().unwrap()
        } else {
            kit.fault()
        }
        let own_pages =
            Box::leak(Box::new(memmap2::MmapMut::map_anon(4096).unwrap())).as_ptr() as usize;
        let (stream, event, pinned) = Worker::new(context).run(move || {
            assert_eq!(made!(cuDevicePrimaryCtxRetain(0)), context);
            let (stream, event) = (made!(cuStreamCreate(1)), made!(cuEventCreate(2)));
            let (mut capture, mut flags) = (9u32, 9u32);
            cu!(cuStreamIsCapturing(stream, &mut capture));
            cu!(cuStreamGetFlags(stream, &mut flags));
            assert_eq!([capture, flags], [0, 1]);
            cu!(cuEventRecord(event, stream));
            cu!(cuEventDestroy_v2(made!(cuEventCreate(0))));
            cu!(cuMemHostRegister_v2(own_pages, 4096, 2));
            assert_ne!(code!(cuEventQuery(event)), 0);
            (stream, event, made!(cuMemHostAlloc(3 << 20, 0)))
        });
        assert_eq!(made!(cuPointerGetAttribute(2, pinned)), 1, "it counts as pinned");
        recover();
        [pinned, own_pages].iter().for_each(|&place| launch(kit.put, stream, &[place, 5]));
        cu!(cuEventRecord(event, stream));
        cu!(cuEventSynchronize(event));
        assert_eq!([pinned, own_pages].map(read), [5; 2]);
    }
}

/// These are the calls of a first `cudaFuncGetAttributes` and `cudaFuncSetAttribute`.
pub fn a_kernel_that_is_first_used_after_a_fault_or_a_kill_works_after_the_recovery() {
    const MOST_SHARED: usize = 8;
    let kit = Kit::in_primary();
    for stop in [&(|| kit.fault()) as &dyn Fn(), &|| drop_in().kill().unwrap()] {
        stop();
        let libraries = [(); 2].map(|()| made!(cuLibraryLoadData(&*image(kernels::WORK))));
        let kernels = libraries.map(|it| made!(cuLibraryGetKernel(it, c"work_count")));
        let functions = kernels.map(|it| made!(cuKernelGetFunction(it)));
        let assert_as_before = || {
            assert_eq!(kernels.map(|it| made!(cuKernelGetFunction(it))), functions);
            assert_eq!(made!(cuKernelGetAttribute(MOST_SHARED, kernels[0], 0)), 1024);
        };
        cu!(cuKernelSetAttribute(MOST_SHARED, 1024, kernels[0], 0));
        assert_as_before();
        recover();

        // The libraries were never loaded before a recovery, and yet their variables are kept.
        for _ in 0..2 {
            assert_as_before();
            functions.iter().for_each(|&count| launch(count, 0, &[]));
            cu!(cuCtxSynchronize());
            stop();
            recover();
        }
        let counter = |it| made!(cuLibraryGetGlobal(&mut 0usize, it, c"work_counter"));
        assert_eq!(libraries.map(|it| made!(cuMemcpyDtoH_v2(counter(it), 4))), [2, 2]);
    }
}

pub fn no_function_is_promised_that_the_program_may_have_from_its_module() {
    let kit = Kit::in_primary();
    let library = made!(cuLibraryLoadData(&*image(kernels::WORK)));
    let put = made!(cuModuleGetFunction(made!(cuLibraryGetModule(library)), c"work_put"));
    kit.fault();
    let kernel = made!(cuLibraryGetKernel(library, c"work_put"));
    assert_eq!(code!(cuKernelGetFunction(&mut 0usize, kernel)), 700);
    recover();
    assert_eq!(made!(cuKernelGetFunction(kernel)), put);
}

pub fn what_never_changes_is_told_after_a_kill() {
    let name = || {
        let mut name = [0u8; 256];
        cu!(cuDeviceGetName(&mut name, 256, 0));
        CStr::from_bytes_until_nul(&name).unwrap().to_owned()
    };
    let (_, before) = (Kit::in_primary(), name());
    drop_in().kill().unwrap();
    assert!(name() == before && !before.is_empty());
    let (stack_size, is_shared_with_graphics) = (0, 8);
    assert_eq!(made!(cuCtxGetLimit(is_shared_with_graphics)), 0);
    assert_eq!(code!(cuCtxGetLimit(&mut 0usize, stack_size)), 702);
}

pub fn another_context_keeps_its_fault_through_a_reset_until_it_is_recovered() {
    let (other, kept) = (primary(), Kit::new());
    write(kept.cell, 41);
    let context = made!(cuCtxCreate_v2(0, 0));
    Kit::new().fault();
    cu!(cuCtxDestroy_v2(context));
    made!(cuCtxCreate_v2(0, 0));
    Kit::new().assert_works();
    cu!(cuCtxSetCurrent(other));
    assert_eq!((code!(cuCtxSynchronize()), drop_in().fault()), (700, Some(Code::ILLEGAL_ADDRESS)));
    recover();
    assert_eq!((read(kept.cell), drop_in().fault()), (41, None));
}

pub fn a_wait_past_the_deadline_gives_702_and_the_recipes_go_on() {
    set_env("RELIGHT_DEADLINE_MS", "200");
    let waits: [fn(Kit) -> u32; 4] = [
        |_| code!(cuCtxSynchronize()),
        |kit| code!(cuMemcpyDtoH_v2(&mut 0usize, kit.cell, 8)),
        |_| std::iter::repeat_with(|| code!(cuStreamQuery(0))).find(|&it| it != 600).unwrap(),
        // A launch blocks once the queue is full.
        |kit| {
            std::iter::repeat_with(|| try_launch(kit.put, 0, &[kit.cell, 1]))
                .find(|&it| it != 0)
                .unwrap()
        },
    ];
    for wait in waits {
        let kit = Kit::in_primary();
        kit.assert_works();
        kit.spin(0, LONG);
        assert_eq!([wait(kit), code!(cuStreamSynchronize(0))], [702; 2]);
        cu!(cuDevicePrimaryCtxReset_v2(0));
    }
    let kit = Kit::in_primary();
    kit.spin(0, LONG / 100);
    cu!(cuCtxSynchronize());
    std::thread::sleep(LONG / 10);
    kit.assert_works();
}

pub fn plain_memory_keeps_resets_working_and_a_recovery_says_why_it_refuses() {
    set_env("RELIGHT_PLAIN_MEMORY", "1");
    Kit::in_primary().fault();
    assert_has(try_recover(Default::default()).unwrap_err(), "--plain-memory");
    cu!(cuDevicePrimaryCtxReset_v2(0));
    Kit::in_primary().assert_works();
}

pub fn the_drivers_own_file_leads_to_the_drop_in() {
    primary();
    let file = relight::Driver::load().unwrap().path().canonicalize().unwrap();
    // SAFETY: it is loaded already, and only an address is taken.
    assert!(unsafe {
        libloading::Library::new(file).unwrap().get::<usize>("relight_recover").is_ok()
    });
}

pub fn relights_own_contexts_work_beside_the_programs() {
    let (kit, driver) = (Kit::in_primary(), Driver::load().unwrap());
    let private = Context::new(&driver, Isolation::Private).unwrap();
    assert!(support::common::Kit::new(&private).unwrap().fault().unwrap_err().is_sticky());
    private.recover().unwrap();
    kit.assert_works();

    let shared = Context::new(&driver, Isolation::Shared).unwrap();
    assert!(support::common::Kit::new(&shared).unwrap().fault().unwrap_err().is_sticky());
    shared.recover().unwrap();
    [shared, private].iter().for_each(assert_works);
}

pub fn a_late_exit_handler_finds_that_the_driver_has_shut_down() {
    extern "C" fn release() {
        let codes = [code!(cuDevicePrimaryCtxReset_v2(0)), code!(cuStreamQuery(0))];
        // SAFETY: it has no preconditions.
        unsafe { libc::_exit(i32::from(codes != [4, 4])) };
    }
    // SAFETY: the handler is a function of this program. Like the runtime's, it comes before `cuInit`.
    assert_eq!(unsafe { libc::atexit(release) }, 0);
    Kit::in_primary().assert_works();
}
