//! The one thread-specific key of ours, whose destructor runs those of every copy that is in service.

use super::holdings::Holdings;
use libc::pthread_key_t;
use std::ffi::c_void;
use std::sync::{Arc, OnceLock, Weak};

/// The copies in which a thread has stored a value.
type Visited = Vec<Weak<Holdings>>;

/// `None` if the process is out of keys.
pub(super) fn exit_key() -> Option<pthread_key_t> {
    static KEY: OnceLock<Option<pthread_key_t>> = OnceLock::new();
    *KEY.get_or_init(|| {
        let mut key = 0;
        // SAFETY: the destructor takes what is stored below.
        (unsafe { libc::pthread_key_create(&mut key, Some(at_thread_exit)) } == 0).then_some(key)
    })
}

/// Arranges for the copy's destructors to run when this thread exits.
pub(super) fn note_visit(holdings: &Holdings) {
    let Some(key) = exit_key() else { return };
    // SAFETY: the key's value is null, or a box that only this thread uses.
    let visited = unsafe {
        let mut visited = libc::pthread_getspecific(key).cast::<Visited>();
        if visited.is_null() {
            visited = Box::into_raw(Box::default());
            libc::pthread_setspecific(key, visited.cast());
        }
        &mut *visited
    };
    if !visited.iter().any(|known| std::ptr::eq(known.as_ptr(), holdings)) {
        visited.retain(|known| known.upgrade().is_some_and(|copy| !copy.is_cut()));
        visited.push(Arc::downgrade(&holdings.share()));
    }
}

unsafe extern "C" fn at_thread_exit(visited: *mut c_void) {
    // SAFETY: `note_visit` stored this box, and the C library has cleared the key.
    let visited = unsafe { Box::from_raw(visited.cast::<Visited>()) };
    for holdings in visited.iter().filter_map(Weak::upgrade).filter(|copy| !copy.is_cut()) {
        holdings.keys.run_destructors();
    }
}
