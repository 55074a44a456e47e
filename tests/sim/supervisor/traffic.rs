//! What one bad job costs the jobs around it.

use super::{assert_serves, settle};
use crate::Lab;
use relight::Isolation::Private;
use relight::sim::Progress;
use relight::{Code, Context, Failure, Function, Job, Policy, Result, Supervisor};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, Barrier};
use std::time::Duration;
use support::common::*;

const PTX: &str =
    ".version 7.0\n.target sm_70\n.address_size 64\n.entry gated(.param .u32 kind) { ret; }";

const GOOD: u32 = 0;
const FAULTING: u32 = 1;
const HANGING: u32 = 2;

/// A supervisor whose kernels all wait until the jobs of one round have launched theirs.
struct Server {
    supervisor: Supervisor<Function>,
    is_open: Arc<AtomicBool>,
    lab: Lab,
}

/// A job's outcome, and the generation that each of its attempts ran in.
type Served = (Result<(), Failure>, Vec<u64>);

impl Server {
    fn new(policy: Policy) -> Server {
        let (lab, is_open) = (Lab::new(), Arc::new(AtomicBool::new(true)));
        let gate = is_open.clone();
        lab.sim.twin("gated", &[4], move |kernel| match (gate.load(SeqCst), kernel.arg(0)?) {
            (true, FAULTING) => Err(Code::ILLEGAL_ADDRESS),
            (true, GOOD) => Ok(Progress::Done),
            _ => Ok(Progress::Running),
        });
        let set_up = |context: &Context| context.load_module(PTX)?.function("gated");
        let supervisor = Supervisor::new(lab.builder(Private), policy, set_up).unwrap();
        settle(&supervisor);
        Server { supervisor, is_open, lab }
    }

    /// Runs jobs of these `kinds` at once. They launch in this order, and then `meanwhile` runs. The
    /// gate opens after that, or if one hangs and so holds up the others, with the first rerun.
    fn round(&self, kinds: &[u32], meanwhile: impl FnOnce()) -> Vec<Served> {
        let (launched, all_in) = (AtomicU32::new(0), Barrier::new(kinds.len() + 1));
        let job = |turn: u32, kind: u32| {
            let mut generations = Vec::new();
            let limit = Duration::from_millis(if kind == HANGING { 1000 } else { 60_000 });
            let outcome =
                self.supervisor.run_job(&Job::new("").deadline(limit), |context, kernel| {
                    let (stream, is_first) = (context.create_stream()?, generations.is_empty());
                    generations.push(context.generation());
                    self.is_open.fetch_or(!is_first, SeqCst);
                    eventually("its turn", || !is_first || launched.load(SeqCst) == turn);
                    // SAFETY: the kernel touches no memory.
                    let queued = unsafe { stream.launch(kernel).arg(kind).run() };
                    if is_first {
                        launched.fetch_add(1, SeqCst);
                        all_in.wait();
                    }
                    queued.and_then(|()| stream.synchronize())
                });
            (outcome, generations)
        };
        self.is_open.store(false, SeqCst);
        std::thread::scope(|scope| {
            let spawn = |(turn, &kind)| scope.spawn(move || job(turn, kind));
            let threads: Vec<_> = (0..).zip(kinds).map(spawn).collect();
            all_in.wait();
            meanwhile();
            self.is_open.fetch_or(!kinds.contains(&HANGING), SeqCst);
            threads.into_iter().map(|thread| thread.join().unwrap()).collect()
        })
    }
}

#[track_caller]
fn assert_only_the_bad_are_blamed(kinds: &[u32], served: &[Served]) {
    for (kind, (outcome, _)) in kinds.iter().zip(served) {
        assert_eq!(
            outcome.as_ref().map_err(Failure::is_blamed),
            if *kind == GOOD { Ok(&()) } else { Err(true) }
        );
    }
}

#[test]
fn a_bad_job_among_eight_costs_the_others_one_failover_and_no_wait_for_a_build() {
    for bad in [FAULTING, HANGING] {
        let server = Server::new(Policy::new().standbys(1));
        let (kinds, control) = ([&[bad], &[GOOD; 8][..]].concat(), server.supervisor.control());
        let held = server.lab.sim.hold("cuCtxCreate_v2");
        let served = std::thread::scope(|scope| {
            scope.spawn(|| {
                eventually("the good jobs end", || control.counters().succeeded == 8);
                drop(held);
            });
            server.round(&kinds, || ())
        });
        assert_only_the_bad_are_blamed(&kinds, &served);
        let active = server.supervisor.run(|context, _| Ok(context.generation())).unwrap();
        assert_ne!(served[0].1[1], active, "the bad job was run again in the others' context");
        settle(&server.supervisor);
        let counters = control.counters();
        assert_eq!((counters.recoveries, counters.cold_starts, counters.standbys), (1, 0, 1));
        assert_eq!(server.lab.sim.private_copies(), 2);
    }
}

#[test]
fn a_kernel_that_finished_unseen_does_not_draw_suspicion_from_the_bad_one() {
    for (policy, losses) in [(Policy::new(), 1), (Policy::new().no_stagger(), 2)] {
        let lab = Lab::new();
        let set_up = |context: &Context| Ok([Kit::new(context)?, Kit::new(context)?]);
        let supervisor = Supervisor::new(lab.builder(Private), policy.standbys(1), set_up).unwrap();
        settle(&supervisor);
        let has_launched = AtomicBool::new(false);
        std::thread::scope(|scope| {
            let good = scope.spawn(|| {
                supervisor.run(|context, [kit, _]| {
                    kit.put_at(kit.cell.address(), 7)?;
                    if !has_launched.swap(true, SeqCst) {
                        eventually("the fault", || !context.is_healthy());
                    }
                    Ok(kit.stream.to_vec(&kit.cell)?[0])
                })
            });
            eventually("the good job launches", || has_launched.load(SeqCst));
            assert!(supervisor.run(|_, [_, kit]| kit.fault()).unwrap_err().is_blamed());
            assert_eq!(good.join().unwrap().unwrap(), 7);
        });
        settle(&supervisor);
        assert_eq!(supervisor.control().counters().recoveries, losses);
    }
}

#[test]
fn an_innocent_job_with_the_oldest_kernel_is_not_blamed_and_its_spare_is_kept_or_retired() {
    let server = Server::new(Policy::new().standbys(1));
    let kinds = [GOOD, GOOD, HANGING, GOOD];
    assert_only_the_bad_are_blamed(&kinds, &server.round(&kinds, || ()));
    settle(&server.supervisor);
    assert_eq!(
        (server.supervisor.control().counters().standbys, server.lab.sim.private_copies()),
        (1, 2)
    );
}

#[test]
fn the_breaker_counts_each_bad_job_once_wherever_it_is_run_again() {
    for standbys in [0, 1] {
        let long = Duration::from_secs(600);
        let server = Server::new(
            Policy::new().standbys(standbys).retries(1).breaker(5, long).cool_down(long),
        );
        let trips = || server.supervisor.control().counters().breaker_trips;
        for kinds in [
            &[FAULTING, GOOD][..],
            &[GOOD, FAULTING, GOOD],
            &[FAULTING, GOOD, FAULTING],
            &[FAULTING],
        ] {
            assert_only_the_bad_are_blamed(kinds, &server.round(kinds, || ()));
            settle(&server.supervisor);
        }
        assert_eq!(trips(), 0);
        server.round(&[FAULTING], || ());
        assert_eq!(trips(), 1);
    }
}

#[test]
fn where_no_spare_can_be_built_the_bad_job_is_run_again_on_the_active_context() {
    let server = Server::new(Policy::new().standbys(1));
    let (kinds, shrink) = ([FAULTING, GOOD], || server.lab.sim.set_memory(100 << 20));
    assert_only_the_bad_are_blamed(&kinds, &server.round(&kinds, shrink));
}

/// Two contexts take turns on a real GPU, so the job's kernel takes longer while the other is busy.
#[test]
fn a_job_that_overruns_apart_only_for_want_of_the_whole_gpu_is_not_blamed() {
    let lab = Lab::new();
    let supervisor = super::supervise(&lab, Policy::new().standbys(1));
    let (is_over, mut attempts) = (AtomicBool::new(false), 0);
    let (has_traffic, limit) = (AtomicBool::new(false), Duration::from_millis(700));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_over.load(SeqCst) {
                supervisor.run(|_, _| Ok(has_traffic.swap(true, SeqCst))).unwrap();
                std::thread::sleep(Duration::from_millis(1));
            }
        });
        let outcome = supervisor.run_job(&Job::new("").deadline(limit), |_, kit| {
            attempts += 1;
            if attempts > 2 {
                return kit.echo(5);
            }
            has_traffic.store(false, SeqCst);
            eventually("another job runs meanwhile", || has_traffic.load(SeqCst));
            // One long kernel loses the first context. Apart, many short ones run out of time.
            loop {
                kit.spin(if attempts == 1 { LONG } else { Duration::from_millis(1) })?;
                kit.stream.synchronize()?;
            }
        });
        is_over.store(true, SeqCst);
        assert_eq!((outcome.unwrap(), attempts), (5, 3));
    });
    assert_serves(&supervisor);
}
