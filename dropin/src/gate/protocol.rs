//! Going in and out of the gate, and closing it. The tests below try its interleavings.
//!
//! A thread marks itself as inside and then looks at the gate; a recovery closes the gate and then
//! reads the marks. So either the thread sees the gate closed, or the recovery sees the thread.
//! That takes a barrier between the two steps on each side, which the callers provide.

#[cfg(test)]
use shuttle::sync::{Condvar, Mutex, atomic::AtomicU64};
use std::sync::PoisonError;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::sync::atomic::{compiler_fence, fence};
#[cfg(not(test))]
use std::sync::{Condvar, Mutex, atomic::AtomicU64};

/// A thread's mark. It goes up as a call begins and as it ends, so it is odd within one.
pub struct Mark(AtomicU64);

impl Mark {
    /// `first` must be even.
    pub fn new(first: u64) -> Mark {
        Mark(AtomicU64::new(first))
    }

    /// What tells the present call from the thread's others, if it is within one.
    #[inline]
    pub fn call(&self) -> Option<u64> {
        Some(self.0.load(SeqCst)).filter(|count| count & 1 == 1)
    }

    /// Goes from outside to inside, or back. Only its own thread does that.
    #[inline]
    pub fn cross(&self) -> u64 {
        let count = self.0.load(Relaxed).wrapping_add(1);
        self.0.store(count, Release);
        compiler_fence(SeqCst);
        count
    }
}

/// Where threads wait while the gate is closed.
pub struct Queue(Mutex<()>, Condvar);

impl Queue {
    pub const fn new() -> Queue {
        Queue(Mutex::new(()), Condvar::new())
    }

    /// Takes a thread that has marked itself as inside out again while the gate `is_closed`.
    pub fn get_in(&self, mark: &Mark, is_closed: impl Fn() -> bool) {
        fence(SeqCst);
        while is_closed() {
            mark.cross();
            let waiting = self.0.lock().unwrap_or_else(PoisonError::into_inner);
            drop(self.1.wait_while(waiting, |()| is_closed()));
            mark.cross();
            fence(SeqCst);
        }
    }

    pub fn open(&self, open: impl FnOnce()) {
        let _waiting = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        open();
        self.1.notify_all();
    }
}

#[cfg(test)]
pub mod model {
    use super::*;
    use shuttle::sync::atomic::AtomicBool;

    /// A gate for a fixed number of threads.
    pub struct Gate {
        queue: Queue,
        is_closed: AtomicBool,
        marks: Vec<Mark>,
    }

    impl Gate {
        pub fn new(threads: usize) -> Gate {
            let marks = (0..threads).map(|_| Mark::new(0)).collect();
            Gate { queue: Queue::new(), is_closed: AtomicBool::new(false), marks }
        }

        pub fn inside<T>(&self, thread: usize, call: impl FnOnce() -> T) -> T {
            self.marks[thread].cross();
            self.queue.get_in(&self.marks[thread], || self.is_closed.load(SeqCst));
            let result = call();
            self.marks[thread].cross();
            result
        }

        pub fn closed(&self, cut_off: impl FnOnce(), restart: impl FnOnce()) {
            self.is_closed.store(true, SeqCst);
            cut_off();
            while self.marks.iter().any(|mark| mark.call().is_some()) {
                shuttle::thread::yield_now();
            }
            restart();
            self.queue.open(|| self.is_closed.store(false, SeqCst));
        }
    }

    #[test]
    fn no_call_overlaps_a_restart_and_none_is_left_waiting() {
        let model = || {
            let (gate, restarts) = (Gate::new(2), AtomicU64::new(0));
            let call = || {
                let before = restarts.load(SeqCst);
                assert_eq!((before % 2, restarts.load(SeqCst)), (0, before));
            };
            let restart = || (0..2).for_each(|_| _ = restarts.fetch_add(1, SeqCst));
            shuttle::thread::scope(|scope| {
                for thread in 0..2 {
                    let gate = &gate;
                    scope.spawn(move || (0..2).for_each(|_| gate.inside(thread, call)));
                }
                (0..2).for_each(|_| gate.closed(|| {}, restart));
            });
        };
        shuttle::check_random(model, 5_000);
        shuttle::check_pct(model, 5_000, 3);
    }
}
