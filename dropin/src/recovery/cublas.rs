//! Making cuBLAS choose its kernels afresh.
//!
//! cuBLAS asks for a kernel's occupancy the first time that it considers that kernel. If the query
//! meets a fault, it takes another kernel, which rounds differently, and caches that choice.

use crate::locks::{Lock, Rank};
use std::ffi::{CStr, c_int, c_void};

const LIBRARIES: [&CStr; 2] = [c"libcublasLt.so.12", c"libcublasLt.so.13"];

type GetCapacity = unsafe extern "C" fn(*mut usize) -> c_int;
type SetCapacity = unsafe extern "C" fn(usize) -> c_int;

/// The gate must be open, since a thread that waits there may hold a lock of cuBLAS's.
pub fn clear_heuristics_cache() {
    for name in LIBRARIES {
        // SAFETY: this loads nothing, and the handle keeps the library until it is closed.
        unsafe {
            let library = libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
            if !library.is_null() {
                clear_in(library);
                libc::dlclose(library);
            }
        }
    }
}

/// # Safety
/// `library` must be a handle of cuBLASLt.
unsafe fn clear_in(library: *mut c_void) {
    /// Another thread would take the capacity of zero for the program's, and leave it so.
    static CLEARING: Lock<()> = Lock::new(Rank::Leaf);
    // SAFETY: passed on to the caller. The types are those of `cublasLt.h`.
    unsafe {
        let get = libc::dlsym(library, c"cublasLtHeuristicsCacheGetCapacity".as_ptr());
        let set = libc::dlsym(library, c"cublasLtHeuristicsCacheSetCapacity".as_ptr());
        let get = std::mem::transmute::<*mut c_void, Option<GetCapacity>>(get);
        let set = std::mem::transmute::<*mut c_void, Option<SetCapacity>>(set);
        let (_clearing, mut capacity) = (CLEARING.lock(), 0);
        if let Some((get, set)) = get.zip(set)
            && get(&mut capacity) == 0
        {
            set(0);
            set(capacity);
        }
    }
}
