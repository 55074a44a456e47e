//! A launch with one buffer, through the raw driver, relight and cudarc, in turns in one run.

use cudarc::driver::{CudaContext, LaunchConfig, PushKernelArg};
use relight::{Context, Driver, Isolation, kernels};
use std::ptr::null_mut;
use std::time::Instant;

type Fallible = Result<(), Box<dyn std::error::Error>>;

const BATCH: u32 = 1000;
const SAMPLES: usize = 200;

fn main() -> Fallible {
    let context = match Driver::load().and_then(|driver| Context::new(&driver, Isolation::Private))
    {
        Ok(context) if std::env::args().any(|argument| argument == "--bench") => context,
        Ok(_) => return Ok(()),
        Err(error) => {
            println!("Skipped, because there is no GPU: {error}");
            return Ok(());
        }
    };
    let (stream, cell) = (context.create_stream()?, context.alloc::<u64>(1)?);
    let put = context.load_module(kernels::WORK)?.function("work_put")?;
    let theirs = CudaContext::new(0)?;
    let their_stream = theirs.new_stream()?;
    let their_put = theirs.load_module(kernels::WORK.into())?.load_function("work_put")?;
    let mut their_cell = their_stream.alloc_zeros::<u64>(1)?;

    let mut raw = || -> Fallible {
        let (kernel, stream, mut values) = (put.as_raw()?, stream.as_raw()?, [cell.address(), 1]);
        let mut list = values.each_mut().map(|value| std::ptr::from_mut(value).cast());
        // SAFETY: the kernel writes the cell, and the handles are alive inside the gate.
        Ok(context.with_raw(|api| unsafe {
            for _ in 0..BATCH {
                let list = list.as_mut_ptr();
                api.cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, stream, list, null_mut())?;
            }
            api.cuStreamSynchronize(stream)
        })?)
    };
    let mut relight = || -> Fallible {
        for _ in 0..BATCH {
            // SAFETY: the kernel writes the cell.
            unsafe { stream.launch(&put).arg(&cell).arg(1u64).run() }?;
        }
        Ok(stream.synchronize()?)
    };
    let mut cudarc = || -> Fallible {
        let shape = LaunchConfig { grid_dim: (1, 1, 1), block_dim: (1, 1, 1), shared_mem_bytes: 0 };
        for _ in 0..BATCH {
            let mut launch = their_stream.launch_builder(&their_put);
            // SAFETY: the kernel writes the cell.
            unsafe { launch.arg(&mut their_cell).arg(&1u64).launch(shape) }?;
        }
        Ok(their_stream.synchronize()?)
    };

    let mut rows: [(_, &mut dyn FnMut() -> Fallible, _); 3] = [
        ("raw", &mut raw, vec![]),
        ("relight", &mut relight, vec![]),
        ("cudarc", &mut cudarc, vec![]),
    ];
    for _ in 0..SAMPLES {
        for (_, batch, times) in &mut rows {
            // The GPU changes contexts during the first batch, so the second is the one timed.
            batch()?;
            let start = Instant::now();
            batch()?;
            times.push(start.elapsed() / BATCH);
        }
    }
    rows.iter_mut().for_each(|(_, _, times)| times.sort());
    println!("On {}:", context.device().name);
    for (name, _, times) in &rows {
        let (median, p99) = (times[SAMPLES / 2], times[SAMPLES * 99 / 100 - 1]);
        let ratio = median.div_duration_f64(rows[0].2[SAMPLES / 2]);
        println!("{name:8} median {median:.2?}, p99 {p99:.2?}, {ratio:.3}x");
    }
    Ok(())
}
