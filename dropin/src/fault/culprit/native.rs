//! The native stack of the present thread.

use crate::locks::{Lock, Rank};
use relight::dropin::Frame;
use relight_sys::hash::WordMap;
use std::ffi::{CStr, c_void};
use std::sync::Arc;

const MOST_FRAMES: usize = 48;

/// This many ways of reaching one kernel at one depth are remembered, for this many of those.
const MOST_WAYS: usize = 16;
const MOST_KERNELS: usize = 1 << 14;

/// How the names begin of the CUDA runtime's functions on the way to a launch.
const RUNTIME: [&str; 4] = ["libcudart_", "cudaLaunch", "__cudaLaunch", "__device_stub_"];

/// Each frame's return address, with its stack pointer at that call. The innermost is first.
pub type Calls = Arc<[(usize, usize)]>;

pub fn demangle(name: &str) -> String {
    // A plain name such as `f` is also the mangled name of a type.
    let symbol = name.starts_with("_Z").then(|| cpp_demangle::Symbol::new(name).ok()).flatten();
    symbol.and_then(|symbol| symbol.demangle().ok()).unwrap_or_else(|| name.into())
}

/// Unwinding takes longer than a launch. So an earlier stack is used again if it was taken at the
/// same depth, and each of its return addresses is still in its place.
#[inline(never)]
pub fn stack(kernel: usize) -> Calls {
    static SEEN: Lock<WordMap<(usize, usize), Vec<Calls>>> = Lock::new(Rank::Leaf);
    let here = 0u8;
    let depth = std::hint::black_box(&raw const here) as usize;
    // SAFETY: a call pushes its return address just below the stack pointer. The first of these is
    // this function's own, and each that matches proves that the next frame is there.
    let is_in_place = |&(address, stack): &(usize, usize)| unsafe {
        (stack as *const usize).sub(1).read_volatile() == address
    };
    let is_present = |calls: &&Calls| cfg!(target_arch = "x86_64") && calls.iter().all(is_in_place);
    if let Some(known) = SEEN.lock().get(&(kernel, depth)).and_then(|it| it.iter().find(is_present))
    {
        return known.clone();
    }
    let mut calls = Vec::new();
    backtrace::trace(|frame| {
        if frame.sp() as usize > depth && !frame.ip().is_null() {
            calls.push((frame.ip() as usize, frame.sp() as usize));
        }
        calls.len() < MOST_FRAMES
    });
    let (calls, mut seen) = (Calls::from(calls), SEEN.lock());
    if seen.len() >= MOST_KERNELS {
        seen.clear();
    }
    let ways = seen.entry((kernel, depth)).or_default();
    ways.insert(0, calls.clone());
    ways.truncate(MOST_WAYS);
    calls
}

/// What the loader knows of an address: its file's base and name, and its exported function.
fn loaded_at(address: usize) -> Option<(usize, String, Option<String>)> {
    // SAFETY: `dladdr` fills the record, for which zeros are valid, with C strings or nulls.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        let text =
            |it: *const libc::c_char| it.as_ref().map(|it| CStr::from_ptr(it).to_string_lossy());
        (libc::dladdr(address as *const c_void, &mut info) != 0).then_some(())?;
        Some((
            info.dli_fbase as usize,
            text(info.dli_fname)?.into(),
            text(info.dli_sname).map(Into::into),
        ))
    }
}

/// The frames from `main` on and outside the drop-in and the runtime, the innermost last. Reading the files' debugging information
/// gives `with_lines`, and takes long for a framework's libraries.
pub fn frames(calls: &Calls, with_lines: bool) -> Vec<Frame> {
    let own = loaded_at(frames as *const () as usize).map(|it| it.0);
    let mut frames = Vec::new();
    for &(address, _) in calls.iter() {
        let Some((base, file, exported)) = loaded_at(address - 1).filter(|it| Some(it.0) != own)
        else {
            continue;
        };
        let before = frames.len();
        if with_lines {
            backtrace::resolve(address as *mut c_void, |symbol| {
                let Some(name) = symbol.name() else { return };
                let source = symbol.filename().map(|it| it.to_string_lossy().into());
                let (file, line) = (source.unwrap_or(file.clone()), symbol.lineno().unwrap_or(0));
                frames.push(Frame::new(file, line, demangle(&format!("{name:#}"))));
            });
        }
        if frames.len() == before {
            let name = exported.map_or(format!("{:#x}", address - base), |it| demangle(&it));
            frames.push(Frame::new(file, 0, name));
        }
    }
    frames.retain(|frame| !RUNTIME.iter().any(|name| frame.function.starts_with(name)));
    frames.truncate(
        frames.iter().position(|it| it.function == "main").map_or(usize::MAX, |at| at + 1),
    );
    frames.reverse();
    frames
}
