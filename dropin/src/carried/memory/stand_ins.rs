//! Mapping something where kept memory has been freed. A graph or a texture may go on naming such
//! memory, but the driver makes none that does.

use super::chunks::Chunks;
use super::mapped::Mapped;
use super::store::{self, ADDRESSES, Store};
use crate::driver::types::CUcontext;
use crate::driver::{Outcome, contexts};
use std::collections::BTreeSet;
use std::ops::Range;

/// Pages that all have the same memory behind them, until this is dropped.
pub struct StandIns {
    page: usize,
    starts: Vec<usize>,
}

impl StandIns {
    /// Maps each page of `ranges` that is among our addresses and has nothing.
    pub(super) fn new(
        store: &mut Store,
        chunks: &Chunks,
        mapped: &Mapped,
        context: CUcontext,
        ranges: &[Range<usize>],
    ) -> Outcome<StandIns> {
        let device = contexts::device_of(context).filter(|_| !ranges.is_empty());
        let Some(device) = device.and_then(|device| store.device(device)) else {
            return Ok(StandIns { page: 0, starts: Vec::new() });
        };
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
