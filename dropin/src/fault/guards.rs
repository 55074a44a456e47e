//! The limits of the Python package's open guards, and ending a wait for Ctrl-C.
//!
//! A limit counts only the time in which some thread waits for the GPU, so that compiling and other
//! work on the CPU cause no kill. The watchdog samples that, and calls need no clock.

use super::ages::Ages;
use super::culprit::launcher;
use super::{activity, interrupt, kill, suspects};
use crate::driver::settings::Precision;
use crate::driver::state;
use crate::gate::threads;
use crate::locks::{Lock, Rank};
use crate::work::tracker;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::*};
use std::sync::mpsc::{Receiver, TryRecvError};
use std::time::{Duration, Instant};

const SHORTEST_TICK: Duration = Duration::from_millis(1);
const LONGEST_TICK: Duration = Duration::from_millis(10);

/// One sample stands for this much at most, in case the process was stopped before it.
const LONGEST_SAMPLE: Duration = Duration::from_millis(50);

/// A query that takes this long is behind a launch that found its queue full.
const QUERY_PATIENCE: Duration = Duration::from_millis(20);

/// How long Python gets to act on a Ctrl-C by itself. A short wait thus ends without a kill.
const INTERRUPT_PATIENCE: Duration = Duration::from_millis(30);

/// The package knows a kill for Ctrl-C by this reason.
const INTERRUPTED: &str = "Ctrl-C";

struct Guard {
    limit: Option<Duration>,
    /// When the count began: as the guard opened, or at its latest kill.
    start: Instant,
    sampled_at: Instant,
    waited: Duration,
    has_killed: bool,
}

impl Guard {
    fn new(limit: Option<Duration>, has_killed: bool) -> Guard {
        let start = Instant::now();
        Guard { limit, start, sampled_at: start, waited: Duration::ZERO, has_killed }
    }

    fn passed_limit(&self) -> Option<Duration> {
        self.limit.filter(|&limit| self.waited > limit)
    }
}

static GUARDS: Lock<BTreeMap<u64, Guard>> = Lock::new(Rank::Leaf);

static PRECISE: Lock<BTreeMap<u64, Precision>> = Lock::new(Rank::Leaf);

/// Whether a query has found work unfinished since the latest sample.
static WAS_POLLED: AtomicBool = AtomicBool::new(false);

pub fn open(number: u64, limit: Option<Duration>) {
    let mut guards = GUARDS.lock();
    guards.insert(number, Guard::new(limit, false));
    suspects::GUARDS_OPEN.store(guards.len(), Relaxed);
}

/// Keeps precise mode on until the guard closes.
pub fn make_precise(number: u64) {
    PRECISE.lock().insert(number, Precision::ask());
}

pub fn has_killed(number: u64) -> bool {
    GUARDS.lock().get(&number).is_some_and(|guard| guard.has_killed)
}

pub fn close(number: u64) -> bool {
    let precision = PRECISE.lock().remove(&number);
    if precision.is_some() {
        launcher::leave_backward();
    }
    let mut guards = GUARDS.lock();
    let closed = guards.remove(&number);
    suspects::GUARDS_OPEN.store(guards.len(), Relaxed);
    closed.is_some_and(|guard| guard.has_killed)
}

pub fn are_open() -> bool {
    !GUARDS.lock().is_empty()
}

/// Notes that some work has been polled in vain for this long, which is a wait too.
pub fn note_poll(polled: Duration) {
    WAS_POLLED.store(true, Relaxed);
    for guard in GUARDS.lock().values_mut() {
        guard.waited = guard.waited.max(polled.min(guard.start.elapsed()));
    }
}

fn shortest_limit() -> Option<Duration> {
    GUARDS.lock().values().map(|guard| guard.limit.unwrap_or(Duration::MAX)).min()
}

/// The shortest limit of any guard that has one.
pub fn limit() -> Option<Duration> {
    shortest_limit().filter(|&limit| limit < Duration::MAX)
}

/// How often they must be sampled, if at all.
pub fn interval() -> Option<Duration> {
    shortest_limit().map(|shortest| (shortest / 50).clamp(SHORTEST_TICK, LONGEST_TICK))
}

#[derive(Default)]
pub struct Sampler {
    waiters: Waiters,
    interrupted_at: Option<Instant>,
}

impl Sampler {
    pub fn sample(&mut self) {
        let Some(shortest) = shortest_limit() else { return };
        let since = || self.interrupted_at.unwrap_or_else(Instant::now);
        self.interrupted_at = interrupt::is_pending().then(since);
        let matters = shortest < Duration::MAX || self.interrupted_at.is_some();
        let is_blocked =
            matters && !state::has(state::CLOSED | state::CUT) && self.waiters.sample();
        let passed = count(is_blocked);
        if !(WAS_POLLED.swap(false, Relaxed) || is_blocked) {
            return;
        }
        if is_blocked && self.interrupted_at.is_some_and(|at| at.elapsed() >= INTERRUPT_PATIENCE) {
            kill_for(INTERRUPTED, interrupt::is_pending);
        } else if let Some(limit) = passed {
            kill_for(&format!("a timeout of {} s", limit.as_secs_f64()), blame_guards);
        }
    }
}

/// Adds a sample to each guard's count, and returns a limit that has passed.
fn count(is_blocked: bool) -> Option<Duration> {
    let (mut guards, now) = (GUARDS.lock(), Instant::now());
    for guard in guards.values_mut() {
        let since = now - std::mem::replace(&mut guard.sampled_at, now);
        guard.waited += if is_blocked { since.min(LONGEST_SAMPLE) } else { Duration::ZERO };
    }
    guards.values().find_map(Guard::passed_limit)
}

/// Marks the guards that are past their limits, and returns whether any is still open. One that
/// closes later is thus sure to know of its kill.
fn blame_guards() -> bool {
    let mut guards = GUARDS.lock();
    let overdue = guards.values_mut().filter(|guard| guard.passed_limit().is_some());
    overdue.map(|guard| *guard = Guard::new(guard.limit, true)).count() > 0
}

fn kill_for(reason: &str, has_cause: impl FnOnce() -> bool) {
    kill::kill_or_warn(reason, &format!("for {reason}"), has_cause);
}

/// Finds out whether any thread is blocked on the GPU.
#[derive(Default)]
struct Waiters {
    /// The call that each thread was in at the latest sample, and since when.
    calls: Ages<usize>,
    query: Option<(Receiver<bool>, Instant)>,
    was_busy: bool,
}

impl Waiters {
    fn sample(&mut self) -> bool {
        let threads = threads::all();
        let slow = self.calls.older_than(SHORTEST_TICK, threads::present_calls(&threads));
        if threads.iter().any(|thread| thread.is_waiting.load(SeqCst)) {
            return true;
        }
        // Any other slow call, such as a copy or a launch, is a wait only if the GPU is busy.
        self.was_busy = !slow.is_empty() && self.is_gpu_busy();
        self.was_busy
    }

    /// The latest answer that is known. One question is open at a time.
    fn is_gpu_busy(&mut self) -> bool {
        if tracker::lock().ledger.unfinished().next().is_none() {
            return false;
        }
        let is_busy = match self.query.as_ref().map(|(answer, at)| (answer.try_recv(), at)) {
            Some((Err(TryRecvError::Empty), at)) => {
                return self.was_busy || at.elapsed() > QUERY_PATIENCE;
            }
            Some((answer, at)) => {
                answer == Ok(true) && (self.was_busy || at.elapsed() < LONGEST_SAMPLE)
            }
            None => false,
        };
        self.query = Some((activity::ask(|_| true), Instant::now()));
        is_busy
    }
}
