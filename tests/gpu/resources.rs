//! Each kind of resource, against the real driver.

use crate::{figure, open};
use relight::{Code, Context, Error, Isolation, kernels};
use support::common::*;

pub fn copies_fills_events_and_globals_give_the_right_values() {
    for isolation in [Isolation::Private, Isolation::Shared] {
        let (context, Kit { stream, put, .. }) = open(isolation);
        let values: Vec<u64> = (0..100_000).collect();
        let (from, to) = (stream.upload(&values).unwrap(), context.alloc(values.len()).unwrap());
        let (mut host, start) = (context.alloc_host(values.len()).unwrap(), stream.record_event());
        stream.copy(&to, &from).unwrap();
        stream.fill(to.slice(1..3).unwrap(), 0x0102_0304_0506_0708).unwrap();
        let urgent = *context.stream_priorities().unwrap().start();
        let (other, end) = (context.create_stream_with_priority(urgent), stream.record_event());
        let (other, end) = (other.unwrap(), end.unwrap());
        other.wait_event(&end).unwrap();
        other.copy_to_host(&mut host, &to).unwrap();
        // SAFETY: the kernel writes the buffer's first value.
        unsafe { other.launch(&put).arg(&mut host).arg(9u64).run() }.unwrap();
        let found = host.as_slice().unwrap();
        assert_eq!(found[..3], [9, 0x0102_0304_0506_0708, 0x0102_0304_0506_0708]);
        assert_eq!(found[3..], values[3..]);
        assert!(end.since(&start.unwrap()).unwrap() < LONG);
        assert_eq!(context.canary().unwrap(), context.device().multiprocessors);
        assert_eq!(context.close().unwrap().leaked, [""; 0]);
    }
}

fn use_the_rest(context: &Context) {
    let (stream, module) = (context.create_stream().unwrap(), context.load_module(kernels::WORK));
    let (module, pool) = (module.unwrap(), context.create_pool(1 << 20).unwrap());
    let (count, counter) = (module.function("work_count"), module.global::<u32>("work_counter"));
    let (count, counter) = (count.unwrap(), counter.unwrap());
    let clusters = u32::from(context.device().capability >= (9, 0));
    count.allow_shared_bytes(60 << 10).unwrap();
    // SAFETY: the kernel adds to its module's own global, and the module outlives the graph.
    unsafe {
        stream.launch(&count).shared_bytes(60 << 10).run().unwrap();
        stream.launch(&count).grid(4).block(2).cooperative().run().unwrap();
        if clusters == 1 {
            stream.launch(&count).grid(16).cluster(2).run().unwrap();
        }
        let mut graph = context.capture(|stream| stream.launch(&count).block(100).run()).unwrap();
        (0..3).for_each(|_| stream.replay(&mut graph).unwrap());
    }
    let pooled = stream.alloc_from::<u32>(&pool, 1).unwrap();
    stream.copy(&pooled, &counter).unwrap();
    assert_eq!(stream.to_vec(&pooled).unwrap(), [1 + 8 + 16 * clusters + 300]);
    stream.free(pooled).unwrap();
    stream.synchronize().unwrap();
}

pub fn pools_graphs_and_special_launches_work_before_and_after_a_fault() {
    let ((context, kit), (witness, _)) = (open(Isolation::Private), open(Isolation::Shared));
    use_the_rest(&witness);
    use_the_rest(&context);
    context.renew().unwrap();
    let (free, stale) = (witness.free_memory().unwrap(), kit);
    let (kit, pool) = (Kit::new(&context).unwrap(), context.create_pool(u64::MAX).unwrap());
    let _held = kit.stream.alloc_from::<u8>(&pool, 256 << 20).unwrap();
    assert_eq!(kit.fault().unwrap_err().code(), Some(Code::ILLEGAL_ADDRESS));
    assert_eq!(context.recover().unwrap().teardown.unwrap().leaked, [""; 0]);
    assert_eq!(witness.free_memory().unwrap(), free);
    assert!(matches!(stale.echo(1), Err(Error::Stale { .. })));
    use_the_rest(&context);
}

pub fn bad_input_leaves_the_context_healthy() {
    let (context, kit) = open(Isolation::Private);
    context.load_module(format!("\u{feff}{}", kernels::WORK.replace('\n', "\r\n"))).unwrap();
    let error = context.load_module(kernels::WORK.replacen('}', "", 1)).unwrap_err();
    assert!(matches!(&error, Error::Module { log, .. } if log.contains("ptxas")), "{error}");
    let error = context.alloc::<u8>(context.device().memory as usize * 2).unwrap_err();
    assert_eq!((error.code(), error.is_sticky()), (Some(Code::OUT_OF_MEMORY), false));
    if kit.put.parameter_sizes().is_some() {
        // SAFETY: the launch is refused.
        let launched = unsafe { kit.stream.launch(&kit.put).arg(&kit.cell).arg(1u32).run() };
        assert_invalid(launched, "it takes [8, 8]");
    }
    assert_eq!(kit.echo(3).unwrap(), 3);
}

pub fn pool_memory_of_a_lost_shared_context_is_freed_or_reported() {
    let (witness, _) = open(Isolation::Private);
    let free = witness.free_memory().unwrap();
    let (context, kit) = open(Isolation::Shared);
    let pool = context.create_pool(u64::MAX).unwrap();
    let _held = kit.stream.alloc_from::<u8>(&pool, 256 << 20).unwrap();
    kit.fault().unwrap_err();
    let reported = context.close().unwrap().leaked_device_bytes;
    let missing = free - witness.free_memory().unwrap();
    figure(format!("{} MiB missing, {} MiB reported", missing >> 20, reported >> 20));
    assert!(missing <= reported + (8 << 20));
}
