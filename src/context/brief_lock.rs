//! A lock for sections of a few instructions, which every allocation and free takes.
//!
//! A mutex needs a second atomic exchange when it unlocks, to find out who sleeps. Here a waiter
//! polls instead, so that unlocking is a plain store.

use std::cell::UnsafeCell;
use std::sync::atomic::{AtomicBool, Ordering::*};
use std::time::Duration;

/// After this many looks, the holder is doing something long or has lost its processor.
const SPINS: u32 = 200;
const NAP: Duration = Duration::from_micros(20);

#[derive(Default)]
pub(super) struct BriefLock<T> {
    is_held: AtomicBool,
    value: UnsafeCell<T>,
}

// SAFETY: only the thread that has set the flag reaches the value.
unsafe impl<T: Send> Sync for BriefLock<T> {}

/// Like a mutex's, its value stays valid even if a holder panics.
impl<T> std::panic::RefUnwindSafe for BriefLock<T> {}

/// Clears the flag, even in a panic.
struct Held<'a>(&'a AtomicBool);

impl Drop for Held<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.store(false, Release);
    }
}

impl<T> BriefLock<T> {
    #[inline(always)]
    pub fn with<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        while self.is_held.swap(true, Acquire) {
            self.await_release();
        }
        let _held = Held(&self.is_held);
        // SAFETY: this thread has set the flag, and the reference cannot leave `work`.
        work(unsafe { &mut *self.value.get() })
    }

    #[cold]
    fn await_release(&self) {
        let mut looks = 0;
        while self.is_held.load(Relaxed) {
            if looks < SPINS {
                looks += 1;
                std::hint::spin_loop();
            } else {
                std::thread::sleep(NAP);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn holders_exclude_each_other_and_a_panic_lets_go() {
        let count = BriefLock::<u32>::default();
        assert!(std::panic::catch_unwind(|| count.with(|_| panic!("on purpose"))).is_err());
        let add_slowly = |count: &mut u32| {
            let before = *count;
            std::thread::yield_now();
            *count = before + 1;
        };
        std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| (0..100).for_each(|_| count.with(add_slowly)));
            }
        });
        assert_eq!(count.with(|count| *count), 400);
    }
}
