//! A set of free ranges of addresses. Neighbours merge, and a request gets the smallest that fits.
//!
//! The crate's durable memory and the drop-in's kept memory both take their addresses from one. It
//! is written here because each allocation and free of a program comes through it and must take
//! logarithmic time, where `range-alloc` scans a list and `rangemap` cannot search by length.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

/// The ranges that are free.
#[derive(Default)]
pub struct Ranges {
    ends: BTreeMap<usize, usize>,
    /// Each range's length and start.
    by_length: BTreeSet<(usize, usize)>,
}

impl Ranges {
    /// Whether nothing is free.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.ends.is_empty()
    }

    /// The free ranges, from the lowest.
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = Range<usize>> {
        self.ends.iter().map(|(&start, &end)| start..end)
    }

    #[inline]
    fn insert(&mut self, range: Range<usize>) {
        if !range.is_empty() {
            self.by_length.insert((range.len(), range.start));
            self.ends.insert(range.start, range.end);
        }
    }

    #[inline]
    fn remove(&mut self, range: &Range<usize>) {
        self.by_length.remove(&(range.len(), range.start));
        self.ends.remove(&range.start);
    }

    #[inline]
    fn at_or_before(&self, address: usize) -> Option<Range<usize>> {
        self.ends.range(..=address).next_back().map(|(&start, &end)| start..end)
    }

    /// Adds a range that is not in the set, and returns the range that it has become part of.
    #[inline]
    pub fn add(&mut self, mut range: Range<usize>) -> Range<usize> {
        if let Some(before) = self.at_or_before(range.start).filter(|it| it.end == range.start) {
            self.remove(&before);
            range.start = before.start;
        }
        if let Some(&end) = self.ends.get(&range.end) {
            self.remove(&(range.end..end));
            range.end = end;
        }
        self.insert(range.clone());
        range
    }

    /// Takes out just this range, if all of it is free.
    #[inline]
    pub fn take_exactly(&mut self, wanted: Range<usize>) -> bool {
        let Some(free) = self.at_or_before(wanted.start).filter(|it| it.end >= wanted.end) else {
            return false;
        };
        self.remove(&free);
        self.insert(free.start..wanted.start);
        self.insert(wanted.end..free.end);
        true
    }

    /// Takes out `bytes` at a multiple of `alignment`.
    #[inline]
    pub fn take(&mut self, bytes: usize, alignment: usize) -> Option<usize> {
        let start = self.by_length.range((bytes, 0)..).find_map(|&(length, start)| {
            start.checked_next_multiple_of(alignment).filter(|at| at - start <= length - bytes)
        })?;
        self.take_exactly(start..start + bytes).then_some(start)
    }
}

impl From<Range<usize>> for Ranges {
    fn from(free: Range<usize>) -> Ranges {
        let mut ranges = Ranges::default();
        ranges.insert(free);
        ranges
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neighbours_merge_and_the_smallest_fit_goes_first() {
        let mut ranges = Ranges::default();
        assert_eq!([0..10, 20..24, 30..40, 10..15].map(|it| ranges.add(it))[3], 0..15);
        assert_eq!([4, 11, 11].map(|bytes| ranges.take(bytes, 1)), [Some(20), Some(0), None]);
        assert_eq!([ranges.take(4, 16), ranges.take(4, 16)], [Some(32), None]);
        assert_eq!([11..16, 12..14].map(|it| ranges.take_exactly(it)), [false, true]);
        assert_eq!(ranges.add(32..36), 30..40);
        assert_eq!(ranges.iter().collect::<Vec<_>>(), [11..12, 14..15, 30..40]);
    }
}
