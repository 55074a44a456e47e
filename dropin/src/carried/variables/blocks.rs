//! Making the driver put a new block of variables where it was before.
//!
//! The driver takes a block's addresses from the same chunks as those of an allocation or a
//! reservation. So it is given the old chunk back, and then every free page but the block's is taken.

use super::layout::{Block, PAGE};
use crate::driver::{Outcome, contexts};
use relight_sys::restart::addresses::{self, CHUNK};
use std::collections::BTreeMap;
use std::ops::Range;

/// Beyond this many reservations or allocations, the driver does not work as was assumed.
const MOST_RESERVATIONS: usize = 1 << 16;
const MOST_ALLOCATIONS: usize = 256;

enum Taken {
    /// One page, which costs no memory.
    Reserved,
    Allocated(usize),
}

/// The addresses that are being kept from the driver.
#[derive(Default)]
pub struct Hoard(BTreeMap<usize, Taken>);

impl Hoard {
    /// Leaves the driver no room for new blocks but `blocks`.
    pub fn leave_only(&mut self, blocks: &[&Block]) -> Outcome {
        for block in blocks {
            // SAFETY: the block's context has been made again.
            unsafe { contexts::within(block.context, || self.take(block)) }?;
        }
        blocks.iter().try_for_each(|block| self.give_back(block.range.clone()))
    }

    fn take(&mut self, block: &Block) -> Outcome {
        let Block { range, context } = block;
        self.reserve_what_is_free()?;
        // Only an allocation makes the driver ask for a chunk without saying where.
        if let Some(chunk) = addresses::offer(range.start) {
            let bytes = if chunk.len() > CHUNK { range.len() } else { PAGE };
            self.allocate_until(*context, bytes, |at| chunk.contains(&at))?;
            self.reserve_what_is_free()?;
        }
        let is_held = self.0.contains_key(&range.start);
        self.give_back(range.clone())?;
        if is_held {
            self.allocate_until(*context, range.len(), |at| at == range.start)
        } else {
            Ok(())
        }
    }

    fn reserve_what_is_free(&mut self) -> Outcome {
        for _ in 0..MOST_RESERVATIONS {
            let (requests, mut start) = (addresses::requests(), 0usize);
            // SAFETY: the pointer is to a live word, and only what was just reserved is freed.
            unsafe {
                cu!(cuMemAddressReserve(&mut start, PAGE, 0, 0, 0))?;
                if addresses::requests() != requests {
                    return cu!(cuMemAddressFree(start, PAGE));
                }
            }
            self.0.insert(start, Taken::Reserved);
        }
        Ok(())
    }

    fn allocate_until(
        &mut self,
        context: usize,
        bytes: usize,
        is_wanted: impl Fn(usize) -> bool,
    ) -> Outcome {
        for _ in 0..MOST_ALLOCATIONS.div_ceil(bytes / PAGE).max(2) {
            let mut start = 0usize;
            // SAFETY: the pointer is to a live word.
            unsafe { cu!(cuMemAlloc_v2(&mut start, bytes)) }?;
            self.0.insert(start, Taken::Allocated(context));
            if is_wanted(start) {
                break;
            }
        }
        Ok(())
    }

    pub fn give_back(&mut self, range: Range<usize>) -> Outcome {
        while let Some((&start, _)) = self.0.range(range.clone()).next() {
            // SAFETY: it was taken above, in a context that is alive.
            unsafe {
                match self.0.remove(&start) {
                    Some(Taken::Allocated(context)) => {
                        contexts::within(context, || cu!(cuMemFree_v2(start)))
                    }
                    _ => cu!(cuMemAddressFree(start, PAGE)),
                }
            }?;
        }
        Ok(())
    }
}
