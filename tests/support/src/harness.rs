//! A test runner that gives each test a process of its own, with a time limit.

use libtest_mimic::{Arguments, Failed, Trial};
use std::io::{Read, Seek};
use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};

pub const TEST: &str = "RELIGHT_TEST";
const LIMIT: Duration = Duration::from_secs(900);

pub type Test = (&'static str, fn());

/// Lists functions as tests.
macro_rules! tests {
    ($($test:path),* $(,)?) => { &[$((stringify!($test), $test as fn())),*] };
}
pub(crate) use tests;

/// A command that runs the function of this name in a fresh process.
#[allow(dead_code)]
pub fn process_for(name: &str) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.env(TEST, name);
    command
}

/// The same, under the drop-in driver.
#[allow(dead_code)]
pub fn under_drop_in(name: &str) -> Command {
    let mut command = Command::new(crate::common::relight_program());
    command.args(["run", "--quiet", "--"]).arg(std::env::current_exe().unwrap()).env(TEST, name);
    command
}

/// If this process was started for one of `tests`, runs it and exits.
pub fn serve(tests: &[Test]) {
    let name = std::env::var(TEST).unwrap_or_default();
    if let Some((_, test)) = tests.iter().find(|(known, _)| *known == name) {
        test();
        std::process::exit(0);
    }
}

/// A test that passes if `command` exits with 0 in time. What it prints is shown.
pub fn trial(name: impl Into<String>, mut command: Command) -> Trial {
    Trial::test(name, move || {
        let mut log = tempfile::tempfile()?;
        let mut child = command.stdout(log.try_clone()?).stderr(log.try_clone()?).spawn()?;
        let start = Instant::now();
        while child.try_wait()?.is_none() && start.elapsed() < LIMIT {
            std::thread::sleep(Duration::from_millis(10));
        }
        child.kill()?;
        let (status, mut printed) = (child.wait()?, Vec::new());
        log.rewind()?;
        log.read_to_end(&mut printed)?;
        let printed = String::from_utf8_lossy(&printed);
        if !status.success() {
            return Err(Failed::from(format!("{status}\n{printed}")));
        }
        print!("{printed}");
        Ok(())
    })
}

/// Runs them one at a time, since they count what a GPU or a process holds.
pub fn run(trials: Vec<Trial>) -> ExitCode {
    let arguments = Arguments { test_threads: Some(1), ..Arguments::from_args() };
    libtest_mimic::run(&arguments, trials).exit_code()
}
