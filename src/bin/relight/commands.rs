//! Reading the command line, and turning an outcome into an exit status.

use crate::{bench, doctor, drill, matrix, output, replay, rig, run, trial};
use clap::Parser;
use std::process::ExitCode;

/// Keeps a program alive when its GPU context dies.
#[derive(Parser)]
#[command(version, after_help = "RELIGHT_DRIVER names a library to load instead of searching.")]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// Print one JSON object on standard output
    #[arg(long, global = true)]
    json: bool,
}

#[derive(clap::Subcommand)]
// Building only the chosen command's options lets `relight run` start its program sooner.
#[command(defer = true)]
enum Command {
    /// Run a program with the drop-in driver, so that it can go on after a GPU fault
    Run(run::Options),
    /// Run a saved launch alone, and say whether and where it faults
    Replay(replay::Options),
    /// Run jobs, some of which fault, and check that every good one is right
    Drill(drill::Options),
    /// Examine the driver and the GPUs, and say what to do; exits with 0 if healthy, else 1
    Doctor(doctor::Options),
    /// Try every recovery recipe after every kind of fault
    Matrix(matrix::Options),
    /// Measure relight against raw driver calls and against restarting
    Bench(bench::Options),
    #[command(hide = true)]
    ReplayLaunch(replay::launch::Options),
    #[command(hide = true)]
    MatrixCell(matrix::cell::Options),
    #[command(hide = true)]
    BenchRestart(bench::restart::Options),
    #[command(hide = true)]
    BenchDropIn(bench::under_drop_in::Options),
    #[command(hide = true)]
    DropInTrial(trial::Options),
}

pub fn run() -> ExitCode {
    relight::Checkup::serve_if_child();
    rig::serve_if_worker();
    let Arguments { command, json } = Arguments::parse();
    let outcome = match command {
        Command::Run(options) => return run::run(&options),
        Command::Replay(options) => replay::run(&options, json),
        Command::ReplayLaunch(options) => replay::launch::run(&options),
        Command::Drill(options) => drill::run(&options, json),
        Command::Doctor(options) => doctor::run(&options, json),
        Command::Matrix(options) => matrix::run(&options, json),
        Command::Bench(options) => bench::run(&options, json),
        Command::MatrixCell(options) => matrix::cell::run(&options),
        Command::BenchRestart(options) => bench::restart::run(&options),
        Command::BenchDropIn(options) => bench::under_drop_in::run(&options),
        Command::DropInTrial(options) => trial::run(&options),
    };
    let passed =
        outcome.and_then(|passed| output::check().map(|()| passed)).unwrap_or_else(|error| {
            output::note(format_args!("relight: {error}"));
            if json {
                output::json(&serde_json::json!({ "error": error.to_string() }));
            }
            false
        });
    ExitCode::from(u8::from(!passed))
}
