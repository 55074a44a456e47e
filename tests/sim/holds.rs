//! Holds each driver function of each public call in turn, and checks that the deadline is kept.

use crate::Lab;
use relight::Isolation::{Private, Shared};
use relight::sys::Api;
use relight::{Access, Action, Context, Deadline, DeviceBuffer, DurableBuffer, DurableHost, Error};
use relight::{CachePreference, Copy2d, Limit};
use relight::{Event, Graph, HostBuffer, Isolation, Module, Pool, Result, Stream, kernels};
use std::time::Duration;
use support::common::*;

/// One thing of each kind, in a context that has a kernel running for ever.
struct Things {
    context: Context,
    kit: Kit,
    _busy: Stream,
    module: Module,
    /// Keeps a new module, so that its unloading is no part of the call.
    loaded: Option<Module>,
    other: DeviceBuffer<u64>,
    /// Its copies are not staged.
    large: DeviceBuffer<u8>,
    host: HostBuffer<u64>,
    pool: Pool,
    pooled: Option<DeviceBuffer<u64>>,
    event: Event,
    graph: Graph,
    durable: DurableBuffer<u8>,
}

impl Things {
    fn new(lab: &Lab, isolation: Isolation, is_busy: bool) -> Result<Things> {
        lab.sim.twin("fault_hang", &[8, 8], |_| Ok(relight::sim::Progress::Running));
        let (context, kit) = lab.open(isolation);
        let (busy, pool) = (Kit::new(&context)?, context.create_pool(0)?);
        let things = Things {
            module: context.load_module(kernels::WORK)?,
            loaded: None,
            other: context.alloc(2)?,
            large: context.alloc(100_000)?,
            host: context.alloc_host(2)?,
            pooled: Some(kit.stream.alloc_from(&pool, 2)?),
            event: kit.stream.record_event()?,
            graph: context.capture(|recording| recording.fill(&kit.cell, 0))?,
            durable: DurableBuffer::new(&context, 1)?,
            _busy: {
                if is_busy {
                    busy.spin(LONG)?;
                }
                busy.stream
            },
            context,
            kit,
            pool,
        };
        things.kit.stream.synchronize()?;
        Ok(things)
    }
}

type Call = (&'static str, fn(&mut Things, &Lab) -> Result<()>);

macro_rules! calls {
    ($it:ident, $lab:ident: $($call:expr,)*) => {
        &[$((stringify!($call), |$it, $lab| {
            let _ = (&$it, $lab);
            $call.map(drop)
        })),*]
    };
}

fn verdict(action: Action) -> Result<()> {
    if action == Action::Continue { Ok(()) } else { Err(Error::Cancelled) }
}

fn borrow_and_reset_the_primary_context(lab: &Lab) -> Result<()> {
    // It is never released, since a helper thread that is held may outlast this call.
    let owner = std::mem::ManuallyDrop::new(lab.builder(Shared).primary().build()?);
    // SAFETY: the context stays alive, and nobody uses what the reset destroys.
    unsafe { lab.builder(Shared).borrowed(owner.as_raw()?).build()?.reset_primary().map(drop) }
}

/// Calls that enter the driver on the caller's thread, which only a kill can free.
// SAFETY: the kernel does nothing, the graph's buffer is held, and the raw calls take live handles.
const DIRECT: &[Call] = unsafe {
    calls![it, lab:
        it.context.alloc::<u8>(1),
        it.context.alloc_host::<u8>(1),
        it.context.attribute(1),
        it.context.limit(Limit::StackSize),
        it.context.set_limit(Limit::StackSize, 2048),
        it.context.cache_preference(),
        it.context.set_cache_preference(CachePreference::L1),
        it.context.capture(|recording| recording.fork()?.fill(&it.kit.cell, 0)),
        it.context.free_memory(),
        it.context.stream_priorities(),
        it.context.create_stream(),
        it.context.create_pool(0),
        it.context.capture(|recording| recording.fill(&it.kit.cell, 0)),
        it.context.synchronize(),
        it.context.with_raw(|api| api.cuCtxSynchronize()),
        it.context.borrow_memory::<u64>(it.other.address(), 1),
        it.kit.stream.upload(&[1u8]),
        it.kit.stream.to_vec(&it.other),
        it.kit.stream.write(&it.large, &vec![0; it.large.len()]),
        it.kit.stream.to_vec(&it.large),
        it.kit.stream.fill(&it.other, 0x0102),
        it.kit.stream.fill(it.other.cast::<u32>()?, 0x0102),
        it.kit.stream.copy(&it.other, &it.kit.cell),
        it.kit.stream.copy_to_device(&it.other, &it.host).and_then(|()| it.host.as_mut_slice()),
        it.kit.stream.copy_to_host(&mut it.host, &it.other).and_then(|()| it.host.as_slice()),
        it.kit.stream.alloc_zeroed::<u8>(1),
        it.kit.stream.duplicate(&it.other),
        it.kit.stream.copy_range_to_device(it.other.slice(1..)?, &it.host, 1..),
        it.kit.stream.copy_range_to_host(&mut it.host, 1.., it.other.slice(1..)?),
        it.kit.stream.copy_2d(&it.other, &it.kit.cell, Copy2d::new(1, 2)),
        it.kit.stream.copy_2d_to_device(&it.other, &it.host, Copy2d::new(1, 2)),
        it.kit.stream.copy_2d_to_host(&mut it.host, &it.other, Copy2d::new(1, 2)),
        it.kit.stream.copy_from_peer(&it.other, &it.kit.stream, &it.kit.cell),
        it.kit.stream.fork(),
        it.kit.stream.join(&it.kit.stream),
        it.kit.stream.upload_graph(&mut it.graph),
        it.kit.stream.launch(&it.kit.nothing).cluster(1).max_active_clusters(),
        it.kit.stream.launch(&it.kit.nothing).max_cluster_size(),
        it.kit.stream.alloc_from::<u8>(&it.pool, 1),
        it.kit.stream.free(it.pooled.take().unwrap()),
        it.kit.stream.launch(&it.kit.nothing).run(),
        it.kit.stream.launch(&it.kit.nothing).cooperative().run(),
        it.kit.stream.launch(&it.kit.nothing).cluster(1).run(),
        it.context.borrow_stream(it.kit.stream.as_raw()?)?.synchronize(),
        (0..600).try_for_each(|_| it.kit.launch_nothing()),
        it.kit.stream.replay(&mut it.graph),
        it.kit.stream.record_event(),
        it.kit.stream.wait_event(&it.event),
        it.kit.stream.stop_flag(),
        it.kit.stream.is_idle(),
        it.kit.stream.synchronize(),
        it.kit.stream.with_raw("raw", |api, stream| api.cuStreamSynchronize(stream)),
        it.event.is_reached(),
        it.event.since(&it.event),
        it.pool.trim(0),
        it.kit.put.attribute(0),
        it.kit.put.set_cache_preference(CachePreference::L1),
        it.kit.put.available_shared_bytes(1, 32),
        it.kit.put.best_block_size(64, |_| 0),
        it.kit.put.allow_shared_bytes(1),
        DurableBuffer::<u8>::new(&it.context, 1),
        it.durable.attach(&it.context, Access::ReadOnly),
        DurableHost::<u8>::new(1).and_then(|host| host.attach(&it.context)),
        Ok::<_, Error>(it.context.driver_log()),
    ]
};

/// Calls that leave the driver to a helper thread, and so return whatever it does.
const DELEGATED: &[Call] = calls![it, lab:
    it.context.load_module(kernels::WORK).map(|module| it.loaded = Some(module)),
    it.module.function("work_put"),
    it.module.global::<u8>("absent").map(drop).or_else(|error| match error {
        Error::Invalid(_) => Ok(()),
        other => Err(other),
    }),
    it.context.canary(),
    verdict(it.context.probe().action),
    it.context.renew(),
    it.context.close(),
    lab.builder(it.context.isolation()).build(),
    lab.builder(it.context.isolation()).limit(Limit::StackSize, 2048).build(),
    lab.builder(Shared).primary().build(),
    borrow_and_reset_the_primary_context(lab),
    lab.driver.devices(),
    lab.driver.shared_api(),
    lab.driver.release_private_copies(),
];

/// Long enough for a call to reach the function that is held.
fn deadline() -> Deadline {
    Deadline::after(Duration::from_millis(100))
}

/// The driver functions that `call` uses when nothing is held.
fn functions_of((name, call): Call, isolation: Isolation) -> Vec<&'static str> {
    let lab = Lab::new();
    let mut things = Things::new(&lab, isolation, false).unwrap();
    let before: Vec<_> = Api::FUNCTIONS.iter().map(|it| lab.sim.calls_to(it)).collect();
    call(&mut things, &lab).expect(name);
    let counts = Api::FUNCTIONS.iter().zip(before);
    counts.filter(|(it, before)| lab.sim.calls_to(it) > *before).map(|it| *it.0).collect()
}

/// Runs `trial` for each call and each of its functions, and returns how many of those were caught.
fn sweep(calls: &[Call], isolation: Isolation, trial: impl Fn(Call, &str) -> bool + Sync) -> usize {
    let each = |&call| functions_of(call, isolation).into_iter().map(move |it| (call, it));
    let cases: Vec<_> = calls.iter().flat_map(each).collect();
    let count = |cases: &[(Call, &str)]| cases.iter().filter(|it| trial(it.0, it.1)).count();
    std::thread::scope(|scope| {
        let threads: Vec<_> = cases.chunks(16).map(|it| scope.spawn(|| count(it))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).sum()
    })
}

/// Holds each function of each direct call, in a context that may have a kernel running.
fn sweep_direct_calls(is_busy: bool) {
    let caught = sweep(DIRECT, Private, |(name, call), function| {
        let lab = Lab::new();
        let mut things = Things::new(&lab, Private, is_busy).unwrap();
        let (context, held) = (things.context.clone(), lab.sim.hold(function));
        let case = format!("{name} in {function}");
        let was_caught = std::thread::scope(|scope| {
            let caller = scope.spawn(|| deadline().scope(|| call(&mut things, &lab)));
            // The real driver lets go when it is cut off. So does a failing test, which must end.
            let held = held;
            eventually(&case, || caller.is_finished() || !context.is_healthy());
            let was_caught = held.has_caught();
            drop(held);
            let outcome = caller.join().unwrap();
            // A call whose own work is done may be caught in a drop, which has no result.
            assert!(matches!(outcome, Ok(()) | Err(Error::Timeout { .. })), "{case}: {outcome:?}");
            was_caught
        });
        assert!(!was_caught || !context.is_healthy(), "{case}");
        soon().scope(|| context.close()).unwrap();
        was_caught
    });
    assert!(caught >= DIRECT.len(), "{caught}");
}

#[test]
fn a_call_that_is_held_behind_a_kernel_gets_that_kernel_killed() {
    sweep_direct_calls(true);
}

#[test]
fn a_call_that_is_held_with_no_kernel_running_is_cut_off_too() {
    sweep_direct_calls(false);
}

#[test]
fn the_sweeps_reach_every_function_of_the_driver() {
    let direct = DIRECT.iter().map(|&call| (call, Private));
    let delegated = DELEGATED.iter().flat_map(|&call| [(call, Private), (call, Shared)]);
    let reached: Vec<_> = direct.chain(delegated).flat_map(|it| functions_of(it.0, it.1)).collect();
    let missed: Vec<_> = Api::FUNCTIONS.iter().filter(|it| !reached.contains(it)).collect();
    assert_eq!(missed, [&""; 0]);
}

#[test]
fn a_call_with_a_helper_thread_returns_while_that_is_held() {
    for isolation in [Private, Shared] {
        let caught = sweep(DELEGATED, isolation, |(name, call), function| {
            let lab = Lab::new();
            let mut things = Things::new(&lab, isolation, false).unwrap();
            let held = lab.sim.hold(function);
            std::thread::scope(|scope| {
                let caller = scope.spawn(|| deadline().scope(|| call(&mut things, &lab)));
                eventually(&format!("{isolation:?}: {name} in {function}"), || {
                    caller.is_finished()
                });
                let was_caught = held.has_caught();
                drop(held);
                was_caught
            })
        });
        assert!(caught >= DELEGATED.len(), "{caught}");
    }
}
