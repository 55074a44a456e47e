//! Memory, copies, streams, events, modules, launches, graphs and pools.

use crate::{BOTH, Lab};
use relight::Isolation::{Private, Shared};
use relight::sim::{Profile, Progress};
use relight::{Code, Error, kernels};
use std::time::Duration;
use support::common::*;

#[test]
fn reads_and_writes_of_any_size_arrive_from_more_threads_than_can_be_staged() {
    let lab = Lab::new();
    let context = lab.builder(relight::Isolation::Private).build().unwrap();
    let round_trip = |stream: &relight::Stream, len: usize, seed: usize| {
        let values: Vec<u8> = (0..len).map(|at| ((at + seed) % 251) as u8).collect();
        assert!(stream.to_vec(&stream.upload(&values).unwrap()).unwrap() == values, "{len}");
    };
    let streams: Vec<_> = (0..40).map(|_| context.create_stream().unwrap()).collect();
    for len in [1, 64 << 10, (64 << 10) + 1, (16 << 20) + 1] {
        round_trip(&streams[0], len, 0);
    }
    let (held, before) =
        (lab.sim.hold("cuMemcpyHtoDAsync_v2"), lab.sim.calls_to("cuMemcpyHtoDAsync_v2"));
    std::thread::scope(|scope| {
        for (seed, stream) in streams.iter().enumerate() {
            scope.spawn(move || {
                round_trip(stream, if seed < 2 { (1 << 20) + 1 } else { 1000 }, seed)
            });
        }
        eventually("all copy at once", || lab.sim.calls_to("cuMemcpyHtoDAsync_v2") == before + 40);
        drop(held);
    });
}

#[test]
fn values_survive_every_kind_of_copy() {
    for isolation in BOTH {
        let lab = Lab::new();
        let (context, Kit { stream, .. }) = lab.open(isolation);
        let first = stream.upload(&[1u16, 2, 3, 4]).unwrap();
        let mut host = context.alloc_host::<u16>(2).unwrap();
        stream.copy(first.slice(..2).unwrap(), first.slice(2..).unwrap()).unwrap();
        stream.copy_to_host(&mut host, first.slice(1..=2).unwrap()).unwrap();
        assert_eq!(host.as_slice().unwrap(), [4, 3]);
        host.as_mut_slice().unwrap()[1] = 9;
        stream.copy_to_device(first.slice(2..).unwrap(), &host).unwrap();
        // This must wait until the device has read it.
        host.as_mut_slice().unwrap().fill(0);
        assert_eq!(stream.to_vec(&first).unwrap(), [3, 4, 4, 9]);
        assert_eq!(stream.to_vec(first.slice(4..).unwrap()).unwrap(), [0u16; 0]);
    }
}

#[test]
fn fills_take_values_of_any_size() {
    fn check<T: relight::Pod + PartialEq + std::fmt::Debug>(value: T) {
        let lab = Lab::new();
        let (_context, Kit { stream, .. }) = lab.open(Private);
        let (zero, buffer) = (T::zeroed(), stream.upload(&[value; 4]).unwrap());
        stream.fill(&buffer, zero).and(stream.fill(buffer.slice(1..3).unwrap(), value)).unwrap();
        assert_eq!(stream.to_vec(&buffer).unwrap(), [zero, value, value, zero]);
    }
    check(7u8);
    check(0x0102u16);
    check(1.5f32);
    check([1u8, 2, 3]);
    check(-2.25f64);
}

#[test]
fn a_kernel_writes_a_host_buffer_and_the_slice_waits_for_it() {
    let lab = Lab::new();
    let (context, kit) = lab.open(Private);
    let mut host = context.alloc_host::<u64>(1).unwrap();
    kit.spin(Duration::from_millis(20)).unwrap();
    // SAFETY: the kernel stores one word in the buffer.
    unsafe { kit.stream.launch(&kit.put).arg(&mut host).arg(42u64).run() }.unwrap();
    assert_eq!(host.as_slice().unwrap(), [42]);
}

#[test]
fn a_slice_of_host_memory_outlives_the_context() {
    let lab = Lab::new();
    let (context, _kit) = lab.open(Private);
    let mut host = context.alloc_host::<u32>(1024).unwrap();
    let slice = host.as_mut_slice().unwrap();
    context.close().unwrap();
    slice.fill(3);
    assert_eq!(slice.iter().sum::<u32>(), 3072);
}

#[test]
fn a_buffer_dropped_under_a_kernel_is_freed_after_it() {
    let lab = Lab::new();
    let (context, kit) = lab.open(Shared);
    let (before, heart) = (lab.sim.device_bytes(), context.alloc::<u64>(100).unwrap());
    kit.spin_on(&heart, 1, Duration::from_millis(20)).unwrap();
    drop(heart);
    assert_eq!(lab.sim.calls_to("cuMemFree_v2"), 0);
    kit.stream.synchronize().unwrap();
    assert_eq!(lab.sim.device_bytes(), before);
}

#[test]
fn dropped_buffers_give_way_to_new_ones_though_nobody_waits() {
    let lab = Lab::new();
    lab.sim.set_memory(200 << 20);
    let (context, kit) = lab.open(Private);
    for _ in 0..20 {
        let buffer = context.alloc::<u64>(6 << 20).unwrap();
        kit.put_at(buffer.address(), 1).unwrap();
    }
    context.synchronize().unwrap();
    assert_eq!(context.inventory().objects["memory"], 2);
}

#[test]
fn a_dropped_stream_and_module_last_until_their_work_is_done() {
    let lab = Lab::new();
    let (context, reader) = lab.open(Private);
    let kit = Kit::new(&context).unwrap();
    kit.spin(Duration::from_millis(10)).and(kit.put_at(reader.cell.address(), 6)).unwrap();
    drop(kit);
    context.synchronize().unwrap();
    assert_eq!(reader.stream.to_vec(&reader.cell).unwrap()[0], 6);
    let objects = context.inventory().objects;
    assert_eq!((objects["stream"], objects["module"]), (2, 3));
}

#[test]
fn events_order_and_time_streams() {
    let lab = Lab::new();
    let (context, kit) = lab.open(Private);
    let urgent =
        context.create_stream_with_priority(*context.stream_priorities().unwrap().start()).unwrap();
    let start = kit.stream.record_event().unwrap();
    kit.spin(Duration::from_millis(50)).and(kit.put_at(kit.cell.address(), 9)).unwrap();
    let end = kit.stream.record_event().unwrap();
    assert!(!end.is_reached().unwrap());
    urgent.wait_event(&end).unwrap();
    assert_eq!(urgent.to_vec(&kit.cell).unwrap()[0], 9);
    assert!(end.since(&start).unwrap() >= Duration::from_millis(49));
    assert!(kit.stream.is_idle().unwrap());
}

#[test]
fn a_global_keeps_its_module_loaded() {
    let lab = Lab::new();
    let (context, Kit { stream, .. }) = lab.open(Private);
    let module = context.load_module(kernels::WORK).unwrap();
    let counter = module.global::<u32>("work_counter").unwrap();
    assert_invalid(module.global::<u64>("work_counter"), "has 4 bytes");
    stream.write(&counter, &[100]).unwrap();
    // SAFETY: the kernel touches only its global.
    unsafe { stream.launch(&module.function("work_count").unwrap()).grid(2).block(3).run() }
        .unwrap();
    drop(module);
    context.synchronize().unwrap();
    assert_eq!(stream.to_vec(&counter).unwrap(), [106]);
}

#[test]
fn arguments_of_every_size_arrive_as_given() {
    let lab = Lab::new();
    lab.sim.twin("mixed", &[1, 8, 12, 4, 8], |kernel| {
        let seen = (
            kernel.arg(0)?,
            kernel.arg(2)?,
            kernel.arg(3)?,
            kernel.arg(4)?,
            kernel.grid(),
            kernel.block(),
        );
        kernel.store(
            kernel.arg(1)?,
            u64::from(seen == (7u8, [1u32, 2, 3], -1.5f32, -9i64, [2, 3, 1], [4, 5, 6])),
        )?;
        Ok(Progress::Done)
    });
    let (context, kit) = lab.open(Private);
    let mixed = context
        .load_module(".version 6.0 .target sm_50 .entry mixed")
        .unwrap()
        .function("mixed")
        .unwrap();
    let mut launch = kit.stream.launch(&mixed);
    launch.grid((2, 3)).block([4, 5, 6]).arg(7u8).arg(kit.cell.slice(1..).unwrap());
    // SAFETY: the twin stores one word in the slice.
    unsafe { launch.arg_value(&[1u32, 2, 3]).arg(-1.5f32).arg(-9i64).run() }.unwrap();
    assert_eq!(kit.stream.to_vec(&kit.cell).unwrap(), [0, 1]);
}

#[test]
fn a_kernel_without_a_twin_is_an_error() {
    let lab = Lab::new();
    let (context, _kit) = lab.open(Private);
    let module = context.load_module(".version 6.0 .target sm_50 .entry unknown").unwrap();
    assert_eq!(module.function("unknown").unwrap_err().code(), Some(Code::NOT_SUPPORTED));
    assert_has(context.driver_log().unwrap(), "unknown has no twin");
}

#[test]
fn large_shared_memory_cooperative_and_cluster_launches_reach_the_driver() {
    let lab = Lab::new();
    let (context, kit) = lab.open(Private);
    let launch = || kit.stream.launch(&kit.nothing);
    // SAFETY: the kernel does nothing.
    unsafe {
        assert_eq!(
            launch().shared_bytes(100 << 10).run().unwrap_err().code(),
            Some(Code::INVALID_VALUE)
        );
        kit.nothing.allow_shared_bytes(100 << 10).unwrap();
        launch().shared_bytes(100 << 10).run().unwrap();
        launch().grid(8).cooperative().run().unwrap();
        let crowd = launch().grid(1 << 20).cooperative().run();
        assert_eq!(crowd.unwrap_err().code(), Some(Code::COOPERATIVE_LAUNCH_TOO_LARGE));
        launch().grid(16).cluster(4).run().unwrap();
        assert_eq!(
            launch().grid(16).cluster(16).run().unwrap_err().code(),
            Some(Code::INVALID_CLUSTER_SIZE)
        );
    }
    context.synchronize().unwrap();
}

#[test]
fn an_old_driver_launches_without_knowing_the_parameters() {
    let lab = Lab::with(Profile::OldDriver);
    let (_context, kit) = lab.open(Shared);
    assert_eq!((kit.put.parameter_sizes(), kit.echo(4).unwrap()), (None, 4));
    // SAFETY: the kernel does nothing.
    let clustered = unsafe { kit.stream.launch(&kit.nothing).cluster(1).run() };
    assert!(matches!(clustered, Err(Error::Missing { .. })));
}

#[test]
fn a_graph_runs_only_when_replayed_and_goes_stale_with_its_context() {
    let lab = Lab::new();
    let (context, Kit { stream, .. }) = lab.open(Private);
    let module = context.load_module(kernels::WORK).unwrap();
    let (count, counter) =
        (module.function("work_count").unwrap(), module.global::<u32>("work_counter").unwrap());
    // SAFETY: the kernel touches only its global, and the module is held throughout.
    unsafe {
        let mut graph =
            context.capture(|recording| recording.launch(&count).block(5).run()).unwrap();
        assert_eq!(stream.to_vec(&counter).unwrap(), [0]);
        (0..3).try_for_each(|_| stream.replay(&mut graph)).unwrap();
        assert_eq!(stream.to_vec(&counter).unwrap(), [15]);
        context.renew().unwrap();
        assert!(matches!(
            context.create_stream().unwrap().replay(&mut graph),
            Err(Error::Stale { .. })
        ));
    }
}

#[test]
fn a_recording_refuses_what_waits_and_leaves_nothing_behind() {
    let lab = Lab::new();
    let (context, kit) = lab.open(Shared);
    let mut host = context.alloc_host::<u64>(2).unwrap();
    let before = context.inventory();
    assert_invalid(context.capture(|recording| recording.synchronize()), "records a graph");
    assert_invalid(
        context.capture(|recording| recording.write(&kit.cell, &[1, 2])),
        "cannot record",
    );
    assert_invalid(
        context.capture(|recording| recording.copy_to_host(&mut host, &kit.cell)),
        "cannot record",
    );
    assert_eq!((context.inventory(), kit.echo(1).unwrap()), (before, 1));
}

#[test]
fn pool_memory_is_freed_in_stream_order() {
    let lab = Lab::new();
    let (context, kit) = lab.open(Private);
    let (pool, before) = (context.create_pool(0).unwrap(), lab.sim.device_bytes());
    let buffer = kit.stream.alloc_from::<u64>(&pool, 2).unwrap();
    kit.stream
        .fill(&buffer, 8)
        .and(kit.stream.copy(&kit.cell, &buffer))
        .and(kit.stream.free(buffer))
        .unwrap();
    assert_eq!(kit.stream.to_vec(&kit.cell).unwrap(), [8, 8]);
    pool.trim(0).unwrap();
    assert_eq!(lab.sim.device_bytes(), before);
    assert_invalid(kit.stream.free(context.alloc::<u8>(1).unwrap()), "not from a pool");
}

#[test]
fn a_pool_outlives_its_buffers() {
    for is_freed_in_order in [false, true] {
        let lab = Lab::new();
        let (context, kit) = lab.open(Private);
        let (before, pool) = (context.inventory(), context.create_pool(0).unwrap());
        let buffer = kit.stream.alloc_from::<u64>(&pool, 2).unwrap();
        drop(pool);
        context.synchronize().unwrap();
        kit.stream.fill(&buffer, 8).unwrap();
        if is_freed_in_order {
            kit.stream.free(buffer).unwrap()
        } else {
            drop(buffer)
        }
        assert_eq!(lab.sim.calls_to("cuMemPoolDestroy"), 0);
        context.synchronize().unwrap();
        assert_eq!((lab.sim.calls_to("cuMemPoolDestroy"), context.inventory()), (1, before));
    }
}

#[test]
fn a_stream_that_is_often_waited_for_makes_no_event() {
    let lab = Lab::new();
    let (_context, kit) = lab.open(Private);
    let before = lab.sim.calls_to("cuEventCreate");
    for value in 0..1000 {
        (0..6).for_each(|_| kit.launch_nothing().unwrap());
        assert_eq!(kit.echo(value).unwrap(), value);
    }
    assert_eq!(lab.sim.calls_to("cuEventCreate"), before);
}

#[test]
fn pool_memory_returns_to_its_baseline_or_its_bytes_are_reported() {
    for (isolation, faults, left) in
        [(Shared, false, 0), (Private, true, 0), (Shared, true, 1 << 20)]
    {
        let lab = Lab::new();
        let (context, kit) = lab.open(isolation);
        let pool = context.create_pool(0).unwrap();
        let _buffer = kit.stream.alloc_from::<u8>(&pool, 1 << 20).unwrap();
        if faults {
            kit.fault().unwrap_err();
        }
        let report = context.close().unwrap();
        assert_eq!((lab.sim.device_bytes() as u64, report.leaked_device_bytes), (left, left));
        assert_eq!(report.leaked.is_empty(), left == 0);
    }
}

#[test]
fn threads_share_a_context_and_a_stream() {
    let lab = Lab::new();
    let (context, kit) = lab.open(Shared);
    std::thread::scope(|scope| {
        for thread in 0..4 {
            let (context, kit) = (&context, &kit);
            scope.spawn(move || {
                for turn in 0..200 {
                    let cell = context.alloc::<u64>(1).unwrap();
                    kit.put_at(cell.address(), thread * 1000 + turn).unwrap();
                    assert_eq!(kit.stream.to_vec(&cell).unwrap(), [thread * 1000 + turn]);
                }
            });
        }
    });
    context.synchronize().unwrap();
    assert_eq!(context.inventory().objects["memory"], 2);
}

#[test]
fn a_gpu_is_chosen_by_position_or_uuid() {
    let lab = Lab::new();
    lab.sim.set_devices(2);
    let uuid = lab.driver.devices().unwrap()[1].uuid.clone();
    for spelling in [uuid.clone(), uuid[4..].to_uppercase()] {
        assert_eq!(lab.builder(Private).device_uuid(spelling).build().unwrap().device().ordinal, 1);
    }
    assert_invalid(lab.builder(Private).device(2).build(), "choose one below 2");
    assert_invalid(lab.builder(Private).device_uuid("GPU-0").build(), &uuid);
}
