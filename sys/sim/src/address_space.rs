//! Device addresses that are borrowed from the process, handed out as the real driver was seen to.
//!
//! Pages come from chunks that are reserved as needed. Variables are cut from blocks of pages, each
//! from the smallest hole that fits. An empty block or chunk is given back.

use crate::handles::Id;
use std::collections::BTreeMap;
use std::ops::Range;

pub(crate) const PAGE: Id = 2 << 20;
const CHUNK: Id = 32 << 20;
const VARIABLE_ALIGNMENT: Id = 256;

/// Some large ranges, and the parts that have been cut from them.
#[derive(Default)]
struct Arena {
    wholes: Vec<Range<Id>>,
    ends: BTreeMap<Id, Id>,
}

impl Arena {
    fn holes(&self) -> Vec<Range<Id>> {
        let mut holes = Vec::new();
        for whole in &self.wholes {
            let mut at = whole.start;
            for (&start, &end) in self.ends.range(whole.clone()) {
                holes.push(std::mem::replace(&mut at, end)..start);
            }
            holes.push(at..whole.end);
        }
        holes
    }

    fn take(&mut self, bytes: Id, grow: impl FnOnce() -> Option<Range<Id>>) -> Option<Id> {
        let fitting = self.holes().into_iter().filter(|it| it.end - it.start >= bytes);
        let hole = match fitting.min_by_key(|it| it.end - it.start) {
            Some(hole) => hole,
            None => grow().inspect(|whole| self.wholes.push(whole.clone()))?,
        };
        self.ends.insert(hole.start, hole.start + bytes);
        Some(hole.start)
    }

    /// Returns the large range, if that is now empty.
    fn give_back(&mut self, start: Id) -> Option<Range<Id>> {
        self.ends.remove(&start)?;
        let is_empty = |it: &mut Range<Id>| self.ends.range(it.clone()).next().is_none();
        self.wholes.extract_if(.., is_empty).next()
    }
}

#[derive(Default)]
pub(crate) struct AddressSpace {
    pages: Arena,
    variables: Arena,
}

impl AddressSpace {
    pub fn take_pages(&mut self, bytes: Id) -> Option<Id> {
        take_pages(&mut self.pages, bytes)
    }

    pub fn take_variable(&mut self, bytes: Id) -> Option<Id> {
        let block = bytes.next_multiple_of(PAGE);
        let grow = || take_pages(&mut self.pages, block).map(|start| start..start + block);
        self.variables.take(bytes.next_multiple_of(VARIABLE_ALIGNMENT), grow)
    }

    /// The block that the variable at `address` was cut from.
    pub fn block_of(&self, address: Id) -> Option<Range<Id>> {
        self.variables.wholes.iter().find(|block| block.contains(&address)).cloned()
    }

    /// Returns whether the address came from here.
    pub fn give_back(&mut self, start: Id) -> bool {
        let is_variable = self.variables.ends.contains_key(&start);
        let is_known = is_variable || self.pages.ends.contains_key(&start);
        let pages = match is_variable {
            true => self.variables.give_back(start).map(|block| block.start),
            false => Some(start),
        };
        pages.and_then(|start| self.pages.give_back(start)).into_iter().for_each(unmap);
        is_known
    }
}

fn take_pages(pages: &mut Arena, bytes: Id) -> Option<Id> {
    pages.take(bytes, || reserve(bytes.next_multiple_of(CHUNK)))
}

/// Asks for more than it needs, and keeps an aligned part.
#[cfg(target_os = "linux")]
fn reserve(bytes: Id) -> Option<Range<Id>> {
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
    // SAFETY: a new mapping at an address that the kernel picks.
    let (start, length) = unsafe {
        let length = bytes + CHUNK - libc::sysconf(libc::_SC_PAGESIZE) as Id;
        (libc::mmap(std::ptr::null_mut(), length as usize, libc::PROT_NONE, flags, -1, 0), length)
    };
    let start = (start != libc::MAP_FAILED).then_some(start as Id)?;
    let chunk = start.next_multiple_of(CHUNK)..start.next_multiple_of(CHUNK) + bytes;
    let surplus = [start..chunk.start, chunk.end..start + length];
    surplus.into_iter().filter(|it| !it.is_empty()).for_each(unmap);
    Some(chunk)
}

#[cfg(target_os = "linux")]
fn unmap(range: Range<Id>) {
    // SAFETY: `reserve` mapped the range, and nothing is stored there.
    unsafe { libc::munmap(range.start as _, (range.end - range.start) as usize) };
}

#[cfg(not(target_os = "linux"))]
fn reserve(_: Id) -> Option<Range<Id>> {
    None
}

#[cfg(not(target_os = "linux"))]
fn unmap(_: Range<Id>) {}
