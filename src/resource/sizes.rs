//! The sizes of allocations, checked before the driver sees them.

use crate::{Error, Result};

/// The size of `len` values of `T`, which may be none, if that can be allocated at all.
pub(super) fn bytes_or_zero_for<T>(len: usize) -> Result<usize> {
    match len.checked_mul(size_of::<T>()) {
        _ if size_of::<T>() == 0 => {
            Error::invalid("a buffer's values cannot be of size zero; use a type that has bytes")
        }
        Some(bytes) if bytes <= isize::MAX as usize => Ok(bytes),
        _ => Error::invalid(format!(
            "{len} values of {} bytes overflow the address space; ask for fewer",
            size_of::<T>()
        )),
    }
}

/// The same, for memory that cannot be empty.
pub(super) fn bytes_for<T>(len: usize) -> Result<usize> {
    match bytes_or_zero_for::<T>(len)? {
        0 => Error::invalid("this memory cannot be of size zero; ask for at least one value"),
        bytes => Ok(bytes),
    }
}

/// As `bytes_for`, for memory that will be pinned. Pinning touches every page, so a request
/// beyond the machine's memory would end the process instead of failing.
pub(super) fn host_bytes_for<T>(len: usize) -> Result<usize> {
    let bytes = bytes_for::<T>(len)?;
    #[cfg(target_os = "linux")]
    {
        // SAFETY: `sysconf` has no preconditions.
        let installed = unsafe {
            libc::sysconf(libc::_SC_PHYS_PAGES).saturating_mul(libc::sysconf(libc::_SC_PAGESIZE))
        };
        if usize::try_from(installed).is_ok_and(|installed| bytes > installed) {
            return Error::invalid(format!(
                "{bytes} bytes cannot be pinned on a machine with {installed}; ask for fewer"
            ));
        }
    }
    Ok(bytes)
}
