//! Making a generation. A failure leaves nothing behind.

use super::generation::Generation;
use super::recipe::{Isolation, Ownership, Recipe};
use crate::device::Choice;
use crate::domain::Domain;
use crate::report::Journal;
use crate::{Action, Deadline, Device, Error, OnTimeout, Result, Verdict, Version};
use crate::{driver, fork, task};
use relight_sys::types::*;
use relight_sys::{Api, CallError};
use std::ops::Deref;
use std::panic::Location;
use std::ptr::null_mut;
use std::sync::Arc;
use std::time::Duration;

/// How long a drop, or a failed creation, waits for teardown.
const DROP_LIMIT: Duration = Duration::from_secs(2);

/// How long a new context's canary may take. Other processes may be sharing the GPU.
const CANARY_LIMIT: Duration = Duration::from_secs(30);

/// The one reference to a generation that tears it down when dropped.
pub(crate) struct Owner(Arc<Generation>);

impl Deref for Owner {
    type Target = Arc<Generation>;

    fn deref(&self) -> &Arc<Generation> {
        &self.0
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        if !fork::is_child() && !self.domain.gate.state().is_closed() {
            let report = self.tear_down(&Deadline::current_or(DROP_LIMIT));
            if !report.leaked.is_empty() {
                tracing::warn!(leaked = ?report.leaked, "a dropped context left something behind");
            }
        }
    }
}

impl Recipe {
    /// Makes a generation and proves it with the canary. Under a deadline this happens on a
    /// helper thread, since starting a sick driver can hang.
    pub fn make(&self, journal: &Journal) -> Result<Owner> {
        fork::guard()?;
        let (recipe, journal) = (self.clone(), journal.clone());
        task::by_deadline("relight-create", move || recipe.make_here(&journal))?
    }

    fn make_here(&self, journal: &Journal) -> Result<Owner> {
        let _span = tracing::info_span!("create", isolation = %self.isolation).entered();
        let copy = match self.isolation {
            Isolation::Shared => None,
            Isolation::Private => {
                Some(journal.step("copy", || Ok(self.driver.source().private_copy()?))?)
            }
        };
        let opened = journal
            .step("init", || match &copy {
                Some(copy) => driver::start_private(&**copy).map(|()| copy.api()),
                None => self.driver.shared_api(),
            })
            .and_then(|api| journal.step("create", || self.open(api)));
        let (raw, raw_device, device, version) = match opened {
            Ok(opened) => opened,
            Err(error) => {
                // SAFETY: no other thread has seen the copy.
                copy.map(|copy| unsafe { copy.retire() });
                return Err(error);
            }
        };
        let domain = Domain::new(&self.driver, copy, raw, device.allows_kills(self.kill_under_mps));
        // A successor must be on the same GPU, even if the list has changed.
        let recipe = Recipe { device: Choice::Uuid(device.uuid.clone()), ..self.clone() };
        let generation = Owner(Generation::new(domain, recipe, raw_device, device, version));
        let proved = journal.step("canary", || {
            generation.add_canary()?;
            // The canary's stream can now judge an error, and the canary proves these too.
            let settings = &generation.recipe.settings;
            for setting in settings.all() {
                settings.apply(&generation.domain, setting)?;
            }
            generation.add_staging()?;
            let limit = Deadline::after(CANARY_LIMIT).on_timeout(OnTimeout::Leave);
            limit.alone(|| generation.run_canary(Location::caller()))
        });
        if let Err(error) = proved {
            let report = generation.tear_down(&Deadline::after(DROP_LIMIT));
            journal.extend(&report.steps);
            if !report.leaked.is_empty() {
                tracing::warn!(leaked = ?report.leaked, "a failed creation left something behind");
            }
            return Err(error);
        }
        tracing::info!(
            generation = generation.domain.number,
            gpu = generation.device.name,
            "created"
        );
        Ok(generation)
    }

    fn open(&self, api: &Api) -> Result<(CUcontext, CUdevice, Device, Version)> {
        let version = driver::version_of(api)?;
        let choice = match self.ownership {
            Ownership::Borrowed(raw) => {
                Choice::Ordinal(device_of(api, raw.0).map_err(Error::unjudged)?.unsigned_abs())
            }
            _ => self.device.clone(),
        };
        let (raw_device, device) = Device::find(api, &choice)?;
        check_capability(&device)?;
        let mut raw = null_mut();
        // SAFETY: each pointer is to a live value, and the device is the driver's own number.
        let made = unsafe {
            match self.ownership {
                Ownership::Owned => api.cuCtxCreate_v2(&mut raw, 0, raw_device).and_then(|()| {
                    // Creating made it current, above the caller's. Destroying pops it too.
                    api.cuCtxPopCurrent_v2(&mut null_mut()).inspect_err(|_| {
                        let _ = api.cuCtxDestroy_v2(raw);
                    })
                }),
                Ownership::Primary => api.cuDevicePrimaryCtxRetain(&mut raw, raw_device),
                Ownership::Borrowed(borrowed) => {
                    raw = borrowed.0;
                    Ok(())
                }
            }
        };
        made.map_err(Error::unjudged)?;
        Ok((raw, raw_device, device, version))
    }
}

/// The canary is built for compute capability 5.0.
fn check_capability(device: &Device) -> Result<()> {
    let (major @ ..5, minor) = device.capability else { return Ok(()) };
    let reason = format!("{} has compute capability {major}.{minor}", device.name);
    let verdict = Verdict::new(Action::CallOperator, None, reason, "use one of 5.0 or later");
    Err(Error::never_made(verdict, Vec::new(), Duration::ZERO))
}

fn device_of(api: &Api, context: CUcontext) -> Result<CUdevice, CallError> {
    let mut device = 0;
    // SAFETY: whoever lent the context vouched for it.
    unsafe {
        api.cuCtxPushCurrent_v2(context)?;
        let found = api.cuCtxGetDevice(&mut device);
        let pop = || api.cuCtxPopCurrent_v2(&mut null_mut());
        found.and(pop().or_else(|_| pop()))?;
    }
    Ok(device)
}
