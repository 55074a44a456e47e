//! The threads that a copy has started. All stay joinable, so that their end can be waited for.

use crate::lock;
use libc::pthread_t;
use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::Mutex;
use std::time::{Duration, Instant};

pub(super) type Start = extern "C" fn(*mut c_void) -> *mut c_void;

unsafe extern "C" {
    fn pthread_attr_getdetachstate(attr: *const libc::pthread_attr_t, state: *mut c_int) -> c_int;
}

struct Thread {
    id: pthread_t,
    /// The copy believes that it is detached, and so will never join it.
    detached: bool,
}

#[derive(Default)]
struct Table {
    running: Vec<Thread>,
    stopping: bool,
    stopped: usize,
}

#[derive(Default)]
pub(super) struct Threads(Mutex<Table>);

/// # Safety
/// `id` must be a joinable thread that nobody else joins.
unsafe fn try_join(id: pthread_t, result: *mut *mut c_void) -> bool {
    // SAFETY: passed on to the caller.
    unsafe { libc::pthread_tryjoin_np(id, result) == 0 }
}

impl Threads {
    /// # Safety
    /// As `pthread_create`.
    pub unsafe fn create(
        &self,
        id: *mut pthread_t,
        attributes: *const libc::pthread_attr_t,
        start: Start,
        argument: *mut c_void,
    ) -> c_int {
        let mut table = lock(&self.0);
        if table.stopping {
            return libc::EAGAIN;
        }
        // SAFETY: only this table joins detached threads. The attributes are copied bitwise
        // and never destroyed, so what they point to is only borrowed.
        unsafe {
            table.running.retain(|thread| !(thread.detached && try_join(thread.id, null_mut())));
            let mut state = libc::PTHREAD_CREATE_JOINABLE;
            let mut joinable = attributes.as_ref().copied();
            if let Some(joinable) = &mut joinable {
                pthread_attr_getdetachstate(joinable, &mut state);
                libc::pthread_attr_setdetachstate(joinable, libc::PTHREAD_CREATE_JOINABLE);
            }
            let attributes = joinable.as_ref().map_or(std::ptr::null(), std::ptr::from_ref);
            // The thread may be cancelled at any time, which would take a handler of the program's
            // with it, and so lose the signal.
            let _blocked = super::signals::block_all();
            let result = libc::pthread_create(id, attributes, start, argument);
            if result == 0 {
                let detached = state == libc::PTHREAD_CREATE_DETACHED;
                table.running.push(Thread { id: *id, detached });
            }
            result
        }
    }

    /// Joins under the table's lock, so that this and `stop` never both join one thread.
    ///
    /// # Safety
    /// As `pthread_join`.
    pub unsafe fn join(&self, id: pthread_t, result: *mut *mut c_void) -> c_int {
        loop {
            let mut table = lock(&self.0);
            let Some(index) = table.running.iter().position(|thread| thread.id == id) else {
                return libc::ESRCH;
            };
            // SAFETY: the thread is in the table, so it has not been joined.
            if unsafe { try_join(id, result) } {
                table.running.swap_remove(index);
                return 0;
            }
            drop(table);
            std::thread::sleep(Duration::from_micros(50));
        }
    }

    pub fn detach(&self, id: pthread_t) -> c_int {
        match lock(&self.0).running.iter_mut().find(|thread| thread.id == id) {
            Some(thread) => thread.detached = true,
            None => return libc::ESRCH,
        }
        0
    }

    pub fn contains(&self, id: pthread_t) -> bool {
        lock(&self.0).running.iter().any(|thread| thread.id == id)
    }

    /// Cancels every thread, and returns whether all had ended within `patience`.
    pub fn stop(&self, patience: Duration) -> bool {
        let start = Instant::now();
        let mut table = lock(&self.0);
        let first_time = !std::mem::replace(&mut table.stopping, true);
        if first_time {
            for thread in &table.running {
                // SAFETY: the thread has not been joined. The unwinding passes only the copy's
                // frames and `hooks::poll`; every other hook holds cancellation off.
                unsafe { libc::pthread_cancel(thread.id) };
            }
        }
        loop {
            let before = table.running.len();
            // SAFETY: the threads are in the table, so they have not been joined.
            table.running.retain(|thread| !unsafe { try_join(thread.id, null_mut()) });
            table.stopped += before - table.running.len();
            if table.running.is_empty() || !first_time || start.elapsed() > patience {
                return table.running.is_empty();
            }
            drop(table);
            std::thread::sleep(Duration::from_micros(50));
            table = lock(&self.0);
        }
    }

    pub fn is_empty(&self) -> bool {
        lock(&self.0).running.is_empty()
    }

    pub fn stopped(&self) -> usize {
        lock(&self.0).stopped
    }
}
