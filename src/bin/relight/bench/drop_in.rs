//! The drop-in's rows. Those that need it in the process come from `under_drop_in`.

use super::row::{Row, Samples, timed};
use super::under_drop_in::Measured;
use super::{Bench, restart};
use crate::output::Fallible;
use crate::{child, run};
use std::process::Command;
use std::time::Duration;

const PLAIN: &str = "no drop-in";

pub fn faults(rounds: usize) -> usize {
    2 * (rounds + 1)
}

pub fn rows(bench: &Bench) -> Fallible<Vec<Row>> {
    let reset = Samples::interleave(
        bench.rounds,
        || restart::measure_reset(bench),
        || Ok(restart::measure(bench)?.1),
    )?;
    let mut command = child::under_drop_in(bench.sim)?;
    command.args(["bench-drop-in", "--rounds", &bench.rounds.to_string()]);
    let limit = Duration::from_secs(120) * bench.rounds as u32;
    let inside: Result<Measured, String> = child::answer(&mut command, limit)??;
    let inside = inside?;

    let mut through_run = Command::new(std::env::current_exe()?);
    through_run.args(["run", "--", "true"]);
    Ok(vec![
        reset.row("drop-in-reset", "ms", "restarting a driver-API program").ratio_at_most(0.6),
        inside
            .recovery
            .row("drop-in-recover-10k-objects", "ms", "1,000 objects")
            .ratio_at_most(10.0),
        inside.launch.row("drop-in-launch", "us", PLAIN).ratio_at_most(1.02),
        inside.launch_recovered.row("drop-in-launch-recovered", "us", PLAIN).ratio_at_most(1.02),
        inside.kernel.row("drop-in-kernel", "us", PLAIN).ratio_at_most(1.02),
        inside.kernel_recovered.row("drop-in-kernel-recovered", "us", PLAIN).ratio_at_most(1.02),
        inside.allocation_time.row("drop-in-alloc-100k", "ms", PLAIN).ratio_at_most(1.2),
        inside.allocation_memory.row("drop-in-alloc-100k-memory", "MiB", PLAIN).ratio_at_most(1.2),
        start(bench, through_run)?.row("drop-in-start", "ms", "`true` alone").excess_under(2.0),
        start(bench, run::with_drop_in("true")?)?
            .row("drop-in-start-child", "ms", "`true` alone")
            .excess_under(2.0),
    ])
}

/// `ours` runs `true`, which never calls CUDA.
fn start(bench: &Bench, mut ours: Command) -> Fallible<Samples> {
    let time = |command: &mut Command| {
        let run = || -> Fallible<()> {
            Ok(command.status()?.success().then_some(()).ok_or("`true` failed")?)
        };
        Ok(timed(run)? * 1e3)
    };
    Samples::interleave(
        bench.size(20 * bench.rounds, 1),
        || time(&mut ours),
        || time(&mut Command::new("true")),
    )
}
