//! Where handles come from.
//!
//! Within a process each copy numbers them from the same start, so that a handle from an earlier
//! copy names something else in the next. In the shared library each is the address of a heap
//! block, as in libcuda.

use std::collections::BTreeMap;

/// A handle, or a device address.
pub(crate) type Id = u64;

/// A size that nothing else here asks for.
type Block = Box<[u8; 1001]>;

const BATCH: usize = 4;

/// Each of its parts is a pooled handle. Nothing else asks for this size either.
type Slab = Box<[[u8; 7]; 131]>;

#[derive(Default)]
pub(crate) struct Handles {
    made: Id,
    blocks: BTreeMap<Id, Block>,
    batch: Vec<Block>,
    slabs: Vec<Slab>,
    free_in_slabs: Vec<Id>,
}

impl Handles {
    pub fn next_number(&mut self) -> Id {
        self.made += 1;
        self.made << 8
    }

    pub fn next_block(&mut self) -> Id {
        self.keep(Box::new([0; _]))
    }

    /// One of several blocks that are allocated together, and so by another call than this.
    pub fn next_of_batch(&mut self) -> Id {
        if self.batch.is_empty() {
            self.batch.resize_with(BATCH, || Box::new([0; _]));
        }
        self.batch.pop().map_or(0, |block| self.keep(block))
    }

    /// An address within a larger block, as the real driver's graph nodes have.
    pub fn next_of_pool(&mut self) -> Id {
        if self.free_in_slabs.is_empty() {
            let slab: Slab = Box::new([[0; _]; _]);
            self.free_in_slabs.extend(slab.iter().rev().map(|part| &raw const *part as Id));
            self.slabs.push(slab);
        }
        self.free_in_slabs.pop().unwrap_or_default()
    }

    fn keep(&mut self, block: Block) -> Id {
        let id = block.as_ptr() as Id;
        self.blocks.insert(id, block);
        id
    }

    pub fn free(&mut self, id: Id) {
        self.blocks.remove(&id);
        if self.slabs.iter().any(|slab| slab.as_ptr_range().contains(&(id as *const _))) {
            self.free_in_slabs.push(id);
        }
    }

    pub fn retain(&mut self, is_in_use: impl Fn(&Id) -> bool) {
        self.blocks.retain(|id, _| is_in_use(id));
    }
}
