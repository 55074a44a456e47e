//! Making the driver put a module's variables where they were within their blocks.
//!
//! Where it puts them depends only on the holes that it has to choose from. Those are as they were
//! at the first load, unless a module that was loaded then is gone. Fillers, which are modules with
//! one variable each, then stand in for it.

use super::blocks::Hoard;
use super::layout::{Block, Found, Layout, PAGE};
use crate::driver::{Outcome, contexts};
use crate::work::effect::overlap;
use std::collections::BTreeSet;
use std::ffi::CString;
use std::ops::Range;

/// A larger variable may get a block of its own, whatever holes there are.
const LARGEST_FILLER: usize = PAGE / 2;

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
        // Of equal holes the driver takes the oldest, so each list is in the order of first use.
        let first_use =
            |range: &Range<usize>| wanted.order.iter().position(|it| range.contains(it));
        let mut used: Vec<_> =
            wanted.holes.iter().filter(|it| first_use(it).is_some()).cloned().collect();
        used.sort_by_cached_key(first_use);
        let (mut new, old): (Vec<_>, Vec<_>) =
            wanted.blocks.iter().partition(|block| wanted.new_blocks.contains(&block.range.start));
        new.sort_by_cached_key(|block| first_use(&block.range));

        // A hole that it had and did not use makes no difference, unless it is as good as another.
        let present = self.layout.holes();
        let sizes: BTreeSet<_> = present.iter().map(Range::len).collect();
        let is_as_it_was = used.iter().all(|hole| present.contains(hole))
            && present.iter().all(|hole| wanted.holes.contains(hole))
            && sizes.len() == present.len();
        if !is_as_it_was {
            self.leave_only(&used, &old)?;
        }
        self.hoard.leave_only(&new)
    }

    /// Leaves no holes but `wanted`, which lie in `blocks`.
    fn leave_only(&mut self, wanted: &[Range<usize>], blocks: &[&Block]) -> Outcome {
        self.fill_all()?;
        for &block in blocks {
            let mut rooms: Vec<_> = self.fillers.iter().flat_map(|it| it.places.clone()).collect();
            rooms.retain(|room| overlap(room, &block.range));
            if self.layout.block_of(block.range.start).is_none() {
                self.hoard.leave_only(&[block])?;
                rooms.push(block.range.clone());
            }
            rooms.into_iter().try_for_each(|room| self.split(block.context, room, wanted))?;
        }
        wanted.iter().try_for_each(|hole| self.unload(|place| overlap(hole, place)))
    }

    /// Fills each hole, the smallest first, since that is the one that the driver picks.
    fn fill_all(&mut self) -> Outcome {
        let mut unusable = Vec::new();
        let usable = |layout: &Layout, unusable: &[_]| {
            layout
                .holes()
                .into_iter()
                .filter(|hole| !unusable.contains(hole))
                .min_by_key(Range::len)
        };
        while let Some(hole) = usable(self.layout, &unusable) {
            let context = self.layout.block_of(hole.start).map_or(0, |block| block.context);
            let found = self.fill(context, hole.len().min(LARGEST_FILLER))?;
            // The driver puts nothing beside a variable that is larger than a page.
            if found.places.is_empty() || !found.new_blocks.is_empty() {
                self.unload(|place| found.places.contains(place))?;
                unusable.push(hole);
            }
        }
        Ok(())
    }

    /// Fills `room` in pieces, so that none reaches over the edge of a `wanted` hole.
    fn split(&mut self, context: usize, room: Range<usize>, wanted: &[Range<usize>]) -> Outcome {
        let edges =
            wanted.iter().flat_map(|hole| [hole.start, hole.end]).filter(|it| room.contains(it));
        let edges: BTreeSet<_> = edges.chain(room.clone().step_by(LARGEST_FILLER)).collect();
        if edges.len() == 1 {
            return Ok(());
        }
        self.unload(|place| *place == room)?;
        let ends = edges.iter().skip(1).chain([&room.end]);
        edges
            .iter()
            .zip(ends)
            .try_for_each(|(start, end)| self.fill(context, end - start).map(drop))
    }

    fn fill(&mut self, context: usize, bytes: usize) -> Outcome<Found> {
        let head = ".version 6.0\n.target sm_50\n.address_size 64";
        let ptx = format!("{head}\n.visible .global .align 8 .b8 filler[{bytes}];\n");
        let (ptx, mut module) = (CString::new(ptx).unwrap_or_default(), 0usize);
        // SAFETY: the context has been made again, and the pointers are to live values.
        unsafe {
            contexts::within(context, || cu!(cuModuleLoadData(&mut module, ptx.as_c_str())))
        }?;
        let found = self.layout.search()?;
        self.fillers.push(Filler { module, context, places: found.places.clone() });
        Ok(found)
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
