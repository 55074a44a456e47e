//! The one thread that wakes futures at set times. It never calls the driver.
//!
//! It is written here because a crate of timers would be a dependency of every build of the core,
//! and would keep its thread for the life of the process, where this one ends when it is idle.

use crate::{Error, Result};
use relight_sys::lock;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Condvar, Mutex, PoisonError};
use std::task::Waker;
use std::time::{Duration, Instant};

/// The thread ends when it has had nothing to do for this long.
const IDLE_LIMIT: Duration = Duration::from_secs(1);

/// `None` while there is no thread.
static ALARMS: Mutex<Option<Vec<(Instant, Waker)>>> = Mutex::new(None);
static CHANGED: Condvar = Condvar::new();

pub(super) fn wake_after(pause: Duration, waker: &Waker) -> Result<()> {
    let alarm = (Instant::now() + pause, waker.clone());
    let mut alarms = lock(&ALARMS);
    if alarms.is_none() {
        let thread = std::thread::Builder::new().name("relight-timer".into());
        thread.spawn(ring).map_err(Error::system("start a thread"))?;
    }
    alarms.get_or_insert_default().push(alarm);
    CHANGED.notify_one();
    Ok(())
}

fn ring() {
    let mut guard = lock(&ALARMS);
    while let Some(alarms) = guard.as_mut() {
        let now = Instant::now();
        let due: Vec<_> = alarms.extract_if(.., |(at, _)| *at <= now).collect();
        if !due.is_empty() {
            drop(guard);
            for (_, waker) in due {
                let _ = catch_unwind(AssertUnwindSafe(|| waker.wake()));
            }
            guard = lock(&ALARMS);
            continue;
        }
        let pause = alarms.iter().map(|(at, _)| *at - now).min();
        let woken = CHANGED.wait_timeout(guard, pause.unwrap_or(IDLE_LIMIT));
        guard = woken.unwrap_or_else(PoisonError::into_inner).0;
        guard.take_if(|alarms| pause.is_none() && alarms.is_empty());
    }
}
