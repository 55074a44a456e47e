//! Who has which of the device addresses that are set aside for durable memory.

use relight_sys::{DURABLE_ADDRESSES, lock};
use std::collections::BTreeMap;
use std::sync::Mutex;

/// The driver reserves addresses in blocks, and puts other things in what is left of one. So each
/// buffer takes a multiple of this.
const SPACING: u64 = 64 << 20;

/// The end of each range that is taken, by its start.
static TAKEN: Mutex<BTreeMap<u64, u64>> = Mutex::new(BTreeMap::new());

pub(super) struct Reservation(pub u64);

/// The addresses that a buffer of this size reserves.
pub(super) fn span(bytes: usize) -> u64 {
    (bytes as u64).next_multiple_of(SPACING)
}

impl Reservation {
    /// The lowest free range.
    pub fn anywhere(bytes: usize) -> Option<Reservation> {
        let mut taken = lock(&TAKEN);
        let mut start = DURABLE_ADDRESSES.start;
        for (&next, &end) in taken.iter() {
            if next - start >= span(bytes) {
                break;
            }
            start = end;
        }
        let end = start.checked_add(span(bytes)).filter(|&end| end <= DURABLE_ADDRESSES.end)?;
        taken.insert(start, end);
        Some(Reservation(start))
    }

    /// The range that another process chose, if it is free here.
    pub fn at(start: u64, bytes: usize) -> Option<Reservation> {
        let mut taken = lock(&TAKEN);
        let end = start.checked_add(span(bytes))?;
        let is_free = taken.range(..end).next_back().is_none_or(|(_, &before)| before <= start);
        (is_free && DURABLE_ADDRESSES.contains(&start)).then(|| {
            taken.insert(start, end);
            Reservation(start)
        })
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        if !crate::fork::is_child() {
            lock(&TAKEN).remove(&self.0);
        }
    }
}
