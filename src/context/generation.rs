//! One life of a context, from its creation to its teardown.

use super::canary::Canary;
use super::ledger::Ledger;
use super::recipe::{Ownership, Recipe};
use super::staging::{Slot, Staging};
use super::turns::Turns;
use crate::domain::{Domain, Site};
use crate::timeline::Timeline;
use crate::{Deadline, Device, Driver, Error, OnTimeout, Result, Version, task};
use relight_sys::lock;
use relight_sys::types::{CU_MEM_LOCATION_TYPE_DEVICE, CUdevice, CUmemLocation};
use std::any::Any;
use std::panic::Location;
use std::sync::{Arc, Mutex, OnceLock, Weak};

/// Everything that ends together. Handles keep this record alive, but not what it describes.
pub(crate) struct Generation {
    /// Calls the driver.
    pub domain: Arc<Domain>,
    /// Knows what work is queued.
    pub timeline: Arc<Timeline>,
    /// Owns what has been made.
    pub ledger: Ledger,
    pub recipe: Recipe,
    pub raw_device: CUdevice,
    pub device: Device,
    pub version: Version,
    /// What the clones of its `Context` share. It is weak, so that no handle delays a teardown.
    pub(super) context: OnceLock<Weak<dyn Any + Send + Sync>>,
    /// Shared by the copies that lend the caller's memory to the driver.
    pub turns: Turns,
    canary: OnceLock<Canary>,
    staging: OnceLock<Option<Staging>>,
}

/// Every generation whose teardown has not finished.
static LIVE: Mutex<Vec<Weak<Generation>>> = Mutex::new(Vec::new());

impl Generation {
    pub(super) fn new(
        domain: Arc<Domain>,
        recipe: Recipe,
        raw_device: CUdevice,
        device: Device,
        version: Version,
    ) -> Arc<Generation> {
        let timeline = Timeline::new(&domain, recipe.order_streams);
        let (ledger, context, turns, canary, staging) = Default::default();
        let generation = Arc::new(Generation {
            domain,
            timeline,
            ledger,
            recipe,
            raw_device,
            device,
            version,
            context,
            turns,
            canary,
            staging,
        });
        lock(&LIVE).push(Arc::downgrade(&generation));
        generation
    }

    /// Its GPU, as a place for memory.
    pub fn location(&self) -> CUmemLocation {
        CUmemLocation { type_: CU_MEM_LOCATION_TYPE_DEVICE, id: self.raw_device }
    }

    /// Whether others hold this context too, so that it outlives its teardown here.
    pub fn is_held_by_others(&self) -> bool {
        !matches!(self.recipe.ownership, Ownership::Owned) && !self.domain.is_private()
    }

    pub(super) fn add_canary(&self) -> Result<()> {
        let (multiprocessors, may_reset) = (self.device.multiprocessors, self.is_held_by_others());
        let _ =
            self.canary.set(Canary::new(&self.domain, &self.ledger, multiprocessors, may_reset)?);
        Ok(())
    }

    pub(super) fn add_staging(&self) -> Result<()> {
        let _ = self.staging.set(Staging::new(&self.domain, &self.ledger)?);
        Ok(())
    }

    /// Pinned room for a copy of `bytes`, if they are few and there is some to spare.
    pub fn staging_slot(&self, bytes: usize) -> Option<Slot<'_>> {
        self.staging.get()?.as_ref()?.take(bytes)
    }

    /// Runs the canary on this thread, and returns how many multiprocessors took part.
    pub fn run_canary(&self, site: Site) -> Result<u32> {
        self.canary.get().ok_or(Error::Stale { fault: None })?.run(&self.domain, site)
    }

    /// The same on a helper thread. So the current deadline is kept even if the driver holds a
    /// call, and missing it stops nothing.
    #[track_caller]
    pub fn canary(self: &Arc<Self>) -> Result<u32> {
        self.domain.check()?;
        let (generation, site) = (self.clone(), Location::caller());
        let deadline = Deadline::current().on_timeout(OnTimeout::Leave);
        task::by_deadline("relight-canary", move || deadline.alone(|| generation.run_canary(site)))?
    }

    /// Notes that its teardown has finished.
    pub(super) fn note_gone(&self) {
        lock(&LIVE).retain(|other| !std::ptr::eq(other.as_ptr(), self));
    }

    pub(super) fn is_gone(&self) -> bool {
        !lock(&LIVE).iter().any(|other| std::ptr::eq(other.as_ptr(), self))
    }

    pub fn all_on(driver: &Driver) -> Vec<Arc<Generation>> {
        let mut all: Vec<_> = lock(&LIVE).iter().filter_map(Weak::upgrade).collect();
        all.retain(|generation| generation.recipe.driver.is(driver));
        all
    }
}
