//! Awaiting jobs, streams and events.

use super::{FOR_EVER, supervise};
use crate::Lab;
use futures_lite::future::poll_once;
use relight::Isolation::Private;
use relight::{Cancel, Commits, Context, Deadline, Error, Failure, Job, Overdue, Policy, kernels};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;
use support::common::*;

type Fallible<T> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

#[test]
fn tasks_on_one_thread_await_a_hundred_jobs_and_only_the_bad_ones_fail() {
    let lab = Lab::new();
    let supervisor = supervise(&lab, Policy::new().standbys(1).threads(4));
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    let spawn = |number: u64| {
        runtime.spawn(supervisor.spawn(
            &Job::new(""),
            move |context: &Context, kit: &Kit| -> Fallible<u64> {
                let cell = context.alloc::<u64>(1)?;
                kit.put_at(if number % 25 == 3 { 8 } else { cell.address() }, number)?;
                Ok(kit.stream.to_vec(&cell)?[0])
            },
        ))
    };
    let tasks: Vec<_> = (0..100).map(spawn).collect();
    for (number, task) in (0..).zip(tasks) {
        let outcome = runtime
            .block_on(task)
            .unwrap()
            .map_err(|it| it.downcast::<Failure>().unwrap().is_blamed());
        assert_eq!(outcome, if number % 25 == 3 { Err(true) } else { Ok(number) });
    }
}

#[test]
fn dropping_a_jobs_future_cancels_it_whether_it_has_begun_or_not() {
    let (lab, begun) = (Lab::new(), [(); 2].map(|()| Arc::new(AtomicBool::new(false))));
    let supervisor = supervise(&lab, Policy::new().threads(1));
    let [running, queued] = begun.clone().map(|has_begun| {
        supervisor.spawn(&Job::new(""), move |context, _| -> Fallible<()> {
            let kit = Kit::new(context)?;
            kit.spin(FOR_EVER)?;
            has_begun.store(true, SeqCst);
            Ok(kit.stream.synchronize()?)
        })
    });
    eventually("the first begins", || begun[0].load(SeqCst));
    drop((queued, running));
    let next = patient()
        .scope(|| supervisor.spawn(&Job::new(""), |_, kit| kit.echo(9).map_err(Failure::Failed)));
    assert_eq!((block_on(next).unwrap(), begun[1].load(SeqCst)), (9, false));
    let counters = supervisor.control().counters();
    assert_eq!((counters.jobs, counters.faults), (3, 0));
    Deadline::after(Duration::from_secs(2)).scope(|| drop(supervisor));
}

#[test]
fn a_future_ends_if_its_job_panics_or_its_supervisor_has_gone() {
    let lab = Lab::new();
    let supervisor = supervise(&lab, Policy::new().threads(1));
    let panic = |_: &Context, _: &Kit| -> Result<(), Failure> {
        std::panic::resume_unwind(Box::new("boom"))
    };
    assert_has(block_on(supervisor.spawn(&Job::new(""), panic)).unwrap_err(), "panicked: boom");
    let outlast = |context: &Context, _: &Kit| {
        eventually("the closing", || !context.is_healthy());
        Ok::<(), Failure>(())
    };
    let futures = [(); 2].map(|()| supervisor.spawn(&Job::new(""), outlast));
    drop(supervisor);
    for future in futures {
        assert_has(block_on(future).unwrap_err(), "closed");
    }
}

#[test]
fn awaiting_a_stream_or_an_event_gives_the_end_of_its_work_or_its_fault() {
    let lab = Lab::new();
    let (_context, kit) = lab.open(Private);
    kit.spin(Duration::from_millis(50)).unwrap();
    block_on(kit.stream.finished().unwrap()).unwrap();
    assert!(kit.stream.is_idle().unwrap());
    kit.spin(Duration::from_millis(50)).unwrap();
    let faulted = kit.put_at(8, 1).and_then(|()| block_on(kit.stream.record_event()?));
    assert!(faulted.unwrap_err().is_sticky());
}

#[test]
fn an_awaited_stream_obeys_its_cancel_and_its_deadline_and_dropping_it_stops_nothing() {
    let (lab, cancel) = (Lab::new(), Cancel::new());
    let (context, kit) = lab.open(Private);
    kit.spin(FOR_EVER).unwrap();
    let mut cancelled =
        Deadline::never().or_cancel(&cancel).scope(|| kit.stream.finished()).unwrap();
    assert!(block_on(poll_once(&mut cancelled)).is_none());
    assert!(block_on(poll_once(kit.stream.finished().unwrap())).is_none());
    cancel.cancel();
    assert!(matches!(block_on(cancelled), Err(Error::Cancelled)) && context.is_healthy());
    let event = kit.stream.record_event().unwrap();
    assert_eq!(overdue(block_on(soon().scope(|| event.into_future()))), Overdue::Killed);
}

#[test]
fn every_future_of_stopped_work_is_told_though_they_share_a_thread() {
    let lab = Lab::new();
    let (context, kit) = lab.open(Private);
    let kernel =
        context.load_module(kernels::COOPERATE).unwrap().function("cooperate_squares").unwrap();
    let (flag, markers) =
        (kit.stream.stop_flag().unwrap(), Commits::new(1).unwrap().attach(&context).unwrap());
    let mut launch = kit.stream.launch(&kernel);
    launch.arg(&flag).arg(&kit.cell).arg(&markers).arg(1u32).arg(FOR_EVER.as_nanos() as u64);
    // SAFETY: there is room for the one chunk.
    unsafe { launch.run() }.unwrap();
    let early = kit.stream.finished().unwrap();
    assert_eq!(overdue(kit.stream.synchronize_by(&soon().grace(FOR_EVER))), Overdue::Stopped);
    for future in [early, kit.stream.finished().unwrap()] {
        assert_eq!(overdue(block_on(future)), Overdue::Stopped);
    }
    kit.launch_nothing().unwrap();
    block_on(kit.stream.finished().unwrap()).unwrap();
}
