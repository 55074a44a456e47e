//! Under MPS, where a fault reaches every client and new ones are refused until those have gone.

use crate::Lab;
use crate::supervisor::supervise;
use relight::Isolation::{Private, Shared};
use relight::sys::CU_DEVICE_ATTRIBUTE_MPS_ENABLED;
use relight::{Action, Code, Context, Deadline, Error, Health, Policy};
use std::time::Duration;
use support::common::*;

fn lab() -> Lab {
    let lab = Lab::new();
    lab.sim.set_attribute(CU_DEVICE_ATTRIBUTE_MPS_ENABLED, 1);
    lab
}

/// Another program: it has a driver of its own, which recovery here knows nothing of.
fn neighbour(lab: &Lab) -> (Context, Kit) {
    let context = Context::new(&relight::Driver::simulated(&lab.sim), Private).unwrap();
    let kit = Kit::new(&context).unwrap();
    (context, kit)
}

#[test]
fn a_neighbours_fault_is_said_to_be_anybodys_and_recovery_waits_until_it_has_gone() {
    let lab = lab();
    let context = lab.builder(Private).patience(Duration::ZERO).build().unwrap();
    let (other, kit) = neighbour(&lab);
    kit.fault().unwrap_err();
    assert_has(context.probe(), "any MPS client's fault");
    let Err(Error::Unrecovered(report)) = context.recover() else { panic!("it recovered") };
    assert_eq!(
        (report.verdict.action, report.verdict.code),
        (Action::Wait, Some(Code::MPS_SERVER_NOT_READY))
    );
    assert_has(&report.verdict, "until all that it reached have gone");
    other.close().unwrap();
    context.recover().unwrap();
    assert_works(&context);
}

#[test]
fn recovery_first_retires_every_context_of_this_process_that_the_fault_reached() {
    let lab = lab();
    lab.sim.set_devices(2);
    let ((faulted, kit), (unaware, _)) = (lab.open(Private), lab.open(Private));
    let elsewhere = lab.builder(Private).device(1).build().unwrap();
    kit.fault().unwrap_err();
    let steps = faulted.recover().unwrap().steps;
    assert!(steps.iter().all(|step| step.code != Code::MPS_SERVER_NOT_READY), "{steps:?}");
    assert_eq!((unaware.is_healthy(), elsewhere.is_healthy()), (false, true));
    unaware.recover().unwrap();
    [faulted, unaware, elsewhere].iter().for_each(assert_works);
}

#[test]
fn a_shared_copy_that_the_fault_reached_can_never_leave_so_the_process_must() {
    let lab = lab();
    let (_shared, context) =
        (lab.open(Shared), lab.builder(Private).patience(Duration::ZERO).build().unwrap());
    Kit::new(&context).unwrap().fault().unwrap_err();
    assert_has(context.recover().unwrap_err(), "new-process: the MPS server");
}

#[test]
fn a_job_is_blamed_only_if_a_second_fault_meets_it_and_there_are_no_standbys() {
    let lab = lab();
    let (supervisor, mut other) =
        (supervise(&lab, Policy::new().standbys(1)), Some(neighbour(&lab)));
    assert_has(supervisor.control().counters().standby_obstacle.unwrap(), "MPS");
    let innocent = supervisor.run(|_, kit| {
        if let Some((_context, theirs)) = other.take() {
            kit.spin(LONG)?;
            theirs.fault().unwrap_err();
        }
        kit.echo(4)
    });
    assert_eq!(innocent.unwrap(), 4);
    assert!(supervisor.run(|_, kit| kit.fault()).unwrap_err().is_blamed());
    assert_eq!(supervisor.control().settle(&patient()).unwrap(), Health::Ready);
    assert_eq!((supervisor.control().counters().faults, lab.sim.private_copies()), (3, 1));
}

#[test]
fn neighbours_are_harmed_by_a_kill_that_was_opted_into_and_by_no_other_way_of_leaving() {
    for may_kill in [false, true] {
        let lab = lab();
        let (context, other) =
            (lab.builder(Private).kill_under_mps(may_kill).build().unwrap(), neighbour(&lab));
        let kit = Kit::new(&context).unwrap();
        kit.spin(if may_kill { LONG * 100 } else { LONG / 4 }).unwrap();
        let _ = kit.stream.synchronize_by(&soon());
        Deadline::after(Duration::from_millis(50)).scope(|| context.close()).unwrap();
        eventually("it has left", || lab.sim.private_copies() == 1);
        assert_eq!(other.1.echo(1).is_err(), may_kill);
    }
}
