//! Hearing Ctrl-C. Python's own handler only sets a flag, which a main thread that is blocked in
//! the driver never reads. So a handler here notes the signal too, and passes it on.

use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

static IS_PENDING: AtomicBool = AtomicBool::new(false);
static PYTHONS_HANDLER: AtomicUsize = AtomicUsize::new(0);

extern "C" fn on_signal(signal: c_int) {
    IS_PENDING.store(true, SeqCst);
    // SAFETY: `listen` stored a handler of this type before it installed this one.
    let onward: extern "C" fn(c_int) = unsafe { std::mem::transmute(PYTHONS_HANDLER.load(SeqCst)) };
    onward(signal);
}

/// Goes in front of the present handler, if that is of the plain kind that Python installs.
pub fn listen() {
    let ours = on_signal as *const () as usize;
    // SAFETY: zeros are a valid action, and the handler is safe to run in a signal.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGINT, std::ptr::null(), &mut action);
        let is_plain = action.sa_flags & libc::SA_SIGINFO == 0;
        if is_plain && ![libc::SIG_DFL, libc::SIG_IGN, ours].contains(&action.sa_sigaction) {
            clear();
            PYTHONS_HANDLER.store(std::mem::replace(&mut action.sa_sigaction, ours), SeqCst);
            libc::sigaction(libc::SIGINT, &action, std::ptr::null_mut());
        }
    }
}

/// Whether there has been a Ctrl-C that Python has yet to act on.
pub fn is_pending() -> bool {
    IS_PENDING.load(SeqCst)
}

pub fn clear() {
    IS_PENDING.store(false, SeqCst);
}
