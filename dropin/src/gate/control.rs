//! The right to kill or to recover, which one thread has at a time.

use super::barrier;
use super::passage::QUEUE;
use super::threads::{self, Local};
use crate::driver::state::{self, CLOSED, FENCED};
use crate::locks::{Guard, Lock, Rank};
use relight_sys::restart::heap;
use relight_sys::signals::{self, Blocked};
use std::time::{Duration, Instant};

pub struct Control<'a> {
    local: &'a Local,
    _exclusive: Guard<()>,
    _signals: Blocked,
}

impl<'a> Control<'a> {
    /// The thread must not be inside the gate.
    pub fn take(local: &'a Local) -> Control<'a> {
        static CONTROL: Lock<()> = Lock::new(Rank::Control);
        let signals = signals::block_handled();
        let exclusive = CONTROL.lock();
        // Whatever the driver calls on this thread then counts as nested, and is not held up.
        local.shared.mark.cross();
        heap::set_tag(heap::NO_TAG);
        Control { local, _exclusive: exclusive, _signals: signals }
    }

    /// Closes the gate until this value is dropped.
    pub fn close(&self) {
        state::raise(CLOSED);
    }

    /// Returns whether every other thread was out within `patience`.
    pub fn await_empty(&self, patience: Duration) -> bool {
        if !state::has(FENCED) && !barrier::on_all_threads() {
            return false;
        }
        let start = Instant::now();
        let is_other = |number| number != self.local.shared.number;
        while threads::all().iter().any(|thread| is_other(thread.number) && thread.is_inside()) {
            if start.elapsed() > patience {
                return false;
            }
            std::thread::sleep(Duration::from_micros(200));
        }
        true
    }
}

impl Drop for Control<'_> {
    fn drop(&mut self) {
        self.local.shared.mark.cross();
        QUEUE.open(|| state::lower(CLOSED));
    }
}
