//! Helper threads, cancellation, the caller's deadline and the caller's errors.

use super::{FOR_EVER, assert_serves, supervise};
use crate::Lab;
use relight::{Cancel, Context, Deadline, Error, Failure, Job, Overdue, Policy, Supervisor};
use std::sync::Barrier;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::scope;
use std::time::Duration;
use support::common::*;

/// Runs `work` while a job that does nothing is running too, until that job's context is lost.
fn beside_a_job<T>(supervisor: &Supervisor<Kit>, work: impl FnOnce() -> T) -> T {
    let (has_begun, is_over) = (AtomicBool::new(false), AtomicBool::new(false));
    let linger = |context: &Context, _: &Kit| {
        if !has_begun.swap(true, SeqCst) {
            eventually("the end", || is_over.load(SeqCst) || !context.is_healthy());
        }
        Ok(())
    };
    scope(|threads| {
        threads.spawn(|| supervisor.run(linger).unwrap());
        eventually("the other job begins", || has_begun.load(SeqCst));
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
        is_over.store(true, SeqCst);
        outcome.unwrap()
    })
}

#[test]
fn a_job_answers_for_what_its_helper_thread_launches() {
    let lab = Lab::new();
    let supervisor = supervise(&lab, Policy::new());
    let bad = || supervisor.run(|_, kit| on_another_thread(|| kit.put_at(8, 1)));
    assert!(beside_a_job(&supervisor, bad).unwrap_err().is_blamed());
    assert_serves(&supervisor);
}

#[test]
fn a_job_is_not_blamed_for_a_thread_that_an_earlier_job_left_behind() {
    let lab = Lab::new();
    let supervisor = supervise(&lab, Policy::new());
    let mut stray = Some(supervisor.run(|context, _| Kit::new(context)).unwrap());
    let good = supervisor.run(|_, kit| {
        stray.take().map_or(Ok(()), |stray| on_another_thread(|| stray.put_at(8, 1)))?;
        kit.echo(4)
    });
    assert_eq!((good.unwrap(), supervisor.control().counters().faults), (4, 1));
}

#[test]
fn a_helper_thread_may_call_the_supervisor_even_while_its_job_is_run_again_alone() {
    let lab = Lab::new();
    let (supervisor, meeting) = (supervise(&lab, Policy::new()), Barrier::new(2));
    let mut firsts = [true; 2];
    let [good, bad] = firsts.each_mut();
    scope(|threads| {
        threads.spawn(|| {
            let fault = |_: &Context, kit: &Kit| {
                if std::mem::take(bad) {
                    meeting.wait();
                    return kit.fault();
                }
                Ok(())
            };
            supervisor.run(fault).unwrap();
        });
        let nested = supervisor.run(|context, _| {
            if std::mem::take(good) {
                // Unfinished work of its own is what has it run again alone.
                let kit = Kit::new(context)?;
                kit.spin(FOR_EVER)?;
                meeting.wait();
                kit.stream.synchronize()?;
            }
            let inner = || patient().scope(|| supervisor.run(|_, kit| kit.echo(6)));
            Ok([on_another_thread(inner).unwrap(), on_another_thread(inner).unwrap()])
        });
        assert_eq!(nested.unwrap(), [6, 6]);
    });
}

#[test]
fn a_rerun_that_the_callers_deadline_cuts_short_is_not_blamed() {
    let lab = Lab::new();
    let (supervisor, mut attempts) = (supervise(&lab, Policy::new().standbys(1)), 0);
    let long_job = |_: &Context, kit: &Kit| {
        attempts += 1;
        if attempts == 1 {
            on_another_thread(|| supervisor.run(|_, kit| kit.fault())).unwrap_err();
        }
        kit.spin(FOR_EVER)
    };
    match Deadline::after(Duration::from_secs(2)).scope(|| supervisor.run(long_job)) {
        // On a slow machine the time may be up before the rerun begins.
        Err(Failure::Failed(_) | Failure::Unavailable(_)) => {}
        other => panic!("{other:?}"),
    }
}

/// Runs a job that is cancelled while `launch`'s kernel is still running on a stream of its own.
fn cancel_after(
    supervisor: &Supervisor<Kit>,
    job: &Job<'_>,
    launch: fn(&Kit) -> relight::Result<()>,
) {
    let cancel = Cancel::new();
    let cancelled = Deadline::never().or_cancel(&cancel).scope(|| {
        supervisor.run_job(job, |context, _| {
            launch(&Kit::new(context)?)?;
            cancel.cancel();
            Ok(())
        })
    });
    assert!(matches!(cancelled, Err(Failure::Failed(Error::Cancelled))), "{cancelled:?}");
}

#[test]
fn the_next_job_does_not_wait_for_a_cancelled_one() {
    let lab = Lab::new();
    let supervisor = supervise(&lab, Policy::new());
    cancel_after(&supervisor, &Job::new(""), |kit| kit.spin(LONG * 100));
    patient().scope(|| assert_serves(&supervisor));
    assert_eq!(supervisor.control().counters().faults, 0);
    Deadline::after(Duration::from_secs(2)).scope(|| drop(supervisor));
}

#[test]
fn a_cancelled_jobs_kernel_is_killed_at_its_deadline_and_nobody_is_blamed() {
    let lab = Lab::new();
    let (supervisor, mut is_first) = (supervise(&lab, Policy::new()), true);
    cancel_after(&supervisor, &Job::new("").deadline(LONG / 2), |kit| kit.spin(FOR_EVER));
    let is_lost = || supervisor.control().counters().faults == 1;
    let bystander = supervisor.run(|_, kit| {
        if std::mem::take(&mut is_first) {
            eventually("the kill", is_lost);
        }
        kit.echo(2)
    });
    assert_eq!(bystander.unwrap(), 2);
}

#[derive(Debug)]
enum Mine {
    Refused(u32),
    Gpu(Error),
    Supervisor(Failure),
}

impl From<Failure> for Mine {
    fn from(failure: Failure) -> Mine {
        Mine::Supervisor(failure)
    }
}

#[test]
fn a_job_returns_the_callers_error_unless_it_faulted_or_overran() {
    let lab = Lab::new();
    let supervisor = supervise(&lab, Policy::new());
    let run = |limit, work: fn(&Kit) -> Result<u64, Mine>| {
        supervisor.try_run(&Job::new("").deadline(limit), |_, kit| work(kit))
    };
    assert!(matches!(run(FOR_EVER, |kit| kit.echo(3).map_err(Mine::Gpu)), Ok(3)));
    assert!(matches!(run(FOR_EVER, |_| Err(Mine::Refused(7))), Err(Mine::Refused(7))));
    let mistake = run(FOR_EVER, |kit| kit.cell.slice(9..).map(|_| 0).map_err(Mine::Gpu));
    assert!(matches!(mistake, Err(Mine::Gpu(Error::Invalid(_)))));
    let faulted =
        run(FOR_EVER, |kit| kit.put_at(8, 1).map_err(Mine::Gpu).and(Err(Mine::Refused(0))));
    assert!(matches!(
        faulted,
        Err(Mine::Supervisor(Failure::Blamed { error: Error::Lost(_), .. }))
    ));
    let hang = |kit: &Kit| kit.spin(FOR_EVER).and_then(|()| kit.echo(1)).map_err(Mine::Gpu);
    match run(Duration::from_millis(500), hang) {
        Err(Mine::Supervisor(Failure::Blamed { error, .. })) => {
            assert_eq!(overdue::<()>(Err(error)), Overdue::Killed);
        }
        other => panic!("{other:?}"),
    }
    let counters = supervisor.control().counters();
    assert_eq!((counters.jobs, counters.succeeded, counters.blamed), (5, 1, 2));
}
