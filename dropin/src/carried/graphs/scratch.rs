//! The memory of graphs that free all that they allocate.
//!
//! Their kernels have its addresses, and a restarted driver would choose others. But no byte of it
//! outlives a launch, so those addresses get ordinary memory, and the nodes that allocated and freed
//! it come back empty.

use super::known::Graphs;
use crate::carried::memory::{self, store};
use crate::carried::record::Loss;
use crate::carried::replay::Replay;
use crate::driver::types::CUcontext;
use crate::driver::{Outcome, contexts, state};
use crate::locks::{Lock, Rank};
use crate::work::effect::overlap;
use relight::Code;
use relight_sys::restart::addresses::CHUNK;
use std::ops::Range;

/// The driver puts a smaller reservation among its own addresses, wherever it was asked for.
const LEAST_RESERVATION: usize = 4 * CHUNK;

const LOST: &str = "a graph whose own memory did not come back";

/// Pages that stand in for graphs' memory, and their context.
pub type Mapping = (Range<usize>, CUcontext);

static MAPPED: Lock<Vec<Mapping>> = Lock::new(Rank::Leaf);

/// Joins those of `ranges` that overlap.
fn merged(ranges: impl Iterator<Item = Range<usize>>) -> Vec<Range<usize>> {
    let mut ranges: Vec<_> = ranges.collect();
    ranges.sort_by_key(|range| range.start);
    ranges.dedup_by(|next, kept| {
        let is_joined = overlap(next, kept);
        kept.end = if is_joined { kept.end.max(next.end) } else { kept.end };
        is_joined
    });
    ranges
}

fn aligned(range: &Range<usize>, unit: usize) -> Range<usize> {
    range.start / unit * unit..range.end.next_multiple_of(unit)
}

/// The addresses that must be reserved for the graphs that are carried. They are not withheld through
/// the restart, since the driver never hands out what was taken when it started. They are low ones,
/// where the system places nothing unasked.
fn reservations(graphs: &mut Graphs) -> Vec<Range<usize>> {
    let chunks = graphs.allocations().into_iter().map(|it| aligned(&it.0, CHUNK));
    merged(chunks.map(|it| it.start..it.end.max(it.start + LEAST_RESERVATION)))
}

pub fn note_restart() {
    MAPPED.lock().clear();
}

/// Gives each graph its memory, and returns whether the graphs can now be built.
pub fn bring_back(graphs: &mut Graphs, replay: &Replay) -> Outcome<bool> {
    for reservation in reservations(graphs) {
        let mut within = graphs.allocations();
        within.retain(|it| overlap(&it.0, &reservation));
        match map_within(&reservation, &within) {
            Ok(()) => {}
            Err(failure) if state::is_down() => return Err(failure),
            Err(_) if replay.may_lose => graphs.lose_those_allocating_in(&reservation, LOST),
            Err(_) => {
                replay.note(|it| it.lost.push(Loss { what: LOST, call: "cuMemAddressReserve" }));
                return Ok(false);
            }
        }
    }
    Ok(true)
}

fn map_within(reservation: &Range<usize>, allocations: &[Mapping]) -> Outcome {
    let context = allocations.first().map_or(0, |it| it.1);
    let device = contexts::device_of(context).and_then(|it| memory::lock().store.device(it));
    let is_one_context = allocations.iter().all(|it| it.1 == context);
    let device = device.filter(|_| is_one_context).ok_or(Code::NOT_SUPPORTED)?;
    store::reserve_at(reservation)?;
    for pages in merged(allocations.iter().map(|it| aligned(&it.0, device.page))) {
        let mut handle = 0usize;
        // SAFETY: the pointers are to live values, and the pages are reserved and unused.
        unsafe {
            cu!(cuMemCreate(&mut handle, pages.len(), &device.properties, 0))?;
            cu!(cuMemMap(pages.start, pages.len(), 0, handle, 0)).and(cu!(cuMemRelease(handle)))?;
            MAPPED.lock().push((pages.clone(), context));
            store::set_access(&pages, &[store::read_write(device.properties.location.id)])?;
        }
    }
    Ok(())
}

/// Takes the mappings that no graph has any more. The caller must `unmap` them.
pub fn take_unused(graphs: &mut Graphs) -> Vec<Mapping> {
    if MAPPED.lock().is_empty() {
        return Vec::new();
    }
    let used = graphs.allocations();
    let is_unused = |mapping: &mut Mapping| !used.iter().any(|it| overlap(&it.0, &mapping.0));
    MAPPED.lock().extract_if(.., is_unused).collect()
}

pub fn forget_context(context: CUcontext) {
    let its: Vec<_> = MAPPED.lock().extract_if(.., |it| it.1 == context).collect();
    // SAFETY: the context's work has ended with it.
    its.iter().for_each(|it| unsafe { unmap(it) });
}

/// # Safety
/// No work may still use the pages.
pub unsafe fn unmap((pages, _): &Mapping) {
    // SAFETY: passed on to the caller.
    let _ = unsafe { cu!(cuMemUnmap(pages.start, pages.len())) };
}
