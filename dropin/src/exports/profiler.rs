//! NVIDIA's profiling library, CUPTI. It attaches to one start of the driver, and cannot be moved to
//! the next: `cuptiFinalize` crashes the process, before a restart or after it.

use super::loader::{self, Loaded};
use super::redirect;
use crate::carried::record;
use crate::driver::settings::say;
use std::ffi::{CString, c_uint};
use std::os::unix::ffi::OsStrExt;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

type Enable = unsafe extern "C" fn(c_uint) -> c_uint;

static ENABLE: OnceLock<Enable> = OnceLock::new();

/// Stands in for `cuptiActivityEnable`, with which each of PyTorch's profiles begins.
unsafe extern "C" fn enable(kind: c_uint) -> c_uint {
    /// How often the driver had been restarted at the latest profile.
    static RESTARTS: AtomicU64 = AtomicU64::new(u64::MAX);
    const NOT_INITIALIZED: c_uint = 15;
    let restarts = record::lock().restarts;
    if RESTARTS.swap(restarts, Relaxed) < restarts {
        say(
            "this profile and later ones will show no kernels, because NVIDIA's profiler does not \
             survive a recovery once it has been used; profile in a new process",
        );
    }
    // SAFETY: this is the program's own call.
    ENABLE.get().map_or(NOT_INITIALIZED, |real| unsafe { real(kind) })
}

/// Does its work once the library has been loaded.
pub fn prepare() {
    let loaded = ENABLE.get().map_or_else(loader::all_loaded, |_| Vec::new());
    let named = |start: &str| {
        let is_it = |it: &&Loaded| {
            it.path.file_name().is_some_and(|name| name.as_bytes().starts_with(start.as_bytes()))
        };
        loaded.iter().find(is_it)
    };
    let Some(cupti) = named("libcupti") else { return };
    let path = CString::new(cupti.path.as_os_str().as_bytes()).unwrap_or_default();
    // SAFETY: the library is loaded and then stays so, its function has this type, and both
    // stand-ins pass their calls on.
    unsafe {
        // Unless the drop-in is preloaded, the library would not have its `dlopen`.
        for table in [".rela.plt", ".rela.dyn"] {
            cupti.rebind(table, "dlopen", redirect::dlopen as *const () as usize);
        }
        let handle = libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        let found = libc::dlsym(handle, c"cuptiActivityEnable".as_ptr());
        if let Some(real) = std::mem::transmute::<*mut libc::c_void, Option<Enable>>(found)
            && ENABLE.set(real).is_ok()
            && let Some(pytorch) = named("libtorch_cpu")
        {
            pytorch.rebind(".rela.plt", "cuptiActivityEnable", enable as *const () as usize);
        }
    }
}
