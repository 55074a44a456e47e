//! The driver's debugger library, which writes core dumps.
//!
//! It keeps state that belongs to one start of the driver, so each start gets a copy of its own.
//! Its threads cannot be ended, so the copy before stays loaded, with nobody left to call it.

use super::super::hooks::{self, Text};
use super::super::layout::{Layout, Mapped, Target};
use super::super::load::{self, Placed};
use super::imports::imports;
use crate::lock;
use libc::{FILE, c_int, mode_t};
use std::ffi::{CStr, CString, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

pub(super) const NAME: &CStr = c"libcudadebugger.so.1";

/// The name under which the loader knows the present copy.
static LOADED: Mutex<Option<CString>> = Mutex::new(None);
static HAS_DUMPED: AtomicBool = AtomicBool::new(false);

/// Whether the present copy has begun a dump that nobody has [dealt with](forget_dump).
#[inline]
pub fn has_dumped() -> bool {
    HAS_DUMPED.load(SeqCst)
}

/// Notes that a dump was not for a fault.
pub fn forget_dump() {
    HAS_DUMPED.store(false, SeqCst);
}

/// Makes the driver's next request load another copy.
pub(super) fn note_restart() {
    lock(&LOADED).take();
    forget_dump();
}

/// The name of the copy for the driver at `driver`, beside which the library is installed. It opens
/// libraries with `dlopen`.
pub(super) fn copy_for(driver: &Path, slot: usize, dlopen: *const ()) -> Option<CString> {
    let mut loaded = lock(&LOADED);
    if loaded.is_none() {
        let file = Mapped::open(&driver.with_file_name(OsStr::from_bytes(NAME.to_bytes()))).ok()?;
        let (mut layout, imports) = (Layout::read(&file.bytes).ok()?, imports(&file.bytes).ok()?);
        // An exit handler would reach into a driver that has been restarted since.
        let exit_handlers = hooks::index_of(b"atexit")?;
        layout
            .slots
            .retain(|slot| !matches!(slot.1, Target::Hook(index) if index != exit_handlers));
        let rebind = |placed: Placed<'_>| {
            for &(slot, name) in &imports {
                let hook = match name {
                    b"dlopen" => dlopen,
                    b"fopen" | b"fopen64" => fopen as _,
                    b"open" | b"open64" => open as _,
                    b"popen" => popen as _,
                    _ => continue,
                };
                // SAFETY: the slot is one of this file's, and is still writable.
                unsafe { ((placed.base + slot) as *mut *const ()).write_unaligned(hook) };
            }
        };
        *loaded = Some(load::load_into(slot, &file, &layout, &rebind).ok()?.1);
    }
    loaded.clone()
}

// Only the library calls what follows, with the arguments of the C function of that name. All that
// it writes to is a dump.

unsafe fn note_mode(mode: Text) {
    // SAFETY: passed on to the library.
    HAS_DUMPED.fetch_or(unsafe { CStr::from_ptr(mode) }.to_bytes().contains(&b'w'), SeqCst);
}

unsafe extern "C" fn fopen(path: Text, mode: Text) -> *mut FILE {
    // SAFETY: passed on to the library.
    unsafe {
        note_mode(mode);
        libc::fopen(path, mode)
    }
}

unsafe extern "C" fn popen(command: Text, mode: Text) -> *mut FILE {
    // SAFETY: passed on to the library.
    unsafe {
        note_mode(mode);
        libc::popen(command, mode)
    }
}

unsafe extern "C" fn open(path: Text, flags: c_int, mode: mode_t) -> c_int {
    HAS_DUMPED.fetch_or(flags & libc::O_CREAT != 0, SeqCst);
    // SAFETY: passed on to the library.
    unsafe { libc::open(path, flags, mode) }
}
