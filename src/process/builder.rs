//! The options of worker processes, and starting one with them.

use super::message::{DriverChoice, Greeting, Reply, SharedMemory};
use super::worker::{Worker, reply_from, worker_error};
use super::{Child, Program, Trouble, Workers};
use crate::device::Choice;
use crate::report::Journal;
use crate::resource::durable::Store;
use crate::supervisor::{Builder, Built, NotBuilt, Unit};
use crate::{Access, Action, Control, Deadline, Driver, DurableBuffer, DurableHost, Error};
use crate::{Policy, Result, Verdict, Version, mps};
use std::any::Any;
use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

/// The options of [`Workers`].
#[derive(Clone)]
#[must_use]
pub struct WorkersBuilder {
    service: String,
    driver: Driver,
    device: Choice,
    program: Program,
    shared: Vec<(String, Arc<Store>, Access)>,
    kill_under_mps: bool,
    sync_launches: bool,
    start_limit: Duration,
    most_message_bytes: usize,
    most_output_bytes: usize,
}

crate::resource::debug_as!(WorkersBuilder, service, driver, device);

impl Workers {
    /// Workers for the [`Service`](super::Service) of this name, on the first GPU. This process
    /// need never start the driver.
    pub fn builder(service: &str, driver: &Driver) -> WorkersBuilder {
        WorkersBuilder {
            service: service.to_owned(),
            driver: driver.clone(),
            device: Choice::Ordinal(0),
            program: Program::default(),
            shared: Vec::new(),
            kill_under_mps: false,
            sync_launches: false,
            start_limit: Duration::from_secs(60),
            most_message_bytes: 64 << 20,
            most_output_bytes: 1 << 20,
        }
    }
}

impl WorkersBuilder {
    /// Chooses the GPU by its position.
    pub fn device(self, ordinal: u32) -> Self {
        WorkersBuilder { device: Choice::Ordinal(ordinal), ..self }
    }

    /// Chooses the GPU by its UUID.
    pub fn device_uuid(self, uuid: impl Into<String>) -> Self {
        WorkersBuilder { device: Choice::Uuid(uuid.into()), ..self }
    }

    /// Starts this program as the worker, instead of the running one.
    pub fn program(mut self, path: impl Into<PathBuf>) -> Self {
        self.program.path = Some(path.into());
        self
    }

    /// Arguments for the worker's program. By default it gets none.
    pub fn args(mut self, args: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        self.program.args.extend(args.into_iter().map(Into::into));
        self
    }

    /// Sets an environment variable in the worker.
    pub fn env(mut self, name: impl Into<OsString>, value: impl Into<OsString>) -> Self {
        self.program.env.push((name.into(), value.into()));
        self
    }

    /// Passes durable host memory to every worker, by descriptor. See
    /// [`Start::host`](super::Start::host).
    pub fn share_host<T>(mut self, name: &str, memory: &DurableHost<T>) -> Self {
        self.shared.push((name.to_owned(), memory.store.clone(), Access::ReadWrite));
        self
    }

    /// Passes durable device memory to every worker, by descriptor. See
    /// [`Start::buffer`](super::Start::buffer).
    pub fn share_buffer<T>(
        mut self,
        name: &str,
        memory: &DurableBuffer<T>,
        access: Access,
    ) -> Self {
        self.shared.push((name.to_owned(), memory.store.clone(), access));
        self
    }

    /// Allows killing a worker with a running kernel under MPS, where that can corrupt other
    /// clients' work. Without it, a worker that must go first waits for its kernels.
    pub fn kill_under_mps(self, kill_under_mps: bool) -> Self {
        WorkersBuilder { kill_under_mps, ..self }
    }

    /// As [`ContextBuilder::sync_launches`](crate::ContextBuilder::sync_launches).
    pub fn sync_launches(self, sync_launches: bool) -> Self {
        WorkersBuilder { sync_launches, ..self }
    }

    /// How long a worker may take to start and set up. The default is 60 s.
    pub fn start_limit(self, start_limit: Duration) -> Self {
        WorkersBuilder { start_limit, ..self }
    }

    /// The most that a job's arguments or result may take, encoded. The default is 64 MiB, and
    /// the limit 4 GiB.
    pub fn most_message_bytes(self, most_message_bytes: usize) -> Self {
        WorkersBuilder { most_message_bytes, ..self }
    }

    /// The most that one job may print before its worker is ended. The default is 1 MiB.
    pub fn most_output_bytes(self, most_output_bytes: usize) -> Self {
        WorkersBuilder { most_output_bytes, ..self }
    }

    /// Starts the first worker, and waits for its set-up. Standbys start in the background.
    ///
    /// # Errors
    /// If the program cannot be started, does not offer the service, or gets no working context;
    /// or if its set-up fails.
    pub fn start(self, policy: Policy) -> Result<Workers> {
        Ok(Workers { control: Control::start(Box::new(self), policy, Default::default())? })
    }

    fn greet(
        &self,
        child: &mut Child,
        lost: Option<&Worker>,
        deadline: &Deadline,
    ) -> Result<Reply, Trouble> {
        let describe = |(name, store, access): &(String, Arc<Store>, Access)| SharedMemory {
            name: name.clone(),
            bytes: store.bytes,
            backing: store.backing.clone(),
            may_write: *access == Access::ReadWrite && store.may_write,
        };
        let greeting = Greeting {
            relight_version: env!("CARGO_PKG_VERSION").into(),
            driver: DriverChoice::of(&self.driver),
            device: lost.map_or(self.device.clone(), |lost| Choice::Uuid(lost.device.uuid.clone())),
            sync_launches: self.sync_launches,
            kill_under_mps: self.kill_under_mps,
            is_successor: lost.is_some(),
            most_message_bytes: self.most_message_bytes,
            shared: self.shared.iter().map(describe).collect(),
        };
        child.channel.stage(&greeting, &()).map_err(Trouble::Broken)?;
        child.channel.most_bytes = self.most_message_bytes.max(1);
        child.flush(deadline)?;
        for (_, store, _) in &self.shared {
            child.pass(std::os::fd::AsFd::as_fd(&store.descriptor), deadline)?;
        }
        Ok(reply_from(child, deadline)?.0)
    }
}

impl Builder for WorkersBuilder {
    fn build_first(&self, _: Option<Duration>) -> Built {
        self.build(None, &Journal::default(), None)
    }

    fn build(&self, lost: Option<&dyn Unit>, journal: &Journal, _: Option<Duration>) -> Built {
        let lost = lost.and_then(|unit| (unit as &dyn Any).downcast_ref::<Worker>());
        if let Some(lost) = lost.filter(|lost| lost.device.obstacle_to_overlap().is_some()) {
            journal.extend(&lost.retire().steps);
        }
        let deadline = Deadline::after(self.start_limit).scope(Deadline::current);
        let mut child = journal.step("spawn", || self.program.spawn(&self.service))?;
        child.output_allowance = self.most_output_bytes;
        child.may_kill =
            self.kill_under_mps || !lost.map_or_else(mps::has_control_socket, |it| it.device.mps);
        let reply = self.greet(&mut child, lost, &deadline).map_err(|trouble| match trouble {
            Trouble::Late(Error::Cancelled) => Error::Cancelled,
            _ => worker_error(format!(
                "the worker did not start: {}; check that main begins by offering the service {:?}",
                child.describe_end(&trouble),
                self.service
            )),
        })?;
        let (device, (major, minor)) = match reply {
            Reply::Started { device, version, steps } => {
                journal.extend(&steps);
                (*device, version)
            }
            Reply::NoContext { verdict, steps } => {
                journal.extend(&steps);
                let time = steps.iter().map(|step| step.time).sum();
                return Err(Error::never_made(verdict, steps, time).into());
            }
            Reply::Failed { message, code } => {
                let failed = journal.step("set-up", || Err(Error::Worker { message, code }));
                return failed.map_err(NotBuilt::in_set_up);
            }
            _ => {
                return Err(worker_error("the worker broke the protocol; check its program").into());
            }
        };
        child.may_kill = device.allows_kills(self.kill_under_mps);
        let writable = self.shared.iter().filter(|shared| shared.2 == Access::ReadWrite);
        let writable = writable.map(|shared| shared.1.clone()).collect();
        let version = Version { major, minor };
        Ok(Arc::new(Worker::new(child, device, version, self.most_output_bytes, writable)))
    }

    fn driver(&self) -> &Driver {
        &self.driver
    }

    fn diagnose(&self, error: &Error) -> Verdict {
        match error {
            Error::Unrecovered(report) if report.verdict.action != Action::NewProcess => {
                report.verdict.clone()
            }
            Error::Forked => self.driver.diagnose(error, crate::Isolation::Shared),
            _ => Verdict::new(
                Action::Wait,
                error.code(),
                error.to_string(),
                "another worker is tried later",
            ),
        }
    }
}
