//! Blame, retries, fallback, the breaker and standbys.

mod background;
mod futures;
mod jobs;
mod traffic;

use crate::Lab;
use relight::Isolation::{Private, Shared};
use relight::sim::Injection;
use relight::sys::*;
use relight::{Action, Code, Context, Error, Failure, Health, Job, Policy, Supervisor};
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, Barrier, Mutex};
use std::time::Duration;
use support::common::*;

const FOR_EVER: Duration = Duration::from_secs(3600);

pub fn supervise(lab: &Lab, policy: Policy) -> Supervisor<Kit> {
    let supervisor = Supervisor::new(lab.builder(Private), policy, Kit::new).unwrap();
    settle(&supervisor);
    supervisor
}

fn settle<S: Send + Sync + 'static>(supervisor: &Supervisor<S>) -> Health {
    supervisor.control().settle(&patient()).unwrap()
}

#[track_caller]
fn assert_serves(supervisor: &Supervisor<Kit>) {
    assert_eq!(supervisor.run(|_, kit| kit.echo(12)).unwrap(), 12);
}

#[test]
fn of_a_hundred_candidates_exactly_the_twelve_bad_ones_are_blamed() {
    for (standbys, threads) in [(0, 1), (2, 1), (1, 4)] {
        let lab = Lab::new();
        let policy = Policy::new().standbys(standbys).deadline(Duration::from_millis(500));
        let (supervisor, next, blamed) =
            (supervise(&lab, policy), AtomicU32::new(0), Mutex::new(Vec::new()));
        let candidate = |number: u32, context: &Context, kit: &Kit| {
            let cell = context.alloc::<u64>(1)?;
            match number {
                33 | 66 => kit.spin(LONG),
                _ => kit.put_at(if number % 10 == 7 { 8 } else { cell.address() }, number.into()),
            }?;
            kit.stream.to_vec(&cell)
        };
        let work = || {
            while let number @ ..100 = next.fetch_add(1, SeqCst) {
                match supervisor.run(|context, kit| candidate(number, context, kit)) {
                    Ok(values) => assert_eq!(values, [u64::from(number)]),
                    Err(Failure::Blamed { attempts: 1, .. }) => blamed.lock().unwrap().push(number),
                    Err(other) => panic!("{number}: {other}"),
                }
            }
        };
        std::thread::scope(|scope| (0..threads).for_each(|_| _ = scope.spawn(work)));
        let mut blamed = blamed.into_inner().unwrap();
        blamed.sort();
        assert_eq!(blamed, [7, 17, 27, 33, 37, 47, 57, 66, 67, 77, 87, 97]);
        let counters = supervisor.control().counters();
        assert_eq!((counters.jobs, counters.succeeded, counters.blamed), (100, 88, 12));
    }
}

#[test]
fn a_job_that_ran_beside_a_bad_one_is_run_again_even_if_it_panicked() {
    let lab = Lab::new();
    let (supervisor, meeting) = (supervise(&lab, Policy::new()), Barrier::new(2));
    let (mut good_runs, mut bad_runs) = (0, 0);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let bad = supervisor.run(|_, kit| {
                bad_runs += 1;
                if bad_runs == 1 {
                    meeting.wait();
                }
                kit.fault()
            });
            assert!(bad.unwrap_err().is_blamed());
        });
        let good = supervisor.run(|context, kit| {
            good_runs += 1;
            if good_runs == 1 {
                meeting.wait();
                eventually("the other job faults", || !context.is_healthy());
            }
            Ok(kit.echo(3).unwrap_or_else(|_| std::panic::resume_unwind(Box::new("lost"))))
        });
        assert_eq!(good.unwrap(), 3);
    });
    assert_eq!((good_runs, bad_runs, supervisor.control().counters().reruns), (2, 2, 2));
}

#[test]
fn a_job_answers_for_what_it_left_running_and_for_errors_that_it_swallowed() {
    let lab = Lab::new();
    let supervisor = supervise(&lab, Policy::new());
    assert!(supervisor.run(|_, kit| kit.put_at(8, 1)).unwrap_err().is_blamed());
    assert!(supervisor.run(|_, kit| Ok(kit.fault().is_err())).unwrap_err().is_blamed());
    assert_serves(&supervisor);
}

#[test]
fn a_harmless_error_or_a_panic_costs_no_recovery() {
    let lab = Lab::new();
    let supervisor = supervise(&lab, Policy::new().retries(3));
    let failed = supervisor.run(|context, _| context.alloc::<u8>(1 << 40));
    assert!(matches!(
        failed,
        Err(Failure::Failed(Error::Driver { code: Code::OUT_OF_MEMORY, .. }))
    ));
    let panicked = supervisor.run::<()>(|_, _| std::panic::resume_unwind(Box::new("boom")));
    assert!(matches!(panicked, Err(Failure::Panicked(message)) if message == "boom"));
    let nested = supervisor.run(|_, _| Ok(supervisor.run(|_, _| Ok(())))).unwrap();
    assert_has(nested.unwrap_err(), "its own supervisor");
    assert_serves(&supervisor);
    assert_eq!(
        (supervisor.control().counters().faults, lab.sim.calls_to("cuCtxCreate_v2")),
        (0, 1)
    );
}

#[test]
fn retries_are_bounded_and_the_fallback_declares_itself() {
    let lab = Lab::new();
    let (supervisor, mut runs) = (supervise(&lab, Policy::new().retries(2)), 0);
    let flaky = |_: &Context, kit: &Kit| {
        runs += 1;
        if runs < 3 { kit.fault().map(|()| 0) } else { kit.echo(1) }
    };
    let outcome = supervisor.run_or(&Job::new("flaky"), flaky, || 2);
    assert!(outcome.value == 1 && outcome.fell_back.is_none());
    let outcome = supervisor.run_or(&Job::new("bad"), |_, kit| kit.fault().map(|()| 1), || 2);
    assert!(
        outcome.value == 2
            && matches!(outcome.fell_back, Some(Failure::Blamed { attempts: 3, .. }))
    );
    let counters = supervisor.control().counters();
    assert_eq!((counters.retries, counters.faults, counters.fallbacks), (4, 5, 1));
}

#[test]
fn the_breaker_stops_a_storm_and_the_gpu_is_used_again_after_the_cool_down() {
    let (lab, seen) = (Lab::new(), Arc::new(Mutex::new(Vec::new())));
    let log = seen.clone();
    let policy =
        Policy::new().breaker(1, Duration::from_secs(600)).cool_down(Duration::from_secs(1));
    let supervisor =
        supervise(&lab, policy.on_health(move |health| log.lock().unwrap().push(health.clone())));
    let fault = || assert!(supervisor.run(|_, kit| kit.fault()).unwrap_err().is_blamed());
    fault();
    // A state that has passed before the callback's turn is not announced.
    eventually("the first recovery is announced", || seen.lock().unwrap().len() == 2);
    fault();
    let Err(Failure::Unavailable(verdict)) = supervisor.run(|_, kit| kit.echo(1)) else {
        panic!("it ran")
    };
    assert_has(&verdict.reason, "breaker is open");
    eventually("the GPU is back", || seen.lock().unwrap().len() == 4);
    assert_serves(&supervisor);
    assert_eq!(
        *seen.lock().unwrap(),
        [Health::Recovering, Health::Ready, Health::Unavailable(verdict), Health::Ready]
    );
}

#[test]
fn after_an_outage_the_gpu_is_used_again_once_it_probes_healthy() {
    let lab = Lab::new();
    let supervisor = supervise(&lab, Policy::new().cool_down(Duration::ZERO));
    lab.sim.set_devices(0);
    supervisor.run(|_, kit| kit.fault()).unwrap_err();
    let outcome = supervisor.run_or(&Job::new(""), |_, kit| kit.echo(1), || 2);
    assert!(
        matches!(outcome.fell_back, Some(Failure::Unavailable(verdict)) if verdict.code == Some(Code::NO_DEVICE))
    );
    lab.sim.set_devices(1);
    eventually("the GPU is back", || supervisor.control().health() == Health::Ready);
    assert_serves(&supervisor);
}

#[test]
fn a_finished_shared_copy_is_not_tried_again_and_again() {
    let lab = Lab::new();
    let policy = Policy::new().cool_down(Duration::ZERO).standbys(1);
    let supervisor = Supervisor::new(lab.builder(Shared), policy, Kit::new).unwrap();
    supervisor.run(|_, kit| kit.fault()).unwrap_err();
    assert!(
        matches!(settle(&supervisor), Health::Unavailable(verdict) if verdict.action == Action::NewProcess)
    );
    std::thread::sleep(Duration::from_millis(100));
    assert_eq!(lab.sim.calls_to("cuCtxCreate_v2"), 2);
    assert_has(supervisor.control().counters().standby_obstacle.unwrap(), "shared copy");
}

#[test]
fn a_job_behind_a_kernel_that_cannot_be_stopped_is_not_blamed() {
    let lab = Lab::new();
    let policy = Policy::new().deadline(Duration::from_millis(20));
    let supervisor = Supervisor::new(lab.builder(Shared), policy, Kit::new).unwrap();
    assert!(supervisor.run(|_, kit| kit.spin(Duration::from_secs(1))).unwrap_err().is_blamed());
    assert!(matches!(supervisor.run(|_, kit| kit.echo(1)), Err(Failure::Unavailable(_))));
    let job = Job::new("").deadline(LONG);
    assert_eq!(supervisor.run_job(&job, |_, kit| kit.echo(1)).unwrap(), 1);
}

#[test]
fn a_standby_takes_over_without_any_building_and_is_replaced_later() {
    let lab = Lab::new();
    let supervisor = supervise(&lab, Policy::new().standbys(2));
    assert_eq!((lab.sim.private_copies(), supervisor.control().counters().standbys), (3, 2));
    let held = lab.sim.hold("cuCtxCreate_v2");
    for _ in 0..2 {
        supervisor.run(|_, kit| kit.fault()).unwrap_err();
        assert_serves(&supervisor);
        assert_eq!(supervisor.control().last_recovery().unwrap().steps[0].name, "swap");
    }
    drop(held);
    settle(&supervisor);
    let counters = supervisor.control().counters();
    assert_eq!((counters.recoveries, counters.cold_starts, counters.standbys), (2, 0, 2));
    assert_eq!(supervisor.control().close().unwrap().len(), 3);
    assert_eq!((lab.sim.private_copies(), lab.sim.device_bytes()), (0, 0));
    assert_has(supervisor.run(|_, _| Ok(())).unwrap_err(), "closed");
}

#[test]
fn a_standby_that_fails_its_canary_is_never_used() {
    let lab = Lab::new();
    let supervisor = supervise(&lab, Policy::new().standbys(1));
    let bad = |_: &Context, kit: &Kit| {
        let lost = kit.fault();
        lab.sim.inject(Injection::new(Code::SUCCESS).at("cuLaunchKernel"));
        lost
    };
    supervisor.run(bad).unwrap_err();
    assert_serves(&supervisor);
    assert_eq!(supervisor.control().counters().cold_starts, 1);
}

#[test]
fn where_a_standby_cannot_be_had_the_report_says_so_and_recovery_is_cold() {
    type Obstacle = (fn(&Lab), &'static str);
    let obstacles: [Obstacle; 2] = [
        (|lab| lab.sim.set_memory(100 << 20), "OUT_OF_MEMORY"),
        (|lab| lab.sim.set_attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_MODE, 3), "compute mode"),
    ];
    for (obstruct, why) in obstacles {
        let lab = Lab::new();
        obstruct(&lab);
        let supervisor = supervise(&lab, Policy::new().standbys(1));
        assert_has(supervisor.control().counters().standby_obstacle.unwrap(), why);
        supervisor.run(|_, kit| kit.fault()).unwrap_err();
        assert_serves(&supervisor);
        assert_has(&supervisor.control().last_recovery().unwrap().steps[0], why);
    }
}

#[test]
fn set_up_gets_the_memory_that_the_lost_context_held() {
    let lab = Lab::new();
    lab.sim.set_memory(1 << 30);
    let set_up = |context: &Context| Ok((Kit::new(context)?, context.alloc::<u8>(700 << 20)?));
    let supervisor = Supervisor::new(lab.builder(Private), Policy::new(), set_up).unwrap();
    supervisor.run(|_, (kit, _)| kit.fault()).unwrap_err();
    assert_eq!(supervisor.run(|_, (kit, _)| kit.echo(1)).unwrap(), 1);
}

#[test]
fn a_set_up_that_fails_or_panics_is_an_error() {
    let lab = Lab::new();
    let faulting = Supervisor::new(lab.builder(Private), Policy::new(), |context| {
        Kit::new(context)?.put_at(8, 1)
    });
    assert!(faulting.unwrap_err().is_sticky());
    let panicking =
        |_: &Context| -> relight::Result<()> { std::panic::resume_unwind(Box::new("boom")) };
    assert_invalid(
        Supervisor::new(lab.builder(Private), Policy::new(), panicking),
        "panicked (boom)",
    );
    assert_eq!(lab.sim.private_copies(), 0);
}

#[test]
fn waiting_after_each_launch_names_the_guilty_kernel() {
    let lab = Lab::new();
    let supervisor =
        Supervisor::new(lab.builder(Private).sync_launches(true), Policy::new(), Kit::new).unwrap();
    let failure = supervisor
        .run(|_, kit| kit.launch_nothing().and(kit.put_at(8, 1)).and(kit.launch_nothing()))
        .unwrap_err();
    assert_eq!(failure.fault().unwrap().suspects.len(), 1);
    assert_has(failure, "suspect: work_put");
}

#[test]
fn one_gpus_fault_does_not_stop_another() {
    let lab = Lab::new();
    lab.sim.set_devices(2);
    let devices = lab.driver.devices().unwrap();
    let on = |at: usize| {
        Supervisor::new(
            lab.builder(Private).device_uuid(&devices[at].uuid),
            Policy::new(),
            Kit::new,
        )
    };
    let (first, second) = (on(0).unwrap(), on(1).unwrap());
    let held = lab.sim.hold("cuCtxCreate_v2");
    second.run(|_, kit| kit.fault()).unwrap_err();
    assert_serves(&first);
    assert_eq!(
        (first.control().health(), second.control().health()),
        (Health::Ready, Health::Recovering)
    );
    drop(held);
    assert_eq!(second.run(|context, _| Ok(context.device().uuid)).unwrap(), devices[1].uuid);
}

#[test]
fn a_suspended_supervisor_holds_nothing_until_it_resumes() {
    let lab = Lab::new();
    let supervisor = supervise(&lab, Policy::new().standbys(1));
    assert_eq!(supervisor.control().suspend().unwrap().len(), 2);
    assert_has(supervisor.run(|_, _| Ok(())).unwrap_err(), "suspended");
    assert_eq!(lab.sim.private_copies(), 0);
    supervisor.control().resume();
    assert_serves(&supervisor);
}
