//! Where the variables are. The driver cuts them from blocks that hold nothing else, each from the
//! start of a hole.

use crate::carried::memory::store::ADDRESSES;
use crate::carried::record::{self, Key};
use crate::driver::api::pointer_attributes;
use crate::driver::types::*;
use crate::driver::{Outcome, contexts, library};
use relight_sys::types::{CU_MEMORYTYPE_DEVICE, CU_POINTER_ATTRIBUTE_BUFFER_ID};
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

/// A block begins at a multiple of this, and a variable takes a multiple of that.
pub const PAGE: usize = 2 << 20;
const UNIT: usize = 256;

/// A reservation of this size has one use, which shows at its start, or is the driver's own.
const HUGE: usize = 2 << 30;
const MOST_SEARCHED: usize = 64 << 30;

#[derive(Clone, PartialEq)]
pub struct Block {
    pub range: Range<usize>,
    pub context: CUcontext,
}

#[derive(Default)]
pub struct Layout {
    pub blocks: BTreeMap<usize, Block>,
    /// The end of each variable's place, by its start.
    pub places: BTreeMap<usize, usize>,
}

/// The variables that one search has found, with what the driver had to choose from.
#[derive(Clone, Default)]
pub struct Found {
    pub places: Vec<Range<usize>>,
    /// Their starts, in the order in which the driver made them.
    pub order: Vec<usize>,
    /// The blocks that they are in, and the starts of those that were made for them.
    pub blocks: Vec<Block>,
    pub new_blocks: Vec<usize>,
    /// All the holes that there were.
    pub holes: Vec<Range<usize>>,
}

/// The place of the allocation that begins at `address`, if one does.
fn place_at(address: usize) -> Outcome<Option<Range<usize>>> {
    let which = [CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, CU_POINTER_ATTRIBUTE_RANGE_SIZE];
    let [start, bytes] = pointer_attributes(which, address)?;
    Ok((start == address && bytes > 0).then(|| span(start, bytes.next_multiple_of(UNIT))))
}

/// The block of variables that begins at `address`, if one does. Other allocations belong to no
/// context, are managed or the host's, or can be shared with other processes.
fn block_at(address: usize) -> Outcome<Option<Block>> {
    if place_at(address)?.is_none() {
        return Ok(None);
    }
    let [context, kind, is_managed, can_be_shared, start, bytes] = pointer_attributes(
        [
            CU_POINTER_ATTRIBUTE_CONTEXT,
            CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
            CU_POINTER_ATTRIBUTE_IS_MANAGED,
            CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
            CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR,
            CU_POINTER_ATTRIBUTE_MAPPING_SIZE,
        ],
        address,
    )?;
    let is_block = context != 0
        && kind == CU_MEMORYTYPE_DEVICE as usize
        && [is_managed, can_be_shared, start] == [0, 0, address]
        && record::lock().find(Key::Allocation(address)).is_none();
    Ok(is_block
        .then(|| Block { range: span(start, bytes), context: contexts::primary_of(context) }))
}

/// Joins the ranges that touch. They must be in order.
pub fn runs(ranges: &[Range<usize>]) -> impl Iterator<Item = Range<usize>> {
    // No variable crosses from one block into the next, and no run may.
    let runs = ranges.chunk_by(|one, next| one.end == next.start && next.start % PAGE != 0);
    runs.map(|run| run[0].start..run[run.len() - 1].end)
}

impl Layout {
    pub fn block_of(&self, address: usize) -> Option<&Block> {
        let (_, block) = self.blocks.range(..=address).next_back()?;
        block.range.contains(&address).then_some(block)
    }

    pub fn holes(&self) -> Vec<Range<usize>> {
        let mut holes = Vec::new();
        for Block { range, .. } in self.blocks.values() {
            let mut at = range.start;
            for (&start, &end) in self.places.range(range.clone()).chain([(&range.end, &0)]) {
                holes.extend(
                    Some(std::mem::replace(&mut at, end)..start).filter(|it| !it.is_empty()),
                );
            }
        }
        holes
    }

    fn new_blocks(&self) -> Outcome<Vec<Block>> {
        let reservations = library::copy().map(|copy| copy.reservations()).unwrap_or_default();
        let searched = |reserved: Range<usize>| {
            let may_have_blocks =
                self.blocks.is_empty() || self.blocks.range(reserved.clone()).next().is_some();
            let limit = if may_have_blocks { MOST_SEARCHED } else { HUGE };
            let end = if reserved.len() < limit { reserved.end } else { reserved.start + PAGE };
            (reserved.start.next_multiple_of(PAGE)..end).step_by(PAGE)
        };
        let pages = reservations.into_iter().filter(|it| !ADDRESSES.contains(&it.start));
        let unknown = pages.flat_map(searched).filter(|&page| self.block_of(page).is_none());
        unknown.filter_map(|page| block_at(page).transpose()).collect()
    }

    /// Adds the variables that are new since the last search.
    pub fn search(&mut self) -> Outcome<Found> {
        let mut found = Found { holes: self.holes(), ..Found::default() };
        let blocks = self.new_blocks()?;
        found.new_blocks = blocks.iter().map(|block| block.range.start).collect();
        for hole in found.holes.iter().chain(blocks.iter().map(|block| &block.range)) {
            // A variable may ask for more than the usual alignment.
            let first_from = |at: usize| {
                let alignments = (UNIT.ilog2()..PAGE.ilog2()).map(|power| 1 << power);
                let starts = alignments.map(|alignment| at.next_multiple_of(alignment));
                starts
                    .take_while(|&start| start < hole.end)
                    .find_map(|start| place_at(start).transpose())
                    .transpose()
            };
            let mut at = hole.start;
            while let Some(place) = first_from(at)? {
                at = place.end;
                found.places.push(place);
            }
        }
        found.places.sort_by_key(|place| place.start);
        let numbered = |it: &Range<usize>| {
            Ok((pointer_attributes([CU_POINTER_ATTRIBUTE_BUFFER_ID], it.start)?, it.start))
        };
        let order = found.places.iter().map(numbered).collect::<Outcome<BTreeSet<_>>>()?;
        found.order = order.into_iter().map(|(_, start)| start).collect();
        self.blocks.extend(blocks.into_iter().map(|block| (block.range.start, block)));
        self.places.extend(found.places.iter().map(|place| (place.start, place.end)));
        found.blocks =
            found.places.iter().filter_map(|it| self.block_of(it.start)).cloned().collect();
        found.blocks.dedup();
        Ok(found)
    }

    /// Takes out these places, and each block that is left empty, as the driver does.
    pub fn remove(&mut self, places: &[Range<usize>]) {
        places.iter().for_each(|place| _ = self.places.remove(&place.start));
        self.blocks.retain(|_, block| self.places.range(block.range.clone()).next().is_some());
    }

    /// Those of `places` at which the driver no longer has a variable.
    pub fn vanished(places: &[Range<usize>]) -> Vec<Range<usize>> {
        places
            .iter()
            .filter(|&it| place_at(it.start).is_ok_and(|now| now.as_ref() != Some(it)))
            .cloned()
            .collect()
    }
}
