//! A memory barrier that one thread runs on all the others, so that those need none of their own.

use libc::{MEMBARRIER_CMD_PRIVATE_EXPEDITED, MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED, c_int};

fn membarrier(command: c_int) -> bool {
    // SAFETY: the call takes no pointers.
    unsafe { libc::syscall(libc::SYS_membarrier, command, 0, 0) == 0 }
}

/// Returns whether the system has it: Linux 4.14 does, unless a sandbox forbids it.
pub fn prepare() -> bool {
    membarrier(MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED)
}

/// Returns whether it has run.
pub fn on_all_threads() -> bool {
    // Nothing promises that a child inherits the preparation.
    prepare() && membarrier(MEMBARRIER_CMD_PRIVATE_EXPEDITED)
}
