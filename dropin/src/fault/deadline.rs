//! The deadline: the program's kernels are killed when one of its calls has waited for them too long.

use super::ages::Ages;
use super::{activity, kill};
use crate::driver::settings::SETTINGS;
use crate::driver::{Function, state};
use crate::gate::threads::{self, Thread};
use crate::work::effect::Stream;
use crate::work::tracker;
use std::sync::atomic::{AtomicU64, Ordering::*};
use std::sync::mpsc::RecvTimeoutError;
use std::time::Duration;

/// A query blocks only behind a launch whose queue is full, so one that takes this long has
/// found a busy GPU.
const QUERY_PATIENCE: Duration = Duration::from_millis(200);

const OCCASION: &str = "at the deadline";

const UNSET: u64 = u64::MAX;
static DEADLINE_MS: AtomicU64 = AtomicU64::new(UNSET);

#[inline]
pub fn get() -> Option<Duration> {
    match DEADLINE_MS.load(SeqCst) {
        UNSET => SETTINGS.deadline,
        0 => None,
        milliseconds => Some(Duration::from_millis(milliseconds)),
    }
}

/// Zero means none.
pub fn set(milliseconds: u64) {
    DEADLINE_MS.store(milliseconds.min(UNSET - 1), SeqCst);
}

/// How often it must be sampled, if at all.
pub fn interval() -> Option<Duration> {
    get().map(|limit| (limit / 50).clamp(Duration::from_millis(1), Duration::from_millis(20)))
}

#[derive(Default)]
pub struct Sampler {
    calls: Ages<usize>,
    queues: Ages<Stream>,
}

impl Sampler {
    pub fn sample(&mut self) {
        let Some(limit) = get() else { return };
        let is_stopped = state::has(state::CLOSED | state::CUT);
        let threads = if is_stopped { Vec::new() } else { threads::all() };
        let overdue = self.calls.older_than(limit, threads::present_calls(&threads));
        let unfinished: Vec<_> =
            tracker::lock().ledger.unfinished().map(|it| (it.0, it.2)).collect();
        let stalled = self.queues.older_than(limit, unfinished.into_iter());
        let overdue: Vec<_> = threads.iter().filter(|it| overdue.contains(&it.number)).collect();
        // Any other call may be slow for reasons of its own, such as compiling PTX.
        let blocked = overdue.iter().find(|thread| thread.is_waiting.load(SeqCst));
        if let Some(thread) =
            blocked.or_else(|| overdue.first().filter(|_| !stalled.is_empty() && is_busy(stalled)))
        {
            kill_for(thread, self.calls.latest(thread.number), limit);
        }
    }
}

fn kill_for(thread: &Thread, call: u64, limit: Duration) {
    let name = Function::ALL.get(thread.entry.load(Relaxed)).map_or("a call", |it| it.name());
    kill_overdue(name, limit, || thread.mark.call() == Some(call));
}

/// Whether a deadline can end in a kill. If not, a line on standard error says so once.
pub fn may_kill() -> bool {
    kill::is_allowed_or_warn(OCCASION)
}

/// Kills for a call that has waited longer than `limit`. The thread must not be inside the gate.
pub fn kill_overdue(call: &str, limit: Duration, is_still_so: impl FnOnce() -> bool) {
    let reason = format!("{call}, which waited for over {} ms", limit.as_millis());
    kill::kill_or_warn(&reason, OCCASION, is_still_so);
}

/// Whether one of `streams` still has work.
fn is_busy(streams: Vec<Stream>) -> bool {
    let answer =
        activity::ask(move |stream| streams.contains(&stream)).recv_timeout(QUERY_PATIENCE);
    answer.unwrap_or_else(|error| error == RecvTimeoutError::Timeout)
}
