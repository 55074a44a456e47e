//! Which load made which variables. The variables of one load are a group.

use super::copies::{Copy, Mode, PUBLISHED};
use super::layout::{self, Found, Layout};
use crate::carried::record::{self, Id};
use crate::driver::types::CUcontext;
use crate::driver::{Outcome, contexts, state};
use crate::locks::{Guard, Lock, Rank};
use crate::work::captures;
use crate::work::effect::overlap;
use std::collections::BTreeSet;
use std::ops::Range;

/// What a report says has made variables.
pub const LOADER: &str = "the module loader";

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Copied {
    /// No kernel has run since they were made, or they may not be variables at all.
    #[default]
    NotYet,
    Yes,
    Failed,
}

#[derive(Clone, Default)]
pub struct Group {
    pub found: Found,
    /// The entries whose replay makes them. There are none if no load was seen to.
    pub makers: Vec<Id>,
    /// Whether the makers are known to have made just these. Otherwise that is a guess.
    pub is_exact: bool,
    /// The names of those whose addresses the program has asked for.
    pub looked_up: BTreeSet<String>,
    /// The starts of those that the program has copied elsewhere.
    pub read: BTreeSet<usize>,
    pub copied: Copied,
}

/// What a load has done.
#[derive(Default)]
pub struct Load {
    pub makers: Vec<Id>,
    /// The one of them that it has added to the record.
    pub made: Option<Id>,
    /// Whether the driver may have done it earlier, unasked.
    pub may_be_repeat: bool,
}

#[derive(Default)]
pub struct Variables {
    pub(super) layout: Layout,
    /// In the order of their loads.
    pub(super) groups: Vec<Group>,
    pub(super) copies: Vec<Copy>,
    /// Whether the driver has refused a search, so that there may be variables of which nothing is known.
    pub(super) is_blind: bool,
}

/// It is held across each load and unload, so that a search finds the work of only one.
pub fn lock() -> Guard<Variables> {
    static VARIABLES: Lock<Variables> = Lock::new(Rank::Variables);
    VARIABLES.lock()
}

impl Group {
    /// Its places, joined where they touch, that lie in the block of `copy`.
    pub fn parts_in(&self, copy: &Copy) -> Vec<Range<usize>> {
        layout::runs(&self.found.places).filter(|it| copy.block.range.contains(&it.start)).collect()
    }
}

impl Variables {
    /// Fails only if the driver is down.
    fn find_new(&mut self) -> Outcome<Found> {
        self.layout.search().or_else(|failure| {
            self.is_blind |= !state::is_down();
            if state::is_down() { Err(failure) } else { Ok(Found::default()) }
        })
    }

    /// Finds the variables of modules that the driver has loaded unasked.
    pub fn search(&mut self) {
        // Those that were never claimed may have gone as they came.
        let unclaimed = self.groups.iter().filter(|group| group.makers.is_empty());
        let gone: Vec<_> =
            unclaimed.flat_map(|group| Layout::vanished(&group.found.places)).collect();
        if !gone.is_empty() {
            self.forget(&gone, &mut PUBLISHED.write());
        }
        let found = self.find_new().unwrap_or_default();
        if !found.places.is_empty() {
            self.groups.push(Group { found, ..Group::default() });
            self.begin_copies();
        }
    }

    /// Runs `load`, and gives its makers the variables that it has made.
    pub fn load(&mut self, load: impl FnOnce() -> Outcome<Load>) -> Outcome {
        self.search();
        let Load { makers, made, may_be_repeat } = load()?;
        // Without its variables the load must count as failed.
        let found =
            self.find_new().inspect_err(|_| _ = made.map(|id| record::lock().strike(id)))?;
        let unclaimed = self.groups.iter_mut().rfind(|group| group.makers.is_empty());
        match unclaimed {
            _ if !found.places.is_empty() => {
                let (makers, is_exact) = (makers.clone(), !may_be_repeat);
                self.groups.push(Group { found, makers, is_exact, ..Group::default() });
            }
            Some(group) if may_be_repeat => group.makers.clone_from(&makers),
            _ => return Ok(()),
        }
        for id in makers {
            record::lock().entries.entry(id).and_modify(|entry| entry.places_variables = true);
        }
        self.begin_copies();
        Ok(())
    }

    /// Gives each block a copy once it is known to hold a module's variables, and begins the copies
    /// of the groups that have none.
    pub(super) fn begin_copies(&mut self) {
        for block in
            self.groups.iter().filter(|it| !it.makers.is_empty()).flat_map(|it| &it.found.blocks)
        {
            if !self.copies.iter().any(|copy| copy.block == *block) {
                self.copies.extend(Copy::new(block));
            }
        }
        for group in self.groups.iter_mut().filter(|group| group.copied == Copied::NotYet) {
            let its = || self.copies.iter().filter(|copy| group.found.blocks.contains(&copy.block));
            let begin = |copy: &Copy| copy.run_now(Mode::Begin, group.parts_in(copy).into_iter());
            let is_whole = its().count() == group.found.blocks.len();
            group.copied = match is_whole.then(|| its().try_for_each(begin)) {
                Some(Ok(())) => Copied::Yes,
                _ if state::is_down() || group.makers.is_empty() => Copied::NotYet,
                _ => Copied::Failed,
            };
        }
        self.publish(&mut PUBLISHED.write());
    }

    /// Frees the copies of blocks that are gone, and says what a save is to cover.
    pub(super) fn publish(&mut self, published: &mut Vec<(Copy, Range<usize>)>) {
        let is_used =
            |copy: &mut Copy| self.groups.iter().any(|it| it.found.blocks.contains(&copy.block));
        self.copies.extract_if(.., |copy| !is_used(copy)).for_each(Copy::free);
        let used = |copy: &Copy| {
            let copied = self.groups.iter().filter(|group| group.copied == Copied::Yes);
            let places = copied.flat_map(|it| &it.found.places);
            let end =
                places.filter(|it| copy.block.range.contains(&it.start)).map(|it| it.end).max();
            Some((copy.clone(), copy.block.range.start..end?))
        };
        *published = self.copies.iter().filter_map(used).collect();
    }

    /// Runs `unload`, which strikes entries from the record, and forgets their variables.
    pub fn unload(&mut self, unload: impl FnOnce() -> Outcome) -> Outcome {
        let mut published = PUBLISHED.write();
        // A save that is queued would read a block that the driver has given back.
        for (copy, _) in published.iter().filter(|_| captures::count() == 0) {
            // SAFETY: a copy is forgotten with its context.
            let _ = unsafe { contexts::within(copy.block.context, || cu!(cuCtxSynchronize())) };
        }
        let outcome = unload();
        let record = record::lock();
        let mut gone = Vec::new();
        for group in &mut self.groups {
            let had_makers = !group.makers.is_empty();
            group.makers.retain(|id| record.entries.contains_key(id));
            gone.extend(match group.is_exact || state::is_down() {
                true if had_makers && group.makers.is_empty() => group.found.places.clone(),
                true => Vec::new(),
                false => Layout::vanished(&group.found.places),
            });
        }
        drop(record);
        self.forget(&gone, &mut published);
        outcome
    }

    fn forget(&mut self, places: &[Range<usize>], published: &mut Vec<(Copy, Range<usize>)>) {
        let starts: BTreeSet<_> = places.iter().map(|place| place.start).collect();
        for Group { found, .. } in &mut self.groups {
            found.places.retain(|place| !starts.contains(&place.start));
            found.order.retain(|start| !starts.contains(start));
            found
                .blocks
                .retain(|block| found.places.iter().any(|it| block.range.contains(&it.start)));
        }
        self.groups.retain(|group| !group.found.places.is_empty());
        self.layout.remove(places);
        self.publish(published);
    }

    pub(super) fn forget_context(&mut self, context: CUcontext) {
        let of_group = |group: &Group| -> Vec<_> {
            let blocks = || group.found.blocks.iter().filter(|block| block.context == context);
            let is_its = |it: &&Range<usize>| blocks().any(|block| block.range.contains(&it.start));
            group.found.places.iter().filter(is_its).cloned().collect()
        };
        let its: Vec<_> = self.groups.iter().flat_map(of_group).collect();
        self.forget(&its, &mut PUBLISHED.write());
    }

    /// Notes that the program has copied the variables in `range` elsewhere.
    pub fn note_read(&mut self, range: &Range<usize>) {
        for Group { found, read, .. } in &mut self.groups {
            read.extend(found.places.iter().filter(|it| overlap(it, range)).map(|it| it.start));
        }
    }

    /// Notes that the program has been told a variable's address. Returns whether that is known.
    pub fn note_lookup(&mut self, address: usize, name: impl FnOnce() -> String) -> bool {
        if self.layout.block_of(address).is_none() {
            self.search();
        }
        let has_it = |group: &&mut Group| group.found.places.iter().any(|it| it.contains(&address));
        self.groups.iter_mut().find(has_it).map(|group| group.looked_up.insert(name())).is_some()
    }
}
