//! What one call that queues work does, and the names for streams and for spans of their work.

use crate::driver::contexts;
use crate::gate::threads::Local;
use std::any::Any;
use std::ops::Range;
use std::sync::Arc;

/// `CU_STREAM_LEGACY` and `CU_STREAM_PER_THREAD`.
const LEGACY: usize = 1;
const PER_THREAD: usize = 2;

/// Work is numbered in the order in which it was queued, over all streams.
pub type Ticket = u64;

/// A stream, whichever way a call names it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Stream {
    pub handle: usize,
    /// Whose default stream it is, if it is one.
    context: usize,
    pub(super) thread: usize,
}

impl Stream {
    #[inline]
    pub fn new(handle: usize, is_per_thread: bool, local: &Local) -> Stream {
        match (handle, is_per_thread) {
            (0, false) | (LEGACY, _) => Stream::legacy(local.bound()),
            (0 | PER_THREAD, _) => {
                Stream { handle: PER_THREAD, context: local.bound(), thread: local.shared.number }
            }
            _ => Stream::made(handle),
        }
    }

    /// A stream that the program has made.
    pub fn made(handle: usize) -> Stream {
        Stream { handle, context: 0, thread: 0 }
    }

    pub fn legacy(context: usize) -> Stream {
        Stream { handle: LEGACY, context, thread: 0 }
    }

    /// Where the unfinished work of a context's destroyed streams is kept.
    pub fn destroyed(context: usize) -> Stream {
        Stream { handle: 0, context, thread: 0 }
    }

    pub fn is_default(self) -> bool {
        self.handle <= PER_THREAD
    }

    pub fn is_per_thread(self) -> bool {
        self.handle == PER_THREAD
    }

    /// Whether only its user can pass its handle to the driver. CUDA lets one thread at a time bind
    /// a green context.
    pub fn is_private(self) -> bool {
        self.is_per_thread() || contexts::is_green(self.context)
    }

    /// Whether any thread can pass its handle to the driver.
    pub fn can_be_named(self) -> bool {
        self.handle != 0 && !self.is_private()
    }

    /// What must be bound for its handle to mean this stream of `context`.
    pub fn binding(self, context: usize) -> usize {
        if self.context == 0 { context } else { self.context }
    }
}

/// One word is quicker to hash than three, and every launch looks its stream up.
impl std::hash::Hash for Stream {
    #[inline]
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        state.write_usize(self.handle ^ self.context ^ self.thread << 4);
    }
}

impl std::fmt::Display for Stream {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.handle {
            0 => f.write_str("a destroyed stream"),
            LEGACY => f.write_str("the default stream"),
            PER_THREAD => f.write_str("a thread's default stream"),
            handle => write!(f, "stream {handle:#x}"),
        }
    }
}

/// The work that a wait is for: all of it up to a ticket.
#[derive(Clone, Copy)]
pub enum Span {
    Stream(Stream, Ticket),
    Context(usize, Ticket),
}

/// Stands for addresses that are not known.
pub const ANYWHERE: &[Range<usize>] = std::slice::from_ref(&(0..usize::MAX));

pub fn overlap(one: &Range<usize>, other: &Range<usize>) -> bool {
    one.start < other.end && other.start < one.end
}

/// What precise mode keeps of a launch. It is only held here, until the launch has finished.
pub type Detail = Arc<dyn Any + Send + Sync>;

#[derive(Clone, Copy)]
pub struct Effect<'a> {
    pub stream: Stream,
    /// The device memory that it shows the host. Work that tells the host how far its stream has
    /// got reads [`ANYWHERE`], and work that stays on the device nothing.
    pub reads: &'a [Range<usize>],
    /// The device memory that it may change. For a kernel, that is where its arguments point.
    pub writes: &'a [Range<usize>],
    /// Its kernel or graph, or zero.
    pub launched: usize,
    pub detail: Option<&'a Detail>,
}

impl Effect<'_> {
    /// Work on `stream` that touches nothing.
    pub fn on(stream: Stream) -> Effect<'static> {
        Effect { stream, reads: &[], writes: &[], launched: 0, detail: None }
    }
}
