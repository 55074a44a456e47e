//! Raw calls through the drop-in, against the same calls straight to the driver. One process makes
//! both, since two processes differ by more than the drop-in costs.

use super::row::{Samples, timed};
use crate::output::{self, Fallible};
use relight::dropin::{self, DropIn};
use relight::sys::{Api, CUfunction, CUstream};
use relight::{Driver, kernels};
use relight_sys::{Library, Source};
use std::ffi::CString;
use std::ptr::null_mut;

#[derive(clap::Args)]
pub struct Options {
    #[arg(long)]
    rounds: usize,
}

#[derive(serde::Serialize, serde::Deserialize)]
pub struct Measured {
    pub launch: Samples,
    pub kernel: Samples,
    pub launch_recovered: Samples,
    pub kernel_recovered: Samples,
    pub allocation_time: Samples,
    pub allocation_memory: Samples,
    pub recovery: Samples,
}

/// One of the two drivers, with its primary context current.
struct Side<'a> {
    api: &'a Api,
    stream: CUstream,
    scale: CUfunction,
    buffer: u64,
    /// What every count is divided by. The simulator only shows that this runs.
    shrink: usize,
}

/// The words that a long kernel reads and writes.
const WORDS: usize = 64 << 20;

pub fn run(options: &Options) -> Fallible<bool> {
    output::json(&measure(options.rounds).map_err(|error| error.to_string()));
    Ok(true)
}

fn measure(rounds: usize) -> Fallible<Measured> {
    let (driver, drop_in) = (Driver::load()?, DropIn::find()?);
    // SAFETY: it is the file of the driver that has just been loaded.
    let plain = unsafe { Library::open(driver.path()) }?;
    let shrink = if driver.is_simulated() { 100 } else { 1 };
    let (ours, plain) = (Side::new(driver.shared_api()?, shrink)?, Side::new(plain.api(), shrink)?);
    let both = |count: usize, work: &dyn Fn(&Side<'_>) -> Fallible<f64>| {
        Samples::interleave(count.div_ceil(shrink) * rounds, || work(&ours), || work(&plain))
    };
    let launches = || both(40, &|side| side.launch(1000, 1));
    let kernels = || both(10, &|side| side.launch(10, WORDS));
    let recover = || {
        // SAFETY: no other thread calls CUDA.
        timed(|| unsafe { drop_in.recover_with(dropin::Options::default().force()) }.map(drop))
    };
    let (launch, kernel) = (launches()?, kernels()?);
    recover()?;
    let (launch_recovered, kernel_recovered) = (launches()?, kernels()?);
    let (mut allocation_time, mut allocation_memory) = <(Samples, Samples)>::default();
    for _ in 0..rounds.div_ceil(2) {
        let (ours, plain) = (ours.allocate()?, plain.allocate()?);
        allocation_time.ours.push(ours.0);
        allocation_time.baseline.push(plain.0);
        allocation_memory.ours.push(ours.1);
        allocation_memory.baseline.push(plain.1);
    }
    let with_objects = |count| Ok(ours.with_objects(count / shrink, recover)? * 1e3);
    let recovery =
        Samples::interleave(rounds.div_ceil(2), || with_objects(10_000), || with_objects(1000))?;
    Ok(Measured {
        launch,
        kernel,
        launch_recovered,
        kernel_recovered,
        allocation_time,
        allocation_memory,
        recovery,
    })
}

impl<'a> Side<'a> {
    fn new(api: &'a Api, shrink: usize) -> Fallible<Side<'a>> {
        let (mut context, mut module, image) =
            (null_mut(), null_mut(), CString::new(kernels::WORK)?);
        let mut side = Side { api, stream: null_mut(), scale: null_mut(), buffer: 0, shrink };
        // SAFETY: each pointer is to a live value, and each handle has just been made.
        unsafe {
            api.cuInit(0)?;
            api.cuDevicePrimaryCtxRetain(&mut context, 0)?;
            api.cuCtxSetCurrent(context)?;
            api.cuModuleLoadDataEx(&mut module, image.as_ptr().cast(), 0, null_mut(), null_mut())?;
            api.cuModuleGetFunction(&mut side.scale, module, c"work_scale".as_ptr())?;
            // As under cuBLAS, the module has a variable, which each wait must save.
            api.cuModuleGetGlobal_v2(&mut 0, &mut 0, module, c"work_counter".as_ptr())?;
            api.cuStreamCreateWithPriority(&mut side.stream, 0, 0)?;
            api.cuMemAlloc_v2(&mut side.buffer, WORDS / shrink * 4)?;
        }
        Ok(side)
    }

    /// Microseconds for each launch of a batch that scales this many words.
    fn launch(&self, batch: usize, words: usize) -> Fallible<f64> {
        let (batch, mut words) =
            (batch.div_ceil(self.shrink), words.div_ceil(self.shrink.pow(2)) as u32);
        let (mut buffer, mut factor, grid) = (self.buffer, 3u32, words.div_ceil(256));
        let mut list = [
            (&raw mut buffer).cast(),
            (&raw mut buffer).cast(),
            (&raw mut factor).cast(),
            (&raw mut words).cast(),
        ];
        // SAFETY: the arguments match the kernel, and the buffer has that many words.
        let mut run = |count| unsafe {
            for _ in 0..count {
                self.api.cuLaunchKernel(
                    self.scale,
                    grid,
                    1,
                    1,
                    256,
                    1,
                    1,
                    0,
                    self.stream,
                    list.as_mut_ptr(),
                    null_mut(),
                )?;
            }
            self.api.cuStreamSynchronize(self.stream)
        };
        // The first launch may have to wait for the GPU to switch from the other side's context.
        run(1)?;
        Ok(timed(|| run(batch))? * 1e6 / batch as f64)
    }

    /// The milliseconds that allocating and freeing 100,000 times 4 KiB takes, and the MiB.
    fn allocate(&self) -> Fallible<(f64, f64)> {
        let (mut addresses, mut free) = (vec![0; 100_000 / self.shrink], [0; 2]);
        // SAFETY: each pointer is to a live value, and each address is freed once.
        let seconds = timed(|| unsafe {
            self.api.cuMemGetInfo_v2(&mut free[0], &mut 0)?;
            addresses.iter_mut().try_for_each(|address| self.api.cuMemAlloc_v2(address, 4096))?;
            self.api.cuMemGetInfo_v2(&mut free[1], &mut 0)?;
            addresses.iter().try_for_each(|&address| self.api.cuMemFree_v2(address))
        })?;
        Ok((seconds * 1e3, free[0].saturating_sub(free[1]) as f64 / f64::from(1 << 20)))
    }

    /// Runs `work` while there are this many objects: events, and allocations of 256 KiB.
    fn with_objects(&self, count: usize, work: impl FnOnce() -> Fallible<f64>) -> Fallible<f64> {
        let mut objects = vec![(null_mut(), 0); count / 2];
        // SAFETY: each pointer is to a live value, and each object is destroyed once.
        unsafe {
            for (event, address) in &mut objects {
                self.api.cuEventCreate(event, 0)?;
                self.api.cuMemAlloc_v2(address, 256 << 10)?;
            }
            let result = work()?;
            for (event, address) in objects {
                self.api.cuEventDestroy_v2(event)?;
                self.api.cuMemFree_v2(address)?;
            }
            Ok(result)
        }
    }
}
