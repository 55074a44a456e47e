//! When a deadline kills, and what it then reports.

use crate::Lab;
use crate::supervisor::supervise;
use relight::Isolation::Private;
use relight::{Cause, Deadline, Error, Job, Overdue, Policy, kernels};
use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;
use support::common::*;
use support::timeline::poll;

/// Far longer than the watchdog takes to act.
const A_WHILE: Duration = Duration::from_millis(500);

#[test]
fn a_slow_compilation_times_out_and_an_idle_context_survives_it() {
    for has_polled in [true, false] {
        let lab = Lab::new();
        let (context, kit) = lab.open(Private);
        kit.stream.fill(&kit.cell, 1).unwrap();
        if has_polled {
            let event = kit.stream.record_event().unwrap();
            poll(|| event.is_reached()).unwrap();
        }
        let (held, before) = (lab.sim.hold("cuModuleLoadDataEx"), context.inventory());
        let loaded = soon().scope(|| context.load_module(kernels::WORK));
        assert_eq!(overdue(loaded), Overdue::StillRunning);
        std::thread::sleep(A_WHILE);
        drop(held);
        assert_eq!(kit.echo(2).unwrap(), 2);
        eventually("the late module is unloaded", || {
            // If it arrived while the echo ran, a later wait is what releases it.
            context.synchronize().unwrap();
            lab.sim.calls_to("cuModuleUnload") == 1 && context.inventory() == before
        });
    }
}

/// A launch waits for its own kernel under `CUDA_LAUNCH_BLOCKING`.
#[test]
fn a_launch_that_does_not_return_is_killed() {
    let lab = Lab::new();
    let (context, kit) = lab.open(Private);
    let held = lab.sim.hold("cuLaunchKernel");
    std::thread::scope(|scope| {
        let launcher = scope.spawn(|| Deadline::after(A_WHILE).scope(|| kit.spin(LONG)));
        eventually("the kill", || !context.is_healthy());
        drop(held);
        assert_eq!(overdue(launcher.join().unwrap()), Overdue::Killed);
    });
}

#[test]
fn an_incomplete_cut_off_is_not_called_a_kill() {
    let lab = Lab::new();
    let (context, kit) = lab.open(Private);
    lab.sim.fail_cut_offs(true);
    kit.spin(LONG).unwrap();
    let error = kit.stream.synchronize_by(&soon()).unwrap_err();
    assert!(error.is_sticky() && !context.is_healthy());
    assert_eq!(overdue::<()>(Err(error)), Overdue::StillRunning);
    lab.sim.fail_cut_offs(false);
}

#[test]
fn lent_memory_comes_back_only_once_the_cut_off_is_complete() {
    let (lab, may_return) = (Lab::new(), AtomicBool::new(false));
    let ((context, kit), mut values) = (lab.open(Private), vec![0u8; 1 << 20]);
    let too_large_to_stage = context.alloc(values.len()).unwrap();
    let (reader, held) = (context.create_stream().unwrap(), lab.sim.hold("cuStreamSynchronize"));
    lab.sim.fail_cut_offs(true);
    std::thread::scope(|scope| {
        let read = scope
            .spawn(|| (reader.read(&mut values, &too_large_to_stage), may_return.load(SeqCst)));
        eventually("the memory is lent", || held.has_caught());
        kit.spin(LONG).and_then(|()| kit.stream.synchronize_by(&soon())).unwrap_err();
        drop(held);
        std::thread::sleep(A_WHILE);
        may_return.store(true, SeqCst);
        lab.sim.fail_cut_offs(false);
        assert!(matches!(read.join().unwrap(), (Err(Error::Lost(_)), true)));
    });
}

#[test]
fn a_fault_that_came_before_the_kill_is_what_the_overdue_call_reports() {
    let lab = Lab::new();
    let ((context, kit), held) = (lab.open(Private), lab.sim.hold("cuCtxSynchronize"));
    let deadline = Deadline::after(A_WHILE);
    // SAFETY: it takes no arguments.
    let block = || context.with_raw(|api| unsafe { api.cuCtxSynchronize() });
    std::thread::scope(|scope| {
        let blocked = scope.spawn(|| deadline.scope(block));
        eventually("it is inside", || held.has_caught());
        kit.fault().unwrap_err();
        std::thread::sleep(A_WHILE * 2);
        drop(held);
        let outcome = blocked.join().unwrap();
        assert!(matches!(outcome, Err(Error::Lost(fault)) if fault.cause == Cause::Sticky));
    });
}

#[test]
fn a_job_that_was_killed_beside_another_is_said_to_have_been_killed() {
    let (lab, meeting) = (Lab::new(), Barrier::new(2));
    let supervisor = supervise(&lab, Policy::new());
    let mut firsts = [true; 2];
    let [good, bad] = firsts.each_mut();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let outlast = |context: &relight::Context, _: &Kit| {
                if std::mem::take(good) {
                    meeting.wait();
                    eventually("the kill", || !context.is_healthy());
                }
                Ok(())
            };
            supervisor.run(outlast).unwrap()
        });
        let hang = |_: &relight::Context, kit: &Kit| {
            if std::mem::take(bad) {
                meeting.wait();
            }
            kit.spin(LONG)
        };
        let failure =
            Deadline::after(A_WHILE).scope(|| supervisor.run_job(&Job::new("hang"), hang));
        let message = failure.unwrap_err().to_string();
        assert!(message.contains("killed") && !message.contains("still usable"), "{message}");
    });
}

#[test]
fn a_supervisor_says_what_its_teardowns_leaked() {
    let lab = Lab::new();
    let (supervisor, held) = (supervise(&lab, Policy::new()), lab.sim.hold("cuCtxSynchronize"));
    let context = supervisor.run(|context, _| Ok(context.clone())).unwrap();
    std::thread::scope(|scope| {
        // SAFETY: it takes no arguments.
        scope.spawn(|| context.with_raw(|api| unsafe { api.cuCtxSynchronize() }));
        eventually("it is inside", || held.has_caught());
        assert!(supervisor.run(|_, kit| kit.fault()).unwrap_err().is_blamed());
        eventually("the teardown is counted", || supervisor.control().counters().leaks == 1);
        drop(held);
    });
    assert_has(&supervisor.control().counters().leaked[0], "a thread is still inside");
}
