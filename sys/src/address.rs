//! Finding the library that an address lies in.

use std::ffi::c_void;
use std::path::PathBuf;
use std::ptr::NonNull;

/// The path that the loader used for the library holding `address`. Links are not followed, so
/// after an upgrade it leads to the new file.
#[cfg(target_os = "linux")]
pub(crate) fn file_of(address: NonNull<c_void>) -> Option<PathBuf> {
    use std::os::unix::ffi::OsStrExt;
    // SAFETY: `dladdr` fills the record, whose name lives as long as the library.
    let name = unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        if libc::dladdr(address.as_ptr(), &mut info) == 0 || info.dli_fname.is_null() {
            return None;
        }
        std::ffi::CStr::from_ptr(info.dli_fname)
    };
    std::path::absolute(std::ffi::OsStr::from_bytes(name.to_bytes())).ok()
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn file_of(_: NonNull<c_void>) -> Option<PathBuf> {
    None
}
