//! The baseline for recovery: a program that is killed after its fault, and started again.

use super::Bench;
use crate::output::{Fallible, say};
use crate::rig::{self, Kind, Rig, Task};
use relight::{Context, Isolation};
use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::Instant;

#[derive(clap::Args)]
pub struct Options {
    #[arg(long)]
    sim: bool,
}

/// Says when it has a verified result. For each line that it is sent, it faults and says so.
pub fn run(options: &Options) -> Fallible<bool> {
    let context = Context::new(&rig::driver(options.sim)?, Isolation::Shared)?;
    let rig = Rig::new(&context)?;
    say(rig.run(Task::Good(3))? == rig::expected(3));
    for _ in std::io::stdin().lines().map_while(Result::ok) {
        say(rig.run(Task::Bad(Kind::IllegalAddress)).is_err_and(|error| error.is_sticky()));
    }
    Ok(true)
}

struct Program(Child, BufReader<ChildStdout>);

impl Program {
    fn start(bench: &Bench) -> Fallible<Program> {
        let mut command = Command::new(std::env::current_exe()?);
        command.arg("bench-restart").args(bench.sim.then_some("--sim"));
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let output = BufReader::new(child.stdout.take().ok_or("the child has no output")?);
        let mut program = Program(child, output);
        program.confirm().map(|()| program)
    }

    fn confirm(&mut self) -> Fallible<()> {
        let mut line = String::new();
        self.1.read_line(&mut line)?;
        if line.trim() == "true" { Ok(()) } else { Err("the restarted program failed".into()) }
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// Milliseconds from the launch to the fault's report, and from there to the next verified result.
pub fn measure(bench: &Bench) -> Fallible<(f64, f64)> {
    let mut first = Program::start(bench)?;
    let launched = Instant::now();
    first.0.stdin.as_mut().ok_or("the child has no input")?.write_all(b"\n")?;
    first.confirm()?;
    let reported = Instant::now();
    drop(first);
    let _second = Program::start(bench)?;
    Ok(((reported - launched).as_secs_f64() * 1e3, reported.elapsed().as_secs_f64() * 1e3))
}
