//! Giving a restarted copy some of its former addresses back.
//!
//! The driver reserves a device address by reserving the same host address, in chunks. A restart
//! withholds the chunks that matter. When one has been offered, it is the answer to the driver's
//! next request for a chunk of that size.

use super::super::mappings::Mappings;
use super::super::page_size;
use crate::lock;
use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

/// What the driver's chunks are aligned to. It asks for almost this much more than it needs, and
/// gives the surplus back.
pub const CHUNK: usize = 32 << 20;

struct Chunk {
    range: Range<usize>,
    is_offered: bool,
    is_with_driver: bool,
    /// The surplus that the driver believes it has, and has yet to give back.
    surplus: Option<Range<usize>>,
}

static CHUNKS: Mutex<Vec<Chunk>> = Mutex::new(Vec::new());
static ANY_WITHHELD: AtomicBool = AtomicBool::new(false);
static REQUESTS: AtomicUsize = AtomicUsize::new(0);

/// Takes the chunks around `ranges` from a copy that is being restarted.
pub(super) fn withhold(old: &Mappings, ranges: &[Range<usize>]) {
    let mut chunks = lock(&CHUNKS);
    chunks.retain(|chunk| !chunk.is_with_driver);
    chunks.iter_mut().for_each(|chunk| chunk.is_offered = false);
    let around = |it: &Range<usize>| it.start / CHUNK * CHUNK..it.end.next_multiple_of(CHUNK);
    let mut wanted: Vec<_> = ranges.iter().map(around).collect();
    wanted.sort_by_key(|range| std::cmp::Reverse(range.len()));
    for range in wanted.into_iter().filter(|range| old.withhold(range)) {
        chunks.push(Chunk { range, is_offered: false, is_with_driver: false, surplus: None });
    }
    ANY_WITHHELD.store(!chunks.is_empty(), SeqCst);
}

/// Offers the chunk that `address` lies in. Returns that chunk, unless the driver has it already.
pub fn offer(address: usize) -> Option<Range<usize>> {
    let mut chunks = lock(&CHUNKS);
    let chunk = chunks.iter_mut().find(|chunk| chunk.range.contains(&address))?;
    chunk.is_offered = true;
    (!chunk.is_with_driver).then(|| chunk.range.clone())
}

/// Gives the system the chunks that the driver has not taken.
pub fn finish_replay() {
    for chunk in lock(&CHUNKS).drain(..).filter(|it| !it.is_with_driver) {
        // SAFETY: the range is reserved, for nobody.
        unsafe { libc::munmap(chunk.range.start as _, chunk.range.len()) };
    }
    ANY_WITHHELD.store(false, SeqCst);
}

/// How often the driver has asked the system for addresses.
pub fn requests() -> usize {
    REQUESTS.load(SeqCst)
}

/// The answer to a request for `length` bytes of addresses, if a chunk on offer suits it.
pub(super) fn serve(mappings: &Mappings, hint: usize, length: usize) -> Option<usize> {
    REQUESTS.fetch_add(1, SeqCst);
    let mut chunks = (hint == 0 && ANY_WITHHELD.load(SeqCst)).then(|| lock(&CHUNKS))?;
    let chunk = chunks.iter_mut().find(|it| {
        it.is_offered && !it.is_with_driver && it.range.len() + CHUNK - page_size() == length
    })?;
    mappings.adopt(chunk.range.clone());
    chunk.is_with_driver = true;
    chunk.surplus = Some(chunk.range.end..chunk.range.start + length);
    Some(chunk.range.start)
}

/// Returns whether `range`, which the driver gives back, has been dealt with here.
pub(super) fn take_back(mappings: &Mappings, range: Range<usize>) -> bool {
    let mut chunks = ANY_WITHHELD.load(SeqCst).then(|| lock(&CHUNKS));
    chunks.iter_mut().flat_map(|chunks| chunks.iter_mut()).any(|chunk| {
        let is_whole = chunk.is_with_driver && chunk.range == range && mappings.withhold(&range);
        chunk.is_with_driver &= !is_whole;
        is_whole || chunk.surplus.take_if(|surplus| *surplus == range).is_some()
    })
}
