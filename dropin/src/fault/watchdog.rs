//! The thread that enforces the deadline and the guards' limits. It reads the clock, so that calls
//! need not. It is started when there is first something to watch, and parks while there is nothing.

use super::culprit::stalls;
use super::{deadline, guards};
use crate::gate::threads;
use crate::locks::{Lock, Rank};
use std::thread::Thread;
use std::time::Duration;

static THREAD: Lock<Option<Thread>> = Lock::new(Rank::Watchdog);

fn interval() -> Option<Duration> {
    deadline::interval().into_iter().chain(guards::interval()).min()
}

/// Makes sure that the present limits, if there are any, are being watched.
pub fn wake() -> std::io::Result<()> {
    let mut thread = THREAD.lock();
    if thread.is_none() && interval().is_some() {
        *thread = Some(threads::spawn("relight-watchdog", watch)?.thread().clone());
    }
    thread.iter().for_each(Thread::unpark);
    Ok(())
}

fn watch() {
    let (mut deadline, mut guards) = (deadline::Sampler::default(), guards::Sampler::default());
    let mut stalls = stalls::Sampler::default();
    loop {
        interval().map_or_else(std::thread::park, std::thread::park_timeout);
        stalls.sample(|| deadline::get().into_iter().chain(guards::limit()).min());
        deadline.sample();
        guards.sample();
    }
}
