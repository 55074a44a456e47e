//! Many threads in one context, and teardown racing with their calls.

use crate::{driver, figure, open};
use relight::{Context, DeviceBuffer, Error, Isolation, Policy, Result, Supervisor};
use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};
use support::common::*;
use support::footprint::{Footprint, open_devices};

/// Makes a stream and a buffer, passes a value through them, and destroys both.
fn one_job(context: &Context, kit: &Kit, value: u64) -> Result<u64> {
    let (stream, cell) =
        (context.create_stream()?, context.alloc::<u64>(1 + value as usize % 999)?);
    // SAFETY: the kernel writes the buffer's first value.
    unsafe { stream.launch(&kit.put).arg(&cell).arg(value).run() }?;
    Ok(stream.to_vec(cell.slice(..1)?)?[0])
}

/// Runs `upset` while `threads` others repeat `work`.
fn beside(threads: usize, work: impl Fn() + Sync, upset: impl FnOnce() + Send) {
    let stop = AtomicBool::new(false);
    let worker = || {
        while !stop.load(SeqCst) {
            work();
        }
    };
    std::thread::scope(|scope| {
        (0..threads).for_each(|_| _ = scope.spawn(worker));
        let outcome = scope.spawn(upset).join();
        stop.store(true, SeqCst);
        outcome.unwrap();
    });
}

/// Faults and kills `context` in turn while `threads` others pass values through `job`. Returns how
/// many came back, each of them right.
fn storm(
    context: &Context,
    threads: usize,
    rounds: usize,
    job: impl Fn(&Kit, u64) -> Result<u64> + Sync,
) -> u64 {
    let (next, right) = (AtomicU64::new(1), AtomicU64::new(0));
    let batch = || -> Result<()> {
        let kit = Kit::new(context)?;
        for _ in 0..20 {
            let value = next.fetch_add(1, SeqCst);
            assert_eq!(job(&kit, value)?, value);
            right.fetch_add(1, SeqCst);
        }
        Ok(())
    };
    let work = || match batch() {
        Ok(()) => {}
        Err(Error::Lost(_) | Error::Stale { .. }) => std::thread::sleep(Duration::from_millis(1)),
        Err(error) => panic!("{error}"),
    };
    beside(threads, work, || {
        for round in 0..rounds {
            let (kit, so_far) = (Kit::new(context).unwrap(), right.load(SeqCst));
            eventually("jobs succeed", || right.load(SeqCst) > so_far + 50);
            let error = match round % 2 {
                0 => kit.fault(),
                _ => soon().scope(|| kit.spin(LONG).and_then(|()| kit.stream.synchronize())),
            };
            assert!(error.unwrap_err().is_sticky());
            context.recover().unwrap();
        }
    });
    right.into_inner()
}

pub fn eight_threads_work_through_fifty_faults_and_kills() {
    let (driver, before) = (driver(), Footprint::now());
    let context = Context::new(&driver, Isolation::Private).unwrap();
    let right = storm(&context, 8, 50, |kit, value| one_job(&context, kit, value));
    figure(format!("{right} right results"));
    drop(context);
    before.assert_back();
    assert_eq!(open_devices(), [""; 0]);
}

pub fn good_jobs_go_on_beside_hung_ones() {
    let policy = Policy::new().standbys(1).no_breaker().deadline(Duration::from_millis(500));
    let builder = Context::builder(&driver()).isolation(Isolation::Private);
    let (supervisor, longest) =
        (Supervisor::new(builder, policy, Kit::new).unwrap(), AtomicU64::new(0));
    let client = || {
        let start = Instant::now();
        assert_eq!(supervisor.run(|context, kit| one_job(context, kit, 9)).unwrap(), 9);
        longest.fetch_max(start.elapsed().as_millis() as u64, SeqCst);
    };
    beside(8, client, || {
        for _ in 0..5 {
            supervisor.control().settle(&patient()).unwrap();
            let failure = supervisor.run(|_, kit| kit.spin(LONG)).unwrap_err();
            assert!(failure.is_blamed(), "{failure}");
        }
    });
    figure(format!("the slowest good job took {} ms", longest.into_inner()));
    assert_eq!(supervisor.control().counters().leaked, [""; 0]);
}

/// The bad job launches the same kernel as the good ones, so only its argument sets it apart.
pub fn a_fault_among_busy_jobs_costs_one_failover() {
    const CLIENTS: u64 = 8;
    const FAULTS: u64 = 10;
    let set_up = |context: &Context| (0..=CLIENTS).map(|_| Kit::new(context)).collect();
    let policy = Policy::new().standbys(1).no_breaker();
    let supervisor: Supervisor<Vec<Kit>> =
        Supervisor::new(Context::builder(&driver()), policy, set_up).unwrap();
    let next_client = AtomicU64::new(1);
    thread_local!(static LANE: std::cell::OnceCell<u64> = const { std::cell::OnceCell::new() });
    let client = || {
        let lane = LANE.with(|lane| *lane.get_or_init(|| next_client.fetch_add(1, SeqCst)));
        assert_eq!(supervisor.run(|_, kits| kits[lane as usize].echo(lane)).unwrap(), lane);
    };
    beside(CLIENTS as _, client, || {
        for _ in 0..FAULTS {
            supervisor.control().settle(&patient()).unwrap();
            for _ in 0..1000 {
                assert_eq!(supervisor.run(|_, kits| kits[0].echo(5)).unwrap(), 5);
            }
            assert!(supervisor.run(|_, kits| kits[0].fault()).unwrap_err().is_blamed());
        }
    });
    assert_eq!(supervisor.control().counters().recoveries, FAULTS);
}

pub fn threads_that_read_without_pause_hold_up_no_launch() {
    const THREADS: u64 = 8;
    let context = Context::new(&driver(), Isolation::Private).unwrap();
    let (past_a_thousand, start) = (AtomicU64::new(0), Instant::now());
    let client = |kit: Kit, buffer: DeviceBuffer<u64>| {
        for job in 1.. {
            kit.put_at(buffer.address(), job).unwrap();
            assert_eq!(kit.stream.to_vec(&buffer).unwrap()[0], job);
            if past_a_thousand.fetch_add(u64::from(job == 1000), SeqCst) == THREADS {
                break;
            }
            assert!(start.elapsed() < Duration::from_secs(60), "another thread is starving");
        }
    };
    let make = |_| (Kit::new(&context).unwrap(), context.alloc(128).unwrap());
    let all: Vec<_> = (0..THREADS).map(make).collect();
    std::thread::scope(|scope| {
        all.into_iter().for_each(|(kit, buffer)| _ = scope.spawn(move || client(kit, buffer)));
    });
}

pub fn two_threads_can_drop_a_pool_and_its_buffer_at_once() {
    let (context, kit) = open(Isolation::Private);
    let barrier = Barrier::new(2);
    for round in 0..4000 {
        let pool = context.create_pool(0).unwrap();
        let buffer = kit.stream.alloc_from::<u8>(&pool, 1).unwrap();
        kit.stream.synchronize().unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| drop((barrier.wait(), pool)));
            barrier.wait();
            if round % 2 == 0 {
                drop(buffer)
            } else {
                kit.stream.free(buffer).unwrap()
            }
            context.synchronize().unwrap();
        });
    }
    context.synchronize().unwrap();
    assert!(!context.inventory().objects.contains_key("pool"));
}

pub fn mixed_work_through_faults_and_kills_keeps_no_heap() {
    let context = Context::new(&driver(), Isolation::Private).unwrap();
    let job = |kit: &Kit, value: u64| {
        // A new text, so that the driver compiles it.
        let unused = format!("\n.global .u64 unique{}_{value};", std::process::id());
        context.load_module(relight::kernels::WORK.to_owned() + &unused)?;
        let pool = context.create_pool(0)?;
        let cell = kit.stream.alloc_from(&pool, 1)?;
        let mut graph = context.capture(|recording| recording.fill(&cell, value))?;
        // SAFETY: the buffer is still held.
        unsafe { kit.stream.replay(&mut graph) }?;
        Ok(kit.stream.to_vec(&cell)?[0])
    };
    let in_use_after = |rounds| {
        storm(&context, 6, rounds, job);
        context.renew().unwrap();
        // SAFETY: it only reads the allocator's counts.
        let heap = unsafe { libc::mallinfo2() };
        let (used, resident) =
            ((heap.uordblks + heap.hblkhd) >> 20, Footprint::now().resident_kib >> 10);
        figure(format!(
            "heap in use {used} MiB, free {} MiB, resident {resident} MiB",
            heap.fordblks >> 20
        ));
        used
    };
    let (early, late) = (in_use_after(2), in_use_after(10));
    // SAFETY: it only gives free pages back.
    unsafe { libc::malloc_trim(0) };
    figure(format!("resident after malloc_trim {} MiB", Footprint::now().resident_kib >> 10));
    assert!(late < early + 16);
}
