//! Making the driver put a module's variables where they were within their blocks.
//!
//! Where it puts them depends only on the holes that it has to choose from. Those are as they were
//! at the first load, unless a module that was loaded then is gone. Fillers, which are modules with
//! one variable each, then stand in for it.

use super::blocks::Hoard;
use super::layout::{Block, Found, Layout};
use crate::driver::{Outcome, contexts};
use crate::work::effect::overlap;
use std::ffi::CString;
use std::ops::Range;

struct Filler {
    module: usize,
    context: usize,
    places: Vec<Range<usize>>,
}

/// Arranges the holes for one load after another.
pub struct Arranger<'a> {
    pub layout: &'a mut Layout,
    hoard: Hoard,
    fillers: Vec<Filler>,
}

impl<'a> Arranger<'a> {
    pub fn new(layout: &'a mut Layout) -> Arranger<'a> {
        Arranger { layout, hoard: Hoard::default(), fillers: Vec::new() }
    }

    /// Gives the driver the choice that it had when it made the variables in `wanted`.
    pub fn arrange(&mut self, wanted: &Found) -> Outcome {
        let is_used = |hole: &&Range<usize>| wanted.places.iter().any(|place| overlap(place, hole));
        let used: Vec<_> = wanted.holes.iter().filter(is_used).cloned().collect();
        let (new, old): (Vec<_>, Vec<_>) =
            wanted.blocks.iter().partition(|block| wanted.new_blocks.contains(&block.range.start));
        let present = self.layout.holes();
        // A hole that it had and did not use makes no difference.
        if !(used.iter().all(|it| present.contains(it))
            && present.iter().all(|it| wanted.holes.contains(it)))
        {
            self.leave_only(&used, &old)?;
        }
        self.hoard.leave_only(&new)
    }

    /// Leaves no holes but `wanted`, which lie in `blocks`.
    fn leave_only(&mut self, wanted: &[Range<usize>], blocks: &[&Block]) -> Outcome {
        self.unload(|place| wanted.iter().any(|hole| overlap(hole, place)))?;
        // Each filler takes a hole of just its size, since the driver picks the smallest that fits.
        for hole in self.layout.holes() {
            let context = self.layout.block_of(hole.start).map_or(0, |block| block.context);
            self.fill(context, hole.len())?;
        }
        for &block in blocks {
            let mut rooms: Vec<_> = self.fillers.iter().flat_map(|it| it.places.clone()).collect();
            rooms.retain(|room| overlap(room, &block.range));
            if self.layout.block_of(block.range.start).is_none() {
                self.hoard.leave_only(&[block])?;
                rooms.push(block.range.clone());
            }
            rooms.into_iter().try_for_each(|room| self.split(block.context, room, wanted))?;
        }
        self.unload(|place| wanted.contains(place))
    }

    /// Fills `room` in pieces, so that each of the `wanted` holes within it has a filler of its own.
    fn split(&mut self, context: usize, room: Range<usize>, wanted: &[Range<usize>]) -> Outcome {
        let within = wanted.iter().filter(|hole| room.start <= hole.start && hole.end <= room.end);
        let mut edges: Vec<_> = within.chain([&room]).flat_map(|it| [it.start, it.end]).collect();
        edges.sort_unstable();
        edges.dedup();
        if edges.len() == 2 {
            return Ok(());
        }
        self.unload(|place| *place == room)?;
        edges.windows(2).try_for_each(|piece| self.fill(context, piece[1] - piece[0]))
    }

    fn fill(&mut self, context: usize, bytes: usize) -> Outcome {
        let head = ".version 6.0\n.target sm_50\n.address_size 64";
        let ptx = format!("{head}\n.visible .global .align 8 .b8 filler[{bytes}];\n");
        let (ptx, mut module) = (CString::new(ptx).unwrap_or_default(), 0usize);
        // SAFETY: the context has been made again, and the pointers are to live values.
        unsafe {
            contexts::within(context, || cu!(cuModuleLoadData(&mut module, ptx.as_c_str())))
        }?;
        self.fillers.push(Filler { module, context, places: self.layout.search()?.places });
        Ok(())
    }

    /// Gives back all that was taken. After a failure, the next restart does.
    pub fn finish(mut self) -> Outcome {
        self.unload(|_| true)?;
        self.hoard.give_back(0..usize::MAX)
    }

    /// Unloads the fillers whose places are among `which`.
    fn unload(&mut self, which: impl Fn(&Range<usize>) -> bool) -> Outcome {
        for filler in self.fillers.extract_if(.., |filler| filler.places.iter().any(&which)) {
            // SAFETY: the module is ours, and its context is alive.
            unsafe { contexts::within(filler.context, || cu!(cuModuleUnload(filler.module))) }?;
            self.layout.remove(&filler.places);
        }
        Ok(())
    }
}
