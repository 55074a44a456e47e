//! Refusing to work in a forked child, where the driver's state is a broken copy.

use crate::{Error, Result};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

static FORKED: AtomicBool = AtomicBool::new(false);

#[inline]
pub(crate) fn is_child() -> bool {
    FORKED.load(Relaxed)
}

#[inline]
pub(crate) fn check() -> Result<()> {
    if is_child() { Err(Error::Forked) } else { Ok(()) }
}

/// Must come before each attempt to start the driver: drivers 575 and 595 crash in a child even
/// if the parent's attempt failed.
pub(crate) fn guard() -> Result<()> {
    check()?;
    #[cfg(unix)]
    {
        extern "C" fn in_child() {
            FORKED.store(true, Relaxed);
        }
        static HANDLER: std::sync::Once = std::sync::Once::new();
        // SAFETY: the handler only stores to an atomic.
        HANDLER.call_once(|| unsafe {
            libc::pthread_atfork(None, None, Some(in_child));
        });
    }
    Ok(())
}
