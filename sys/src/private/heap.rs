//! The heap blocks that a copy has allocated and not freed.

use crate::{Retirement, lock};
use std::collections::HashSet;
use std::hash::{BuildHasherDefault, Hasher};
use std::sync::Mutex;

const SHARDS: usize = 16;

/// The driver allocates on its hot paths, and addresses need no keyed hash.
#[derive(Default)]
struct AddressHasher(u64);

impl Hasher for AddressHasher {
    fn write(&mut self, bytes: &[u8]) {
        bytes.iter().for_each(|&byte| self.write_usize(self.0 as usize ^ usize::from(byte)));
    }

    fn write_usize(&mut self, address: usize) {
        self.0 = (address as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15).rotate_left(26);
    }

    fn finish(&self) -> u64 {
        self.0
    }
}

type Blocks = HashSet<usize, BuildHasherDefault<AddressHasher>>;

#[derive(Default)]
pub(super) struct Heap([Mutex<Blocks>; SHARDS]);

impl Heap {
    fn shard<T>(&self, block: *mut T) -> &Mutex<Blocks> {
        &self.0[(block as usize >> 8) % SHARDS]
    }

    /// Records the result of an allocation, and passes it on.
    #[inline]
    pub fn keep<T>(&self, block: *mut T) -> *mut T {
        if !block.is_null() {
            lock(self.shard(block)).insert(block as usize);
        }
        block
    }

    /// Must come before the block is freed, after which its address may be anyone's.
    #[inline]
    pub fn forget<T>(&self, block: *mut T) -> bool {
        !block.is_null() && lock(self.shard(block)).remove(&(block as usize))
    }

    pub fn release(&self, report: &mut Retirement) {
        for shard in &self.0 {
            for block in std::mem::take(&mut *lock(shard)) {
                // SAFETY: the copy allocated it and never freed it, and its code is gone.
                unsafe { libc::free(block as _) };
                report.heap_blocks += 1;
            }
        }
    }
}
