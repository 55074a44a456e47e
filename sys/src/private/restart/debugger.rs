//! The driver's debugger library, which writes core dumps.
//!
//! It keeps state that belongs to one start of the driver. So each start gets a copy of its own,
//! whose threads, descriptors and memory are recorded as the driver's, and end with those.

use super::super::holdings::Holdings;
use super::super::layout::{Layout, Mapped};
use super::super::load;
use super::initial::Plan;
use crate::lock;
use std::ffi::{CStr, CString, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Mutex;

pub(super) const NAME: &CStr = c"libcudadebugger.so.1";

/// The present copy's handle, and the name under which the loader knows it.
static LOADED: Mutex<Option<(usize, CString)>> = Mutex::new(None);

/// The name of the copy for the driver at `driver`. The library is installed beside the driver.
pub(super) fn copy_for(driver: &Path, slot: usize) -> Option<CString> {
    let mut loaded = lock(&LOADED);
    if loaded.is_none() {
        let file = Mapped::open(&driver.with_file_name(OsStr::from_bytes(NAME.to_bytes()))).ok()?;
        let (layout, plan) = (Layout::read(&file.bytes).ok()?, Plan::read(&file.bytes).ok()?);
        // SAFETY: the copy is of the file that the plan was read from, and has not yet run.
        let rebind = |placed: load::Placed<'_>| unsafe { plan.rebind(&placed) };
        let (handle, name) = load::load_into(slot, &file, &layout, &rebind).ok()?;
        *loaded = Some((handle as usize, name));
    }
    loaded.as_ref().map(|(_, name)| name.clone())
}

/// Unloads the copy, if there is one.
///
/// # Safety
/// The threads of `old` must have ended, and nothing may call the copy again.
pub(super) unsafe fn unload(old: &Holdings) {
    if let Some((handle, _)) = lock(&LOADED).take() {
        // SAFETY: each reference is given back once, and the caller vouches for the rest.
        let close = || unsafe { libc::dlclose(handle as _) };
        while old.libraries.forget(handle as _) {
            close();
        }
        close();
    }
}
