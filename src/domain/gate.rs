//! The gate: how many calls are in the driver, whether more may enter, and the first fault.
//!
//! It uses nothing but `sync`, so that the schedule tests can compile it against shuttle.

use crate::sync::{AtomicU64, OnceLock, SeqCst};

const LOST: u64 = 1 << 61;
const CUT: u64 = 1 << 62;
const CLOSED: u64 = 1 << 63;
const INSIDE: u64 = LOST - 1;

/// One word holds the count of calls in flight and three one-way flags, so that a call either is
/// counted before a flag is set or sees that flag.
pub(crate) struct Gate<F> {
    word: AtomicU64,
    first_fault: OnceLock<F>,
}

/// The gate at one moment.
#[derive(Clone, Copy)]
pub(crate) struct State(u64);

impl State {
    pub fn is_lost(self) -> bool {
        self.0 & LOST != 0
    }

    /// Whether the device is being taken from the driver, or has been.
    pub fn is_cut(self) -> bool {
        self.0 & CUT != 0
    }

    /// Whether teardown has begun.
    pub fn is_closed(self) -> bool {
        self.0 & CLOSED != 0
    }

    pub fn is_open(self) -> bool {
        self.0 & !INSIDE == 0
    }

    pub fn is_empty(self) -> bool {
        self.0 & INSIDE == 0
    }
}

/// Why a call has no result.
pub(crate) enum Denied {
    /// It was not made.
    Refused(State),
    /// The context was lost while it ran. The driver reports success for work that was killed.
    LostMeanwhile,
}

/// Counts a call as inside until it leaves, or is dropped by a panic.
pub(crate) struct Inside<'a>(&'a AtomicU64);

impl Inside<'_> {
    /// Returns whether the call's result can be believed.
    #[inline(always)]
    #[must_use]
    pub fn leave(self) -> bool {
        let word = self.0;
        std::mem::forget(self);
        !State(word.fetch_sub(1, SeqCst)).is_lost()
    }
}

impl Drop for Inside<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, SeqCst);
    }
}

impl<F> Gate<F> {
    pub fn new() -> Self {
        Gate { word: AtomicU64::new(0), first_fault: OnceLock::new() }
    }

    /// Lets a call in. A refused one is never counted, so a crowd of them cannot keep teardown
    /// waiting.
    #[inline(always)]
    pub fn enter(&self) -> Result<Inside<'_>, State> {
        let admit = |word| State(word).is_open().then_some(word + 1);
        self.word.fetch_update(SeqCst, SeqCst, admit).map(|_| Inside(&self.word)).map_err(State)
    }

    /// Runs `call` inside the gate.
    pub fn pass<T>(&self, call: impl FnOnce() -> T) -> Result<T, Denied> {
        let inside = self.enter().map_err(Denied::Refused)?;
        let value = call();
        if inside.leave() { Ok(value) } else { Err(Denied::LostMeanwhile) }
    }

    #[inline]
    pub fn state(&self) -> State {
        State(self.word.load(SeqCst))
    }

    /// Keeps `fault` unless one came before it. Returns the first, and whether it is this one.
    pub fn latch(&self, fault: F) -> (&F, bool) {
        let mut is_first = false;
        let first = self.first_fault.get_or_init(|| {
            is_first = true;
            fault
        });
        self.word.fetch_or(LOST, SeqCst);
        (first, is_first)
    }

    /// It is there whenever a state says that the context is lost.
    pub fn fault(&self) -> Option<&F> {
        self.first_fault.get()
    }

    /// Runs `cut_off`, which takes the device away, once every call in flight is sure to fail. It
    /// returns `None` and does nothing unless a fault has been latched.
    pub fn cut<T>(&self, cut_off: impl FnOnce() -> T) -> Option<T> {
        let mark = |word| State(word).is_lost().then_some(word | CUT);
        self.word.fetch_update(SeqCst, SeqCst, mark).ok().map(|_| cut_off())
    }

    /// Returns true to exactly one caller, who must tear down once the gate is empty.
    pub fn close(&self) -> bool {
        !State(self.word.fetch_or(CLOSED, SeqCst)).is_closed()
    }
}
