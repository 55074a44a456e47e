//! The host memory in which a context's markers land.

use crate::locks::{Lock, Rank};
use memmap2::{MmapOptions, MmapRaw};
use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, Mutex, PoisonError};

/// A stream takes one, and in precise mode so does each node of a graph.
const WORDS: usize = 1 << 16;
pub const BYTES: usize = WORDS * size_of::<u32>();

/// Pages are never unmapped, since a driver that is on its way out may still have them registered.
static SPARE: Lock<Vec<MmapRaw>> = Lock::new(Rank::Leaf);

pub struct Board {
    pages: Option<MmapRaw>,
    /// Where the device sees the pages.
    pub device_address: usize,
    /// Which words are taken, and where the next search begins. A word thus rests long between uses.
    taken: Mutex<(Vec<bool>, usize)>,
}

impl Board {
    /// Its pages are yet to be registered.
    pub fn new() -> Option<Board> {
        let spare = SPARE.lock().pop();
        let pages = spare.or_else(|| {
            let pages = MmapRaw::from(MmapOptions::new().len(BYTES).map_anon().ok()?);
            // Otherwise a fork would part this process's pages from those that the GPU has.
            pages.advise(memmap2::Advice::DontFork).ok().map(|()| pages)
        })?;
        let taken = Mutex::new((vec![false; WORDS], 0));
        Some(Board { pages: Some(pages), device_address: 0, taken })
    }

    pub fn host_address(&self) -> usize {
        self.pages.as_ref().map_or(0, |pages| pages.as_ptr() as usize)
    }

    /// Takes `count` words in a row, and sets them to zero.
    pub fn take(self: &Arc<Board>, count: usize) -> Option<Words> {
        let (taken, next) = &mut *self.taken.lock().unwrap_or_else(PoisonError::into_inner);
        let is_free = |at: &usize| taken.get(*at..at + count).is_some_and(|it| !it.contains(&true));
        let start = (*next..WORDS).chain(0..*next).find(is_free)?;
        *next = start + count;
        taken[start..*next].fill(true);
        let words = Words { board: self.clone(), range: start..*next };
        words.all().iter().for_each(|word| word.store(0, SeqCst));
        Some(words)
    }
}

impl Drop for Board {
    fn drop(&mut self) {
        SPARE.lock().extend(self.pages.take());
    }
}

/// Some words of a board, which the GPU writes.
pub struct Words {
    pub board: Arc<Board>,
    range: Range<usize>,
}

impl Words {
    fn all(&self) -> &[AtomicU32] {
        let start = self.board.host_address() as *const AtomicU32;
        // SAFETY: the range lies within the pages, which stay mapped.
        unsafe { std::slice::from_raw_parts(start.add(self.range.start), self.range.len()) }
    }

    pub fn read(&self, index: usize) -> u32 {
        self.all()[index].load(SeqCst)
    }

    pub fn device_address(&self, index: usize) -> usize {
        self.board.device_address + (self.range.start + index) * size_of::<u32>()
    }
}

impl Drop for Words {
    fn drop(&mut self) {
        let taken = &mut self.board.taken.lock().unwrap_or_else(PoisonError::into_inner).0;
        taken[self.range.clone()].fill(false);
    }
}
