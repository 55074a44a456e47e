//! `relight run`: becoming a program that has the drop-in driver in the real one's place.

use crate::output::{Fallible, note};
use relight::dropin::internal::{
    DEADLINE_VARIABLE, INCIDENTS_VARIABLE, KILL_UNDER_MPS_VARIABLE, PLAIN_MEMORY_VARIABLE,
    PRECISE_VARIABLE, QUIET_VARIABLE,
};
use std::ffi::{OsStr, OsString};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, symlink};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::{env, fs};

const LIBRARY: &str = "librelight_dropin.so";
const LIBRARY_VARIABLE: &str = "RELIGHT_DROPIN";

// The statuses that `env` and shells give.
const OWN_FAILURE: u8 = 125;
const NOT_RUNNABLE: u8 = 126;
const NOT_FOUND: u8 = 127;

#[derive(clap::Args)]
pub struct Options {
    /// Kill the program's kernels when it has waited for them this long; the wait then gives 702
    #[arg(long, value_name = "MS", value_parser = clap::value_parser!(u64).range(1..))]
    deadline_ms: Option<u64>,
    /// Save the launch that faults in this folder, for `relight replay`; implies --precise
    #[arg(long, value_name = "DIR")]
    incidents: Option<PathBuf>,
    /// Kill kernels even under MPS, where that can corrupt other programs' work
    #[arg(long)]
    kill_under_mps: bool,
    /// Leave allocations to the driver, so that IPC works with any peer; only resets then survive a fault
    #[arg(long)]
    plain_memory: bool,
    /// Find the one launch that faults, with its stack and its arguments
    #[arg(long)]
    precise: bool,
    /// Print no line on standard error for each recovery
    #[arg(long)]
    quiet: bool,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

/// Returns only if the program could not be started.
pub fn run(options: &Options) -> ExitCode {
    let mut command = match with_drop_in(&options.command[0]) {
        Ok(command) => command,
        Err(error) => {
            note(format_args!("relight: {error}"));
            return OWN_FAILURE.into();
        }
    };
    command.envs(options.deadline_ms.map(|limit| (DEADLINE_VARIABLE, limit.to_string())));
    // The program may change its folder.
    let incidents =
        options.incidents.iter().map(|it| std::path::absolute(it).unwrap_or(it.clone()));
    command.envs(incidents.map(|folder| (INCIDENTS_VARIABLE, folder)));
    command.envs(options.plain_memory.then_some((PLAIN_MEMORY_VARIABLE, "1")));
    command.envs(options.kill_under_mps.then_some((KILL_UNDER_MPS_VARIABLE, "1")));
    command.envs(options.precise.then_some((PRECISE_VARIABLE, "1")));
    command.envs(options.quiet.then_some((QUIET_VARIABLE, "1")));
    let error = command.args(&options.command[1..]).exec();
    let program = options.command[0].display();
    note(format_args!("relight: cannot run {program}: {error}; check its name and permissions"));
    ExitCode::from(if error.kind() == ErrorKind::NotFound { NOT_FOUND } else { NOT_RUNNABLE })
}

/// A command whose program, and whose children, load the drop-in.
///
/// Preloading it outranks a program's own search path. The library path serves those that ask for
/// `libcuda.so`, which is not its soname.
pub fn with_drop_in(program: impl AsRef<OsStr>) -> Fallible<Command> {
    let folder = link_folder(&find_library()?)?;
    let joined = |parts: [Option<OsString>; 2]| {
        let parts: Vec<_> = parts.into_iter().flatten().filter(|part| !part.is_empty()).collect();
        parts.join(OsStr::new(":"))
    };
    let mut command = Command::new(program);
    // Last, since a sanitizer's runtime must be first.
    command.env(
        "LD_PRELOAD",
        joined([env::var_os("LD_PRELOAD"), Some(folder.join("libcuda.so.1").into())]),
    );
    command.env("LD_LIBRARY_PATH", joined([Some(folder.into()), env::var_os("LD_LIBRARY_PATH")]));
    // The program may change its folder before its first call.
    let driver =
        env::var_os(relight_sys::DRIVER_VARIABLE).and_then(|path| std::path::absolute(path).ok());
    command.envs(driver.map(|path| (relight_sys::DRIVER_VARIABLE, path)));
    Ok(command)
}

/// The places where a library of relight's may be. `cargo test` updates only the first.
pub fn beside_program(library: &str) -> io::Result<[PathBuf; 3]> {
    let program = env::current_exe()?;
    Ok(["deps", "", "../lib"].map(|folder| program.with_file_name(folder).join(library)))
}

fn find_library() -> Fallible<PathBuf> {
    let places = match env::var_os(LIBRARY_VARIABLE).filter(|path| !path.is_empty()) {
        Some(path) => vec![std::path::absolute(path)?],
        None => beside_program(LIBRARY)?.into(),
    };
    let tried: Vec<_> = places.iter().map(|path| path.to_string_lossy()).collect();
    let missing = format!(
        "the drop-in driver was not found (tried {}), and `cargo install` cannot bring it; run \
         `cargo build --release --workspace` in relight's source, then copy \
         target/release/{LIBRARY} beside this program or name it in {LIBRARY_VARIABLE}",
        tried.join(", ")
    );
    let library = places.iter().find(|path| path.is_file()).ok_or(missing)?;
    // The loader would only warn of a file that it cannot preload, and run the program unprotected.
    relight_sys::Library::check_drop_in(library).map_err(|problem| {
        format!("{} {problem}; name relight's {LIBRARY} in {LIBRARY_VARIABLE}", library.display())
    })?;
    Ok(library.clone())
}

/// A folder in which the driver's names lead to `library`. It stays, for the program's children.
fn link_folder(library: &Path) -> Fallible<PathBuf> {
    let user = rustix::process::geteuid().as_raw();
    let cache = env::var_os("XDG_CACHE_HOME")
        .map(PathBuf::from)
        .or(env::home_dir().map(|it| it.join(".cache")));
    let temporary = [env::temp_dir(), "/tmp".into()].map(|it| it.join(format!("relight-{user}")));
    // The loader's lists have no way to quote these characters.
    let can_be_listed = |it: &PathBuf| {
        it.is_absolute() && !it.as_os_str().as_bytes().iter().any(|byte| b" :;$".contains(byte))
    };
    let mut problems = Vec::new();
    for root in
        cache.map(|it| it.join("relight")).into_iter().chain(temporary).filter(can_be_listed)
    {
        match link_in(&root, library, user) {
            Ok(folder) => return Ok(folder),
            Err(error) => problems.push(format!("{}: {error}", root.display())),
        }
    }
    let problems = problems.join("; ");
    Err(format!(
        "no folder for the drop-in's links could be made ({problems}); set XDG_CACHE_HOME to one"
    )
    .into())
}

fn link_in(root: &Path, library: &Path, user: u32) -> io::Result<PathBuf> {
    let create = |folder: &Path| fs::DirBuilder::new().recursive(true).mode(0o755).create(folder);
    create(root)?;
    // Whoever can write there chooses the code that the program runs.
    let found = root.symlink_metadata()?;
    if found.uid() != user || found.mode() & 0o022 != 0 {
        return Err(io::Error::other("other users can change it"));
    }
    let folder =
        root.join(format!("{:016x}", BuildHasherDefault::<DefaultHasher>::new().hash_one(library)));
    create(&folder)?;
    for link in ["libcuda.so.1", "libcuda.so"].map(|name| folder.join(name)) {
        symlink(library, &link).or_else(|error| match link.read_link() {
            Ok(target) if target == library => Ok(()),
            _ => Err(error),
        })?;
    }
    Ok(folder)
}
