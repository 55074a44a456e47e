//! Stops a long search at a deadline, and prints what it had found.

#[path = "../common/mod.rs"]
mod common;

use clap::Parser;
use common::Fallible;
use relight::sim::{Progress, Sim};
use relight::{Commits, Context, Deadline, DurableHost, Error, Isolation};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

const CHUNKS: u32 = 1 << 22;

/// Searches for the number with the smallest hash, until the time is up.
#[derive(Parser)]
struct Options {
    /// When to stop the kernel
    #[arg(long, default_value_t = 500, value_parser = clap::value_parser!(u64).range(1..=3000))]
    deadline_ms: u64,
    /// Use the simulated driver
    #[arg(long)]
    sim: bool,
}

fn hash(number: u64) -> u64 {
    let mixed = number.wrapping_add(0x9E37_79B9_7F4A_7C15).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    (mixed ^ mixed >> 29).wrapping_mul(0x94D0_49BB_1331_11EB)
}

/// A chunk's smallest hash, and its number.
fn search_on_cpu(chunk: u64, size: u32) -> (u64, u64) {
    let numbers = chunk * u64::from(size)..(chunk + 1) * u64::from(size);
    numbers.map(|number| (hash(number), number)).min().unwrap_or_default()
}

fn install_twin(sim: &Sim) {
    let next = AtomicU64::new(0);
    sim.twin("search", &[8, 8, 4, 4], move |kernel| {
        let chunk = next.fetch_add(1, Relaxed);
        kernel.store(kernel.arg::<u64>(0)? + chunk * 8, search_on_cpu(chunk, kernel.arg(3)?).0)?;
        kernel.store(kernel.arg::<u64>(1)? + chunk * 4, 1u32)?;
        Ok(if chunk + 1 < CHUNKS.into() { Progress::Running } else { Progress::Done })
    });
}

fn run(options: Options) -> Fallible<()> {
    let context = Context::new(&common::driver(options.sim, install_twin)?, Isolation::Private)?;
    let size: u32 = if options.sim { 1 << 12 } else { 1 << 22 };
    let (smallest, commits) = (DurableHost::<u64>::new(CHUNKS as _)?, Commits::new(CHUNKS as _)?);
    let (results, markers) = (smallest.attach(&context)?, commits.attach(&context)?);
    let kernel = context.load_module(include_str!("search.ptx"))?.function("search")?;
    let stream = context.create_stream()?;
    let mut launch = stream.launch(&kernel);
    launch.grid(context.device().multiprocessors * 4).block(256);
    // SAFETY: both buffers have a place for each chunk.
    unsafe { launch.arg(&results).arg(&markers).arg(CHUNKS).arg(size).run() }?;
    match stream.synchronize_by(&Deadline::after(Duration::from_millis(options.deadline_ms))) {
        Err(Error::Timeout { work, .. }) => println!("At the deadline {work}."),
        finished => finished?,
    }

    // A chunk without its marker may be half written, so it is left out.
    let done = commits.completed();
    let best = done.iter().filter_map(|&chunk| Some((smallest.get(chunk)?, chunk as u64))).min();
    let (found, chunk) = best.ok_or("no chunk was finished; allow more time")?;
    let (checked, number) = search_on_cpu(chunk, size);
    if checked != found {
        return Err("the GPU and the CPU disagree".into());
    }
    println!("Partial result, from {} of {CHUNKS} chunks of {size} numbers:", done.len());
    println!("  hash({number}) = {found:#018x}, as the CPU confirms.");
    println!("The next context: {}.", context.recover()?.verdict);
    Ok(())
}

fn main() -> std::process::ExitCode {
    common::exit(run(Options::parse()))
}
