//! What has finished, what was stopped, and when a buffer may be freed.

use crate::supervisor::supervise;
use crate::{BOTH, Lab};
use relight::Isolation::{Private, Shared};
use relight::{Context, Error, Job, Overdue, Policy, Stream, Supervisor};
use std::sync::Barrier;
use std::time::Duration;
use support::common::*;
use support::timeline::{self as checks, Squares, poll};

#[test]
fn whoever_sees_stopped_work_finish_is_told() {
    for isolation in BOTH {
        checks::whoever_sees_stopped_work_finish_is_told(&Lab::new().open(isolation).0);
    }
}

#[test]
fn a_thread_with_no_work_of_its_own_hears_of_a_stop_however_late() {
    let lab = Lab::new();
    let (context, kit) = lab.open(Private);
    let squares = Squares::new(&context).unwrap();
    squares.launch(Squares::MOST).unwrap();
    squares.stop_from_elsewhere();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            (0..1000).for_each(|value| assert_eq!(kit.echo(value).unwrap(), value));
            assert_eq!(overdue(kit.stream.to_vec(&squares.out)), Overdue::Stopped);
        });
    });
}

#[test]
fn a_write_to_a_part_of_a_buffer_does_not_hide_that_the_rest_was_stopped() {
    for is_whole in [false, true] {
        let lab = Lab::new();
        let (context, kit) = lab.open(Private);
        let squares = Squares::new(&context).unwrap();
        squares.launch(Squares::MOST).unwrap();
        squares.stop_from_elsewhere();
        let part = squares.out.slice(usize::from(!is_whole)..).unwrap();
        let patch = || {
            squares.stream.fill(part, 7).and_then(|()| squares.stream.synchronize())?;
            kit.stream.to_vec(&squares.out)
        };
        let read = on_another_thread(patch);
        match is_whole {
            true => assert_eq!(read.unwrap(), [7; Squares::MOST]),
            false => assert_eq!(overdue(read), Overdue::Stopped),
        }
    }
}

#[test]
fn work_that_builds_on_another_streams_stopped_work_is_not_a_success() {
    for is_automatic in [true, false] {
        let lab = Lab::new();
        let context = lab.builder(Private).order_streams(is_automatic).build().unwrap();
        let (squares, kit) = (Squares::new(&context).unwrap(), Kit::new(&context).unwrap());
        let consume = |stream: &Stream| {
            // SAFETY: the kernel writes the buffer's first value.
            unsafe { stream.launch(&kit.put).arg(&squares.out).arg(1u64).run() }
        };
        squares.launch(Squares::MOST).unwrap();
        squares.stop_from_elsewhere();
        // This runs whole, but on partial results.
        consume(&squares.stream).unwrap();
        let ordered = match is_automatic {
            true => Ok(()),
            false => kit.stream.wait_event(&squares.stream.record_event().unwrap()),
        };
        let finish = || consume(&kit.stream).and_then(|()| kit.stream.synchronize());
        assert_eq!(overdue(ordered.and_then(|()| finish())), Overdue::Stopped);
        finish().unwrap();
    }
}

#[test]
fn a_kernel_that_outlasts_its_flag_does_not_leave_it_up() {
    checks::a_kernel_that_outlasts_its_flag_does_not_leave_it_up(&Lab::new().open(Shared).0);
}

#[test]
fn a_job_whose_kernel_a_neighbours_deadline_stopped_is_run_again() {
    [true, false].into_iter().for_each(stop_a_neighbours_job);
}

/// Unless the job `reads` its results, only the supervisor waits for them.
fn stop_a_neighbours_job(reads: bool) {
    let (lab, meeting) = (Lab::new(), Barrier::new(2));
    let supervisor = Supervisor::new(lab.builder(Private), Policy::new(), Squares::new).unwrap();
    let mut runs = 0;
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let mut is_first = true;
            supervisor.run_job(&Job::new("hasty").deadline(Duration::from_secs(1)), |_, squares| {
                if !std::mem::take(&mut is_first) {
                    return Ok(());
                }
                meeting.wait();
                let waited = squares.stream.synchronize();
                meeting.wait();
                waited
            })
        });
        let counted = supervisor.run(|_, squares| {
            runs += 1;
            squares.launch(if runs == 1 { Squares::MOST } else { 10 })?;
            if runs == 1 {
                meeting.wait();
                meeting.wait();
            }
            if reads { squares.count() } else { Ok(10) }
        });
        assert_eq!((counted.unwrap(), runs), (10, 2));
    });
}

/// How many buffers from pools have not been freed.
fn pooled(context: &Context) -> usize {
    context.inventory().objects.get("pool-memory").copied().unwrap_or(0)
}

#[test]
fn a_free_on_one_stream_follows_the_work_of_another() {
    let lab = Lab::new();
    let (context, kit) = lab.open(Private);
    let (stream, pool) = (context.create_stream().unwrap(), context.create_pool(0).unwrap());
    let buffer = stream.alloc_from::<u8>(&pool, 64).unwrap();
    stream.synchronize().and(kit.spin(Duration::from_secs(1))).unwrap();
    kit.stream.fill(&buffer, 1).and(stream.free(buffer)).and(stream.synchronize()).unwrap();
    assert_eq!(pooled(&context), 1);
    context.synchronize().unwrap();
    assert_eq!(pooled(&context), 0);
}

#[test]
fn a_free_waits_for_all_work_only_if_the_address_was_handed_out() {
    let lab = Lab::new();
    let (context, kit) = lab.open(Private);
    let (stream, pool) = (context.create_stream().unwrap(), context.create_pool(0).unwrap());
    let [hidden, exposed] = [(); 2].map(|()| stream.alloc_from::<u64>(&pool, 1).unwrap());
    stream.synchronize().and(kit.spin(Duration::from_secs(1))).unwrap();
    kit.put_at(exposed.address(), 1).unwrap();
    drop((hidden, exposed));
    stream.synchronize().unwrap();
    assert_eq!(pooled(&context), 1);
    poll(|| kit.stream.is_idle()).and(stream.synchronize()).unwrap();
    assert_eq!(pooled(&context), 0);
}

#[test]
fn a_busy_stream_holds_up_no_allocation() {
    let lab = Lab::new();
    let (context, _) = lab.open(Private);
    lab.sim.twin("fault_hang", &[8, 8], |_| Ok(relight::sim::Progress::Running));
    checks::a_busy_stream_holds_up_no_allocation(&context, |kit| kit.spin(LONG).unwrap());
}

#[test]
fn finished_streams_are_given_back() {
    checks::finished_streams_are_given_back(&Lab::new().open(Private).0, 2000);
}

#[test]
fn ordered_streams_see_each_others_writes() {
    let lab = Lab::new();
    let context = lab.builder(Private).order_streams(true).build().unwrap();
    checks::ordered_streams_see_each_others_writes(&context);
}

#[test]
fn a_private_context_refuses_memory_of_the_shared_copy() {
    let lab = Lab::new();
    let [shared, private] = BOTH.map(|isolation| Context::new(&lab.driver, isolation).unwrap());
    checks::a_private_context_refuses_memory_of_the_shared_copy(&private, &shared);
}

#[test]
fn an_old_stream_is_stale_even_with_a_new_buffer() {
    let lab = Lab::new();
    let (context, kit) = lab.open(Private);
    context.renew().unwrap();
    let buffer = context.alloc(1).unwrap();
    assert!(matches!(kit.stream.fill(&buffer, 1u8), Err(Error::Stale { .. })));
}

#[test]
fn a_buffer_from_before_a_supervisors_recovery_is_always_stale() {
    let lab = Lab::new();
    let supervisor = supervise(&lab, Policy::new().standbys(1));
    let old = supervisor.run(|context, _| context.alloc::<u64>(1)).unwrap();
    // The old context cannot be torn down yet.
    let held = lab.sim.hold("cuMemFree_v2");
    assert!(supervisor.run(|_, kit| kit.fault()).unwrap_err().is_blamed());
    let read = || supervisor.run(|_, kit| Ok(kit.stream.to_vec(&old))).unwrap();
    assert!(matches!(read(), Err(Error::Stale { .. })));
    drop(held);
    eventually("it is torn down", || lab.sim.private_copies() <= 2);
    assert!(matches!(read(), Err(Error::Stale { .. })));
}
