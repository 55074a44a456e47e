//! Deadlines, cancellation, kills, and threads that are blocked inside the driver.

use crate::{BOTH, Lab};
use relight::Isolation::{Private, Shared};
use relight::sys::*;
use relight::{Action, Cancel, Cause, Commits, Context, Deadline, DurableHost, Error};
use relight::{OnTimeout, Overdue, kernels};
use std::sync::Arc;
use std::time::Duration;
use support::common::*;

/// Starts the cooperating kernel, one chunk a millisecond for 4 s.
fn squares(context: &Context, kit: &Kit) -> (DurableHost<u64>, Commits) {
    let (out, commits) = (DurableHost::new(4000).unwrap(), Commits::new(4000).unwrap());
    let kernel =
        context.load_module(kernels::COOPERATE).unwrap().function("cooperate_squares").unwrap();
    let (flag, values, markers) =
        (kit.stream.stop_flag(), out.attach(context), commits.attach(context));
    let (flag, values, markers) = (flag.unwrap(), values.unwrap(), markers.unwrap());
    // SAFETY: both buffers have room for every chunk.
    unsafe {
        kit.stream
            .launch(&kernel)
            .arg(&flag)
            .arg(&values)
            .arg(&markers)
            .arg(4000u32)
            .arg(1_000_000u64)
            .run()
    }
    .unwrap();
    eventually("a chunk is done", || {
        !kit.stream.is_idle().unwrap() && !commits.completed().is_empty()
    });
    (out, commits)
}

#[test]
fn a_kernel_that_polls_its_flag_is_stopped_and_the_context_survives() {
    for isolation in BOTH {
        let lab = Lab::new();
        let (context, kit) = lab.open(isolation);
        let (out, commits) = squares(&context, &kit);
        assert_eq!(overdue(kit.stream.synchronize_by(&soon().grace(LONG))), Overdue::Stopped);
        let done = commits.completed();
        assert!(done.len() < 4000 && done.iter().all(|&at| out.get(at) == Some((at * at) as u64)));
        assert!(context.is_healthy() && !out.is_suspect());
        // The flag is down again, so the next kernel runs on.
        squares(&context, &kit);
        assert_eq!(overdue(kit.stream.synchronize_by(&soon().grace(LONG))), Overdue::Stopped);
    }
}

#[test]
fn a_kernel_that_polls_nothing_is_killed_and_its_finished_output_stays() {
    let lab = Lab::new();
    let ((context, kit), out) = (lab.open(Private), DurableHost::<u64>::new(3).unwrap());
    let attached = out.attach(&context).unwrap();
    kit.put_at(attached.address() + 8, 11).unwrap();
    kit.spin_on(&attached, 1, LONG).and(kit.put_at(attached.address() + 16, 22)).unwrap();
    assert_eq!(overdue(kit.stream.synchronize_by(&soon())), Overdue::Killed);
    assert_eq!((&out.to_vec()[1..], out.is_suspect()), (&[11, 0][..], true));
    let fault = context.fault().unwrap();
    assert_eq!((fault.cause, &*fault.suspects[1].kernel), (Cause::Killed, "fault_hang"));
    context.recover().unwrap();
    assert_works(&context);
}

#[test]
fn a_flag_that_is_ignored_is_followed_by_the_kill() {
    let lab = Lab::new();
    let (_context, kit) = lab.open(Private);
    kit.stream.stop_flag().and(kit.spin(LONG)).unwrap();
    assert_eq!(overdue(kit.stream.synchronize_by(&soon())), Overdue::Killed);
}

#[test]
fn on_the_shared_copy_a_kernel_is_still_running_unless_a_trap_is_asked_for() {
    let lab = Lab::new();
    let (context, kit) = lab.open(Shared);
    kit.spin(LONG).unwrap();
    assert_eq!(overdue(kit.stream.synchronize_by(&soon())), Overdue::StillRunning);
    assert_eq!(overdue(soon().scope(|| context.load_module(kernels::WORK))), Overdue::StillRunning);
    assert!(context.is_healthy());
    assert_eq!(
        overdue(kit.stream.synchronize_by(&soon().on_timeout(OnTimeout::Trap))),
        Overdue::Killed
    );
    assert_eq!(
        (context.fault().unwrap().cause, context.probe().action),
        (Cause::Killed, Action::NewProcess)
    );
}

#[test]
fn a_deadline_can_leave_the_kernel_alone() {
    let lab = Lab::new();
    let (_context, kit) = lab.open(Private);
    kit.spin(Duration::from_millis(200)).unwrap();
    let now = Deadline::after(Duration::ZERO).on_timeout(OnTimeout::Leave);
    assert_eq!(overdue(kit.stream.synchronize_by(&now)), Overdue::StillRunning);
    assert_eq!(kit.echo(2).unwrap(), 2);
}

#[test]
fn under_mps_a_kill_needs_opting_in() {
    for (opted_in, outcome) in [(false, Overdue::StillRunning), (true, Overdue::Killed)] {
        let lab = Lab::new();
        lab.sim.set_attribute(CU_DEVICE_ATTRIBUTE_MPS_ENABLED, 1);
        let context = lab.builder(Private).kill_under_mps(opted_in).build().unwrap();
        let kit = Kit::new(&context).unwrap();
        kit.spin(Duration::from_secs(1)).unwrap();
        assert_eq!(overdue(kit.stream.synchronize_by(&soon())), outcome);
    }
}

#[test]
fn the_deadline_holds_when_a_hung_kernel_fills_the_launch_queue() {
    for (isolation, outcome) in [(Private, Overdue::Killed), (Shared, Overdue::StillRunning)] {
        let lab = Lab::new();
        let (context, kit) = lab.open(isolation);
        kit.spin(LONG).unwrap();
        let flood = || (0..100_000).try_for_each(|_| kit.launch_nothing());
        assert_eq!(overdue(Deadline::after(Duration::from_millis(300)).scope(flood)), outcome);
        assert!(lab.sim.calls_to("cuLaunchKernel") < 1000);
        soon().scope(|| context.close()).unwrap();
    }
}

#[test]
fn a_loop_of_short_kernels_ends_at_the_deadline() {
    let lab = Lab::new();
    let (context, kit) = lab.open(Private);
    let endless = || (0..).try_for_each(|turn| kit.echo(turn).map(drop));
    assert_eq!(overdue(soon().scope(endless)), Overdue::Stopped);
    assert!(context.is_healthy());
}

#[test]
fn a_signal_cancels_a_wait_and_nothing_is_freed_under_the_kernel() {
    let lab = Lab::new();
    let ((context, kit), flag) = (lab.open(Private), Arc::default());
    signal_hook::flag::register(signal_hook::consts::SIGUSR1, Arc::clone(&flag)).unwrap();
    let heart = context.alloc(1).unwrap();
    kit.spin_on(&heart, 1, Duration::from_secs(1)).unwrap();
    let waited = std::thread::scope(|scope| {
        scope.spawn(|| signal_hook::low_level::raise(signal_hook::consts::SIGUSR1));
        kit.stream.synchronize_by(&Deadline::never().or_cancel(&Cancel::from(flag)))
    });
    assert!(matches!(waited, Err(Error::Cancelled)));
    drop(heart);
    assert_eq!(lab.sim.calls_to("cuMemFree_v2"), 0);
    assert_eq!((kit.echo(1).unwrap(), lab.sim.calls_to("cuMemFree_v2")), (1, 1));
}

#[test]
fn a_thread_blocked_in_the_driver_neither_stalls_recovery_nor_hears_of_success() {
    let lab = Lab::new();
    let (context, kit) = lab.open(Private);
    let (held, polls) = (lab.sim.hold("cuCtxSynchronize"), lab.sim.calls_to("cuStreamQuery"));
    kit.spin(LONG).unwrap();
    std::thread::scope(|scope| {
        // SAFETY: it takes no arguments.
        let blocked = scope.spawn(|| context.with_raw(|api| unsafe { api.cuCtxSynchronize() }));
        let polling = scope.spawn(|| kit.stream.synchronize());
        eventually("both wait", || held.has_caught() && lab.sim.calls_to("cuStreamQuery") > polls);
        let timeout = kit.stream.synchronize_by(&soon()).unwrap_err();
        let teardown = context.recover().unwrap().teardown.unwrap();
        assert!(!teardown.finished);
        assert_has(&teardown.leaked[0], "a thread is still inside");
        assert_works(&context);
        assert_eq!(lab.sim.private_copies(), 2);
        drop(held);
        for waiter in [blocked, polling] {
            let Err(Error::Lost(fault)) = waiter.join().unwrap() else { panic!("it was not told") };
            assert!(Arc::ptr_eq(&fault, timeout.fault().unwrap()));
        }
    });
    eventually("the old copy is reclaimed", || lab.sim.private_copies() == 1);
}

#[test]
fn a_thread_that_is_itself_blocked_still_has_its_deadline_kept() {
    let lab = Lab::new();
    let (context, kit) = lab.open(Private);
    kit.spin(LONG).unwrap();
    assert_eq!(overdue(soon().scope(|| context.load_module(kernels::WORK))), Overdue::Killed);
}

#[test]
fn a_wait_whose_query_is_held_in_the_driver_still_has_its_deadline_kept() {
    let lab = Lab::new();
    let (context, kit) = lab.open(Private);
    kit.spin(LONG).unwrap();
    let held = lab.sim.hold("cuStreamQuery");
    std::thread::scope(|scope| {
        let waiter = scope.spawn(|| kit.stream.synchronize_by(&soon()));
        eventually("the kill", || !context.is_healthy());
        drop(held);
        assert_eq!(overdue(waiter.join().unwrap()), Overdue::Killed);
    });
}

#[test]
fn a_teardown_that_never_returns_gives_a_verdict_by_the_deadline() {
    let lab = Lab::new();
    let (context, kit) = lab.open(Shared);
    kit.fault().unwrap_err();
    let held = lab.sim.hold("cuCtxDestroy_v2");
    let Err(Error::Unrecovered(report)) = soon().scope(|| context.recover()) else {
        panic!("it recovered")
    };
    assert_eq!(report.verdict.action, Action::NewProcess);
    assert!(!report.teardown.unwrap().finished);
    drop(held);
    eventually("the teardown ends after all", || lab.sim.device_bytes() == 0);
}

#[test]
fn a_private_teardown_that_never_returns_does_not_stop_recovery() {
    let lab = Lab::new();
    let (context, kit) = lab.open(Private);
    kit.fault().unwrap_err();
    let _held = lab.sim.hold("cuMemFree_v2");
    let report = Deadline::after(Duration::from_secs(1)).scope(|| context.recover()).unwrap();
    assert!(!report.teardown.unwrap().finished);
    assert_eq!(context.probe().action, Action::Continue);
}

#[test]
fn a_start_that_never_returns_is_given_up_and_cleaned_up() {
    let lab = Lab::new();
    let held = lab.sim.hold("cuCtxCreate_v2");
    assert_eq!(overdue(soon().scope(|| lab.builder(Private).build())), Overdue::StillRunning);
    eventually("it is inside", || held.has_caught());
    drop(held);
    eventually("the late context is torn down", || lab.sim.private_copies() == 0);
}

#[test]
fn closing_waits_for_short_work_and_kills_long_work() {
    for (time, is_killed) in [(Duration::from_millis(20), false), (LONG, true)] {
        let lab = Lab::new();
        let ((context, kit), out) = (lab.open(Private), DurableHost::<u64>::new(1).unwrap());
        let attached = out.attach(&context).unwrap();
        kit.spin(time).and(kit.put_at(attached.address(), 5)).unwrap();
        let report = Deadline::after(Duration::from_secs(2)).scope(|| context.close()).unwrap();
        assert!(report.finished && report.leaked.is_empty());
        assert_eq!((out.get(0) == Some(0), out.is_suspect()), (is_killed, is_killed));
    }
}
