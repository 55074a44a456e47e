//! Module variables, and the heap of a kernel's `malloc`.

use relight::dropin::{Options, Outcome};
use relight::kernels;
use std::ffi::CStr;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use support::common::{assert_has, eventually};
use support::cuda::*;

const HEAD: &str = ".version 6.0\n.target sm_50\n.address_size 64";

fn value(address: usize) -> usize {
    made!(cuMemcpyDtoH_v2(address, 4))
}

fn address_in(module: usize, name: &CStr) -> usize {
    made!(cuModuleGetGlobal_v2(&mut 0usize, module, name))
}

/// Faults without any wait for other work, which would save the variables.
fn fault_and_recover(kit: Kit) {
    let stream = made!(cuStreamCreate(1));
    launch(kit.put, stream, &[8, 1]);
    assert_eq!(code!(cuStreamSynchronize(stream)), 700);
    assert!(recover().variables_reset.is_empty());
    cu!(cuStreamDestroy_v2(stream));
}

pub fn what_a_kernel_wrote_is_kept_however_the_program_saw_it_finish() {
    static HAS_RUN: AtomicBool = AtomicBool::new(false);
    extern "C" fn note(_: usize) {
        HAS_RUN.store(true, SeqCst);
    }
    let kit = Kit::in_primary();
    let count = made!(cuModuleGetFunction(kit.module, c"work_count"));
    let ([stream, other], event) =
        ([1; 2].map(|it| made!(cuStreamCreate(it))), made!(cuEventCreate(0)));
    let poll = |query: &dyn Fn() -> u32| eventually("the work ends", || query() == 0);
    let ways: [&dyn Fn(); 8] = [
        &|| cu!(cuStreamSynchronize(stream)),
        &|| cu!(cuCtxSynchronize()),
        &|| poll(&|| code!(cuStreamQuery(stream))),
        &|| {
            cu!(cuEventRecord(event, stream));
            poll(&|| code!(cuEventQuery(event)));
        },
        &|| {
            cu!(cuEventRecord(event, stream));
            cu!(cuStreamWaitEvent(other, event, 0));
            cu!(cuStreamSynchronize(other));
        },
        &|| cu!(cuMemcpyDtoHAsync_v2(&mut 0usize, kit.cell, 8, stream)),
        &|| {
            cu!(cuLaunchHostFunc(stream, note as *const () as usize, 0));
            poll(&|| code!(cuStreamQuery(other)) + u32::from(!HAS_RUN.load(SeqCst)));
        },
        &|| {
            launch(kit.put, other, &[kit.cell, 1]);
            cu!(cuMemFree_v2(made!(cuMemAlloc_v2(8))));
        },
    ];
    for (done, see_it_finish) in ways.iter().enumerate() {
        launch(count, stream, &[]);
        see_it_finish();
        fault_and_recover(kit);
        assert_eq!(value(address_in(kit.module, c"work_counter")), done + 1);
    }
}

pub fn what_a_copy_or_a_fill_wrote_is_kept_without_any_wait() {
    let kit = Kit::in_primary();
    let (counter, pinned) = (address_in(kit.module, c"work_counter"), made!(cuMemAllocHost_v2(8)));
    write(kit.cell, 7);
    let writes: [(&dyn Fn(), usize); 5] = [
        (&|| cu!(cuMemcpyHtoD_v2(counter, &40u32, 4)), 40),
        (&|| cu!(cuMemcpyDtoDAsync_v2(counter, kit.cell, 4, 0)), 7),
        (&|| cu!(cuMemsetD32Async(counter, 9, 1, 0)), 9),
        (&|| cu!(cuMemsetD2D8Async(counter, 4, 3, 4, 1, 0)), 0x0303_0303),
        // The source is filled in stream order, after the call has returned.
        (
            &|| {
                kit.spin(0, std::time::Duration::from_millis(20));
                launch(kit.put, 0, &[pinned, 11]);
                cu!(cuMemcpyHtoDAsync_v2(counter, pinned, 4, 0));
            },
            11,
        ),
    ];
    for (write, expected) in writes {
        write();
        kit.fault();
        recover();
        assert_eq!([address_in(kit.module, c"work_counter"), value(counter)], [counter, expected]);
    }
}

pub fn a_library_that_only_a_launch_has_loaded_keeps_its_variables() {
    let kit = Kit::in_primary();
    let library = made!(cuLibraryLoadData(&*image(kernels::WORK)));
    let count = made!(cuLibraryGetKernel(library, c"work_count"));
    for _ in 0..2 {
        launch(count, 0, &[]);
        cu!(cuCtxSynchronize());
        fault_and_recover(kit);
    }
    assert_eq!(value(made!(cuLibraryGetGlobal(&mut 0usize, library, c"work_counter"))), 2);
}

pub fn variables_keep_their_addresses_whatever_was_loaded_and_unloaded() {
    let (kit, mut random) = (Kit::in_primary(), Random(5));
    let mut loaded = Vec::<(usize, Vec<usize>)>::new();
    for round in 0..6 {
        for _ in 0..6 {
            let sizes = [8, 8, 300, 4096, 70_000, 900_000, (2 << 20) + 8];
            let declare =
                |at| format!(".visible .global .align 8 .b8 v{at}[{}];\n", random.pick(&sizes));
            let declarations: String = (0..1 + round % 3).map(declare).collect();
            let module = made!(cuModuleLoadData(&*image(&format!("{HEAD}\n{declarations}"))));
            let find = |at| address_in(module, &image(&format!("v{at}")));
            loaded.push((module, (0..1 + round % 3).map(find).collect()));
            loaded[loaded.len() - 1].1.iter().for_each(|&address| write(address, address));
            if random.below(3) == 0 {
                cu!(cuModuleUnload(loaded.remove(random.below(loaded.len())).0));
            }
        }
        if round == 3 {
            let large = format!("{HEAD}\n.visible .global .align 8 .b8 v0[{}];", 40 << 20);
            let module = made!(cuModuleLoadData(&*image(&large)));
            loaded.push((module, vec![address_in(module, c"v0")]));
            write(address_in(module, c"v0"), address_in(module, c"v0"));
        }
        recover_with(Options::default().force());
        for (module, addresses) in &loaded {
            assert_eq!(address_in(*module, c"v0"), addresses[0]);
            assert_eq!(&addresses.iter().map(|&it| read(it)).collect::<Vec<_>>(), addresses);
        }
    }
    kit.assert_works();
}

pub fn the_heap_of_a_kernels_malloc_is_named_and_lost_only_by_consent() {
    const ALLOCATING: &str = "
        .extern .func (.param .b64 block) malloc(.param .b64 bytes);
        .visible .entry heap_allocate(.param .u64 out) {
            .reg .b64 %out, %block;
            .param .b64 bytes;
            .param .b64 block;
            st.param.b64 [bytes], 64;
            call.uni (block), malloc, (bytes);
            ld.param.b64 %block, [block];
            ld.param.u64 %out, [out];
            st.global.u64 [%out], %block;
        }";
    let kit = Kit::in_primary();
    let module = made!(cuModuleLoadData(&*image(&format!("{HEAD}{ALLOCATING}"))));
    let allocate = made!(cuModuleGetFunction(module, c"heap_allocate"));
    kit.assert_works();
    recover_with(Options::default().force());
    launch(allocate, 0, &[kit.cell]);
    let refusal = try_recover(Options::default().force()).unwrap_err();
    assert_eq!(refusal.outcome, Outcome::Refused);
    assert_has(refusal, "the heap that kernels allocate from (1 from malloc in a kernel)");
    assert_has(recover_with(Options::default().force().accept_loss()), "lost: the heap");
    assert_eq!(recover_with(Options::default().force()).not_carried, []);
}
