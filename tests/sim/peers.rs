//! Copies between contexts on two GPUs.

use crate::{BOTH, Lab};
use relight::Isolation::{Private, Shared};
use relight::sim::{Injection, Profile, Progress};
use relight::{Cancel, Code, Context, Deadline, Error, Isolation, Overdue};
use support::common::*;
use support::operations as checks;
use support::timeline::Squares;

fn on_two_gpus(lab: &Lab, isolations: [Isolation; 2]) -> [(Context, Kit); 2] {
    lab.sim.set_devices(2);
    [0, 1].map(|device| {
        let context = lab.builder(isolations[device]).device(device as u32).build().unwrap();
        let kit = Kit::new(&context).unwrap();
        (context, kit)
    })
}

#[test]
fn the_driver_copies_only_within_one_copy_of_itself() {
    for isolations in BOTH.into_iter().flat_map(|ours| BOTH.map(|theirs| [ours, theirs])) {
        let lab = Lab::new();
        let [(ours, _), (theirs, _)] = on_two_gpus(&lab, isolations);
        checks::a_copy_from_a_peer_waits_for_its_work(&ours, &theirs);
        assert_eq!(lab.sim.calls_to("cuMemcpyPeerAsync"), u64::from(isolations == [Shared; 2]));
        checks::a_copy_from_a_peer_waits_for_its_work(&ours, &ours);
    }
}

#[test]
fn a_large_copy_goes_in_pieces_between_which_it_can_be_cancelled() {
    for isolation in BOTH {
        let (lab, len, cancel) = (Lab::new(), (64 << 20) + 2, Cancel::new());
        let [(_ours, to), (_theirs, from)] = on_two_gpus(&lab, [isolation; 2]);
        let [target, source] = [&to, &from].map(|kit| kit.stream.alloc_zeroed::<u8>(len).unwrap());
        from.stream.write(source.slice(len - 3..).unwrap(), &[1, 2, 3]).unwrap();
        let copy = || to.stream.copy_from_peer(&target, &from.stream, &source);
        let end = || to.stream.to_vec(target.slice(len - 3..).unwrap()).unwrap();
        assert_eq!(end(), [0; 3]);
        cancel.cancel();
        assert!(matches!(Deadline::never().or_cancel(&cancel).scope(copy), Err(Error::Cancelled)));
        assert_eq!(end()[1..], [0, 0]);
        copy().unwrap();
        assert_eq!(end(), [1, 2, 3]);
    }
}

#[test]
fn a_peers_fault_is_reported_and_spares_the_target() {
    for isolation in BOTH {
        // This driver poisons only the context that faulted.
        let lab = Lab::with(Profile::OldDriver);
        let [(ours, to), (theirs, from)] = on_two_gpus(&lab, [isolation; 2]);
        let other = theirs.create_stream().unwrap();
        // The copy does not wait for this stream, and the fault is not yet known.
        from.put_at(8, 1).unwrap();
        let copy = || to.stream.copy_from_peer(&to.cell, &other, &from.cell);
        assert!(matches!(copy(), Err(Error::Lost(_))));
        assert!(ours.is_healthy() && !theirs.is_healthy());
        theirs.close().unwrap();
        assert!(matches!(copy(), Err(Error::Stale { .. })));
    }
}

#[test]
fn a_peers_stopped_work_is_reported() {
    for isolation in BOTH {
        let lab = Lab::new();
        let [(ours, to), (theirs, from)] = on_two_gpus(&lab, [isolation; 2]);
        let (squares, target) =
            (Squares::new(&theirs).unwrap(), ours.alloc(Squares::MOST).unwrap());
        squares.launch(Squares::MOST).unwrap();
        squares.stop_from_elsewhere();
        let copied = to.stream.copy_from_peer(&target, &from.stream, &squares.out);
        assert_eq!(overdue(copied), Overdue::Stopped);
    }
}

#[test]
fn a_peer_is_not_torn_down_under_a_copy() {
    let lab = Lab::new();
    let [(_ours, to), (theirs, from)] = on_two_gpus(&lab, [Shared; 2]);
    let held = lab.sim.hold("cuMemcpyPeerAsync");
    std::thread::scope(|scope| {
        let copy = scope.spawn(|| to.stream.copy_from_peer(&to.cell, &from.stream, &from.cell));
        eventually("the copy is in the driver", || held.has_caught());
        assert!(!soon().scope(|| theirs.close()).unwrap().finished);
        drop(held);
        assert!(matches!(copy.join().unwrap(), Err(Error::Stale { .. })));
    });
}

#[test]
fn a_copy_in_which_any_call_fails_is_right_or_an_error() {
    for isolation in BOTH {
        let trial = |injection: Option<Injection>| {
            let lab = Lab::new();
            let [(_ours, to), (_theirs, from)] = on_two_gpus(&lab, [isolation; 2]);
            to.stream.fill(&to.cell, 1).and(from.stream.fill(&from.cell, 2)).unwrap();
            injection.into_iter().for_each(|injection| lab.sim.inject(injection));
            let before = lab.sim.calls();
            let copied = to.stream.copy_from_peer(&to.cell, &from.stream, &from.cell);
            let calls = lab.sim.calls() - before;
            lab.sim.clear_injections();
            assert!(copied.is_err() || to.stream.to_vec(&to.cell).unwrap() == [2, 2]);
            calls
        };
        // Twice in a row loses the context. On the shared copy it could also defeat both attempts
        // to put the thread's own context back.
        let times = if isolation == Private { 2 } else { 1 };
        for (call, times) in (0..trial(None)).flat_map(|call| [(call, 1), (call, times)]) {
            trial(Some(Injection::new(Code::ILLEGAL_ADDRESS).after(call).times(times)));
        }
    }
}

#[test]
fn a_peers_endless_kernel_is_killed_at_the_deadline() {
    let lab = Lab::new();
    lab.sim.twin("work_nothing", &[], |_| Ok(Progress::Running));
    let [(ours, to), (theirs, from)] = on_two_gpus(&lab, [Private; 2]);
    from.launch_nothing().unwrap();
    let copied = soon().scope(|| to.stream.copy_from_peer(&to.cell, &from.stream, &from.cell));
    assert_eq!(overdue(copied), Overdue::Killed);
    assert!(ours.is_healthy() && !theirs.is_healthy());
}

#[test]
fn mismatched_sides_are_refused() {
    let lab = Lab::new();
    let [(ours, to), (_theirs, from)] = on_two_gpus(&lab, [Private; 2]);
    let (stream, half) = (&to.stream, from.cell.slice(1..).unwrap());
    assert_invalid(stream.copy_from_peer(&from.cell, &from.stream, &from.cell), "another context");
    assert_invalid(stream.copy_from_peer(&to.cell, &from.stream, &to.cell), "another context");
    assert_invalid(stream.copy_from_peer(&to.cell, &from.stream, half), "2 values and the other 1");
    assert_invalid(stream.copy_from_peer(&to.cell, stream, &to.cell), "overlap");
    let recorded = ours.capture(|it| it.copy_from_peer(&to.cell, &from.stream, &from.cell));
    assert_invalid(recorded, "cannot record");
}
