//! Whether jobs can run, and the thread that tells the user's callback.

use super::counters::Problems;
use crate::{Deadline, Error, Result, Verdict};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::mpsc::{Sender, channel};
use std::thread::ThreadId;

/// Whether jobs can run.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Health {
    /// They can.
    Ready,
    /// The context was lost, and jobs wait for the next.
    Recovering,
    /// Jobs fail at once or fall back, for this reason.
    Unavailable(Verdict),
}

pub(super) type OnHealth = Arc<dyn Fn(&Health) + Send + Sync>;

/// The callback has a thread to itself, so that it runs under no lock and holds nothing up.
pub(super) struct Announcer {
    /// `None` ends the thread.
    changes: Sender<Option<Health>>,
    undelivered: Arc<AtomicUsize>,
    thread: ThreadId,
}

impl Announcer {
    pub fn start(callback: OnHealth, problems: Problems) -> Result<Announcer> {
        let ((changes, received), undelivered) = (channel(), Arc::new(AtomicUsize::new(0)));
        let left = undelivered.clone();
        let deliver = move || {
            for health in received.iter().map_while(|change| change) {
                problems.contain("the health callback", || callback(&health));
                left.fetch_sub(1, SeqCst);
            }
            problems.contain("dropping the health callback", || drop(callback));
            drop(received);
            left.store(0, SeqCst);
        };
        let builder = std::thread::Builder::new().name("relight-health".into());
        let thread = builder.spawn(deliver).map_err(Error::system("start a thread"))?;
        Ok(Announcer { changes, undelivered, thread: thread.thread().id() })
    }

    pub fn announce(&self, health: Health) {
        self.send(Some(health));
    }

    /// Ends the thread, once it has delivered all that came before.
    pub fn end(&self) {
        self.send(None);
    }

    fn send(&self, change: Option<Health>) {
        self.undelivered.fetch_add(1, SeqCst);
        if self.changes.send(change).is_err() {
            self.undelivered.store(0, SeqCst);
        }
    }

    /// Waits until the callback has heard of every change so far, unless it is the caller.
    pub fn flush(&self, deadline: &Deadline) -> Result<()> {
        let is_caller = std::thread::current().id() == self.thread;
        deadline.poll(|| Ok((is_caller || self.undelivered.load(SeqCst) == 0).then_some(())))
    }
}
