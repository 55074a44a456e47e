//! Times candidate kernels, some of which fault or hang, and blames exactly those.

mod candidates;
#[path = "../common/mod.rs"]
mod common;

use candidates::Candidate;
use clap::Parser;
use common::Fallible;
use relight::{Context, DeviceBuffer, Policy, Stream, Supervisor};
use std::path::PathBuf;
use std::time::Duration;

const FACTOR: u32 = 3;

/// Finds the fastest kernel that computes out[i] = in[i] * factor + i.
#[derive(Parser)]
struct Options {
    /// PTX, cubin or fatbin files. Without any, a hundred candidates are made
    files: Vec<PathBuf>,
    /// The files' kernel, which takes (u32 *out, const u32 *in, u32 factor, u32 count)
    #[arg(long, default_value = "scale")]
    kernel: String,
    /// The blocks to launch the files' kernel with
    #[arg(long, default_value_t = 4096)]
    grid: u32,
    /// The threads in each of those blocks
    #[arg(long, default_value_t = 256)]
    block: u32,
    /// The time that each candidate gets, to compile and to run
    #[arg(long, default_value_t = 1000)]
    deadline_ms: u64,
    /// Use the simulated driver
    #[arg(long)]
    sim: bool,
}

struct Bench {
    stream: Stream,
    input: DeviceBuffer<u32>,
}

impl Bench {
    /// The candidate's output, and its time on the device after a first run.
    fn time(&self, context: &Context, it: &Candidate) -> relight::Result<(Vec<u32>, Duration)> {
        let Bench { stream, input } = self;
        let output = context.alloc(input.len())?;
        stream.fill(&output, 0)?;
        // SAFETY: the user vouches for the files, and the context has no host memory mapped.
        unsafe {
            let kernel = context.load_binary(&it.image)?.function(&it.kernel)?;
            let mut launch = stream.launch(&kernel);
            launch.grid(it.grid).block(it.block).arg(&output).arg(input);
            launch.arg(FACTOR).arg(input.len() as u32).run()?;
            let start = stream.record_event()?;
            launch.run()?;
            let time = stream.record_event()?.since(&start)?;
            Ok((stream.to_vec(&output)?, time))
        }
    }
}

fn run(options: Options) -> Fallible<()> {
    let read = |path: &PathBuf| {
        candidates::read(path, &options.kernel, options.grid, options.block)
            .map_err(|error| format!("{}: {error}", path.display()))
    };
    let candidates = match &options.files[..] {
        [] => candidates::generate(),
        files => files.iter().map(read).collect::<Result<_, _>>()?,
    };
    let driver = common::driver(options.sim, candidates::install_twins)?;
    let input: Vec<u32> = (0..if options.sim { 1 << 10 } else { 1 << 20 }).rev().collect();
    let expected = candidates::scale(&input, FACTOR);
    let policy = Policy::new().deadline(Duration::from_millis(options.deadline_ms));
    let set_up = move |context: &Context| {
        let stream = context.create_stream()?;
        Ok(Bench { input: stream.upload(&input)?, stream })
    };
    let supervisor =
        Supervisor::new(Context::builder(&driver), policy.standbys(1).no_breaker(), set_up)?;

    let (mut right, bar) = (Vec::new(), indicatif::ProgressBar::new(candidates.len() as u64));
    for candidate in bar.wrap_iter(candidates.iter()) {
        let name = &candidate.name;
        match supervisor.run(|context, bench| bench.time(context, candidate)) {
            Ok((output, time)) if output == expected => right.push((time, name)),
            Ok(_) => bar.suspend(|| println!("{name}: the output is wrong")),
            Err(failure) => bar.suspend(|| println!("{name}: {failure}")),
        }
    }
    bar.finish_and_clear();
    let blamed = supervisor.control().counters().blamed;
    println!("{} candidates: {} right, {blamed} blamed.", candidates.len(), right.len());
    let (time, name) = right.iter().min().ok_or("no candidate was right")?;
    if !driver.is_simulated() {
        println!("The fastest, at {time:.1?}: {name}.");
    }
    Ok(())
}

fn main() -> std::process::ExitCode {
    common::exit(run(Options::parse()))
}
