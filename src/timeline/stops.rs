//! Spans of work that ran while a stop flag was up, and so may be partial, and who must hear of it.
//!
//! A thread is told of a stop once, and can then read the partial results. It is told if it had
//! work in the span, or looks at that work. It is spared only a stop that is none of its business:
//! someone else has been told, and this thread has queued new work since.

use crate::sync::{Mutex, lock};
use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Beyond this many, the oldest stop that all its owners have heard of is forgotten.
const MOST_STOPS: usize = 256;

/// How many stops there have been in the process.
static CLOCK: AtomicU64 = AtomicU64::new(0);

/// The bits of an observer's number above these name the domain in which it runs a job, or are zero.
const SERIAL_BITS: u32 = 40;

fn next_serial() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Relaxed) % ((1 << SERIAL_BITS) - 1) + 1
}

/// A thread, as far as its work and stops go. For each job that it runs, it has a new number.
#[derive(Clone, Copy)]
pub(crate) struct Observer {
    /// Never zero.
    pub thread: u64,
    /// The clock when it last queued work, and when it last began a job.
    worked_at: u64,
    began_at: u64,
}

thread_local! {
    static CURRENT: Cell<Observer> = const { Cell::new(Observer::numbered(0)) };
}

impl Observer {
    pub const fn numbered(thread: u64) -> Observer {
        Observer { thread, worked_at: 0, began_at: 0 }
    }

    #[inline(always)]
    pub fn current() -> Observer {
        #[cold]
        fn number_this_thread() {
            CURRENT.set(Observer::numbered(next_serial()));
        }
        if CURRENT.get().thread == 0 {
            number_this_thread();
        }
        CURRENT.get()
    }

    /// Notes that this thread is queueing work, and returns it.
    #[inline(always)]
    pub fn at_work() -> Observer {
        let observer = Observer { worked_at: CLOCK.load(Relaxed), ..Observer::current() };
        CURRENT.set(observer);
        observer
    }

    /// An observer for a job in the domain of this number. It hears of no stop from before now.
    pub fn for_job(domain: u64) -> Observer {
        let tag = domain % (u64::MAX >> SERIAL_BITS) + 1;
        let began_at = CLOCK.load(Relaxed);
        Observer { thread: tag << SERIAL_BITS | next_serial(), worked_at: 0, began_at }
    }

    /// Runs `work` with this thread acting as this observer.
    pub fn act<T>(self, work: impl FnOnce() -> T) -> T {
        struct Restore(Observer);
        impl Drop for Restore {
            fn drop(&mut self) {
                CURRENT.set(self.0);
            }
        }
        let _outer = Restore(CURRENT.replace(self));
        work()
    }

    #[inline(always)]
    pub fn is_job(self) -> bool {
        self.thread >> SERIAL_BITS != 0
    }

    /// Whether the work of `owner` may be its own. Any thread could be a job's helper, so a job
    /// answers for all work but that of the other jobs in its domain.
    pub fn answers_for(self, owner: u64) -> bool {
        owner == self.thread || self.is_job() && owner >> SERIAL_BITS != self.thread >> SERIAL_BITS
    }
}

/// What an observer has seen finish.
#[derive(Clone, Copy)]
pub(crate) enum Seen {
    /// One operation: its stream's number and its position.
    Operation(u64, u64),
    /// A stream's work up to a position.
    Stream(u64, u64),
    /// All that the observer [answers for](Observer::answers_for).
    OwnWork,
    /// The work of every stream.
    Everything,
}

/// The operations of a stream after position `from`, up to and including `to`.
struct Stop {
    stream: u64,
    from: u64,
    /// `OPEN` while the flag is still up.
    to: u64,
    time: u64,
    /// The threads that queued them.
    owners: Vec<u64>,
    told: Vec<u64>,
}

pub(super) const OPEN: u64 = u64::MAX;

impl Stop {
    fn includes(&self, stream: u64, position: u64) -> bool {
        self.stream == stream && self.from < position && position <= self.to
    }

    fn is_within(&self, seen: Seen) -> bool {
        match seen {
            Seen::Operation(stream, position) => self.includes(stream, position),
            Seen::Stream(stream, position) => self.stream == stream && self.from < position,
            Seen::OwnWork | Seen::Everything => true,
        }
    }

    fn concerns(&self, observer: Observer, seen: Seen) -> bool {
        let is_owner = self.owners.contains(&observer.thread);
        let has_moved_on = observer.worked_at >= self.time && !self.told.is_empty();
        match seen {
            Seen::Operation(..) => true,
            Seen::Stream(_, position) => is_owner || position <= self.to || !has_moved_on,
            Seen::OwnWork => self.owners.iter().any(|&owner| observer.answers_for(owner)),
            Seen::Everything => is_owner || !has_moved_on,
        }
    }
}

/// The stops of all of a timeline's streams, the oldest first.
#[derive(Default)]
pub(crate) struct Stops(Mutex<Vec<Stop>>);

impl Stops {
    /// `told` are threads that need not hear of it.
    pub(super) fn add(&self, stream: u64, from: u64, to: u64, owners: Vec<u64>, told: Vec<u64>) {
        let mut stops = lock(&self.0);
        let is_known =
            |stop: &Stop| stop.to != OPEN && stop.owners.iter().all(|it| stop.told.contains(it));
        if let Some(at) = stops.iter().position(is_known).filter(|_| stops.len() >= MOST_STOPS) {
            stops.remove(at);
        }
        stops.push(Stop { stream, from, to, time: CLOCK.fetch_add(1, Relaxed) + 1, owners, told });
    }

    #[cold]
    pub(super) fn add_operation(&self, stream: u64, position: u64, owner: Observer) {
        self.add(stream, position - 1, position, vec![owner.thread], Vec::new());
    }

    /// Ends the stream's open stop at position `to`.
    pub(super) fn close(&self, stream: u64, to: u64) {
        let mut stops = lock(&self.0);
        stops
            .iter_mut()
            .filter(|it| it.stream == stream && it.to == OPEN)
            .for_each(|it| it.to = to);
    }

    /// If this operation was stopped, the threads that have heard of it.
    pub(super) fn told_of(&self, stream: u64, position: u64) -> Option<Vec<u64>> {
        let stops = lock(&self.0);
        stops.iter().rfind(|stop| stop.includes(stream, position)).map(|stop| stop.told.clone())
    }

    /// Whether any of the stream's operations after `from`, up to and including `to`, was stopped.
    pub(super) fn has_any(&self, stream: u64, from: u64, to: u64) -> bool {
        lock(&self.0).iter().any(|it| it.stream == stream && it.from.max(from) < it.to.min(to))
    }

    pub fn has_told(&self, observer: Observer) -> bool {
        lock(&self.0).iter().any(|stop| stop.told.contains(&observer.thread))
    }

    /// Returns whether `observer` must be told that what it has seen finish was stopped, and takes
    /// it that it will be.
    pub fn tell(&self, observer: Observer, seen: Seen) -> bool {
        let mut stops = lock(&self.0);
        let is_news = |stop: &Stop| {
            stop.is_within(seen)
                && stop.time > observer.began_at
                && !stop.told.contains(&observer.thread)
        };
        let must_tell = stops.iter().any(|stop| is_news(stop) && stop.concerns(observer, seen));
        for stop in stops.iter_mut().filter(|stop| must_tell && is_news(stop)) {
            stop.told.push(observer.thread);
        }
        must_tell
    }
}
