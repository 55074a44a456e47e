//! Deadlines, cancellation, and the one polling loop behind every wait.

use crate::{Error, Overdue, Result};
use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

/// Ends waits from another thread or from a signal handler. The GPU's work is left running.
#[derive(Clone, Debug, Default)]
pub struct Cancel(Arc<AtomicBool>);

impl Cancel {
    /// A handle that has not been cancelled.
    pub fn new() -> Cancel {
        Cancel::default()
    }

    /// Cancels, for good. This is one atomic store, and so is safe in a signal handler.
    pub fn cancel(&self) {
        self.0.store(true, SeqCst);
    }

    /// Whether this handle or a clone has been cancelled.
    pub fn is_cancelled(&self) -> bool {
        self.0.load(SeqCst)
    }
}

impl From<Arc<AtomicBool>> for Cancel {
    /// Cancels when the flag is set, as crates like `signal-hook` do.
    fn from(flag: Arc<AtomicBool>) -> Cancel {
        Cancel(flag)
    }
}

/// What happens to a kernel that misses its deadline.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum OnTimeout {
    /// Nothing: only the wait ends.
    Leave,
    /// Its [`StopFlag`](crate::StopFlag) is raised. If that does not end it, a private copy is
    /// cut off, while on the shared copy it is left running.
    #[default]
    Stop,
    /// As `Stop`, but on the shared copy a trap kernel follows. That needs room on a
    /// multiprocessor, and poisons the copy for every library in the process.
    Trap,
}

/// When to give up waiting, and what to do then.
///
/// ```
/// # use relight::{Context, Deadline, Driver, Isolation};
/// # use std::time::Duration;
/// # let context = Context::new(&Driver::simulated(&Default::default()), Isolation::Private)?;
/// let sum: u32 = Deadline::after(Duration::from_secs(2)).scope(|| {
///     let stream = context.create_stream()?;
///     stream.to_vec(&stream.upload(&[1, 2, 3])?).map(|all| all.iter().sum())
/// })?;
/// assert_eq!(sum, 6);
/// # Ok::<(), relight::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Deadline {
    pub(crate) at: Option<Instant>,
    pub(crate) on_timeout: OnTimeout,
    pub(crate) grace: Duration,
    cancels: Option<Arc<[Cancel]>>,
}

thread_local! {
    /// The innermost scope's deadline. It has no destructor, so it works while a thread exits.
    static CURRENT: Cell<*const Deadline> = const { Cell::new(std::ptr::null()) };
}

pub(crate) struct Scope<'a> {
    outer: *const Deadline,
    _merged: Option<Rc<Deadline>>,
    _deadline: &'a Deadline,
}

impl Drop for Scope<'_> {
    #[inline]
    fn drop(&mut self) {
        CURRENT.set(self.outer);
    }
}

/// Short kernels are spun for; after this, the thread sleeps between looks.
const SPIN: Duration = Duration::from_micros(500);
const LONGEST_SLEEP: Duration = Duration::from_millis(1);

/// How long to sleep before the next look. It is a small part of the time spent so far, which bounds
/// both the lateness and the processor time.
pub(crate) fn pause_after(waited: Duration) -> Duration {
    (waited / 64).min(LONGEST_SLEEP)
}

impl Deadline {
    /// No time limit, for use with [`Deadline::or_cancel`].
    pub fn never() -> Deadline {
        let grace = Duration::from_millis(50);
        Deadline { at: None, on_timeout: OnTimeout::Stop, grace, cancels: None }
    }

    /// A deadline this long from now.
    pub fn after(limit: Duration) -> Deadline {
        Deadline { at: Instant::now().checked_add(limit), ..Deadline::never() }
    }

    /// A deadline at this instant.
    pub fn at(instant: Instant) -> Deadline {
        Deadline { at: Some(instant), ..Deadline::never() }
    }

    /// Also gives up when `cancel` is cancelled.
    #[must_use]
    pub fn or_cancel(mut self, cancel: &Cancel) -> Deadline {
        self.cancels = Some(self.cancels().chain([cancel]).cloned().collect());
        self
    }

    /// Chooses what happens to an overdue kernel.
    #[must_use]
    pub fn on_timeout(self, on_timeout: OnTimeout) -> Deadline {
        Deadline { on_timeout, ..self }
    }

    /// How long a kernel gets to obey its stop flag. The default is 50 ms.
    #[must_use]
    pub fn grace(self, grace: Duration) -> Deadline {
        Deadline { grace, ..self }
    }

    /// The time left, if there is a limit.
    pub fn remaining(&self) -> Option<Duration> {
        self.at.map(|at| at.saturating_duration_since(Instant::now()))
    }

    /// Puts every relight call that `work` makes on this thread under the deadline: waits,
    /// launches, copies, recovery and teardown. Inside another scope, the earlier limit applies.
    ///
    /// A call can overrun only where nothing could end it safely:
    /// - The driver holds it on the shared copy, under MPS, or with [`OnTimeout::Leave`]. Only a
    ///   kill frees a thread from the driver.
    /// - The driver is slow while no kernel is running. Such a call gets half a second more before
    ///   its context is cut off, and longer while code is being compiled. Calls that are known to be
    ///   slow return on time even so: creation, loading code, the canary, recovery and teardown.
    /// - It has lent the caller's memory to the device, and a cut-off is incomplete.
    /// - It has no context to kill, and says so in its own docs.
    ///
    /// The driver can take hundreds of milliseconds to report a fault. Under a shorter deadline,
    /// that fault is reported as a hang.
    pub fn scope<T>(&self, work: impl FnOnce() -> T) -> T {
        let _scope = self.enter();
        work()
    }

    /// As `scope`, but hiding any outer deadline.
    pub(crate) fn alone<T>(&self, work: impl FnOnce() -> T) -> T {
        let _scope = Scope { outer: CURRENT.replace(self), _merged: None, _deadline: self };
        work()
    }

    /// As `scope`, where a closure would hide the caller's location. Scopes must be dropped in
    /// the reverse order of their making.
    #[inline]
    pub(crate) fn enter(&self) -> Scope<'_> {
        let merged = Deadline::with_current(|outer| outer.map(|outer| Rc::new(self.within(outer))));
        let outer = CURRENT.replace(merged.as_deref().unwrap_or(self));
        Scope { outer, _merged: merged, _deadline: self }
    }

    fn within(&self, outer: &Deadline) -> Deadline {
        let outer_first = outer.at.is_some_and(|outer| self.at.is_none_or(|own| outer < own));
        let (first, other) = if outer_first { (outer, self) } else { (self, outer) };
        other.cancels().fold(first.clone(), Deadline::or_cancel)
    }

    fn cancels(&self) -> impl Iterator<Item = &Cancel> {
        self.cancels.iter().flat_map(|all| all.iter())
    }

    #[inline]
    pub(crate) fn with_current<T>(look: impl FnOnce(Option<&Deadline>) -> T) -> T {
        // SAFETY: the pointer is set only while a `Scope` further up this thread's stack holds
        // the deadline, and the reference cannot leave `look`.
        look(unsafe { CURRENT.get().as_ref() })
    }

    pub(crate) fn current() -> Deadline {
        Deadline::with_current(|current| current.cloned()).unwrap_or_else(Deadline::never)
    }

    /// The current deadline, with `limit` from now if it sets no time.
    pub(crate) fn current_or(limit: Duration) -> Deadline {
        let current = Deadline::current();
        Deadline { at: current.at.or(Instant::now().checked_add(limit)), ..current }
    }

    pub(crate) fn check(&self) -> Result<()> {
        if self.cancels().any(Cancel::is_cancelled) {
            Err(Error::Cancelled)
        } else if self.at.is_some_and(|at| Instant::now() >= at) {
            Err(Error::overdue(Overdue::StillRunning))
        } else {
            Ok(())
        }
    }

    /// Repeats `look` until it finds something.
    #[inline]
    pub(crate) fn poll<T>(&self, mut look: impl FnMut() -> Result<Option<T>>) -> Result<T> {
        let mut start = None;
        loop {
            if let Some(found) = look()? {
                return Ok(found);
            }
            self.check()?;
            let waited = start.get_or_insert_with(Instant::now).elapsed();
            if waited > SPIN {
                std::thread::sleep(pause_after(waited));
            }
        }
    }

    /// Sleeps for `pause`, unless the deadline comes first.
    pub(crate) fn sleep(&self, pause: Duration) -> Result<()> {
        let start = Instant::now();
        while let Some(left) = pause.checked_sub(start.elapsed()) {
            self.check()?;
            std::thread::sleep(left.min(LONGEST_SLEEP * 5));
        }
        Ok(())
    }

    /// Takes a lock that a stuck thread may be holding.
    pub(crate) fn lock<'a, T>(
        &self,
        mutex: &'a std::sync::Mutex<T>,
    ) -> Result<std::sync::MutexGuard<'a, T>> {
        self.poll(|| match mutex.try_lock() {
            Ok(guard) => Ok(Some(guard)),
            Err(std::sync::TryLockError::Poisoned(poisoned)) => Ok(Some(poisoned.into_inner())),
            Err(std::sync::TryLockError::WouldBlock) => Ok(None),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nested_scopes_keep_the_earlier_limit_and_every_cancel() {
        let cancel = Cancel::new();
        let outer = Deadline::after(Duration::from_secs(100)).or_cancel(&cancel);
        let inner = Deadline::after(Duration::from_secs(50)).on_timeout(OnTimeout::Leave);
        for (first, second) in [(&outer, &inner), (&inner, &outer)] {
            let merged = first.scope(|| second.scope(Deadline::current));
            assert_eq!((merged.at, merged.on_timeout), (inner.at, OnTimeout::Leave));
            assert_eq!(merged.cancels().count(), 1);
        }
        assert_eq!(Deadline::current().at, None);
    }

    #[test]
    fn a_limit_beyond_the_clock_is_no_limit() {
        assert_eq!(Deadline::after(Duration::MAX).remaining(), None);
    }
}
