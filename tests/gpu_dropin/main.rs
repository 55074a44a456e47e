//! The drop-in driver on hardware: `cargo test --release --test gpu_dropin`.
//!
//! It causes well over 100 faults and kills, and no kernel runs for over 4 s. It prints its
//! figures. A test is skipped where its compiler or its framework is not installed.

mod hosts;
mod with_cudarc;

use portable::culprit;
use relight::Driver;
use std::process::ExitCode;
use support::common;
use support::harness::{self, Test, tests};

const CUDARC: &[Test] = tests![
    with_cudarc::a_program_that_resets_the_device_gets_a_new_context,
    with_cudarc::slices_streams_and_cublas_come_back,
];

fn main() -> ExitCode {
    [portable::TESTS, CUDARC].into_iter().for_each(harness::serve);
    culprit::serve();
    let found = Driver::load().and_then(|driver| Ok((driver.devices()?, driver.is_simulated())));
    match &found {
        Ok((devices, _)) => println!("On {}.", devices[0].name),
        Err(error) => println!("The GPU tests are skipped, because there is no GPU: {error}"),
    }
    let is_real = matches!(found, Ok((_, false)));
    let trial = |&(name, _): &Test, can_run: bool| {
        harness::trial(name, harness::under_drop_in(name)).with_ignored_flag(!can_run)
    };
    let sources = hosts::write_sources();
    let mut trials: Vec<_> = portable::TESTS.iter().map(|it| trial(it, found.is_ok())).collect();
    let culprits = culprit::commands().map(|(name, command)| harness::trial(name, command));
    trials.extend(culprits.map(|trial| trial.with_ignored_flag(found.is_err())));
    trials.extend(CUDARC.iter().map(|it| trial(it, is_real && with_cudarc::has_cublas())));
    trials.extend(hosts::trials(sources.path(), is_real));
    harness::run(trials)
}
