//! The context that users hold: a series of generations, which its clones share.

use super::create::Owner;
use super::generation::Generation;
use super::recipe::Isolation;
use crate::domain::{HealthFlag, driver_log};
use crate::task;
use crate::{Deadline, Device, Driver, Error, Fault, Inventory, Result, Teardown, Version, fork};
use std::cell::RefCell;
use std::fmt;
use std::sync::{Arc, Mutex, PoisonError, RwLock, Weak};
use std::time::Duration;

/// How long `close` waits unless a deadline says otherwise.
const CLOSE_LIMIT: Duration = Duration::from_secs(10);

thread_local! {
    /// The generation that this thread used last, and its number. Finding it here takes one atomic
    /// operation, where the lock takes three.
    static LAST_USED: RefCell<(u64, Weak<Generation>)> = const { RefCell::new((0, Weak::new())) };
}

/// A CUDA context that owns everything made in it, and can be made again after a fault.
///
/// Clones share it, and any thread may use it. When it is recovered or closed, or its last clone
/// is dropped, every handle into it goes stale: using one is an [`Error::Stale`], and dropping
/// one does nothing.
#[derive(Clone)]
pub struct Context(Arc<Shared>);

struct Shared {
    health: Arc<HealthFlag>,
    current: RwLock<Owner>,
    /// Held for the length of a recovery.
    changing: Mutex<()>,
}

impl Context {
    pub(crate) fn of(generation: Owner) -> Context {
        let health = Arc::new(HealthFlag::new(generation.recipe.on_fault.clone()));
        generation.domain.report_health_to(&health);
        Context(Arc::new_cyclic(|shared: &Weak<Shared>| {
            let _ = generation.context.set(shared.clone());
            Shared { health, current: RwLock::new(generation), changing: Mutex::new(()) }
        }))
    }

    /// The context that `generation` is or was a life of, unless its last clone has been dropped.
    pub(crate) fn owning(generation: &Generation) -> Result<Context> {
        fork::check()?;
        let shared = generation.context.get().and_then(|weak| weak.upgrade()?.downcast().ok());
        shared.map(Context).ok_or_else(|| Error::Stale { fault: generation.domain.fault() })
    }

    /// Puts `next` in place of the current generation, which is returned.
    pub(crate) fn replace(&self, next: Owner) -> Owner {
        let mut current = self.0.current.write().unwrap_or_else(PoisonError::into_inner);
        next.domain.report_health_to(&self.0.health);
        let _ = next.context.set(Arc::<Shared>::downgrade(&self.0));
        std::mem::replace(&mut current, next)
    }

    /// The current generation. It fails only in a forked child, where the lock may be held.
    #[inline]
    pub(crate) fn current(&self) -> Result<Arc<Generation>> {
        fork::check()?;
        Ok(self.latest())
    }

    #[inline]
    fn latest(&self) -> Arc<Generation> {
        let number = self.0.health.domain();
        let remembered = LAST_USED.try_with(|last| {
            let (its_number, generation) = &*last.try_borrow().ok()?;
            (*its_number == number).then(|| generation.upgrade())?
        });
        remembered.ok().flatten().unwrap_or_else(|| self.look_up_latest())
    }

    #[cold]
    fn look_up_latest(&self) -> Arc<Generation> {
        let latest = Arc::clone(&self.0.current.read().unwrap_or_else(PoisonError::into_inner));
        let _ = LAST_USED
            .try_with(|last| last.replace((latest.domain.number, Arc::downgrade(&latest))));
        latest
    }

    pub(crate) fn changing(&self) -> &Mutex<()> {
        &self.0.changing
    }

    /// Whether no fault has been noticed. It reads two words and never calls the driver;
    /// [`Context::probe`] asks the GPU.
    #[inline]
    pub fn is_healthy(&self) -> bool {
        self.0.health.is_healthy() && !fork::is_child()
    }

    /// The first fault since the context was last made, if there has been one.
    pub fn fault(&self) -> Option<Arc<Fault>> {
        self.latest().domain.fault()
    }

    /// A number that rises each time the context is made again.
    pub fn generation(&self) -> u64 {
        self.latest().domain.number
    }

    /// Which copy of the driver the context lives in.
    pub fn isolation(&self) -> Isolation {
        self.latest().recipe.isolation
    }

    /// The GPU, as it was when the context was made.
    pub fn device(&self) -> Device {
        self.latest().device.clone()
    }

    /// The CUDA version of this context's copy, which after an upgrade can be newer than the
    /// shared copy's.
    pub fn driver_version(&self) -> Version {
        self.latest().version
    }

    /// Reads a device attribute, by its `CU_DEVICE_ATTRIBUTE_*` number.
    ///
    /// # Errors
    /// [The usual errors](Error).
    #[doc(alias = "cuDeviceGetAttribute")]
    #[track_caller]
    pub fn attribute(&self, attribute: u32) -> Result<i32> {
        let generation = self.current()?;
        generation
            .domain
            .call(|api| crate::attribute::attribute(api, generation.raw_device, attribute))
    }

    /// The device's free memory, in bytes.
    ///
    /// # Errors
    /// [The usual errors](Error).
    #[doc(alias = "cuMemGetInfo")]
    #[track_caller]
    pub fn free_memory(&self) -> Result<u64> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: both pointers are to live integers.
        self.current()?.domain.call(|api| unsafe { api.cuMemGetInfo_v2(&mut free, &mut total) })?;
        Ok(free as u64)
    }

    /// What the ledger holds.
    pub fn inventory(&self) -> Inventory {
        self.current().map(|generation| generation.ledger.inventory()).unwrap_or_default()
    }

    /// The driver's own error log, from CUDA 12.9 on. After a fault it is in the [`Fault`].
    #[doc(alias = "cuLogsDumpToMemory")]
    pub fn driver_log(&self) -> Option<String> {
        self.current().ok()?.domain.call(|api| Ok(driver_log(api))).ok()?
    }

    /// Waits for all work that was queued through relight. A host's own streams are left alone.
    ///
    /// # Errors
    /// [The usual errors](Error). This is where most kernel faults are noticed.
    #[doc(alias = "cuCtxSynchronize")]
    #[track_caller]
    pub fn synchronize(&self) -> Result<()> {
        let generation = self.current()?;
        generation.timeline.wait_for_all()?;
        generation.domain.ask_for_fault()?;
        generation.release_unused()
    }

    /// Runs `work` with the context current on this thread, which makes each call on the shared
    /// copy cheaper. Other libraries that `work` calls find this context current too. A private
    /// context stays current anyway.
    ///
    /// # Errors
    /// [The usual errors](Error), before `work` has run.
    #[doc(alias = "cuCtxPushCurrent")]
    pub fn while_current<T>(&self, work: impl FnOnce() -> T) -> Result<T> {
        let generation = self.current()?;
        let _scope = generation.domain.bind_for_scope()?;
        Ok(work())
    }

    /// Tears the context down, for all its clones, and reports what that did.
    ///
    /// It takes at most 10 s, or until the current [`Deadline`]. Running work gets half of that
    /// to end; then a private copy is cut off, while the shared one is left to the background.
    /// Dropping the last clone does the same within 2 s.
    ///
    /// # Errors
    /// Only [`Error::Forked`]. Driver errors are in the report.
    #[doc(alias = "cuCtxDestroy")]
    #[track_caller]
    pub fn close(&self) -> Result<Teardown> {
        Ok(self.current()?.tear_down(&Deadline::current_or(CLOSE_LIMIT)))
    }

    /// Closes a [primary](crate::ContextBuilder::primary) or borrowed context, and resets the
    /// device's primary context.
    ///
    /// # Errors
    /// If the context is of another kind, could not be closed in time, or the driver refuses.
    ///
    /// # Safety
    /// This destroys what every library in the process has made there. None may be using it, or
    /// use those things again.
    #[doc(alias = "cuDevicePrimaryCtxReset")]
    #[track_caller]
    pub unsafe fn reset_primary(&self) -> Result<Teardown> {
        let generation = self.current()?;
        if !generation.is_held_by_others() {
            return Error::invalid("this is not the shared primary context; use recover instead");
        }
        let report = self.close()?;
        if !report.finished {
            return Err(Error::overdue(crate::Overdue::StillRunning));
        }
        // SAFETY: passed on to the caller.
        let reset = move || unsafe {
            generation.domain.api().cuDevicePrimaryCtxReset_v2(generation.raw_device)
        };
        task::by_deadline("relight-reset", reset)?.map_err(Error::unjudged)?;
        Ok(report)
    }
}

impl Driver {
    /// Closes every private context on this driver, so that the process holds no GPU open
    /// through them and an operator can reload the kernel module. Each can be recovered later.
    ///
    /// The shared copy, once started, cannot let go.
    ///
    /// # Errors
    /// Only [`Error::Forked`]. Driver errors are in the reports.
    #[track_caller]
    pub fn release_private_copies(&self) -> Result<Vec<Teardown>> {
        fork::check()?;
        let private = Generation::all_on(self).into_iter().filter(|each| each.domain.is_private());
        Ok(private.map(|each| each.tear_down(&Deadline::current_or(CLOSE_LIMIT))).collect())
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let latest = self.latest();
        f.debug_struct("Context")
            .field("isolation", &latest.recipe.isolation)
            .field("generation", &latest.domain.number)
            .field("healthy", &self.is_healthy())
            .finish_non_exhaustive()
    }
}
