//! Deadlines. `relight bench` times them; these show that the kernel really ends.

use crate::open;
use relight::sys::{Api, CallError};
use relight::{Commits, Context, Deadline, DurableHost, Error, Isolation, OnTimeout, Overdue};
use relight::{Result, kernels};
use std::ptr::null_mut;
use std::time::{Duration, Instant};
use support::common::*;

fn full_grid(context: &Context) -> u32 {
    let device = context.device();
    device.multiprocessors * (device.threads_per_multiprocessor / 1024).max(1)
}

/// Stays inside the driver, behind the running kernel.
fn block_in(call: &str, api: &Api, [stream, kernel]: [usize; 2]) -> Result<(), CallError> {
    let (mut address, none) = (0, null_mut());
    // SAFETY: the handles are alive inside the gate, and the kernel does nothing.
    unsafe {
        match call {
            "sync" => api.cuCtxSynchronize(),
            "free" => {
                api.cuMemAlloc_v2(&mut address, 64 << 20).and_then(|()| api.cuMemFree_v2(address))
            }
            "launch" => (0..20_000).try_for_each(|_| {
                api.cuLaunchKernel(kernel as _, 1, 1, 1, 1, 1, 1, 0, stream as _, none, none)
            }),
            _ => Ok(()),
        }
    }
}

pub fn a_kernel_that_fills_the_gpu_is_killed_whatever_another_thread_is_blocked_in() {
    let (context, _) = open(Isolation::Private);
    for call in ["nothing", "sync", "free", "launch"] {
        let (kit, heart) = (Kit::new(&context).unwrap(), DurableHost::<u64>::new(2).unwrap());
        let handles = [kit.stream.as_raw().unwrap() as usize, kit.nothing.as_raw().unwrap() as _];
        let (attached, start) = (heart.attach(&context).unwrap(), Instant::now());
        kit.spin_on(&attached, full_grid(&context), LONG).unwrap();
        eventually("the heart beats", || !kit.stream.is_idle().unwrap() && heart.get(0) > Some(0));
        std::thread::scope(|scope| {
            let blocked = scope.spawn(|| context.with_raw(|api| block_in(call, api, handles)));
            let deadline = Deadline::after(Duration::from_millis(200));
            assert_eq!(overdue(deadline.scope(|| kit.stream.synchronize())), Overdue::Killed);
            let (last_beat, cause) = (heart.get(0), context.fault().unwrap());
            std::thread::sleep(Duration::from_millis(100));
            assert!(start.elapsed() < LONG, "{call}: the kernel may have ended by itself");
            assert_eq!((heart.get(0), heart.is_suspect()), (last_beat, true));
            context.recover().unwrap();
            assert_works(&context);
            match blocked.join().unwrap() {
                Err(Error::Lost(fault)) => assert!(std::sync::Arc::ptr_eq(&fault, &cause)),
                other => assert!(other.is_ok() && call == "nothing", "{call}: {other:?}"),
            }
        });
    }
}

pub fn the_deadline_holds_when_the_launch_queue_is_full() {
    let (context, kit) = open(Isolation::Private);
    kit.spin(LONG).unwrap();
    let flood = || (0..100_000).try_for_each(|_| kit.launch_nothing());
    assert_eq!(overdue(Deadline::after(Duration::from_millis(200)).scope(flood)), Overdue::Killed);
    context.recover().unwrap();
    assert_works(&context);
}

pub fn a_kernel_that_polls_its_flag_keeps_its_context() {
    let (context, _) = open(Isolation::Shared);
    let kernel = context.load_module(kernels::COOPERATE).unwrap().function("cooperate_squares");
    assert_cooperates(&context, &kernel.unwrap());
}

/// `kernel` takes the arguments of `cooperate_squares`, and does what that does.
pub fn assert_cooperates(context: &Context, kernel: &relight::Function) {
    let (out, commits) = (DurableHost::<u64>::new(4000).unwrap(), Commits::new(4000).unwrap());
    let (squares, markers) = (out.attach(context).unwrap(), commits.attach(context).unwrap());
    let stream = context.create_stream().unwrap();
    let (flag, mut launch) = (stream.stop_flag().unwrap(), stream.launch(kernel));
    launch.arg(&flag).arg(&squares).arg(&markers).arg(4000u32).arg(1_000_000u64);
    // SAFETY: there is room for every chunk.
    unsafe { launch.run() }.unwrap();
    let deadline = Deadline::after(Duration::from_millis(200));
    assert_eq!(overdue(stream.synchronize_by(&deadline)), Overdue::Stopped);
    let done = commits.completed();
    assert!((1..4000).contains(&done.len()));
    assert!(done.iter().all(|&chunk| out.get(chunk) == Some((chunk * chunk) as u64)));
    assert_works(context);
}

pub fn the_shared_copy_says_still_running_until_a_trap_is_asked_for() {
    let (context, kit) = open(Isolation::Shared);
    kit.spin(LONG).unwrap();
    assert_eq!(overdue(kit.stream.synchronize_by(&soon())), Overdue::StillRunning);
    assert!(context.is_healthy());
    assert_eq!(
        overdue(kit.stream.synchronize_by(&soon().on_timeout(OnTimeout::Trap))),
        Overdue::Killed
    );
}
