//! The driver API as a program that knows nothing of relight calls it: by name, with plain words.

use relight::dropin::{DropIn, Options, Outcome, Report};
use relight::kernels;
use std::ffi::{CStr, CString};
use std::sync::{LazyLock, mpsc};
use std::time::Duration;

pub trait Word {
    fn word(self) -> usize;
}

macro_rules! words {
    ($($type:ty $(where $generic:ident)? => $convert:expr),*) => {$(
        impl$(<$generic>)? Word for $type {
            fn word(self) -> usize {
                ($convert)(self)
            }
        }
    )*};
}

words!(
    usize => |it| it,
    i32 => |it| it as usize,
    &CStr => |it: &CStr| it.as_ptr() as usize,
    &T where T => |it| std::ptr::from_ref(it) as usize,
    &mut T where T => |it| std::ptr::from_mut(it) as usize
);

pub fn address_of(name: &str) -> usize {
    // SAFETY: this is the drop-in, whose loading runs nothing.
    static LIBRARY: LazyLock<libloading::Library> =
        LazyLock::new(|| unsafe { libloading::Library::new("libcuda.so") }.unwrap());
    // SAFETY: only the address is taken.
    unsafe { *LIBRARY.get::<usize>(name).unwrap() }
}

pub fn call(address: usize, given: &[usize]) -> u32 {
    type W = usize;
    let [a, b, c, d, e, f, g, h, i, j, k] = std::array::from_fn(|at| *given.get(at).unwrap_or(&0));
    // SAFETY: the tests pass what the function requires, and it ignores the surplus.
    unsafe {
        std::mem::transmute::<W, extern "C" fn(W, W, W, W, W, W, W, W, W, W, W) -> u32>(address)(
            a, b, c, d, e, f, g, h, i, j, k,
        )
    }
}

/// Gives the code.
#[macro_export]
macro_rules! code {
    ($name:ident($($argument:expr),*)) => {
        $crate::cuda::call($crate::cuda::address_of(stringify!($name)), &[$($crate::cuda::Word::word($argument)),*])
    };
}

/// Asserts that the call works.
#[macro_export]
macro_rules! cu {
    ($name:ident($($argument:expr),*)) => {
        assert_eq!($crate::code!($name($($argument),*)), 0, stringify!($name))
    };
}

/// Gives the word that the call stores through its first argument, which is left out.
#[macro_export]
macro_rules! made {
    ($name:ident($($argument:expr),*)) => {{
        let mut made = 0usize;
        $crate::cu!($name(&mut made $(, $argument)*));
        made
    }};
}

pub use {code, cu, made};

pub fn drop_in() -> DropIn {
    DropIn::find().unwrap()
}

pub fn try_recover(options: Options) -> Result<Report, Box<Report>> {
    // SAFETY: the tests use only the driver API.
    unsafe { drop_in().recover_with(options) }
}

#[track_caller]
pub fn recover_with(options: Options) -> Report {
    let report = try_recover(options).unwrap();
    assert_eq!((report.outcome, &*report.leaked), (Outcome::Recovered, &[][..]), "{report}");
    report
}

#[track_caller]
pub fn recover() -> Report {
    recover_with(Options::default())
}

pub fn suspects(report: &Report) -> Vec<&str> {
    report.fault.as_ref().unwrap().suspects.iter().map(|it| &*it.kernel).collect()
}

/// The variable that makes calls of the simulator's library fail.
pub const FAIL: &str = "RELIGHT_SIM_FAIL";

pub fn set_env(name: &str, value: &str) {
    // SAFETY: tests call this while no other thread reads the environment.
    unsafe { std::env::set_var(name, value) };
}

/// Retains the first GPU's primary context, and makes it current.
pub fn primary() -> usize {
    cu!(cuInit(0));
    let context = made!(cuDevicePrimaryCtxRetain(0));
    cu!(cuCtxSetCurrent(context));
    context
}

pub fn image(ptx: &str) -> CString {
    CString::new(ptx).unwrap()
}

pub fn try_launch(function: usize, stream: usize, arguments: &[usize]) -> u32 {
    let list: Vec<_> = arguments.iter().map(Word::word).collect();
    code!(cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, stream, list.as_ptr() as usize, 0))
}

#[track_caller]
pub fn launch(function: usize, stream: usize, arguments: &[usize]) {
    assert_eq!(try_launch(function, stream, arguments), 0);
}

#[track_caller]
pub fn read(address: usize) -> usize {
    made!(cuMemcpyDtoH_v2(address, 8))
}

#[track_caller]
pub fn write(address: usize, value: usize) {
    cu!(cuMemcpyHtoD_v2(address, &value, 8));
}

/// A few kernels and a word of memory, in the current context.
#[derive(Clone, Copy)]
pub struct Kit {
    pub module: usize,
    pub put: usize,
    pub hang: usize,
    pub cell: usize,
}

impl Kit {
    pub fn new() -> Kit {
        let module = made!(cuModuleLoadData(&*image(kernels::WORK)));
        let faults = made!(cuModuleLoadData(&*image(kernels::FAULTS)));
        Kit {
            module,
            put: made!(cuModuleGetFunction(module, c"work_put")),
            hang: made!(cuModuleGetFunction(faults, c"fault_hang")),
            cell: made!(cuMemAlloc_v2(16)),
        }
    }

    pub fn in_primary() -> Kit {
        primary();
        Kit::new()
    }

    #[track_caller]
    pub fn assert_works(self) {
        let value = read(self.cell).wrapping_add(1);
        launch(self.put, 0, &[self.cell, value]);
        assert_eq!(read(self.cell), value);
    }

    /// Stores to an address where nothing is, and waits.
    #[track_caller]
    pub fn fault(self) {
        launch(self.put, 0, &[8, 1]);
        assert_eq!(code!(cuCtxSynchronize()), 700);
    }

    /// Launches a kernel that writes its heartbeat to the cell.
    pub fn spin(self, stream: usize, time: Duration) {
        launch(self.hang, stream, &[self.cell, time.as_nanos() as usize]);
    }
}

/// A thread with a context, which does one job at a time for the test.
pub struct Worker(mpsc::Sender<Box<dyn FnOnce() + Send>>);

impl Worker {
    pub fn new(context: usize) -> Worker {
        Worker::named("worker", context)
    }

    pub fn named(name: &str, context: usize) -> Worker {
        let (jobs, given) = mpsc::channel::<Box<dyn FnOnce() + Send>>();
        let thread = std::thread::Builder::new().name(name.into());
        thread.spawn(|| given.into_iter().for_each(|job| job())).unwrap();
        let worker = Worker(jobs);
        worker.run(move || cu!(cuCtxSetCurrent(context)));
        worker
    }

    pub fn run<T: Send + 'static>(&self, job: impl FnOnce() -> T + Send + 'static) -> T {
        let (done, result) = mpsc::channel();
        self.0.send(Box::new(move || done.send(job()).unwrap())).unwrap();
        result.recv().unwrap()
    }
}

/// Numbers that follow from a seed, and stay the same from one release of Rust to the next.
pub struct Random(pub u64);

impl Random {
    pub fn below(&mut self, limit: usize) -> usize {
        self.0 =
            self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.0 >> 33) as usize % limit
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }
}
