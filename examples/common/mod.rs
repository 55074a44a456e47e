//! What the larger examples share.

use relight::Driver;
use relight::sim::Sim;
use std::process::ExitCode;

pub type Fallible<T> = Result<T, Box<dyn std::error::Error>>;

/// The real driver, or the simulator with the host twins that `install` gives it.
pub fn driver(simulated: bool, install: impl FnOnce(&Sim)) -> Fallible<Driver> {
    if !simulated {
        return Ok(Driver::load().map_err(|error| format!("{error}; or pass --sim"))?);
    }
    println!("This run is simulated.");
    let sim = Sim::default();
    install(&sim);
    Ok(Driver::simulated(&sim))
}

pub fn exit(outcome: Fallible<()>) -> ExitCode {
    outcome
        .inspect_err(|error| eprintln!("error: {error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
