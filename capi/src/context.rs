//! Drivers and contexts.

use crate::pointers::{answer, free, given, make, text};
use crate::status::{RelightStatus, guard, note};
use relight::{Action, Context, Driver, Error, Isolation};
use std::ffi::{c_char, c_void};

/// The CUDA driver's library, loaded but not started.
pub struct RelightDriver(Driver);

/// A context that can be made again after a fault.
pub struct RelightContext(pub(crate) Context);

/// A context in a copy of the driver of its own, which survives faults and can kill kernels.
pub const RELIGHT_PRIVATE: u32 = 0;
/// A new context in the process's own copy of the driver.
pub const RELIGHT_SHARED: u32 = 1;
/// The device's primary context, which the runtime API and PyTorch use.
pub const RELIGHT_PRIMARY: u32 = 2;

/// The least that will give a working context.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RelightAction {
    /// Nothing: it works.
    RelightContinue = 0,
    /// Recover: a new context will do.
    RelightNewContext = 1,
    /// Recover: a fresh private copy will do.
    RelightNewDriverCopy = 2,
    /// This process's copy of the driver is finished.
    RelightNewProcess = 3,
    /// The device is busy or recovering.
    RelightWait = 4,
    /// Nothing that a program may do will help.
    RelightCallOperator = 5,
}

/// Loads the library at `path`; or if that is null, the one that `RELIGHT_DRIVER` names or else
/// the system's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn relight_driver_load(
    path: *const c_char,
    out: *mut *mut RelightDriver,
) -> RelightStatus {
    // SAFETY: the header's contract, and the caller vouches for the library.
    unsafe {
        make(out, || {
            let Ok(path) = text(path, "path") else { return Driver::load().map(RelightDriver) };
            #[cfg(unix)]
            let path: &std::ffi::OsStr = std::os::unix::ffi::OsStrExt::from_bytes(path.to_bytes());
            #[cfg(not(unix))]
            let path = &*path.to_string_lossy();
            Driver::open(path).map(RelightDriver)
        })
    }
}

/// Makes a simulated driver, which runs the kernels that come with relight.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn relight_driver_simulated(out: *mut *mut RelightDriver) -> RelightStatus {
    // SAFETY: the header's contract.
    unsafe { make(out, || Ok(RelightDriver(Driver::simulated(&Default::default())))) }
}

/// Whether this is the simulator.
#[unsafe(no_mangle)]
pub extern "C" fn relight_driver_is_simulated(driver: Option<&RelightDriver>) -> bool {
    driver.is_some_and(|driver| driver.0.is_simulated())
}

/// Counts the GPUs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn relight_driver_device_count(
    driver: Option<&RelightDriver>,
    out: *mut u32,
) -> RelightStatus {
    // SAFETY: the header's contract.
    unsafe { answer(out, || Ok(given(driver, "driver")?.0.devices()?.len() as u32)) }
}

/// Frees the handle. Contexts that were made from it go on working.
#[unsafe(no_mangle)]
pub extern "C" fn relight_driver_free(driver: Option<Box<RelightDriver>>) {
    free(driver);
}

/// Makes a context on the GPU at position `device`, and proves it with the canary. `kind` is
/// `RELIGHT_PRIVATE`, `RELIGHT_SHARED` or `RELIGHT_PRIMARY`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn relight_context_create(
    driver: Option<&RelightDriver>,
    kind: u32,
    device: u32,
    out: *mut *mut RelightContext,
) -> RelightStatus {
    let create = || {
        let builder = Context::builder(&given(driver, "driver")?.0).device(device);
        match kind {
            RELIGHT_PRIVATE => builder.isolation(Isolation::Private).build(),
            RELIGHT_SHARED => builder.isolation(Isolation::Shared).build(),
            RELIGHT_PRIMARY => builder.primary().build(),
            _ => Err(Error::Invalid(format!("there is no kind {kind}; use RELIGHT_PRIVATE, say"))),
        }
    };
    // SAFETY: the header's contract.
    unsafe { make(out, || create().map(RelightContext)) }
}

/// Adopts the host's `CUcontext`, which must outlive the handle and is never destroyed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn relight_context_borrow(
    driver: Option<&RelightDriver>,
    raw: *mut c_void,
    out: *mut *mut RelightContext,
) -> RelightStatus {
    // SAFETY: the header's contract, and the caller vouches for the context.
    unsafe {
        make(out, || {
            let builder = Context::builder(&given(driver, "driver")?.0).borrowed(raw.cast());
            builder.build().map(RelightContext)
        })
    }
}

/// Whether no fault has been noticed. It does not call the driver.
#[unsafe(no_mangle)]
pub extern "C" fn relight_context_is_healthy(context: Option<&RelightContext>) -> bool {
    context.is_some_and(|context| context.0.is_healthy())
}

/// Asks the GPU what to do. `relight_last_message` then has the reason and the remedy.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn relight_context_probe(
    context: Option<&RelightContext>,
    out: *mut RelightAction,
) -> RelightStatus {
    let probe = || {
        let verdict = given(context, "context")?.0.probe();
        note(&verdict, verdict.code);
        Ok(match verdict.action {
            Action::Continue => RelightAction::RelightContinue,
            Action::NewContext => RelightAction::RelightNewContext,
            Action::NewDriverCopy => RelightAction::RelightNewDriverCopy,
            Action::NewProcess => RelightAction::RelightNewProcess,
            Action::Wait => RelightAction::RelightWait,
            _ => RelightAction::RelightCallOperator,
        })
    };
    // SAFETY: the header's contract.
    unsafe { answer(out, probe) }
}

/// Makes a lost context work again. All that was made in it is then stale.
#[unsafe(no_mangle)]
pub extern "C" fn relight_context_recover(context: Option<&RelightContext>) -> RelightStatus {
    guard(|| given(context, "context")?.0.recover().map(drop))
}

/// Tears the context down, and frees the handle.
#[unsafe(no_mangle)]
pub extern "C" fn relight_context_free(context: Option<Box<RelightContext>>) {
    free(context);
}
