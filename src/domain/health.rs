//! A context's health, in one word that any thread can read. It outlasts each of its domains.

use crate::Fault;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::*};

pub(crate) type OnFault = Arc<dyn Fn(&Fault) + Send + Sync>;

pub(crate) struct HealthFlag {
    /// Twice the current domain's number, plus one once that domain is out of use.
    word: AtomicU64,
    on_fault: Option<OnFault>,
}

impl HealthFlag {
    pub fn new(on_fault: Option<OnFault>) -> HealthFlag {
        HealthFlag { word: AtomicU64::new(1), on_fault }
    }

    #[inline]
    pub fn is_healthy(&self) -> bool {
        self.word.load(Acquire) & 1 == 0
    }

    /// The number of the current domain.
    #[inline]
    pub fn domain(&self) -> u64 {
        self.word.load(SeqCst) >> 1
    }

    pub(super) fn set_healthy(&self, domain: u64) {
        self.word.store(domain << 1, SeqCst);
    }

    /// It does nothing if a later domain has taken this one's place.
    pub(super) fn set_unhealthy(&self, domain: u64) {
        let _ = self.word.compare_exchange(domain << 1, domain << 1 | 1, SeqCst, SeqCst);
    }

    pub(super) fn announce(&self, fault: &Fault) {
        if let Some(on_fault) = &self.on_fault {
            // The call that noticed may be a drop during a panic, where another would abort.
            let _ = catch_unwind(AssertUnwindSafe(|| on_fault(fault)));
        }
    }
}
