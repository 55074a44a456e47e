//! Keeping the brief kernels of different jobs apart, so that a fault shows whose it was.
//!
//! A fault freezes every kernel of the context at once, and the driver does not say which one caused
//! it. Of kernels that overlap, the oldest is only a guess. So jobs launch in turn, and each first
//! lets the others' kernels finish. That would waste the GPU where kernels are long or many, so the
//! waiting has a budget, and is left off for a while when that runs out.

use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64, Ordering::*};
use std::time::{Duration, Instant};

/// How long a launch waits for other jobs' kernels.
const KERNEL_PATIENCE: Duration = Duration::from_micros(300);

/// How long it waits for a thread whose turn it is, which may be held in the driver.
const TURN_PATIENCE: Duration = Duration::from_millis(20);

/// After this long, that thread may need the waiter's processor.
const SPIN: Duration = Duration::from_micros(30);

/// The budget, in nanoseconds of waiting: what each job adds to it, and the most that it can hold.
const FOR_EACH_JOB: i64 = 40_000;
const MOST_SAVED: i64 = 8_000_000;

/// One wait costs no more than this, so that a single stall does not use the budget up.
const DEAREST_WAIT: Duration = Duration::from_millis(1);

/// When it is used up, launches go freely for this long, and then start again with a small budget.
const REST: Duration = Duration::from_millis(25);
const AFTER_REST: i64 = 600_000;

pub(crate) struct Stagger {
    is_on: AtomicBool,
    next_ticket: AtomicU64,
    serving: AtomicU64,
    budget: AtomicI64,
    /// When the last turn ended, and when the rest ends, in nanoseconds from `origin`.
    passed_at: AtomicU64,
    rests_until: AtomicU64,
    origin: Instant,
}

/// The right to launch, until this is dropped.
pub(super) struct Turn<'a> {
    stagger: &'a Stagger,
    ticket: u64,
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.stagger.passed_at.store(self.stagger.now(), Relaxed);
        // A thread that gave up waiting moves the queue on past those before it.
        self.stagger.serving.fetch_max(self.ticket + 1, SeqCst);
    }
}

impl Stagger {
    pub(super) fn new() -> Stagger {
        let (is_on, next_ticket, serving, passed_at, rests_until) = Default::default();
        let (budget, origin) = (AtomicI64::new(MOST_SAVED), Instant::now());
        Stagger { is_on, next_ticket, serving, budget, passed_at, rests_until, origin }
    }

    pub fn switch_on(&self) {
        self.is_on.store(true, Relaxed);
    }

    #[inline(always)]
    pub(super) fn is_on(&self) -> bool {
        self.is_on.load(Relaxed)
    }

    /// Adds a job's share to the budget.
    pub fn note_job(&self) {
        if self.is_on() && !self.is_resting() && self.budget.load(Relaxed) < MOST_SAVED {
            self.budget.fetch_add(FOR_EACH_JOB, Relaxed);
        }
    }

    /// Waits for this thread's turn, and then until the GPU `is_clear` of other jobs' kernels. Each
    /// wait is short, and lasts only while the caller `may_wait`.
    pub(super) fn take_turn(
        &self,
        may_wait: impl Fn() -> bool,
        mut is_clear: impl FnMut() -> bool,
    ) -> Option<Turn<'_>> {
        if self.is_resting() {
            return None;
        }
        let (turn, arrival) =
            (Turn { stagger: self, ticket: self.next_ticket.fetch_add(1, SeqCst) }, self.now());
        // Only the time since the previous turn counts, since that turn has paid for its own.
        let waited = || {
            let since = arrival.max(self.passed_at.load(Relaxed));
            Duration::from_nanos(self.now().saturating_sub(since))
        };
        let goes_on = |is_patient: bool| is_patient && !self.is_resting() && may_wait();
        let mut has_waited = false;
        while self.serving.load(SeqCst) < turn.ticket && goes_on(waited() < TURN_PATIENCE) {
            has_waited = true;
            if waited() < SPIN { std::hint::spin_loop() } else { std::thread::yield_now() }
        }
        let start = Instant::now();
        loop {
            // The time is read first, so that the last look comes after all of the patience.
            let is_patient = start.elapsed() < KERNEL_PATIENCE;
            if is_clear() {
                break;
            }
            has_waited = true;
            if !goes_on(is_patient) {
                break;
            }
        }
        if has_waited {
            self.spend(waited());
        }
        Some(turn)
    }

    fn spend(&self, waited: Duration) {
        let cost = waited.min(DEAREST_WAIT).as_nanos() as i64;
        if !self.is_resting() && self.budget.fetch_sub(cost, Relaxed) < cost {
            self.budget.store(AFTER_REST, Relaxed);
            self.rests_until.store(self.now() + REST.as_nanos() as u64, Relaxed);
        }
    }

    fn is_resting(&self) -> bool {
        self.now() < self.rests_until.load(Relaxed)
    }

    fn now(&self) -> u64 {
        self.origin.elapsed().as_nanos() as u64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kernels_that_never_finish_use_the_budget_up_and_jobs_fill_it_again() {
        let stagger = Stagger::new();
        stagger.switch_on();
        let most_turns = MOST_SAVED / KERNEL_PATIENCE.as_nanos() as i64 + 1;
        let has_rested = (0..most_turns).any(|_| {
            stagger.take_turn(|| true, || false);
            stagger.rests_until.load(Relaxed) > 0
        });
        assert!(has_rested);
        std::thread::sleep(REST);
        stagger.note_job();
        assert!(stagger.take_turn(|| true, || true).is_some());
        assert_eq!(stagger.budget.load(Relaxed), AFTER_REST + FOR_EACH_JOB);
    }

    #[test]
    fn a_turn_that_never_ends_is_passed_over() {
        let stagger = Stagger::new();
        let stuck = stagger.take_turn(|| true, || true);
        assert!(stagger.take_turn(|| true, || true).is_some());
        drop(stuck);
        assert_eq!(stagger.serving.load(SeqCst), 2);
    }
}
