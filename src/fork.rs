//! Refusing to work in a forked child, where the driver's state is a broken copy.

use crate::{Error, Result};
use relight_sys::Api;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

static FORKED: AtomicBool = AtomicBool::new(false);

#[inline]
pub(crate) fn is_child() -> bool {
    FORKED.load(Relaxed)
}

#[inline]
pub(crate) fn check() -> Result<()> {
    if is_child() {
        crate::hint::rarely();
        return Err(Error::Forked);
    }
    Ok(())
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

/// Fails if the host started the shared copy, or tried to, and then forked this process, all before
/// relight had a handler to notice. No call tells that from a copy that was never started, and
/// `cuInit` may crash. So in a process that was forked without `exec`, it is tried in another fork.
#[cfg(target_os = "linux")]
pub(crate) fn check_not_inherited(api: &Api) -> Result<()> {
    use relight_sys::Code;
    const PF_FORKNOEXEC: u32 = 0x40;
    let status = std::fs::read_to_string("/proc/self/stat").unwrap_or_default();
    let flags = status.rsplit_once(") ").and_then(|(_, rest)| rest.split(' ').nth(6)?.parse().ok());
    let is_uninitialised = |result: Result<(), relight_sys::CallError>| {
        result.is_err_and(|error| error.code == Some(Code::NOT_INITIALIZED))
    };
    // SAFETY: the pointer is to a live integer, and the flags are zero.
    let is_inherited = unsafe {
        flags.is_some_and(|flags: u32| flags & PF_FORKNOEXEC != 0)
            && is_uninitialised(api.cuDeviceGetCount(&mut 0))
            && in_trial_fork(|| !is_uninitialised(api.cuInit(0))) == Some(false)
    };
    if is_inherited { Err(Error::Forked) } else { Ok(()) }
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn check_not_inherited(_: &Api) -> Result<()> {
    Ok(())
}

/// Runs `trial` in a child. A crash there counts as false, and any other trouble as no answer.
#[cfg(target_os = "linux")]
fn in_trial_fork(trial: impl FnOnce() -> bool) -> Option<bool> {
    const SECONDS_TO_LIVE: u32 = 20;
    // SAFETY: the child only sets its own signals and runs the trial, and it never returns.
    let status = unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::prctl(libc::PR_SET_DUMPABLE, 0);
            libc::signal(libc::SIGSEGV, libc::SIG_DFL);
            libc::signal(libc::SIGALRM, libc::SIG_DFL);
            let mut none = std::mem::zeroed();
            libc::sigemptyset(&mut none);
            libc::sigprocmask(libc::SIG_SETMASK, &none, std::ptr::null_mut());
            libc::alarm(SECONDS_TO_LIVE);
            libc::_exit((!trial()).into());
        }
        let mut status = 0;
        while child < 0 || libc::waitpid(child, &mut status, 0) != child {
            let is_interrupted =
                std::io::Error::last_os_error().raw_os_error() == Some(libc::EINTR);
            is_interrupted.then_some(())?;
        }
        status
    };
    match libc::WIFEXITED(status) {
        true => Some(libc::WEXITSTATUS(status) == 0),
        false => (libc::WTERMSIG(status) == libc::SIGSEGV).then_some(false),
    }
}
