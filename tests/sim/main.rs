//! The library and the program, on the simulated driver.

mod arguments;
mod bad_input;
mod branches;
mod buffers;
mod cli;
mod deadlines;
mod doctor;
mod durable;
mod embedding;
mod examples;
mod holds;
mod incidents;
mod kills;
mod layers;
mod model;
mod model_of_stops;
mod mps;
mod peers;
mod recovery;
mod reference;
mod resources;
mod semantics;
mod settings;
mod supervisor;
mod sweeps;
mod timeline;
mod verdicts;
mod watch;

use relight::sim::{Profile, Sim};
use relight::{Context, ContextBuilder, Driver, Isolation};
use std::ffi::OsStr;
use std::process::Command;
use support::common;

const BOTH: [Isolation; 2] = [Isolation::Shared, Isolation::Private];

/// A simulated machine. The test fails if the driver was misused on it.
struct Lab {
    sim: Sim,
    driver: Driver,
}

impl Lab {
    fn new() -> Lab {
        Lab::with(Profile::Driver580)
    }

    fn with(profile: Profile) -> Lab {
        let sim = Sim::new(profile);
        Lab { driver: Driver::simulated(&sim), sim }
    }

    fn builder(&self, isolation: Isolation) -> ContextBuilder {
        Context::builder(&self.driver).isolation(isolation)
    }

    /// A context, and a kit in it.
    fn open(&self, isolation: Isolation) -> (Context, common::Kit) {
        let context = self.builder(isolation).build().unwrap();
        let kit = common::Kit::new(&context).unwrap();
        (context, kit)
    }
}

/// Runs a check that the GPU's suite runs too, in each kind of context.
fn in_both_isolations(check: fn(&Context)) {
    for isolation in BOTH {
        let lab = Lab::new();
        check(&lab.builder(isolation).build().unwrap());
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            assert_eq!(self.sim.violations(), [""; 0]);
        }
    }
}

/// What a program printed, and its exit status.
struct Run {
    status: i32,
    out: String,
    err: String,
}

impl Run {
    fn of(command: &mut Command) -> Run {
        let output = command.output().unwrap();
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        Run {
            status: output.status.code().unwrap(),
            out: text(&output.stdout),
            err: text(&output.stderr),
        }
    }

    #[track_caller]
    fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.out).unwrap_or_else(|_| panic!("{}\n{}", self.out, self.err))
    }
}

/// A command that can never reach a real GPU by accident.
fn without_gpu(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command.env("RELIGHT_DRIVER", "/no/such/libcuda.so.1");
    command
}

fn relight(arguments: &str) -> Command {
    let mut command = without_gpu(env!("CARGO_BIN_EXE_relight"));
    command.args(arguments.split_whitespace());
    command
}
