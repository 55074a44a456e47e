//! One life of a context: from creation to teardown.

use super::beacon::Beacon;
use super::builder::Recipe;
use super::canary::Service;
use super::ledger::Ledger;
use super::queue::Queues;
use super::turnstile::Turnstile;
use super::watchdog::Watchdog;
use crate::{Device, Driver, Fault, Version};
use relight_sys::types::{CU_MEM_LOCATION_TYPE_DEVICE, CUcontext, CUdevice, CUmemLocation};
use relight_sys::{Api, PrivateCopy, lock};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, OnceLock, Weak};

/// A driver handle. They may be used from any thread.
#[derive(Debug)]
pub(crate) struct Raw<T>(pub *mut T);

// SAFETY: the pointer is only ever given to the driver, whose API is thread-safe, or leads to
// its function table, which is `Sync`.
unsafe impl<T> Send for Raw<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Raw<T> {}

impl<T> Clone for Raw<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Raw<T> {}

/// Everything that dies together. Handles keep this record alive, but not what it describes.
///
/// Lock order: the list of busy queues, then the ledger. Neither is held across a driver call.
pub(crate) struct Generation {
    /// Unique in the process, and rising.
    pub number: u64,
    pub recipe: Recipe,
    pub copy: Option<Box<dyn PrivateCopy>>,
    /// The functions of `copy`, or else of the shared one.
    pub(super) table: Raw<Api>,
    pub raw: Raw<relight_sys::types::CUctx_st>,
    pub raw_device: CUdevice,
    pub device: Device,
    pub version: Version,
    pub turnstile: Turnstile<Arc<Fault>>,
    pub beacon: OnceLock<Arc<Beacon>>,
    pub ledger: Ledger,
    pub queues: Queues,
    pub service: OnceLock<Service>,
    /// For a context that others can reset: an allocation, and the identity it had.
    pub sentinel: OnceLock<(u64, u64)>,
    pub watchdog: Watchdog,
    /// A trap kernel has been launched, so the coming fault is relight's own doing.
    pub trapping: AtomicBool,
}

/// Every generation whose teardown has not finished.
static LIVE: Mutex<Vec<Weak<Generation>>> = Mutex::new(Vec::new());

impl Generation {
    #[inline]
    pub fn api(&self) -> &Api {
        // SAFETY: the table is on the heap, where `copy` or the recipe's driver keeps it.
        unsafe { &*self.table.0 }
    }

    pub fn context(&self) -> CUcontext {
        self.raw.0
    }

    /// Its GPU, as a place for memory.
    pub fn location(&self) -> CUmemLocation {
        CUmemLocation { type_: CU_MEM_LOCATION_TYPE_DEVICE, id: self.raw_device }
    }

    pub fn fault(&self) -> Option<Arc<Fault>> {
        self.turnstile.fault().cloned()
    }

    pub fn is_open(&self) -> bool {
        self.turnstile.state().is_open()
    }

    pub fn enrol(self: &Arc<Self>) {
        lock(&LIVE).push(Arc::downgrade(self));
    }

    pub fn strike_off(&self) {
        lock(&LIVE).retain(|other| !std::ptr::eq(other.as_ptr(), self));
    }

    pub fn is_struck_off(&self) -> bool {
        !lock(&LIVE).iter().any(|other| std::ptr::eq(other.as_ptr(), self))
    }

    pub fn all_on(driver: &Driver) -> Vec<Arc<Generation>> {
        let mut all: Vec<_> = lock(&LIVE).iter().filter_map(Weak::upgrade).collect();
        all.retain(|generation| generation.recipe.driver.is(driver));
        all
    }
}
