//! Keeping signal handlers off threads on which they must not run.

use libc::{SIG_BLOCK, SIG_SETMASK, SIG_UNBLOCK, c_int, pthread_sigmask, sigset_t};
use std::ptr::{null, null_mut};

/// What a thread causes itself, and cannot put off.
const SYNCHRONOUS: [c_int; 7] = {
    use libc::*;
    [SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP]
};

/// Gives this thread its signals back when it is dropped.
pub struct Blocked(sigset_t);

fn change(how: c_int, signals: impl Iterator<Item = c_int>) -> sigset_t {
    // SAFETY: zeros are a valid, empty set.
    unsafe {
        let (mut set, mut before) = (std::mem::zeroed(), std::mem::zeroed());
        signals.for_each(|signal| _ = libc::sigaddset(&mut set, signal));
        pthread_sigmask(how, &set, &mut before);
        before
    }
}

fn block(which: impl Fn(c_int) -> bool) -> Blocked {
    let asynchronous = (1..=libc::SIGRTMAX()).filter(|signal| !SYNCHRONOUS.contains(signal));
    Blocked(change(SIG_BLOCK, asynchronous.filter(|&signal| which(signal))))
}

/// Threads that are started meanwhile take none of the program's signals.
pub fn block_all() -> Blocked {
    block(|_| true)
}

/// Puts off the signals that have a handler, which might exit or call a half-restarted driver.
/// The others still end or stop the process at once.
pub fn block_handled() -> Blocked {
    // SAFETY: zeros are a valid action, and nothing is changed.
    block(|signal| unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, null(), &mut action) == 0 && action.sa_sigaction > libc::SIG_IGN
    })
}

/// Lets this thread be held back as a stray. Were the signal blocked, it would end the process.
pub fn allow_page_faults() {
    change(SIG_UNBLOCK, [libc::SIGSEGV].into_iter());
}

impl Drop for Blocked {
    fn drop(&mut self) {
        // SAFETY: the set is the thread's own earlier mask.
        unsafe { pthread_sigmask(SIG_SETMASK, &self.0, null_mut()) };
    }
}
