//! The thread that enforces the deadline and the guards' limits. It reads the clock, so that calls
//! need not. It is started when there is first something to watch, and parks while there is nothing.

use super::culprit::stalls;
use super::{deadline, guards};
use crate::gate::threads;
use crate::locks::{Lock, Rank};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::thread::Thread;
use std::time::{Duration, Instant};

/// It goes on sampling for this long after the last limit has gone. A server opens a guard for each
/// step, and waking a parked thread each time would slow those steps.
const LINGER: Duration = Duration::from_millis(100);

static THREAD: Lock<Option<Thread>> = Lock::new(Rank::Watchdog);
static HAS_DRIVER: AtomicBool = AtomicBool::new(false);

/// The thread reads the limits again within this many nanoseconds, even if nobody wakes it.
static SLEEP: AtomicU64 = AtomicU64::new(u64::MAX);

fn interval() -> Option<Duration> {
    deadline::interval().into_iter().chain(guards::interval()).min()
}

/// Notes that `cuInit` has worked, and watches the limits that there are already.
pub fn begin() -> std::io::Result<()> {
    HAS_DRIVER.store(true, SeqCst);
    wake()
}

/// `wake`, once there is a driver. Until `cuInit` a child may be forked and use the GPU, and it
/// would not inherit the thread.
pub fn wake_if_begun() -> std::io::Result<()> {
    if HAS_DRIVER.load(SeqCst) { wake() } else { Ok(()) }
}

/// Makes sure that the present limits, if there are any, are being watched.
pub fn wake() -> std::io::Result<()> {
    if interval().is_none_or(|wanted| wanted.as_nanos() >= SLEEP.load(SeqCst).into()) {
        return Ok(());
    }
    match &mut *THREAD.lock() {
        Some(thread) => thread.unpark(),
        none => *none = Some(threads::spawn("relight-watchdog", watch)?.thread().clone()),
    }
    Ok(())
}

fn watch() {
    let (mut deadline, mut guards) = (deadline::Sampler::default(), guards::Sampler::default());
    let (mut stalls, mut latest) = (stalls::Sampler::default(), None);
    loop {
        // A limit that is set after the next line has read them must wake this thread.
        SLEEP.store(u64::MAX, SeqCst);
        latest = (interval().map(|sleep| (sleep, Instant::now())))
            .or(latest.filter(|(_, seen_at): &(_, Instant)| seen_at.elapsed() < LINGER));
        match latest {
            Some((sleep, _)) => {
                SLEEP.store(sleep.as_nanos() as u64, SeqCst);
                std::thread::park_timeout(sleep);
            }
            None => std::thread::park(),
        }
        stalls.sample(|| deadline::get().into_iter().chain(guards::limit()).min());
        deadline.sample();
        guards.sample();
    }
}
