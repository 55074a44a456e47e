//! A context's health, in one word that any thread can read.

use crate::Fault;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::*};

pub(crate) type OnFault = Arc<dyn Fn(&Fault) + Send + Sync>;

pub(crate) struct Beacon {
    /// Twice the current generation's number, plus one once that generation is out of use.
    word: AtomicU64,
    on_fault: Option<OnFault>,
}

impl Beacon {
    pub fn new(on_fault: Option<OnFault>) -> Beacon {
        Beacon { word: AtomicU64::new(1), on_fault }
    }

    #[inline]
    pub fn is_lit(&self) -> bool {
        self.word.load(Acquire) & 1 == 0
    }

    pub fn light(&self, generation: u64) {
        self.word.store(generation << 1, SeqCst);
    }

    /// News of an earlier generation changes nothing.
    pub fn darken(&self, generation: u64) {
        let _ = self.word.compare_exchange(generation << 1, generation << 1 | 1, SeqCst, SeqCst);
    }

    pub fn announce(&self, fault: &Fault) {
        if let Some(on_fault) = &self.on_fault {
            // The call that noticed may be a drop during a panic.
            let _ = catch_unwind(AssertUnwindSafe(|| on_fault(fault)));
        }
    }
}
