//! `dlopen`, which gives the drop-in to whoever asks for the driver's own file. NVIDIA's profiling
//! library finds that file among the process's mappings, and would get a driver that never started.

use crate::driver::library;
use relight_sys::Source;
use relight_sys::restart::system_dlsym;
use std::ffi::{CStr, OsStr, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

/// Both fields come back in registers.
#[repr(C)]
struct Onward {
    name: *const c_char,
    dlopen: *mut c_void,
}

/// It jumps on instead of calling, since the loader searches by its caller's address.
#[unsafe(naked)]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dlopen(name: *const c_char, flags: c_int) -> *mut c_void {
    #[cfg(target_arch = "x86_64")]
    std::arch::naked_asm!(
        "push rsi", "call {}", "pop rsi", "mov rdi, rax", "jmp rdx",
        sym choose,
    );
    #[cfg(target_arch = "aarch64")]
    std::arch::naked_asm!(
        "stp x1, x30, [sp, #-16]!", "bl {}", "mov x16, x1", "ldp x1, x30, [sp], #16", "br x16",
        sym choose,
    );
}

/// # Safety
/// The name must be null or a C string.
unsafe extern "C" fn choose(name: *const c_char, flags: c_int) -> Onward {
    // No lock is taken here, since the caller may hold the loader's.
    static NEXT: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());
    if NEXT.load(Relaxed).is_null() {
        // SAFETY: the name is a C string.
        NEXT.store(unsafe { system_dlsym()(libc::RTLD_NEXT, c"dlopen".as_ptr()) }, Relaxed);
    }
    // With this flag, relight asks for the real driver itself.
    let is_redirected = flags & libc::RTLD_NODELETE == 0
        && !name.is_null()
        // SAFETY: passed on to the caller.
        && is_the_driver(unsafe { CStr::from_ptr(name) }.to_bytes());
    let name = if is_redirected { c"libcuda.so.1".as_ptr() } else { name };
    Onward { name, dlopen: NEXT.load(Relaxed) }
}

/// Until the first CUDA call there is no driver behind the drop-in, and nothing is.
fn is_the_driver(name: &[u8]) -> bool {
    let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
    let Some(copy) = library::copy().filter(|_| name.contains(&b'/')) else { return false };
    identity(OsStr::from_bytes(name).as_ref()).is_some_and(|it| Some(it) == identity(copy.path()))
}
