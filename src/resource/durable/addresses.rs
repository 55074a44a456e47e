//! Who has which of the device addresses that are set aside for durable memory.

use relight_sys::ranges::Ranges;
use relight_sys::{DURABLE_ADDRESSES, lock};
use std::ops::Range;
use std::sync::{LazyLock, Mutex};

/// The driver reserves addresses in blocks, and puts other things in what is left of one. So each
/// buffer takes a multiple of this.
const SPACING: usize = 64 << 20;

static FREE: LazyLock<Mutex<Ranges>> = LazyLock::new(|| {
    Mutex::new(Ranges::from(DURABLE_ADDRESSES.start as usize..DURABLE_ADDRESSES.end as usize))
});

/// Addresses that no other buffer of this process gets until it is dropped.
pub(super) struct Reservation(Range<usize>);

/// The addresses that a buffer of this size reserves.
pub(super) fn span(bytes: usize) -> usize {
    bytes.next_multiple_of(SPACING)
}

impl Reservation {
    pub fn anywhere(bytes: usize) -> Option<Reservation> {
        let start = lock(&FREE).take(span(bytes), SPACING)?;
        Some(Reservation(start..start + span(bytes)))
    }

    /// The range that another process chose, if it is free here.
    pub fn at(start: u64, bytes: usize) -> Option<Reservation> {
        let range = start as usize..(start as usize).checked_add(span(bytes))?;
        let is_free = lock(&FREE).take_exactly(range.clone());
        is_free.then(|| Reservation(range))
    }

    pub fn address(&self) -> u64 {
        self.0.start as u64
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        if !crate::fork::is_child() {
            lock(&FREE).add(self.0.clone());
        }
    }
}
