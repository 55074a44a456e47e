//! Changing the size of a file without being killed for it.

/// Sets a file's length. Past the process's limit on file sizes that is an error, where the
/// kernel would end the process with `SIGXFSZ`.
///
/// # Errors
/// Past that limit, or if the system refuses.
pub fn resize(file: &std::fs::File, bytes: usize) -> std::io::Result<()> {
    #[cfg(target_os = "linux")]
    {
        let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
        // SAFETY: the pointer is to a live value.
        unsafe { libc::getrlimit(libc::RLIMIT_FSIZE, &mut limit) };
        if bytes as libc::rlim_t > limit.rlim_cur {
            return Err(std::io::Error::other("it would pass the limit on file sizes (ulimit -f)"));
        }
    }
    file.set_len(bytes as u64)
}
