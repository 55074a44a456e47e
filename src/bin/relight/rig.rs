//! The jobs that the commands run: a good one that the CPU can check, and a bad one of each kind.

use crate::output::{Fallible, spelling};
use clap::ValueEnum;
use relight::process::{Service, Workers, WorkersBuilder};
use relight::sim::Sim;
use relight::{Context, Control, DeviceBuffer, Driver, Failure, Function, Isolation, Job};
use relight::{Module, Policy, Result, Stream, Supervisor, kernels};
use serde::{Deserialize, Serialize};
use std::time::Duration;

const SERVICE: &str = "rig";
pub const VALUES: u32 = 256;

/// The hung kernel ends by itself after this long.
pub const LONGEST_HANG: Duration = Duration::from_secs(4);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    IllegalAddress,
    Misaligned,
    Trap,
    Assert,
    Hang,
    StackOverflow,
    IllegalInstruction,
    InvalidPc,
    InvalidAddressSpace,
    SharedOverrun,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Task {
    Nothing,
    Good(u32),
    Bad(Kind),
}

pub fn driver(simulated: bool) -> Fallible<Driver> {
    Ok(if simulated { Driver::simulated(&Sim::from_env()?) } else { Driver::load()? })
}

fn input() -> impl Iterator<Item = u32> {
    (0..VALUES).map(|at| at.wrapping_mul(0x0100_0193) ^ 0x811C_9DC5)
}

/// What a good job must return.
pub fn expected(factor: u32) -> Vec<u32> {
    input().zip(0..).map(|(value, at)| value.wrapping_mul(factor).wrapping_add(at)).collect()
}

pub struct Rig {
    pub stream: Stream,
    pub nothing: Function,
    scale: Function,
    faults: Module,
    input: DeviceBuffer<u32>,
    output: DeviceBuffer<u32>,
    /// Where bad kernels may write.
    pub scratch: DeviceBuffer<u64>,
    /// The blocks of 1,024 threads that fill the GPU.
    full_grid: u32,
}

impl Rig {
    pub fn new(context: &Context) -> Result<Rig> {
        let (stream, work) = (context.create_stream()?, context.load_module(kernels::WORK)?);
        let device = context.device();
        Ok(Rig {
            nothing: work.function("work_nothing")?,
            scale: work.function("work_scale")?,
            faults: context.load_module(kernels::FAULTS)?,
            input: stream.upload(&input().collect::<Vec<_>>())?,
            output: context.alloc(VALUES as usize)?,
            scratch: context.alloc(2)?,
            full_grid: device.multiprocessors * (device.threads_per_multiprocessor / 1024).max(1),
            stream,
        })
    }

    pub fn run(&self, task: Task) -> Result<Vec<u32>> {
        let stream = &self.stream;
        match task {
            // SAFETY: the kernel does nothing.
            Task::Nothing => unsafe { stream.launch(&self.nothing).run() }?,
            Task::Good(factor) => return stream.to_vec(self.scale(factor)?),
            Task::Bad(kind) => self.provoke(kind, LONGEST_HANG)?,
        }
        stream.synchronize().map(|()| Vec::new())
    }

    /// Launches the good kernel, and returns the buffer that it writes.
    pub fn scale(&self, factor: u32) -> Result<&DeviceBuffer<u32>> {
        let (Rig { input, output, .. }, mut launch) = (self, self.stream.launch(&self.scale));
        // SAFETY: both buffers hold this many values.
        unsafe { launch.block(VALUES).arg(output).arg(input).arg(factor).arg(VALUES).run() }?;
        Ok(output)
    }

    /// Launches the bad kernel, and does not wait.
    pub fn provoke(&self, kind: Kind, hang: Duration) -> Result<()> {
        let kernel =
            self.faults.function(&format!("fault_{}", spelling(&kind).replace('-', "_")))?;
        let mut launch = self.stream.launch(&kernel);
        launch.arg(&self.scratch);
        match kind {
            Kind::Hang => launch.grid(self.full_grid).block(1024).arg(hang.as_nanos() as u64),
            _ => launch.arg(0u64),
        };
        // SAFETY: the kernel writes only the scratch buffer, or faults.
        unsafe { launch.run() }
    }
}

pub fn serve_if_worker() {
    Service::new(SERVICE, |start| {
        let mut rig = Rig::new(start.context())?;
        if let Ok(heartbeat) = start.host("heartbeat") {
            rig.scratch = heartbeat.attach(start.context())?;
        }
        Ok(rig)
    })
    .job("run", |_, rig, task| rig.run(task))
    .serve_if_worker();
}

pub fn workers(driver: &Driver) -> WorkersBuilder {
    Workers::builder(SERVICE, driver)
}

#[derive(Clone, Copy, PartialEq, Serialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Mode {
    /// The process's own copy of the driver
    Shared,
    /// A private copy of the driver, in this process
    Private,
    /// A worker process
    Process,
}

/// A rig under supervision, in any of the three places.
pub enum Runner {
    Here(Supervisor<Rig>),
    Away(Workers),
}

impl Runner {
    pub fn start(driver: &Driver, mode: Mode, policy: Policy) -> Result<Runner> {
        let isolation = match mode {
            Mode::Shared => Isolation::Shared,
            Mode::Private => Isolation::Private,
            Mode::Process => return workers(driver).start(policy.no_breaker()).map(Runner::Away),
        };
        let context = Context::builder(driver).isolation(isolation);
        Supervisor::new(context, policy.no_breaker(), Rig::new).map(Runner::Here)
    }

    pub fn run(&self, task: Task) -> Result<Vec<u32>, Failure> {
        match self {
            Runner::Here(supervisor) => supervisor.run(|_, rig| rig.run(task)),
            Runner::Away(workers) => workers.run(&Job::new("run"), &task),
        }
    }

    pub fn control(&self) -> &Control {
        match self {
            Runner::Here(supervisor) => supervisor.control(),
            Runner::Away(workers) => workers.control(),
        }
    }
}
