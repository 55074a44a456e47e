//! What the environment asks for, and the drop-in's voice on standard error.

use relight::dropin::internal::{
    DEADLINE_VARIABLE, INCIDENTS_VARIABLE, KILL_UNDER_MPS_VARIABLE, PLAIN_MEMORY_VARIABLE,
    PRECISE_VARIABLE, QUIET_VARIABLE,
};
use std::fmt::Display;
use std::io::Write;
use std::path::PathBuf;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

pub const RECOVERY_LIMIT_VARIABLE: &str = "RELIGHT_RECOVERY_LIMIT_MS";

pub struct Settings {
    pub deadline: Option<Duration>,
    pub plain_memory: bool,
    pub quiet: bool,
    pub kill_under_mps: bool,
    /// Whether precise mode is on for the whole run.
    pub precise: bool,
    /// Where culprits' launches are saved, and how large the image and the memory of one may be.
    pub incidents: Option<PathBuf>,
    pub incident_bytes: usize,
    /// Whether the driver has been told to make each launch wait for its kernel.
    pub launches_block: bool,
    /// A recovery that takes longer is cut off. It may have to compile PTX again.
    pub recovery_limit: Duration,
}

pub static SETTINGS: LazyLock<Settings> = LazyLock::new(|| Settings {
    deadline: milliseconds(DEADLINE_VARIABLE),
    plain_memory: value(PLAIN_MEMORY_VARIABLE).is_some(),
    quiet: value(QUIET_VARIABLE).is_some(),
    kill_under_mps: value(KILL_UNDER_MPS_VARIABLE).is_some(),
    precise: value(PRECISE_VARIABLE).is_some() || incidents().is_some(),
    incidents: incidents(),
    incident_bytes: (number("RELIGHT_INCIDENT_LIMIT_MIB").unwrap_or(512) as usize)
        .saturating_mul(1 << 20),
    launches_block: value("CUDA_LAUNCH_BLOCKING").is_some(),
    recovery_limit: milliseconds(RECOVERY_LIMIT_VARIABLE).unwrap_or(Duration::from_secs(300)),
});

/// How many want precise mode: the environment, and each open guard that has asked for it.
static PRECISE: AtomicU32 = AtomicU32::new(0);

#[inline]
pub fn is_precise() -> bool {
    PRECISE.load(Relaxed) != 0
}

/// Keeps precise mode on, for all threads, until it is dropped.
pub struct Precision(());

impl Precision {
    pub fn ask() -> Precision {
        PRECISE.fetch_add(1, Relaxed);
        Precision(())
    }
}

impl Drop for Precision {
    fn drop(&mut self) {
        PRECISE.fetch_sub(1, Relaxed);
    }
}

/// Empty and zero count as not set.
fn value(variable: &str) -> Option<String> {
    let text = std::env::var_os(variable)?.to_string_lossy().trim().to_owned();
    Some(text).filter(|text| !["", "0"].contains(&&**text))
}

fn incidents() -> Option<PathBuf> {
    std::path::absolute(std::env::var_os(INCIDENTS_VARIABLE)?).ok()
}

fn milliseconds(variable: &str) -> Option<Duration> {
    number(variable).map(Duration::from_millis)
}

fn number(variable: &str) -> Option<u64> {
    let text = value(variable)?;
    let complain = |_: &_| say(format_args!("{variable} is ignored: {text:?} is no whole number"));
    text.parse().inspect_err(complain).ok()
}

/// Writes one line in one piece, so that other threads' output cannot split it.
pub fn say(line: impl Display) {
    let _ = std::io::stderr().write_all(format!("relight: {line}\n").as_bytes());
}
