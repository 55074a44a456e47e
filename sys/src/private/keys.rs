//! A copy's thread-specific keys.
//!
//! The C library would call a key's destructor whenever a thread exits, which could be while the
//! copy is being unloaded. So the keys are made without destructors, and one key of ours runs
//! them, as long as their copy is in service.

use crate::{Retirement, lock};
use libc::pthread_key_t;
use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::sync::Mutex;

pub(super) type Destructor = Option<unsafe extern "C" fn(*mut c_void)>;

#[derive(Default)]
struct Table {
    keys: BTreeMap<pthread_key_t, Destructor>,
    closed: bool,
    /// Exiting threads that are inside a destructor.
    exiting: usize,
}

#[derive(Default)]
pub(super) struct Keys(Mutex<Table>);

impl Keys {
    /// `ours` is the key that runs the destructors.
    ///
    /// # Safety
    /// As `pthread_key_create`.
    pub unsafe fn create(
        &self,
        key: *mut pthread_key_t,
        destructor: Destructor,
        ours: Option<pthread_key_t>,
    ) -> c_int {
        // SAFETY: passed on to the caller.
        unsafe {
            // At a thread's exit glibc clears each key in turn, from the lowest. So the copy's must
            // be above ours, or their values would be gone before their destructors could be run.
            let mut too_low = Vec::new();
            let result = loop {
                match libc::pthread_key_create(key, None) {
                    0 if Some(*key) < ours => too_low.push(*key),
                    result => break result,
                }
            };
            too_low.into_iter().for_each(|spare| _ = libc::pthread_key_delete(spare));
            if result == 0 {
                lock(&self.0).keys.insert(*key, destructor);
            }
            result
        }
    }

    pub fn delete(&self, key: pthread_key_t) -> c_int {
        match lock(&self.0).keys.remove(&key) {
            // SAFETY: the key is the copy's own.
            Some(_) => unsafe { libc::pthread_key_delete(key) },
            None => libc::EINVAL,
        }
    }

    /// Lets no more destructors start, and returns whether none is running.
    pub fn close(&self) -> bool {
        let mut table = lock(&self.0);
        table.closed = true;
        table.exiting == 0
    }

    pub fn release(&self, report: &mut Retirement) {
        for key in std::mem::take(&mut lock(&self.0).keys).into_keys() {
            // SAFETY: the key is the copy's own.
            unsafe { libc::pthread_key_delete(key) };
            report.thread_keys += 1;
        }
    }

    pub fn run_destructors(&self) {
        let mut table = lock(&self.0);
        if table.closed {
            return;
        }
        table.exiting += 1;
        let keys = table.keys.clone();
        drop(table);
        for (key, destructor) in keys {
            // SAFETY: this is what the C library does at a thread's exit, and the copy stays
            // loaded while `exiting` counts this thread.
            unsafe {
                let value = libc::pthread_getspecific(key);
                if let Some(destructor) = destructor.filter(|_| !value.is_null()) {
                    libc::pthread_setspecific(key, std::ptr::null());
                    destructor(value);
                }
            }
        }
        lock(&self.0).exiting -= 1;
    }
}
