//! Pinned memory of relight's own, through which small reads and writes pass.
//!
//! The driver holds one of its locks for the whole of a copy with plain memory. While such copies
//! overlap, that lock is never free, and a thread that makes an event or looks a kernel up can wait
//! for many seconds. A copy with pinned memory is only queued.

use super::ledger::Ledger;
use super::object::Object;
use crate::domain::Domain;
use crate::{Error, Result, pages};
use memmap2::MmapRaw;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, Weak};

/// The most that one copy can stage.
const SLOT_BYTES: usize = 64 << 10;

/// How many copies can be staged at once. Each has one bit in a word.
const SLOTS: usize = u32::BITS as usize;

/// It is made with the context, since pinning waits while another context is made or torn down.
pub(super) struct Staging {
    /// The ledger owns them, so that a stale handle does not keep them mapped.
    pages: Weak<MmapRaw>,
    taken: AtomicU32,
}

/// Room for one copy. The device must have finished with it when it is dropped, unless the context
/// has been lost.
pub(crate) struct Slot<'a> {
    staging: &'a Staging,
    pages: Arc<MmapRaw>,
    index: u32,
}

impl Staging {
    /// Returns `None` if the driver pins no memory.
    pub fn new(domain: &Arc<Domain>, ledger: &Ledger) -> Result<Option<Staging>> {
        let pages = Arc::new(pages::anonymous(SLOTS * SLOT_BYTES)?);
        let registered = domain.call(|api| {
            // SAFETY: the ledger keeps the pages mapped while they are registered.
            unsafe { api.cuMemHostRegister_v2(pages.as_mut_ptr().cast(), pages.len(), 0) }?;
            Ok(ledger.insert(Object::Pinned { pages: pages.clone(), guard: None }))
        });
        match registered {
            Ok(_) => Ok(Some(Staging { pages: Arc::downgrade(&pages), taken: AtomicU32::new(0) })),
            Err(Error::Driver { .. }) => Ok(None),
            Err(other) => Err(other),
        }
    }

    /// Takes a free slot, if there is one and `bytes` fit in it. It never waits.
    pub fn take(&self, bytes: usize) -> Option<Slot<'_>> {
        let pages = self.pages.upgrade().filter(|_| bytes <= SLOT_BYTES)?;
        let set_lowest_clear_bit = |taken: u32| Some(taken | taken.checked_add(1)?);
        let before = self.taken.fetch_update(SeqCst, SeqCst, set_lowest_clear_bit).ok()?;
        Some(Slot { staging: self, pages, index: before.trailing_ones() })
    }
}

impl Slot<'_> {
    /// Its first byte. No other slot overlaps it.
    pub fn as_mut_ptr(&self) -> *mut u8 {
        self.pages.as_mut_ptr().wrapping_add(self.index as usize * SLOT_BYTES)
    }
}

impl Drop for Slot<'_> {
    fn drop(&mut self) {
        self.staging.taken.fetch_and(!(1 << self.index), SeqCst);
    }
}
