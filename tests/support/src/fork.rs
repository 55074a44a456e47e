//! Running a check in a forked child.

/// Forks, and asserts that `check` is true in the child and that the child then exits normally.
#[track_caller]
pub fn assert_in_fork(check: impl FnOnce() -> bool) {
    // SAFETY: the child runs only the check, and exits.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::alarm(30);
            libc::exit(if check() { 0 } else { 1 });
        }
        let mut status = -1;
        assert_eq!((libc::waitpid(child, &mut status, 0), status), (child, 0));
    }
}
