//! The libraries that a copy opens, such as the PTX compiler.
//!
//! They are shared between copies and not rebound, so unloading one would leak its heap. One
//! reference to each is therefore kept for the next copy, until the driver's file changes.

use crate::lock;
use std::ffi::c_void;
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::sync::Mutex;

struct Kept {
    /// The filesystem and inode of the driver that they belong to.
    source: Option<(u64, u64)>,
    handles: Vec<usize>,
}

static KEPT: Mutex<Kept> = Mutex::new(Kept { source: None, handles: Vec::new() });

fn close_all(handles: Vec<usize>) {
    for handle in handles {
        // SAFETY: each is a reference that an unloaded copy took and never gave back.
        unsafe { libc::dlclose(handle as _) };
    }
}

/// After an upgrade, lets the old driver's helpers go so that the new one finds its own.
pub(super) fn note_source(driver: &File) {
    let source = driver.metadata().ok().map(|metadata| (metadata.dev(), metadata.ino()));
    let mut kept = lock(&KEPT);
    if std::mem::replace(&mut kept.source, source) != source {
        let outdated = std::mem::take(&mut kept.handles);
        drop(kept);
        close_all(outdated);
    }
}

#[derive(Default)]
pub(super) struct Libraries(Mutex<Vec<usize>>);

impl Libraries {
    pub fn keep(&self, handle: *mut c_void) -> *mut c_void {
        if !handle.is_null() {
            lock(&self.0).push(handle as usize);
        }
        handle
    }

    pub fn forget(&self, handle: *mut c_void) {
        let mut handles = lock(&self.0);
        if let Some(index) = handles.iter().position(|&known| known == handle as usize) {
            handles.swap_remove(index);
        }
    }

    pub fn release(&self) {
        let mut surplus = Vec::new();
        let mut kept = lock(&KEPT);
        for handle in std::mem::take(&mut *lock(&self.0)) {
            if kept.handles.contains(&handle) { &mut surplus } else { &mut kept.handles }
                .push(handle);
        }
        drop(kept);
        close_all(surplus);
    }
}
