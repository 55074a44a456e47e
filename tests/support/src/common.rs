//! Assertions, the places of the built libraries, and a kit of kernels.

use relight::{Context, Deadline, DeviceBuffer, Error, Function, Overdue, Result, Stream, kernels};
use std::fmt::Debug;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

pub const LONG: Duration = Duration::from_secs(4);

/// Long enough never to pass unless something hangs.
pub fn patient() -> Deadline {
    Deadline::after(Duration::from_secs(60))
}

pub fn soon() -> Deadline {
    Deadline::after(Duration::from_millis(30))
}

/// Runs `work` on a new thread, and waits for it.
pub fn on_another_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    std::thread::scope(|scope| scope.spawn(work).join().unwrap())
}

/// Compiles the C file `source` as the shared library `file`.
pub fn build_library(source: &Path, file: PathBuf, flags: &[&str]) -> PathBuf {
    let mut compiler = Command::new("cc");
    compiler.args(["-shared", "-fPIC", "-o"]).args([&file, source]).args(flags);
    assert!(compiler.status().unwrap().success());
    file
}

#[track_caller]
pub fn eventually(what: &str, mut is_so: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_so() {
        assert!(start.elapsed() < Duration::from_secs(60), "never happened: {what}");
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// The least of runtimes: it sleeps until the future wakes it.
pub fn block_on<F: IntoFuture>(future: F) -> F::Output {
    futures_lite::future::block_on(future.into_future())
}

#[track_caller]
pub fn assert_has(text: impl ToString, part: &str) {
    let text = text.to_string();
    assert!(text.contains(part), "{part:?} is not in {text:?}");
}

#[track_caller]
pub fn assert_invalid<T: Debug>(result: Result<T>, part: &str) {
    match result {
        Err(Error::Invalid(message)) => assert_has(message, part),
        other => panic!("expected a refusal with {part:?}, got {other:?}"),
    }
}

/// What became of the work, in a result that must be a timeout.
#[track_caller]
pub fn overdue<T: Debug>(result: Result<T>) -> Overdue {
    match result {
        Err(Error::Timeout { work, .. }) => work,
        other => panic!("expected a timeout, got {other:?}"),
    }
}

/// The simulated driver's shared library, which Cargo builds beside the tests.
pub fn sim_library() -> PathBuf {
    std::env::current_exe().unwrap().with_file_name("librelight_sim_driver.so")
}

pub fn drop_in_library() -> PathBuf {
    std::env::current_exe().unwrap().with_file_name("librelight_dropin.so")
}

/// It is found from the tests' own place, so that both can be copied to another machine.
pub fn relight_program() -> PathBuf {
    std::env::current_exe().unwrap().with_file_name("../relight")
}

/// A stream, a few kernels and two words of memory.
pub struct Kit {
    pub stream: Stream,
    pub put: Function,
    pub nothing: Function,
    pub hang: Function,
    pub cell: DeviceBuffer<u64>,
}

impl Kit {
    pub fn new(context: &Context) -> Result<Kit> {
        let work = context.load_module(kernels::WORK)?;
        Ok(Kit {
            stream: context.create_stream()?,
            put: work.function("work_put")?,
            nothing: work.function("work_nothing")?,
            hang: context.load_module(kernels::FAULTS)?.function("fault_hang")?,
            cell: context.alloc(2)?,
        })
    }

    #[track_caller]
    pub fn put_at(&self, address: u64, value: u64) -> Result<()> {
        // SAFETY: the tests pass the address of device memory, or one that faults.
        unsafe { self.stream.launch(&self.put).arg(address).arg(value).run() }
    }

    pub fn launch_nothing(&self) -> Result<()> {
        // SAFETY: the kernel does nothing.
        unsafe { self.stream.launch(&self.nothing).run() }
    }

    /// Passes `value` through a kernel.
    pub fn echo(&self, value: u64) -> Result<u64> {
        self.put_at(self.cell.address(), value)?;
        Ok(self.stream.to_vec(&self.cell)?[0])
    }

    /// Stores to an address where nothing is, and waits.
    #[track_caller]
    pub fn fault(&self) -> Result<()> {
        self.put_at(8, 1).and_then(|()| self.stream.synchronize())
    }

    /// Launches a kernel that polls nothing and writes its heartbeat to `heart`.
    pub fn spin_on(&self, heart: &DeviceBuffer<u64>, blocks: u32, time: Duration) -> Result<()> {
        let mut launch = self.stream.launch(&self.hang);
        // SAFETY: the kernel writes one word of the buffer.
        unsafe { launch.grid(blocks).block(1024).arg(heart).arg(time.as_nanos() as u64).run() }
    }

    pub fn spin(&self, time: Duration) -> Result<()> {
        self.spin_on(&self.cell, 1, time)
    }
}

#[track_caller]
pub fn assert_works(context: &Context) {
    assert_eq!(Kit::new(context).unwrap().echo(0xC0FFEE).unwrap(), 0xC0FFEE);
}
