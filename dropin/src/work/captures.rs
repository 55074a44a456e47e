//! The stream captures that are under way. Waits and queries would spoil them.

use super::effect::Stream;
use crate::locks::{Lock, Rank};
use relight_sys::hash::WordMap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

#[derive(Clone, Copy)]
pub struct Capture {
    pub context: usize,
    /// The program's graph that it adds to, or zero if it makes a new one.
    pub graph: usize,
}

/// By the stream on which each was begun.
static CAPTURES: Lock<WordMap<Stream, Capture>> = Lock::new(Rank::Leaf);
static COUNT: AtomicUsize = AtomicUsize::new(0);

/// Held to begin a capture or to destroy a stream, and by whoever uses a stream of the program's
/// unasked, which thus stays as it is.
pub static STREAMS: Lock<()> = Lock::new(Rank::Streams);

#[inline]
pub fn count() -> usize {
    COUNT.load(Relaxed)
}

fn change<T>(change: impl FnOnce(&mut WordMap<Stream, Capture>) -> T) -> T {
    let mut captures = CAPTURES.lock();
    let result = change(&mut captures);
    COUNT.store(captures.len(), Relaxed);
    result
}

pub fn begin(stream: Stream, capture: Capture) {
    change(|captures| captures.insert(stream, capture));
}

pub fn end(stream: Stream) -> Option<Capture> {
    change(|captures| captures.remove(&stream))
}

pub fn end_in(contexts: impl Fn(usize) -> bool) {
    change(|captures| captures.retain(|_, capture| !contexts(capture.context)));
}
