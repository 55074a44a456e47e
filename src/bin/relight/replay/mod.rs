//! `relight replay`: running a saved launch alone, and finding where in the kernel it faults.
//!
//! The launch runs in a child, and if it faults once more with core dumps on. One run would not do,
//! since a driver that dumps misreports the fault.

mod dump;
#[allow(unsafe_code)]
pub mod launch;
mod lines;
mod place;
mod sanitizer;

use crate::output::{self, Fallible, say};
use launch::{Ending, Watcher};
use place::Place;
use relight::Code;
use relight::dropin::internal::Bundle;
use relight::dropin::{Assertion, Shape};
use relight_sys::{DRIVER_VARIABLE, Library};
use std::ffi::OsStr;
use std::io::{Read, Seek};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

/// How long a kernel that faulted may run, and at most one that was killed.
const LIMIT: Duration = Duration::from_secs(60);
const LIMIT_OF_HANG: Duration = Duration::from_secs(10);

/// How long a child gets beyond that, to compile the image and to write a dump.
const PATIENCE: Duration = Duration::from_secs(300);

const HIDDEN: &str =
    "a debugger can hide the fault of a warp that has ended; replay without one too";

const DUMP: &str = "relight-core-dump";
const LIGHT_DUMP: &str = "skip_nonrelocated_elf_images,skip_global_memory,skip_shared_memory,\
                          skip_local_memory,skip_constbank_memory,skip_abort";

#[derive(clap::Args)]
pub struct Options {
    /// A folder that `relight run --incidents` has saved
    bundle: PathBuf,
    /// Count the kernel as hung after this long [default: 60 s, or as long as a killed one had]
    #[arg(long, value_name = "MS", value_parser = clap::value_parser!(u64).range(1..))]
    deadline_ms: Option<u64>,
    /// Launch in this process, with no core dump; the default under cuda-gdb and compute-sanitizer
    #[arg(long)]
    in_process: bool,
    /// Keep the core dump in this file, for cuda-gdb
    #[arg(long, value_name = "FILE", conflicts_with = "in_process")]
    keep_dump: Option<PathBuf>,
}

#[derive(serde::Serialize)]
struct Findings<'a> {
    /// Whether it faulted again, or if it had been killed, ran past the limit again.
    reproduced: bool,
    kernel: &'a str,
    #[serde(flatten)]
    place: Place,
    code: Option<Code>,
    saved_code: Code,
    hung: bool,
    assertion: Option<String>,
    has_all_memory: bool,
    simulated: bool,
    /// Why something is not known.
    note: Option<String>,
}

/// Whether a debugger or compute-sanitizer watches this process.
fn is_watched() -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let tracer = status.lines().find_map(|line| line.strip_prefix("TracerPid:"));
    let is_sanitizers = |name: &OsStr| name.as_encoded_bytes().starts_with(b"NV_SANITIZER");
    tracer.is_some_and(|it| it.trim() != "0") || std::env::vars_os().any(|it| is_sanitizers(&it.0))
}

/// A launch in a child, and what that printed.
struct Run {
    ending: Ending,
    printed: String,
    errors: String,
}

/// The command for a child, which runs behind the words of `tool`.
fn child(tool: &[&str], bundle: &Path, limit: Duration, watcher: Watcher) -> Fallible<Command> {
    let program = std::env::current_exe()?;
    let words: Vec<_> = tool.iter().map(OsStr::new).chain([program.as_os_str()]).collect();
    let mut command = Command::new(words[0]);
    command.args(&words[1..]).args(["replay-launch", &limit.as_millis().to_string()]);
    command.arg(output::spelling(&watcher)).arg(std::path::absolute(bundle)?);
    let dumps = if watcher == Watcher::Dump { "1" } else { "0" };
    command.env("CUDA_ENABLE_COREDUMP_ON_EXCEPTION", dumps);
    // A program under the drop-in may have started this one, and the tools need the real driver.
    for (variable, file) in [("LD_PRELOAD", None), ("LD_LIBRARY_PATH", Some("libcuda.so.1"))] {
        let is_other = |path: &PathBuf| {
            Library::check_drop_in(&file.map_or(path.clone(), |file| path.join(file))).is_err()
        };
        if let Some(list) = std::env::var_os(variable) {
            command.env(
                variable,
                std::env::join_paths(std::env::split_paths(&list).filter(is_other))?,
            );
        }
    }
    Ok(command)
}

fn run_child(command: &mut Command, limit: Duration) -> Fallible<Run> {
    let (mut printed, mut errors) = (tempfile::tempfile()?, tempfile::tempfile()?);
    let mut child = command.stdout(printed.try_clone()?).stderr(errors.try_clone()?).spawn()?;
    let start = Instant::now();
    while child.try_wait()?.is_none() && start.elapsed() < limit.saturating_add(PATIENCE) {
        std::thread::sleep(Duration::from_millis(5));
    }
    child.kill()?;
    let status = child.wait()?;
    let [printed, errors] = [&mut printed, &mut errors].map(|file| {
        let mut bytes = Vec::new();
        let _ = file.rewind().and_then(|()| file.read_to_end(&mut bytes));
        String::from_utf8_lossy(&bytes).into_owned()
    });
    // The kernel may print too.
    let ending =
        printed.lines().rev().find_map(|line| serde_json::from_str::<Result<_, String>>(line).ok());
    let crash = || {
        format!("the replay's process ended with {status}; run `relight doctor`. {errors:.2000}")
    };
    Ok(Run { ending: ending.ok_or_else(crash)??, printed, errors })
}

fn place_from_dump(options: &Options, limit: Duration) -> Fallible<Place> {
    // The driver reads patterns and pipes into the file's name, so the folder is not part of it.
    let (folder, mut command) =
        (tempfile::tempdir()?, child(&[], &options.bundle, limit, Watcher::Dump)?);
    let driver = std::env::var_os(DRIVER_VARIABLE).and_then(|it| std::path::absolute(it).ok());
    command.envs(driver.map(|path| (DRIVER_VARIABLE, path))).current_dir(&folder);
    command.env("CUDA_COREDUMP_FILE", DUMP).env("CUDA_COREDUMP_GENERATION_FLAGS", LIGHT_DUMP);
    let errors = run_child(&mut command, limit)?.errors;
    let missing =
        |_| format!("the driver wrote no core dump. {errors:.2000}").trim_end().to_owned();
    let dump = std::fs::read(folder.path().join(DUMP)).map_err(missing)?;
    if let Some(kept) = &options.keep_dump {
        let unwritten = |error| format!("{} cannot be written: {error}", kept.display());
        std::fs::write(kept, &dump).unwrap_or_else(|error| output::note(unwritten(error)));
    }
    dump::find_fault(&dump)
}

/// The place of a fault that has come again, and why some of that is not known.
///
/// A dump tells only the warp of a bad access, and not even that once the warp has ended, as it
/// often has after a store. So compute-sanitizer is asked too, where it is installed.
fn find_place(
    options: &Options,
    limit: Duration,
    code: Code,
    shape: Shape,
) -> (Place, Option<String>) {
    let (mut place, note) = match place_from_dump(options, limit) {
        Ok(place) => (place, None),
        Err(error) => (Place::default(), Some(error.to_string())),
    };
    let ask = || {
        let mut command = child(&sanitizer::COMMAND, &options.bundle, limit, Watcher::Tool).ok()?;
        sanitizer::find_fault(&run_child(&mut command, limit).ok()?.printed)
    };
    let is_access = [Code::ILLEGAL_ADDRESS, Code::MISALIGNED_ADDRESS].contains(&code);
    // It may stop at an earlier access, which the GPU lets pass.
    let is_same =
        |exact: &Place| exact.line.zip(place.line).is_none_or(|(one, other)| one == other);
    if let Some(exact) = is_access.then(ask).flatten().filter(is_same) {
        (place.block, place.thread) = (exact.block, exact.thread);
    }
    let only = |sizes| (sizes == [1; 3]).then_some([0; 3]);
    (place.block, place.thread) =
        (place.block.or(only(shape.grid)), place.thread.or(only(shape.block)));
    let note = note.or(match (place.line, place.thread) {
        (None, _) => Some("for the source line, compile the kernel with -lineinfo".into()),
        (_, None) => {
            Some("its warp had ended; for the thread, put compute-sanitizer on the PATH".into())
        }
        _ => None,
    });
    (place, note)
}

pub fn run(options: &Options, json: bool) -> Fallible<bool> {
    let bundle = Bundle::read(&options.bundle)?;
    let saved = &bundle.launch;
    let is_here = options.in_process || options.keep_dump.is_none() && is_watched();
    // A person at a debugger needs time, and a sanitizer makes a kernel many times slower.
    let usual = if is_here { Duration::MAX } else { LIMIT };
    let usual =
        saved.killed_after.map_or(usual, |it| it.clamp(Duration::from_millis(1), LIMIT_OF_HANG));
    let limit = options.deadline_ms.map_or(usual, Duration::from_millis);
    let Run { ending, errors, .. } = match is_here {
        true => {
            let ending = launch::launch(&bundle, limit, Watcher::Tool)?;
            Run { ending, printed: String::new(), errors: String::new() }
        }
        false => run_child(&mut child(&[], &options.bundle, limit, Watcher::Nobody)?, limit)?,
    };
    let assertion = errors.lines().find_map(Assertion::parse);
    // An assertion tells its own place, and the simulator writes no dumps.
    let wants_dump =
        !(is_here || ending.simulated) && (assertion.is_none() || options.keep_dump.is_some());
    let (mut place, mut note) = match ending.code {
        Some(code) if wants_dump => find_place(options, limit, code, saved.shape),
        None if is_watched() && !ending.hung => (Place::default(), Some(HIDDEN.into())),
        _ => Default::default(),
    };
    if let Some(Assertion { file, line, block, thread, .. }) = assertion.clone() {
        let (file, line) = (Some(file), Some(line.into()));
        (place, note) = (Place { file, line, block: Some(block), thread: Some(thread) }, None);
    }
    let findings = Findings {
        reproduced: ending.code.is_some() || ending.hung && saved.killed_after.is_some(),
        kernel: &saved.culprit.kernel,
        place,
        code: ending.code,
        saved_code: saved.code,
        hung: ending.hung,
        assertion: assertion.map(|it| it.text),
        has_all_memory: saved.is_whole,
        simulated: ending.simulated,
        note,
    };
    if json {
        output::json(&findings)
    } else {
        describe(&findings, &saved.culprit.name, limit)
    }
    Ok(true)
}

fn describe(findings: &Findings<'_>, name: &str, limit: Duration) {
    let Findings { place, saved_code, .. } = findings;
    let driver = if findings.simulated { " on the simulated driver" } else { "" };
    match findings.code {
        Some(code) if code == *saved_code => {
            say(format_args!("{name} faulted again{driver}, with {code}."))
        }
        Some(code) => {
            say(format_args!("{name} faulted{driver} with {code}; it had {saved_code} before."))
        }
        None if findings.hung => {
            say(format_args!("{name} was still running{driver} after {limit:.1?}."))
        }
        None => say(format_args!("{name} ran to its end{driver}, and did not fault again.")),
    }
    findings.assertion.iter().for_each(|text| say(format_args!("  assertion: {text}")));
    if let Some((file, line)) = place.file.as_ref().zip(place.line) {
        say(format_args!("  at {file}:{line}"));
    }
    place.block.iter().for_each(|block| say(format_args!("  block: {block:?}")));
    place.thread.iter().for_each(|thread| say(format_args!("  thread: {thread:?}")));
    findings.note.iter().for_each(|note| say(format_args!("  note: {note}")));
    if !findings.has_all_memory {
        say(
            "  Some of its memory was not saved, and was zeros or absent here, so this run may differ.",
        );
    }
}
