//! Counting this program's allocations. The driver's library has an allocator of its own.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use support::common::*;

struct Counting(AtomicUsize);

#[global_allocator]
static ALLOCATIONS: Counting = Counting(AtomicUsize::new(0));

// SAFETY: every call is passed on unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        self.0.fetch_add(1, Relaxed);
        // SAFETY: as above.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(block, layout) }
    }
}

pub fn a_launch_allocates_nothing() {
    let context = crate::private();
    let kit = Kit::new(&context).unwrap();
    let launch = |value| kit.put_at(kit.cell.address(), value).unwrap();
    (0..2000).for_each(launch);
    let before = ALLOCATIONS.0.load(Relaxed);
    (0..5000).for_each(launch);
    kit.stream.synchronize().unwrap();
    assert_eq!(ALLOCATIONS.0.load(Relaxed), before);
    assert_eq!(kit.stream.to_vec(&kit.cell).unwrap()[0], 4999);
}
