//! Private copies of the driver: loading one, recording what it takes from the process, and
//! giving all of that back. `docs/safety.md` has the argument for soundness.
//!
//! - `layout` reads the library's file and refuses what cannot be handled.
//! - `image`, `starter` and `load` get a second instance of it mapped, with its imports rebound
//!   before any of its code runs.
//! - `symbols` looks functions up past a preloaded layer.
//! - `signals` keeps signal handlers off threads on which they must not run.
//! - `hooks` lists the rebound imports. Each copy gets its own set, so attribution is exact.
//! - `holdings` is one copy's record, kept by `descriptors`, `mappings`, `heap`, `threads`,
//!   `keys` and `libraries`.
//! - `thread_exit` runs the destructors of a copy's keys.
//! - `restart` starts a copy again where it is, instead of unloading it.

mod descriptors;
mod heap;
mod holdings;
mod hooks;
mod image;
mod keys;
mod layout;
mod libraries;
mod load;
mod mappings;
#[cfg(feature = "restart")]
pub mod restart;
pub mod signals;
mod starter;
mod symbols;
mod thread_exit;
mod threads;

pub(crate) use layout::{check_complete, defines};
pub(crate) use load::LoadedCopy;
pub(crate) use symbols::PastLayers;

fn page_size() -> usize {
    // SAFETY: `sysconf` has no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// The whole pages that `length` bytes from `start` touch.
fn pages(start: usize, length: usize) -> std::ops::Range<usize> {
    let mask = page_size() - 1;
    start & !mask..start.saturating_add(length).saturating_add(mask) & !mask
}

fn errno() -> i32 {
    // SAFETY: the location is this thread's own.
    unsafe { *libc::__errno_location() }
}

fn set_errno(value: i32) {
    // SAFETY: the location is this thread's own.
    unsafe { *libc::__errno_location() = value }
}

/// Runs bookkeeping without disturbing the `errno` that the driver is about to read.
fn keeping_errno<T>(work: impl FnOnce() -> T) -> T {
    let saved = errno();
    let result = work();
    set_errno(saved);
    result
}
