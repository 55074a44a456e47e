//! The libraries that a copy opens, such as the PTX compiler.
//!
//! They are shared between copies and not rebound, so unloading one would leak its heap. One
//! reference to each is therefore kept for the next copy, until the driver's file changes.

use crate::lock;
use std::ffi::{CStr, CString, OsStr, c_char, c_int, c_void};
use std::fs::File;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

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

/// The folders that the loader would try for the driver before its cache, in the order of `ld.so(8)`.
/// It goes by the caller of `dlopen`, which in a copy is a hook, so it cannot do that itself.
pub(super) fn search_path(driver: &Path, rpath: &[u8], runpath: &[u8]) -> Arc<[PathBuf]> {
    let library_path = std::env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let lists = match runpath {
        [] => vec![OsStr::from_bytes(rpath)],
        runpath => vec![&*library_path, OsStr::from_bytes(runpath)],
    };
    let origin = driver.parent().unwrap_or(driver);
    let expand = |folder: PathBuf| {
        let rest = ["$ORIGIN", "${ORIGIN}"].iter().find_map(|it| folder.strip_prefix(it).ok());
        rest.map(|rest| origin.join(rest)).unwrap_or(folder)
    };
    let folders = lists.into_iter().flat_map(std::env::split_paths);
    folders.filter(|folder| !folder.as_os_str().is_empty()).map(expand).collect()
}

pub(super) struct Libraries {
    pub search_path: Arc<[PathBuf]>,
    handles: Mutex<Vec<usize>>,
}

impl Libraries {
    pub fn new(search_path: Arc<[PathBuf]>) -> Libraries {
        Libraries { search_path, handles: Mutex::default() }
    }

    /// # Safety
    /// As `dlopen`.
    pub unsafe fn open(&self, name: *const c_char, flags: c_int) -> *mut c_void {
        // SAFETY: passed on to the caller.
        let open =
            |name, flags| Some(unsafe { libc::dlopen(name, flags) }).filter(|it| !it.is_null());
        // SAFETY: as above.
        let text = (!name.is_null()).then(|| unsafe { CStr::from_ptr(name) }.to_bytes());
        let is_searched = |text: &&[u8]| !text.contains(&b'/') && !self.search_path.is_empty();
        // A library that is loaded under that name comes before any file.
        let found = text.filter(is_searched).and_then(|text| {
            let files = self.search_path.iter().map(|folder| folder.join(OsStr::from_bytes(text)));
            let mut files =
                files.filter_map(|file| CString::new(file.into_os_string().into_vec()).ok());
            open(name, flags | libc::RTLD_NOLOAD)
                .or_else(|| files.find_map(|it| open(it.as_ptr(), flags)))
        });
        let handle = found.or_else(|| open(name, flags));
        lock(&self.handles).extend(handle.map(|it| it as usize));
        handle.unwrap_or(std::ptr::null_mut())
    }

    pub fn forget(&self, handle: *mut c_void) {
        let mut handles = lock(&self.handles);
        if let Some(index) = handles.iter().position(|&known| known == handle as usize) {
            handles.swap_remove(index);
        }
    }

    pub fn release(&self) {
        let mut surplus = Vec::new();
        let mut kept = lock(&KEPT);
        for handle in std::mem::take(&mut *lock(&self.handles)) {
            if kept.handles.contains(&handle) { &mut surplus } else { &mut kept.handles }
                .push(handle);
        }
        drop(kept);
        close_all(surplus);
    }
}
