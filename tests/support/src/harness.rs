//! A test runner that gives each test a process of its own, with a time limit.

use libtest_mimic::{Arguments, Completion, Failed, Trial};
use std::io::{Read, Seek};
use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};

pub const TEST: &str = "RELIGHT_TEST";
const LIMIT: Duration = Duration::from_secs(900);

/// A test that skips itself prints this before its reason, and exits with this status. Both are
/// needed, so that no program's failure is taken for a skip.
const SKIPPED: &str = "skipped: ";
const SKIPPED_STATUS: i32 = 77;

pub type Test = (&'static str, fn());

/// Lists functions as tests.
#[macro_export]
macro_rules! tests {
    ($($test:path),* $(,)?) => { &[$((stringify!($test), $test as fn())),*] };
}
pub use crate::tests;

/// A command that runs the function of this name in a fresh process.
pub fn process_for(name: &str) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.env(TEST, name);
    command
}

/// The same, under the drop-in driver.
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

/// Ends a test that this machine cannot run. It is reported as ignored, with the reason.
pub fn skip(reason: impl std::fmt::Display) -> ! {
    println!("{SKIPPED}{reason}");
    std::process::exit(SKIPPED_STATUS)
}

/// A test that passes if `command` exits with 0 in time, and is ignored if it calls [`skip`]. What
/// it prints is shown.
pub fn trial(name: impl Into<String>, mut command: Command) -> Trial {
    Trial::ignorable_test(name, move || {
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
        if status.code() == Some(SKIPPED_STATUS)
            && let Some((_, reason)) = printed.rsplit_once(SKIPPED)
        {
            return Ok(Completion::ignored_with(reason.trim()));
        }
        if !status.success() {
            return Err(Failed::from(format!("{status}\n{printed}")));
        }
        print!("{printed}");
        Ok(Completion::Completed)
    })
}

/// Runs them one at a time, since they count what a GPU or a process holds.
pub fn run(trials: Vec<Trial>) -> ExitCode {
    let arguments = Arguments { test_threads: Some(1), ..Arguments::from_args() };
    libtest_mimic::run(&arguments, trials).exit_code()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many tests passed, were ignored and failed, in a run of one shell script.
    fn counts(script: &str) -> [u64; 3] {
        let (mut shell, log) = (Command::new("sh"), tempfile::NamedTempFile::new().unwrap());
        shell.args(["-c", script]);
        let logfile = Some(log.path().display().to_string());
        let arguments = Arguments { logfile, ..Arguments::default() };
        let run = libtest_mimic::run(&arguments, vec![trial("script", shell)]);
        [run.num_passed, run.num_ignored, run.num_failed]
    }

    #[test]
    fn a_skip_is_no_pass_and_a_failure_is_no_skip() {
        assert_eq!(counts("true"), [1, 0, 0]);
        assert_eq!(counts("echo skipped: no such machine; exit 77"), [0, 1, 0]);
        assert_eq!(counts("exit 77"), [0, 0, 1]);
        assert_eq!(counts("echo skipped: no such machine; exit 1"), [0, 0, 1]);
    }
}
