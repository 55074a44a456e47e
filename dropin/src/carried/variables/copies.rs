//! The variables' values. A faulted driver cannot read them, and a restart takes their memory. So
//! each block has a copy in kept memory, which a kernel brings up to date in stream order, before
//! anything that lets the program see work finish.

use super::layout::Block;
use crate::carried::memory::{self, chunks::Owner};
use crate::carried::tools;
use crate::driver::api::pointer_attributes;
use crate::driver::types::*;
use crate::driver::{Outcome, contexts};
use crate::locks::{Rank, SharedLock};
use crate::work::effect::{Stream, overlap};
use relight::Code;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

const WORD: usize = 8;
const THREADS: usize = 256;
const MOST_BLOCKS: usize = 1024;

/// What `ptx/variables.ptx` does.
#[derive(Clone, Copy)]
pub enum Mode {
    Save,
    Begin,
    Restore,
}

/// A block's copy. A mark for each word follows it, which says whether that has ever changed.
#[derive(Clone)]
pub struct Copy {
    pub block: Block,
    address: usize,
}

/// Each copy, with the part of its block that is in use. It is written to keep saves off a block
/// that may be about to go.
pub static PUBLISHED: SharedLock<Vec<(Copy, Range<usize>)>> =
    SharedLock::new(Rank::Copies, Vec::new());

// These let work that has nothing to do with variables pass without the lock.
static LOWEST: AtomicUsize = AtomicUsize::new(usize::MAX);
static HIGHEST: AtomicUsize = AtomicUsize::new(0);

impl Copy {
    pub fn new(block: &Block) -> Outcome<Copy> {
        let device = contexts::device_of(block.context).ok_or(Code::INVALID_CONTEXT)?;
        let memory = &mut *memory::lock();
        let device = memory.store.device(device).ok_or(Code::NOT_SUPPORTED)?;
        let (owner, bytes) = (Owner::Copies(block.context), block.range.len());
        let address =
            memory.chunks.allocate(&mut memory.store, owner, device, bytes + bytes / WORD)?;
        LOWEST.fetch_min(block.range.start, Relaxed);
        HIGHEST.fetch_max(block.range.end, Relaxed);
        Ok(Copy { block: block.clone(), address })
    }

    /// No save may be queued.
    pub fn free(self) {
        let memory = &mut *memory::lock();
        if let Some(allocation) = memory.chunks.remove(self.address) {
            memory.chunks.free(&mut memory.store, allocation);
        }
    }

    fn copy_of(&self, part: &Range<usize>) -> usize {
        self.address + (part.start - self.block.range.start)
    }

    fn marks_of(&self, part: &Range<usize>) -> usize {
        self.address + self.block.range.len() + (part.start - self.block.range.start) / WORD
    }

    /// Queues the kernel for `part` of the block.
    ///
    /// # Safety
    /// The block's context must be current, and `stream` one of its streams.
    pub unsafe fn run(&self, mode: Mode, part: &Range<usize>, stream: CUstream) -> Outcome {
        let kernel = tools::variables_kernel(self.block.context)?;
        let (copy, count) = (self.copy_of(part), part.len() / WORD);
        let arguments = [part.start, copy, self.marks_of(part), count, mode as usize];
        let list: [Pointer; 5] = arguments.each_ref().map(Argument::pass);
        let (blocks, threads) = (count.div_ceil(THREADS).min(MOST_BLOCKS) as u32, THREADS as u32);
        // SAFETY: passed on to the caller. The kernel has these five words as its parameters.
        unsafe {
            cu!(cuLaunchKernel(kernel, blocks, 1, 1, threads, 1, 1, 0, stream, &list[..], In::NULL))
        }
    }

    /// Runs the kernel for each of `parts` on the drop-in's own stream, and waits for it.
    pub fn run_now(&self, mode: Mode, mut parts: impl Iterator<Item = Range<usize>>) -> Outcome {
        // SAFETY: a copy is forgotten with its context.
        unsafe {
            contexts::within(self.block.context, || {
                contexts::beside_captures(|| {
                    let stream = tools::stream(self.block.context)?;
                    parts.try_for_each(|part| self.run(mode, &part, stream))?;
                    cu!(cuStreamSynchronize(stream))
                })
            })
        }
    }

    fn read(&self, from: usize, count: usize) -> Outcome<Vec<u8>> {
        let mut bytes = vec![0u8; count];
        // SAFETY: as above, and both sides have that many bytes.
        unsafe {
            contexts::within(self.block.context, || {
                cu!(cuMemcpyDtoH_v2(&mut bytes[..], from, count))
            })
        }?;
        Ok(bytes)
    }

    /// Whether a save has ever found `part` changed.
    pub fn has_changed(&self, part: &Range<usize>) -> Outcome<bool> {
        Ok(self.read(self.marks_of(part), part.len() / WORD)?.iter().any(|&mark| mark != 0))
    }

    /// Whether a restarted driver has loaded `place` with another value than the last one did, in a
    /// word that nothing has changed. Such a word is the address of code, which has moved.
    pub fn has_other_initial_value(&self, place: &Range<usize>) -> Outcome<bool> {
        // The driver lets nobody read the padding after a variable.
        let [bytes] = pointer_attributes([CU_POINTER_ATTRIBUTE_RANGE_SIZE], place.start)?;
        if bytes < WORD {
            return Ok(false);
        }
        let marks = self.read(self.marks_of(place), bytes / WORD)?;
        let (old, new) = (self.read(self.copy_of(place), bytes)?, self.read(place.start, bytes)?);
        let words = old.chunks(WORD).zip(new.chunks(WORD));
        Ok(words.zip(marks).any(|((old, new), mark)| mark == 0 && old != new))
    }
}

/// Whether any module has ever had variables.
#[inline]
pub fn exist() -> bool {
    HIGHEST.load(Relaxed) != 0
}

/// Whether `range` lies between the lowest and the highest address that any variable has had.
#[inline]
pub fn may_be_in(range: &Range<usize>) -> bool {
    overlap(range, &(LOWEST.load(Relaxed)..HIGHEST.load(Relaxed)))
}

#[inline]
pub fn are_in(range: &Range<usize>) -> bool {
    may_be_in(range) && PUBLISHED.read().iter().any(|(_, used)| overlap(used, range))
}

/// Queues a save of a context's variables.
///
/// # Safety
/// The context must be alive, and `stream` one of its streams that this thread can name.
pub unsafe fn save(context: CUcontext, stream: Stream) -> Outcome {
    let published = PUBLISHED.read();
    let mut its = published.iter().filter(|(copy, _)| copy.block.context == context);
    // SAFETY: passed on to the caller.
    its.try_for_each(|(copy, used)| unsafe {
        contexts::within(stream.binding(context), || copy.run(Mode::Save, used, stream.handle))
    })
}
