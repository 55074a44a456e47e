//! What a fault costs.

use super::row::{Row, Samples, timed};
use super::{Bench, restart};
use crate::output::Fallible;
use crate::rig::{self, Kind, Mode, Runner, Task};
use relight::{Deadline, Policy};
use std::time::{Duration, Instant};

const WITH_STANDBY: usize = 4;
const IN_WORKER: usize = 2;
pub const PER_ROUND: usize = WITH_STANDBY + IN_WORKER + 2;

const INTERVALS: [u32; 3] = [2, 10, 100];
const PER_INTERVAL: u32 = 5;
pub const IN_THROUGHPUT: usize = INTERVALS.len() * PER_INTERVAL as usize * 2;

const RESTART: &str = "restarting a driver-API program";

/// A runner whose background has nothing left to do.
fn warm(bench: &Bench, mode: Mode, standbys: usize) -> Fallible<Runner> {
    let runner = Runner::start(&bench.driver, mode, Policy::new().standbys(standbys))?;
    settle(&runner)?;
    Ok(runner)
}

fn settle(runner: &Runner) -> Fallible<()> {
    runner.control().settle(&Deadline::after(Duration::from_secs(60)))?;
    verify(runner, 1)
}

fn verify(runner: &Runner, factor: u32) -> Fallible<()> {
    let is_right = runner.run(Task::Good(factor))? == rig::expected(factor);
    if is_right { Ok(()) } else { Err("a job gave a wrong result".into()) }
}

/// Returns when the fault was noticed.
fn fault(runner: &Runner) -> Fallible<Instant> {
    let failure = runner.run(Task::Bad(Kind::IllegalAddress)).err();
    Ok(failure.as_ref().and_then(|it| it.fault()).ok_or("the bad job did not fault")?.noticed())
}

/// As [`restart::measure`], `count` times.
fn measure(bench: &Bench, mode: Mode, standbys: usize, count: usize) -> Fallible<Vec<(f64, f64)>> {
    let runner = warm(bench, mode, standbys)?;
    let once = |_| {
        let launched = Instant::now();
        let reported = fault(&runner)?;
        verify(&runner, 2)?;
        let times =
            ((reported - launched).as_secs_f64() * 1e3, reported.elapsed().as_secs_f64() * 1e3);
        settle(&runner).map(|()| times)
    };
    (0..count).map(once).collect()
}

/// Each way of recovering has the GPU to itself for its turn.
pub fn recovery(bench: &Bench) -> Fallible<Vec<Row>> {
    let (mut standby, mut cold, mut worker, mut restarts) =
        (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    for _ in 0..bench.rounds {
        standby.extend(measure(bench, Mode::Private, 1, WITH_STANDBY)?);
        restarts.push(restart::measure(bench)?);
        cold.extend(measure(bench, Mode::Private, 0, 1)?);
        worker.extend(measure(bench, Mode::Process, 1, IN_WORKER)?);
    }
    let row = |name, ours: &[(f64, f64)], part: fn(&(f64, f64)) -> f64| {
        let (ours, baseline) =
            (ours.iter().map(part).collect(), restarts.iter().map(part).collect());
        Samples { ours, baseline }.row(name, "ms", RESTART)
    };
    Ok(vec![
        row("recovery-standby", &standby, |times| times.1).under(0.5).p99_under(2.0),
        row("recovery-cold", &cold, |times| times.1).ratio_at_most(0.6),
        row("recovery-worker-standby", &worker, |times| times.1).under(10.0),
        row("driver-reports-fault", &standby, |times| times.0),
        row("total-standby", &standby, |times| times.0 + times.1),
        row("total-cold", &cold, |times| times.0 + times.1),
    ])
}

pub fn throughput(bench: &Bench) -> Fallible<Vec<Row>> {
    let rate = |every: u32, standbys| -> Fallible<Vec<f64>> {
        let (runner, jobs) = (warm(bench, Mode::Private, standbys)?, every * PER_INTERVAL);
        // Each period begins with its fault, so that every recovery is inside the time.
        let job = |at: u32| {
            if at.is_multiple_of(every) { fault(&runner).map(drop) } else { verify(&runner, at) }
        };
        Ok(vec![f64::from(jobs) / timed(|| (0..jobs).try_for_each(job))?])
    };
    let row = |every| {
        let samples = Samples { ours: rate(every, 1)?, baseline: rate(every, 0)? };
        Ok(samples.row(format!("one-fault-in-{every}"), "jobs/s", "no standby"))
    };
    INTERVALS.into_iter().map(row).collect()
}
