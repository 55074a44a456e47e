//! The heap blocks that a copy has allocated and not freed.
//!
//! The driver allocates on its hot paths, so this takes no lock. Each address at which a block can
//! begin has a flag, and only the thread that owns the block writes it.

use crate::Retirement;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// Allocators other than glibc's align their smallest blocks to this.
const ALIGNMENT: usize = 8;

/// Flags are made for this many bytes of addresses at a time.
const REGION: usize = 128 << 10;

const BUCKET_BITS: u32 = 11;

type Link = OnceLock<Box<Region>>;

struct Region {
    /// Its first address.
    start: usize,
    /// Another region in the same bucket.
    next: Link,
    has_block: [AtomicBool; REGION / ALIGNMENT],
}

/// A hash table of regions, which only grows.
pub(super) struct Heap(Box<[Link; 1 << BUCKET_BITS]>);

impl Default for Heap {
    fn default() -> Heap {
        Heap(Box::new([const { Link::new() }; _]))
    }
}

#[cold]
fn new_region(start: usize) -> Box<Region> {
    // SAFETY: it is zeroed, which is a valid array of flags, and the other fields are written.
    // It is built in place since the driver's threads may have small stacks.
    unsafe {
        let mut region = Box::<Region>::new_uninit();
        region.as_mut_ptr().write_bytes(0, 1);
        (&raw mut (*region.as_mut_ptr()).start).write(start);
        (&raw mut (*region.as_mut_ptr()).next).write(Link::new());
        region.assume_init()
    }
}

/// As `calloc`. Before version 2.41, glibc's own takes a lock where `malloc` has a cache for each
/// thread, and the driver calls it several times for each allocation.
#[inline(always)]
pub(super) fn zeroed(count: usize, size: usize) -> *mut libc::c_void {
    const LARGEST_CACHED: usize = 1024;
    // SAFETY: only the bytes of a block that was allocated are written.
    unsafe {
        let Some(bytes @ ..=LARGEST_CACHED) = count.checked_mul(size) else {
            return libc::calloc(count, size);
        };
        // The compiler would turn the two steps back into `calloc`.
        let block = std::hint::black_box(libc::malloc(bytes));
        if !block.is_null() {
            block.cast::<u8>().write_bytes(0, bytes);
        }
        block
    }
}

impl Region {
    /// The first flag that is set, from this one on. Most are not, so they are searched in bulk.
    fn next_block(&self, from: usize) -> Option<usize> {
        let (all, rest) = (self.has_block.as_ptr(), &self.has_block[from..]);
        // SAFETY: each flag is a byte, and none is written while the heap is being released.
        let found = unsafe { libc::memchr(rest.as_ptr().cast(), true.into(), rest.len()) };
        (!found.is_null()).then(|| found as usize - all as usize)
    }
}

impl Heap {
    #[inline(always)]
    fn flag(&self, address: usize) -> &AtomicBool {
        let start = address & !(REGION - 1);
        let hash = (address / REGION).wrapping_mul(0x9E37_79B9_7F4A_7C15);
        let mut link = &self.0[hash >> (usize::BITS - BUCKET_BITS)];
        loop {
            let region = link.get_or_init(|| new_region(start));
            if region.start == start {
                return &region.has_block[address % REGION / ALIGNMENT];
            }
            link = &region.next;
        }
    }

    /// Records the result of an allocation, and passes it on.
    #[inline(always)]
    pub fn keep<T>(&self, block: *mut T) -> *mut T {
        if !block.is_null() {
            self.flag(block as usize).store(true, Relaxed);
        }
        block
    }

    /// Must come before the block is freed, after which its address may be anyone's. Returns
    /// whether it was recorded.
    #[inline(always)]
    pub fn forget<T>(&self, block: *mut T) -> bool {
        !block.is_null() && {
            let flag = self.flag(block as usize);
            let was_kept = flag.load(Relaxed);
            flag.store(false, Relaxed);
            was_kept
        }
    }

    /// No thread may be inside the copy.
    pub fn release(&self, report: &mut Retirement) {
        let chains =
            self.0.iter().map(|first| std::iter::successors(first.get(), |it| it.next.get()));
        for region in chains.flatten() {
            let mut from = 0;
            while let Some(at) = region.next_block(from) {
                region.has_block[at].store(false, Relaxed);
                from = at + 1;
                // SAFETY: the copy allocated it and never freed it, and its code is gone.
                unsafe { libc::free((region.start + at * ALIGNMENT) as _) };
                report.heap_blocks += 1;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn zeroed_blocks_are_zero_even_if_they_were_used() {
        assert!(zeroed(usize::MAX, 2).is_null());
        for bytes in [1, 1, 1024, 1024, 1025, 1025] {
            // SAFETY: the block has this many bytes, and is freed once.
            unsafe {
                let block = std::slice::from_raw_parts_mut(zeroed(bytes, 1).cast::<u8>(), bytes);
                assert!(block.iter().all(|&byte| byte == 0));
                block.fill(0xFF);
                libc::free(std::hint::black_box(block).as_mut_ptr().cast());
            }
        }
    }

    #[test]
    fn exactly_the_blocks_that_are_left_are_freed_once() {
        let (heap, mut report) = (Heap::default(), Retirement::default());
        // More regions than buckets, and neighbours within one region.
        for size in [1, REGION].into_iter().cycle().take(6000) {
            // SAFETY: the block is freed only after it has been forgotten.
            unsafe {
                let [_kept, freed] = [(); 2].map(|()| heap.keep(libc::malloc(size)));
                assert!(heap.forget(freed) && !heap.forget(freed));
                libc::free(freed);
            }
        }
        heap.release(&mut report);
        heap.release(&mut report);
        assert_eq!(report.heap_blocks, 6000);
    }
}
