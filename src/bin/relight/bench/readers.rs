//! How long other calls wait while many threads read results without pause.

use super::Bench;
use super::row::{Row, Samples, timed};
use crate::output::Fallible;
use relight::{Context, DeviceBuffer, Isolation, Module, Stream, kernels};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

const READERS: usize = 8;

/// Makes the calls that need the driver to themselves for this `time`, and returns the milliseconds
/// that the slowest took.
fn slowest_call(context: &Context, module: &Module, time: Duration) -> Fallible<f64> {
    let (stream, start) = (context.create_stream()?, Instant::now());
    let calls: [&dyn Fn() -> relight::Result<()>; 4] = [
        &|| stream.record_event().map(drop),
        &|| module.function("work_put").map(drop),
        &|| context.create_stream().map(drop),
        &|| context.alloc::<u8>(4096).map(drop),
    ];
    let mut slowest = 0f64;
    loop {
        for call in calls {
            slowest = slowest.max(timed(call)? * 1e3);
        }
        if start.elapsed() > time {
            return Ok(slowest);
        }
    }
}

/// Each reader reads a buffer of this many `bytes` into a new vector.
pub fn row(bench: &Bench, name: &str, bytes: usize) -> Fallible<Row> {
    let context = Context::new(&bench.driver, Isolation::Private)?;
    let (module, time) = (context.load_module(kernels::WORK)?, bench.size(150, 2) as u64);
    let make = |_| Ok((context.create_stream()?, context.alloc(bytes)?));
    let lanes: Vec<(Stream, DeviceBuffer<u8>)> =
        (0..READERS).map(make).collect::<relight::Result<_>>()?;
    let beside = |lanes: &[(Stream, DeviceBuffer<u8>)]| {
        let is_over = AtomicBool::new(false);
        let read = |(stream, buffer): &(Stream, DeviceBuffer<u8>)| -> relight::Result<()> {
            while !is_over.load(SeqCst) {
                stream.to_vec(buffer)?;
            }
            Ok(())
        };
        std::thread::scope(|scope| {
            let readers: Vec<_> = lanes.iter().map(|lane| scope.spawn(|| read(lane))).collect();
            let slowest = slowest_call(&context, &module, Duration::from_millis(time));
            is_over.store(true, SeqCst);
            for reader in readers {
                reader.join().map_err(|_| "a reader panicked")??;
            }
            slowest
        })
    };
    let samples = Samples::interleave(bench.rounds, || beside(&lanes), || beside(&[]))?;
    Ok(samples.row(name, "ms", "no readers").p99_under(50.0))
}
