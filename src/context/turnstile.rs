//! The lock-free heart of the gate: who is inside, whether the way is open, and the first fault.
//!
//! It depends on nothing but `sync`, so that the schedule tests can compile it against shuttle.

use super::sync::{AtomicU64, OnceLock, SeqCst};

const LOST: u64 = 1 << 61;
const CUT: u64 = 1 << 62;
const CLOSED: u64 = 1 << 63;
const INSIDE: u64 = LOST - 1;

/// One word holds the count of calls in flight and three one-way flags, so that a call either is
/// counted before a flag is set or sees that flag.
pub(crate) struct Turnstile<F> {
    word: AtomicU64,
    first: OnceLock<F>,
}

/// The turnstile at one moment.
#[derive(Clone, Copy)]
pub(crate) struct State(u64);

impl State {
    pub fn is_lost(self) -> bool {
        self.0 & LOST != 0
    }

    pub fn is_cut(self) -> bool {
        self.0 & CUT != 0
    }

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

/// The right to call the driver. Dropping it leaves.
pub(crate) struct Pass<'a>(&'a AtomicU64);

impl Pass<'_> {
    /// Leaves, and tells what happened meanwhile.
    #[inline]
    pub fn leave(self) -> State {
        State(std::mem::ManuallyDrop::new(self).0.fetch_sub(1, SeqCst))
    }
}

impl Drop for Pass<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, SeqCst);
    }
}

impl<F> Turnstile<F> {
    pub fn new() -> Self {
        Turnstile { word: AtomicU64::new(0), first: OnceLock::new() }
    }

    /// A refused call is never counted, so a crowd of them cannot keep teardown waiting.
    #[inline]
    pub fn enter(&self) -> Result<Pass<'_>, State> {
        let admit = |word| State(word).is_open().then_some(word + 1);
        self.word.fetch_update(SeqCst, SeqCst, admit).map(|_| Pass(&self.word)).map_err(State)
    }

    #[inline]
    pub fn state(&self) -> State {
        State(self.word.load(SeqCst))
    }

    /// Latches `fault` unless one came before it. Returns the first, and whether it is this one.
    pub fn trip(&self, fault: F) -> (&F, bool) {
        let mut is_first = false;
        let first = self.first.get_or_init(|| {
            is_first = true;
            fault
        });
        self.word.fetch_or(LOST, SeqCst);
        (first, is_first)
    }

    /// It is there whenever a state says that the context is lost.
    pub fn fault(&self) -> Option<&F> {
        self.first.get()
    }

    /// Must come after `trip`, and before the copy is cut off.
    pub fn mark_cut(&self) {
        self.word.fetch_or(CUT, SeqCst);
    }

    /// Returns true to exactly one caller, who must then tear down.
    pub fn close(&self) -> bool {
        !State(self.word.fetch_or(CLOSED, SeqCst)).is_closed()
    }
}
