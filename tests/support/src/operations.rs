//! Buffers, copies, branches, settings and arguments, as checks that run both on the simulator and
//! on a GPU.

use crate::common::*;
use relight::{CachePreference, Code, Context, Copy2d, Limit};
use std::time::Duration;

pub fn empty_buffers_go_wherever_others_do(context: &Context) {
    let (kit, pool) = (Kit::new(context).unwrap(), context.create_pool(0).unwrap());
    let (stream, before) = (&kit.stream, context.inventory());
    let (device, mut host) = (stream.upload::<u64>(&[]).unwrap(), context.alloc_host(0).unwrap());
    let pooled = stream.alloc_from::<u64>(&pool, 0).unwrap();
    assert!(device.is_empty() && host.is_empty() && pooled.is_empty());
    assert_eq!((device.address(), context.inventory()), (0, before));
    stream.fill(&device, 1).and(stream.copy(&pooled, &device)).unwrap();
    stream.copy_to_device(&device, &host).and(stream.copy_to_host(&mut host, &pooled)).unwrap();
    stream.copy_2d(&device, &pooled, Copy2d::new(0, 7)).unwrap();
    assert!(host.as_mut_slice().unwrap().is_empty());
    assert!(stream.to_vec(&stream.duplicate(&device).unwrap()).unwrap().is_empty());
    assert!(stream.alloc_zeroed::<u8>(0).unwrap().is_empty());
    stream.free(pooled).and(stream.fill(&kit.cell, 5)).unwrap();
    // SAFETY: the kernel stores the empty buffer's address in the cell.
    unsafe { stream.launch(&kit.put).arg(&kit.cell).arg(&device).run() }.unwrap();
    assert_eq!(stream.to_vec(&kit.cell).unwrap(), [0, 5]);
}

pub fn views_duplicates_and_ranges_reach_the_right_values(context: &Context) {
    let stream = context.create_stream().unwrap();
    let numbers = stream.upload(&[0u16, 1, 2, 3, 4, 5, 6, 7]).unwrap();
    let (kept, (low, high)) = (stream.duplicate(&numbers).unwrap(), numbers.split_at(2).unwrap());
    let inner = high.slice(2..).and_then(|it| it.slice(..=1)).unwrap();
    assert_eq!(stream.to_vec(inner).unwrap(), [4, 5]);
    stream.fill(low.cast::<u32>().unwrap(), 0x0009_0009).unwrap();
    let chunks: Vec<_> = numbers.chunks(3).unwrap().map(|it| stream.to_vec(it).unwrap()).collect();
    assert_eq!(chunks, [&[9, 9, 2][..], &[3, 4, 5], &[6, 7]]);

    let mut host = context.alloc_host(5).unwrap();
    stream.copy_range_to_host(&mut host, 1..3, inner).unwrap();
    stream.copy_range_to_device(kept.slice(5..).unwrap(), &host, 2..).unwrap();
    assert_eq!(host.as_slice().unwrap(), [0, 4, 5, 0, 0]);
    assert_eq!(stream.to_vec(&kept).unwrap(), [0, 1, 2, 3, 4, 5, 0, 0]);
}

pub fn zeroed_memory_is_zero_even_if_it_was_used(context: &Context) {
    let (busy, stream) = (Kit::new(context).unwrap(), context.create_stream().unwrap());
    // While a stream is busy, memory that is dropped goes to the next allocation as it is.
    busy.spin(Duration::from_millis(20)).unwrap();
    drop(stream.upload(&[7u32; 300]).unwrap());
    assert_eq!(stream.to_vec(&stream.alloc_zeroed::<u32>(300).unwrap()).unwrap(), [0; 300]);
    context.synchronize().unwrap();
}

/// The pitches are odd, since NVIDIA promises only those that its own allocator chooses.
pub fn rectangles_are_copied_in_every_direction(context: &Context) {
    let stream = context.create_stream().unwrap();
    let (mut host, matrix) = (context.alloc_host(15).unwrap(), stream.alloc_zeroed(21).unwrap());
    (1u16..).zip(host.as_mut_slice().unwrap()).for_each(|(value, place)| *place = value);
    let tile = Copy2d::new(3, 2);
    stream.copy_2d_to_device(&matrix, &host, tile.source(6, 5).target(7, 7)).unwrap();
    stream.copy_2d(&matrix, &matrix, tile.source(7, 7).target(4, 7)).unwrap();
    let rows = [[0, 0, 0, 0, 7, 8, 9], [7, 8, 9, 0, 12, 13, 14], [12, 13, 14, 0, 0, 0, 0]];
    assert_eq!(stream.to_vec(&matrix).unwrap(), rows.concat());
    stream
        .copy_2d_to_host(&mut host, &matrix, Copy2d::new(1, 3).source(4, 7).target(1, 2))
        .unwrap();
    assert_eq!(host.as_slice().unwrap()[..7], [1, 7, 3, 12, 5, 0, 7]);
}

pub fn a_copy_from_a_peer_waits_for_its_work(ours: &Context, theirs: &Context) {
    let (to, from) = (Kit::new(ours).unwrap(), Kit::new(theirs).unwrap());
    to.stream.fill(&to.cell, 1).and(from.spin(Duration::from_millis(10))).unwrap();
    from.stream.fill(&from.cell, 2).unwrap();
    let (target, source) = (to.cell.slice(1..).unwrap(), from.cell.slice(..1).unwrap());
    to.stream.copy_from_peer(target, &from.stream, source).unwrap();
    drop(from);
    assert_eq!(to.stream.to_vec(&to.cell).unwrap(), [1, 2]);
}

pub fn forks_and_joins_order_streams_and_graphs(context: &Context) {
    let Kit { stream, hang, cell, .. } = Kit::new(context).unwrap();
    let (steps, out) = (context.alloc::<u32>(4).unwrap(), context.alloc::<u32>(4).unwrap());
    let step = |index: usize| steps.slice(index..=index).unwrap();
    let linger = |stream: &relight::Stream| {
        // SAFETY: the kernel writes one word of the cell.
        unsafe { stream.launch(&hang).arg(&cell).arg(5_000_000u64).run() }
    };
    // Each copy would find a zero if the wait before it were missing.
    let diamond = |stream: &relight::Stream| {
        linger(stream).and(stream.fill(step(0), 7))?;
        let (left, right) = (stream.fork()?, stream.fork()?);
        linger(&left).and(left.copy(step(1), step(0)))?;
        right.wait_event(&left.record_event()?)?;
        linger(&right).and(right.copy(step(2), step(1)))?;
        stream.join(&right).and(stream.copy(step(3), step(2)))?;
        stream.fork()?.copy(&out, &steps)
    };
    let mut graph = context.capture(diamond).unwrap();
    stream.upload_graph(&mut graph).unwrap();
    for is_replayed in [false, true] {
        stream.fill(&steps, 0).and(stream.fill(&out, 0)).unwrap();
        match is_replayed {
            // SAFETY: all that was recorded is still held.
            true => unsafe { stream.replay(&mut graph) },
            false => diamond(&stream).and(context.synchronize()),
        }
        .unwrap();
        assert_eq!(stream.to_vec(&out).unwrap(), [7; 4], "{is_replayed}");
    }
}

pub fn a_failed_capture_with_branches_leaves_nothing(context: &Context) {
    let (kit, mut kept) = (Kit::new(context).unwrap(), None);
    let before = context.inventory();
    let failed = context.capture(|stream| {
        kept.insert(stream.fork()?).fill(&kit.cell, 1)?;
        stream.synchronize()
    });
    assert_invalid(failed, "records a graph");
    assert_invalid(kept.take().unwrap().fill(&kit.cell, 1), "capture that has ended");
    assert_eq!((context.inventory(), kit.echo(2).unwrap()), (before, 2));
}

pub fn settings_outlast_a_fault(context: &Context) {
    let settings = || {
        let limit = |limit| context.limit(limit).unwrap();
        (limit(Limit::StackSize), limit(Limit::MallocHeapSize), context.cache_preference().unwrap())
    };
    context.set_limit(Limit::StackSize, 4090).unwrap();
    context.set_limit(Limit::MallocHeapSize, 32 << 20).unwrap();
    context.set_cache_preference(CachePreference::L1).unwrap();
    let refused = context.set_limit(Limit::StackSize, 1 << 40).unwrap_err();
    assert!(matches!(refused.code(), Some(Code::OUT_OF_MEMORY | Code::INVALID_VALUE)), "{refused}");
    let before = settings();
    assert!(before.0 >= 4090 && before.1 >= 32 << 20 && before.2 == CachePreference::L1);
    let kit = Kit::new(context).unwrap();
    kit.put.set_cache_preference(CachePreference::Shared).unwrap();
    assert!(kit.fault().unwrap_err().is_sticky());
    kit.stream.context().unwrap().recover().unwrap();
    assert_eq!(settings(), before);
}

pub fn occupancy_agrees_with_what_can_be_launched(context: &Context) {
    let Kit { stream, nothing: kernel, .. } = Kit::new(context).unwrap();
    let device = context.device();
    let best = kernel.best_block_size(256, |_| 0).unwrap();
    let each = kernel.max_active_blocks(best.threads, 0).unwrap();
    assert_eq!((best.threads, best.blocks), (256, each * device.multiprocessors));
    // SAFETY: the kernel does nothing.
    let together =
        |blocks: u32| unsafe { stream.launch(&kernel).grid(blocks).block(256).cooperative().run() };
    together(best.blocks).unwrap();
    let crowd = together(best.blocks * 64).unwrap_err();
    assert_eq!(crowd.code(), Some(Code::COOPERATIVE_LAUNCH_TOO_LARGE));

    assert_eq!(kernel.max_active_blocks(32, 1 << 20).unwrap(), 0);
    let bytes = kernel.available_shared_bytes(4, 128).unwrap();
    assert!(bytes > 0 && kernel.max_active_blocks(128, bytes / 2).unwrap() >= 4, "{bytes}");
    assert!(kernel.best_block_size(1024, |threads| threads * 512).unwrap().threads <= 96);
    if device.capability >= (9, 0) {
        let mut launch = stream.launch(&kernel);
        let size = launch.grid(64).block(256).max_cluster_size().unwrap();
        let clusters = launch.cluster(size).max_active_clusters().unwrap();
        assert!(size >= 2 && (1..=best.blocks / size).contains(&clusters), "{clusters} of {size}");
    }
    stream.synchronize().unwrap();
}

/// PTX for a kernel whose parameters are `out` and these `others`. It runs `load` to set `%value`,
/// and stores that in `out`.
fn kernel_with(name: &str, others: &str, load: &str) -> String {
    format!(
        ".version 8.1\n.target sm_70\n.address_size 64\n\
         .visible .entry {name}(.param .u64 out, {others})\n{{\n\
         .reg .u64 %out, %value, %other;\n{load}\n\
         ld.param.u64 %out, [out];\ncvta.to.global.u64 %out, %out;\n\
         st.global.u64 [%out], %value;\nret;\n}}\n"
    )
}

/// The simulator needs twins of these kernels.
pub fn the_largest_and_the_oddest_arguments_arrive(context: &Context) {
    #[repr(C)]
    #[derive(Clone, Copy)]
    struct Padded(bool, u64);

    let Kit { stream, cell, .. } = Kit::new(context).unwrap();
    let run = |name: &str, others: &str, load: &str, add: &dyn Fn(&mut relight::Launch<'_>)| {
        let module = context.load_module(kernel_with(name, others, load)).unwrap();
        let kernel = module.function(name).unwrap();
        let mut launch = stream.launch(&kernel);
        add(launch.arg(&cell));
        // SAFETY: the kernel stores one word in the cell.
        unsafe { launch.run() }.unwrap();
        stream.to_vec(&cell).unwrap()[0]
    };
    let words: [u32; 8189] = std::array::from_fn(|at| at as u32);
    let (largest, load) = (".param .align 4 .b8 all[32756]", "ld.param.u32 %value, [all+32752];");
    assert_eq!(run("largest", largest, load, &|launch| _ = launch.arg_value(&words)), 8188);

    let many: Vec<_> = (0..1000).map(|at| format!(".param .u32 p{at}")).collect();
    let add = |launch: &mut relight::Launch<'_>| (0..1000u32).for_each(|at| _ = launch.arg(at));
    assert_eq!(run("many", &many.join(", "), "ld.param.u32 %value, [p999];", &add), 999);

    let odd = ".param .u8 flag, .param .align 8 .b8 padded[16]";
    let load = "ld.param.u8 %other, [flag];\nld.param.u64 %value, [padded+8];\n\
                add.u64 %value, %value, %other;";
    let add =
        |launch: &mut relight::Launch<'_>| _ = launch.arg(true).arg_struct(&Padded(false, 40));
    assert_eq!(run("odd", odd, load, &add), 41);
}
