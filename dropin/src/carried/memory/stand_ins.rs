//! Mapping something where kept memory has been freed. A graph may go on naming such memory, but
//! the driver builds none that does.

use super::chunks::Chunks;
use super::mapped::Mapped;
use super::store::{self, ADDRESSES, Device};
use crate::driver::Outcome;
use std::collections::BTreeSet;
use std::ops::Range;

/// Pages that all have the same memory behind them, until this is dropped.
pub struct StandIns {
    page: usize,
    starts: Vec<usize>,
}

impl StandIns {
    /// Maps each page of `ranges` that is among our addresses and has nothing.
    pub fn new(
        chunks: &Chunks,
        mapped: &Mapped,
        device: Device,
        ranges: &[Range<usize>],
    ) -> Outcome<StandIns> {
        let page = device.page;
        let ours =
            ranges.iter().filter(|it| ADDRESSES.contains(&it.start) && it.end <= ADDRESSES.end);
        let pages = ours.flat_map(|range| (range.start / page * page..range.end).step_by(page));
        let empty: BTreeSet<_> =
            pages.filter(|&at| !chunks.has_chunk_at(at) && !mapped.has_mapping_at(at)).collect();
        let (mut stand_ins, mut handle) = (StandIns { page, starts: Vec::new() }, 0usize);
        if empty.is_empty() {
            return Ok(stand_ins);
        }
        let access = [store::read_write(device.properties.location.id)];
        // SAFETY: the pointers are to live values, and the pages are reserved and unused.
        unsafe {
            cu!(cuMemCreate(&mut handle, page, &device.properties, 0))?;
            let mapped = empty.into_iter().try_for_each(|start| {
                cu!(cuMemMap(start, page, 0, handle, 0))?;
                stand_ins.starts.push(start);
                store::set_access(&(start..start + page), &access)
            });
            mapped.and(cu!(cuMemRelease(handle)))?;
        }
        Ok(stand_ins)
    }
}

impl Drop for StandIns {
    fn drop(&mut self) {
        // SAFETY: each page was mapped above, and no work has been queued since.
        self.starts.iter().for_each(|&start| _ = unsafe { cu!(cuMemUnmap(start, self.page)) });
    }
}
