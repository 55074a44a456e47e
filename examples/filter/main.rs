//! Blurs a batch of images with a kernel that faults on some of them, and finishes in one process.

mod blur;
#[path = "../common/mod.rs"]
mod common;

use clap::Parser;
use common::Fallible;
use image::{ImageReader, Rgb, RgbImage};
use relight::{Context, Incidents, Job, Policy, Supervisor};
use std::path::{Path, PathBuf};
use std::time::Duration;

/// Blurs images on the GPU, falls back to the CPU where the kernel faults, and checks each result.
#[derive(Parser)]
struct Options {
    /// PNG or JPEG files. Without any, twelve are made
    images: Vec<PathBuf>,
    /// Save each result here, as a numbered PNG
    #[arg(long, value_name = "FOLDER")]
    out: Option<PathBuf>,
    /// Save a bundle here for each fault, with the pixels that caused it
    #[arg(long, value_name = "FOLDER")]
    incidents: Option<PathBuf>,
    /// Use the simulated driver
    #[arg(long)]
    sim: bool,
}

fn make_images(folder: &Path) -> Fallible<Vec<PathBuf>> {
    let make = |number: u32| {
        let path = folder.join(format!("sample-{number}.{}", ["png", "jpg"][number as usize % 2]));
        let width = 64 + 4 * number + u32::from(number % 4 == 1);
        let shade = |x: u32, y: u32| Rgb([(x * y) as u8, (y * 40) as u8, (x + number) as u8]);
        RgbImage::from_fn(width, 48, shade).save(&path)?;
        Ok(path)
    };
    (0..12).map(make).collect()
}

fn read(path: &Path) -> Fallible<RgbImage> {
    Ok(ImageReader::open(path)?.with_guessed_format()?.decode()?.into_rgb8())
}

fn run(mut options: Options) -> Fallible<()> {
    let driver = common::driver(options.sim, blur::install_twin)?;
    let mut policy = Policy::new().deadline(Duration::from_secs(10)).standbys(1).no_breaker();
    if let Some(folder) = &options.incidents {
        policy = policy.incidents(Incidents::new(folder));
    }
    let supervisor = Supervisor::new(Context::builder(&driver), policy, blur::Gpu::new)?;
    let samples = options.images.is_empty().then(tempfile::tempdir).transpose()?;
    if let Some(folder) = &samples {
        options.images = make_images(folder.path())?;
    }
    options.out.iter().try_for_each(std::fs::create_dir_all)?;

    let bar = indicatif::ProgressBar::new(options.images.len() as u64);
    let (mut on_gpu, mut on_cpu, mut skipped, mut wrong) = (0, 0, 0, 0);
    for (number, path) in bar.wrap_iter(options.images.iter().enumerate()) {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let report = |text: String| bar.suspend(|| println!("{}: {text}", path.display()));
        let Ok(image) = read(path).inspect_err(|error| report(format!("skipped: {error}"))) else {
            skipped += 1;
            continue;
        };
        let by_cpu = || blur::on_cpu(&image, image.width() as usize * 3);
        let job = Job::new(&name).input(&image);
        let outcome = supervisor.run_or(&job, |context, gpu| gpu.blur(context, &image), by_cpu);
        match outcome.fell_back {
            None => on_gpu += 1,
            Some(failure) => {
                on_cpu += 1;
                report(format!("done on the CPU, because {failure}"));
            }
        }
        wrong += u32::from(outcome.value != by_cpu());
        if let Some(folder) = &options.out {
            let target = folder.join(format!("{number}-{name}")).with_extension("png");
            let (width, height) = image.dimensions();
            image::save_buffer(target, &outcome.value, width, height, image::ColorType::Rgb8)?;
        }
    }
    bar.finish_and_clear();
    println!("{on_gpu} on the GPU, {on_cpu} on the CPU, {skipped} skipped, {wrong} wrong.");
    if wrong == 0 { Ok(()) } else { Err("the GPU and the CPU disagree".into()) }
}

fn main() -> std::process::ExitCode {
    common::exit(run(Options::parse()))
}
