//! Forking and joining streams, live and in a capture, and finding a handle's context.

use crate::{Lab, in_both_isolations};
use relight::Isolation::{Private, Shared};
use relight::sim::Progress;
use relight::sys::CU_STREAM_CAPTURE_MODE_RELAXED;
use relight::{Error, Overdue};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use support::common::*;
use support::operations as checks;
use support::timeline::Squares;

#[test]
fn forks_and_joins_order_streams_and_graphs() {
    in_both_isolations(checks::forks_and_joins_order_streams_and_graphs);
}

#[test]
fn a_failed_capture_with_branches_leaves_nothing() {
    in_both_isolations(checks::a_failed_capture_with_branches_leaves_nothing);
}

#[test]
fn a_fork_runs_beside_what_its_parent_queues_next() {
    let (lab, may_end) = (Lab::new(), Arc::new(AtomicBool::new(false)));
    let seen = may_end.clone();
    lab.sim.twin("work_nothing", &[], move |_| {
        Ok(if seen.load(SeqCst) { Progress::Done } else { Progress::Running })
    });
    let (_context, kit) = lab.open(Private);
    let branch = kit.stream.fork().unwrap();
    kit.launch_nothing().and(branch.fill(&kit.cell, 3)).unwrap();
    assert_eq!(patient().scope(|| branch.to_vec(&kit.cell)).unwrap(), [3, 3]);
    branch.join(&kit.stream).unwrap();
    assert!(!branch.is_idle().unwrap());
    may_end.store(true, SeqCst);
    branch.synchronize().unwrap();
}

/// Of two nodes with no edge between them, the simulator runs the later one first.
#[test]
fn branches_of_a_graph_have_no_edge_between_them() {
    let lab = Lab::new();
    let (context, Kit { stream, cell, .. }) = lab.open(Private);
    let graph = context.capture(|stream| {
        let branch = stream.fork()?;
        stream.fill(&cell, 0).and(branch.fill(&cell, u64::MAX))
    });
    // SAFETY: the buffer is still held.
    unsafe { stream.replay(&mut graph.unwrap()) }.unwrap();
    assert_eq!(stream.to_vec(&cell).unwrap(), [0, 0]);
}

#[test]
fn nothing_crosses_the_edge_of_a_capture() {
    let lab = Lab::new();
    let (context, kit) = lab.open(Private);
    let (live, mut kept) = (kit.stream.record_event().unwrap(), None);
    let graph = context.capture(|stream| {
        let (branch, event) = kept.insert((stream.fork()?, stream.record_event()?));
        assert_invalid(stream.wait_event(&live), "edge of its capture");
        assert_invalid(kit.stream.wait_event(event), "edge of its capture");
        assert_invalid(kit.stream.join(branch), "edge of its capture");
        assert_invalid(context.capture(|inner| inner.join(branch)), "edge of its capture");
        assert_invalid(branch.synchronize(), "records a graph");
        assert_invalid(event.is_reached(), "never reached");
        assert_invalid(live.since(event), "never reached");
        branch.fill(&kit.cell, 0)
    });
    let (_graph, (branch, event), calls) = (graph.unwrap(), kept.unwrap(), lab.sim.calls());
    assert_invalid(event.synchronize(), "never reached");
    assert_invalid(branch.fill(&kit.cell, 1), "has ended");
    assert_invalid(branch.wait_event(&event), "has ended");
    assert_invalid(branch.record_event(), "has ended");
    assert_invalid(branch.fork(), "has ended");
    assert_invalid(branch.with_raw("raw", |_, _| Ok(())), "has ended");
    // SAFETY: the kernel does nothing.
    assert_invalid(unsafe { branch.launch(&kit.nothing).run() }, "has ended");
    assert_eq!(lab.sim.calls(), calls);
}

#[test]
fn a_capture_does_not_end_under_another_threads_call() {
    let lab = Lab::new();
    let (context, Kit { stream, cell, .. }) = lab.open(Private);
    stream.write(&cell, &[1, 1]).unwrap();
    let (held, branch) = (lab.sim.hold("cuMemsetD8Async"), std::sync::OnceLock::new());
    let mut graph = std::thread::scope(|scope| {
        let capture = scope.spawn(|| {
            context.capture(|stream| {
                let branch = branch.get_or_init(|| stream.fork().unwrap());
                scope.spawn(|| branch.fill(&cell, 0).unwrap());
                eventually("the fill is in the driver", || lab.sim.calls_to("cuMemsetD8Async") > 0);
                Ok(())
            })
        });
        eventually("the end has begun", || {
            branch.get().is_some_and(|it| it.record_event().is_err())
        });
        assert_eq!(lab.sim.calls_to("cuStreamEndCapture"), 0);
        drop(held);
        capture.join().unwrap().unwrap()
    });
    assert_eq!(stream.to_vec(&cell).unwrap(), [1, 1]);
    // SAFETY: the buffer is still held.
    unsafe { stream.replay(&mut graph) }.unwrap();
    assert_eq!(stream.to_vec(&cell).unwrap(), [0, 0]);
}

#[test]
fn a_hosts_capture_and_other_contexts_are_not_joined() {
    let lab = Lab::new();
    let ((context, kit), (_other, theirs)) = (lab.open(Shared), lab.open(Shared));
    assert_invalid(kit.stream.join(&theirs.stream), "stream belongs to another context");
    let (host, mut graph) = (context.create_stream().unwrap(), std::ptr::null_mut());
    // SAFETY: the stream outlives its borrowing, and nothing is copied through it.
    unsafe {
        let raw = host.as_raw().unwrap();
        let borrowed = context.borrow_stream(raw).unwrap();
        borrowed.fork().unwrap().synchronize().unwrap();
        let mode = CU_STREAM_CAPTURE_MODE_RELAXED;
        context.with_raw(|api| api.cuStreamBeginCapture_v2(raw, mode)).unwrap();
        assert_invalid(borrowed.fork(), "host is capturing");
        assert_invalid(borrowed.join(&kit.stream), "host is capturing");
        assert_invalid(kit.stream.join(&borrowed), "host is capturing");
        let copied = borrowed.copy_from_peer(&kit.cell, &theirs.stream, &theirs.cell);
        assert_invalid(copied, "host is capturing");
        context.with_raw(|api| api.cuStreamEndCapture(raw, &mut graph)).unwrap();
    }
}

#[test]
fn a_stop_passes_through_a_fork() {
    let lab = Lab::new();
    let (context, _kit) = lab.open(Private);
    let squares = Squares::new(&context).unwrap();
    squares.launch(Squares::MOST).unwrap();
    let branch = squares.stream.fork().unwrap();
    let copy = branch.duplicate(&squares.out).unwrap();
    squares.stop_from_elsewhere();
    assert_eq!(overdue(branch.to_vec(&copy)), Overdue::Stopped);
}

#[test]
fn a_handle_finds_its_context_and_does_not_keep_it() {
    let lab = Lab::new();
    let (context, old) = lab.open(Private);
    context.renew().unwrap();
    let (new, host) = (Kit::new(&context).unwrap(), context.alloc_host::<u8>(1).unwrap());
    let event = new.stream.record_event().unwrap();
    for found in [old.stream.context(), new.cell.context(), host.context(), event.context()] {
        assert_eq!(found.unwrap().generation(), context.generation());
    }
    drop(context);
    assert!(matches!(new.stream.context(), Err(Error::Stale { .. })));
    assert_eq!(lab.sim.private_copies(), 0);
}
