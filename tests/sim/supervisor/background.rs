//! The user's code in the background, and closing.

use super::{FOR_EVER, assert_serves, settle, supervise};
use crate::Lab;
use relight::Isolation::Private;
use relight::{Context, Control, Deadline, Failure, Health, Job, Policy, Supervisor};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, Mutex, OnceLock, Weak, mpsc};
use std::time::Duration;
use support::common::*;

#[test]
fn a_health_callback_may_suspend_resume_and_close_its_supervisor() {
    type Reaction = fn(&Control) -> relight::Result<usize>;
    let reactions: [Reaction; 3] = [
        |control| Ok(control.close()?.len()),
        |control| Ok(control.suspend()?.len()),
        |control| {
            control.resume();
            Ok(control.close()?.len())
        },
    ];
    for react in reactions {
        let (lab, (reacted, reaction)) = (Lab::new(), mpsc::channel());
        let own: Arc<OnceLock<Weak<Supervisor<Kit>>>> = Arc::default();
        let (known, is_first) = (own.clone(), AtomicBool::new(true));
        let policy = Policy::new().breaker(0, FOR_EVER).cool_down(FOR_EVER).on_health(move |_| {
            if is_first.swap(false, SeqCst) {
                reacted.send(react(known.get().unwrap().upgrade().unwrap().control())).unwrap();
            }
        });
        let supervisor = Arc::new(supervise(&lab, policy));
        own.set(Arc::downgrade(&supervisor)).unwrap();
        assert!(supervisor.run(|_, kit| kit.fault()).unwrap_err().is_blamed());
        reaction.recv_timeout(Duration::from_secs(60)).unwrap().unwrap();
        assert!(matches!(supervisor.run(|_, _| Ok(())), Err(Failure::Unavailable(_))));
    }
}

#[test]
fn a_health_callback_that_hangs_or_panics_holds_up_no_job() {
    let (lab, (release, released)) = (Lab::new(), mpsc::channel::<()>());
    let released = Mutex::new(released);
    let supervisor = supervise(
        &lab,
        Policy::new().on_health(move |_| {
            let _ = released.lock().unwrap().recv();
            std::panic::resume_unwind(Box::new("boom"));
        }),
    );
    supervisor.run(|_, kit| kit.fault()).unwrap_err();
    assert_serves(&supervisor);
    drop(release);
    settle(&supervisor);
    assert_has(&supervisor.control().counters().problems[1], "the health callback panicked (boom)");
}

#[test]
fn a_readiness_flag_can_follow_the_health_from_the_start() {
    let (lab, is_ready) = (Lab::new(), Arc::new(AtomicBool::new(false)));
    let flag = is_ready.clone();
    let policy = Policy::new().follow_health(move |it| flag.store(*it == Health::Ready, SeqCst));
    let supervisor = Supervisor::new(lab.builder(Private), policy, Kit::new).unwrap();
    assert!(is_ready.load(SeqCst));
    supervisor.control().close().unwrap();
    assert!(!is_ready.load(SeqCst));
}

#[test]
fn a_state_whose_drop_panics_is_reported_and_the_supervisor_goes_on() {
    struct Fragile(Kit);
    impl Drop for Fragile {
        fn drop(&mut self) {
            std::panic::resume_unwind(Box::new("stale"));
        }
    }
    let lab = Lab::new();
    let policy = Policy::new().breaker(0, FOR_EVER).cool_down(Duration::from_millis(20));
    let set_up = |context: &Context| Kit::new(context).map(Fragile);
    let supervisor = Supervisor::new(lab.builder(Private), policy, set_up).unwrap();
    let control = supervisor.control();
    for _ in 0..3 {
        assert!(supervisor.run(|_, state| state.0.fault()).unwrap_err().is_blamed());
        eventually("the GPU is back", || control.health() == Health::Ready);
    }
    control.close().unwrap();
    assert_eq!(control.counters().problems, ["dropping the state panicked (stale); correct it"; 4]);
}

/// A supervisor with a standby, whose first one gets `stuck` in set-up.
fn with_stuck_standby(
    lab: &Lab,
    policy: Policy,
    stuck: impl Fn(&Kit) -> relight::Result<()> + Send + Sync + 'static,
) -> Supervisor<Kit> {
    let calls = Arc::new(AtomicU32::new(0));
    let begun = calls.clone();
    let set_up = move |context: &Context| {
        let kit = Kit::new(context)?;
        if calls.fetch_add(1, SeqCst) == 1 { stuck(&kit).map(|()| kit) } else { Ok(kit) }
    };
    let supervisor = Supervisor::new(lab.builder(Private), policy.standbys(1), set_up).unwrap();
    eventually("the standby's set-up begins", || begun.load(SeqCst) == 2);
    supervisor
}

#[test]
fn recovery_does_not_wait_for_a_standbys_set_up() {
    let lab = Lab::new();
    let supervisor =
        with_stuck_standby(&lab, Policy::new().set_up_limit(FOR_EVER), |kit| kit.spin(FOR_EVER));
    supervisor.run(|_, kit| kit.fault()).unwrap_err();
    patient().scope(|| assert_serves(&supervisor));
    supervisor.control().close().unwrap();
    eventually("the stuck context is gone", || lab.sim.private_copies() == 0);
}

#[test]
fn a_set_up_that_hangs_on_the_gpu_or_the_cpu_is_given_up_at_its_limit() {
    for is_on_gpu in [true, false] {
        let (lab, (_release, released)) = (Lab::new(), mpsc::channel::<()>());
        let released = Mutex::new(released);
        let policy = Policy::new().set_up_limit(Duration::from_secs(2)).cool_down(FOR_EVER);
        let supervisor = with_stuck_standby(&lab, policy, move |kit| match is_on_gpu {
            true => kit.spin(FOR_EVER),
            false => Ok(_ = released.lock().unwrap().recv()),
        });
        settle(&supervisor);
        let obstacle = supervisor.control().counters().standby_obstacle.unwrap();
        assert_has(obstacle, "set-up did not end within 2s");
        eventually("its context is gone", || lab.sim.private_copies() == 1);
        assert_serves(&supervisor);
    }
}

#[test]
fn standbys_are_built_side_by_side() {
    let (lab, inside) = (Lab::new(), AtomicU32::new(0));
    let set_up = move |context: &Context| {
        if inside.fetch_add(1, SeqCst) > 0 {
            eventually("all three have begun", || inside.load(SeqCst) == 4);
        }
        Kit::new(context)
    };
    let supervisor =
        Supervisor::new(lab.builder(Private), Policy::new().standbys(3), set_up).unwrap();
    settle(&supervisor);
    assert_eq!(supervisor.control().counters().standbys, 3);
}

#[test]
fn draining_refuses_new_jobs_and_lets_the_others_end_even_through_a_recovery() {
    let (lab, may_go_on) = (Lab::new(), Arc::new(AtomicBool::new(false)));
    let supervisor = supervise(&lab, Policy::new().threads(1));
    let (control, gate) = (supervisor.control(), may_go_on.clone());
    let bad = supervisor.spawn(&Job::new(""), move |_, kit| {
        eventually("the draining", || gate.load(SeqCst));
        kit.fault().map_err(Failure::Failed)
    });
    let queued = supervisor.spawn(&Job::new(""), |_, kit| kit.echo(8).map_err(Failure::Failed));
    assert!(control.drain(&soon()).is_err());
    assert!(matches!(control.health(), Health::Unavailable(_)));
    assert_has(supervisor.run(|_, _| Ok(())).unwrap_err(), "closing");
    may_go_on.store(true, SeqCst);
    control.drain(&patient()).unwrap();
    assert_eq!((block_on(bad).unwrap_err().is_blamed(), block_on(queued).unwrap()), (true, 8));
    assert_eq!(lab.sim.private_copies(), 0);
}

#[test]
fn a_job_that_is_running_when_the_supervisor_closes_is_not_blamed() {
    let (lab, has_begun) = (Lab::new(), AtomicBool::new(false));
    let supervisor = supervise(&lab, Policy::new());
    let inside = supervisor.run(|_, _| Ok(supervisor.control().drain(&Deadline::never())));
    assert_invalid(inside.unwrap(), "its own end");
    std::thread::scope(|scope| {
        let job = scope.spawn(|| {
            supervisor.run(|context, kit| {
                has_begun.store(true, SeqCst);
                eventually("the closing", || !context.is_healthy());
                kit.echo(1)
            })
        });
        eventually("the job begins", || has_begun.load(SeqCst));
        supervisor.control().close().unwrap();
        assert!(matches!(job.join().unwrap(), Err(Failure::Unavailable(_))));
    });
}
