//! A simulated CUDA driver, behind the same function table as the real one. `relight` re-exports
//! it as `relight::sim`.
//!
//! It proves logic, not the driver: its memory is bounds-checked, so a wild store faults because
//! it is wild; faults are reported late; addresses are reused; a stale handle is a
//! [violation](Sim::violations); and any call can be made to fail. Kernels are
//! [host functions](Sim::twin), which make progress while the program waits for them.
#![deny(unsafe_code)]

#[allow(unsafe_code)]
mod address_space;
#[allow(unsafe_code)]
mod calls;
#[allow(unsafe_code)]
mod entry;
mod handles;
mod hold;
mod inject;
#[allow(unsafe_code)]
mod kernel;
mod memory;
mod more_functions;
mod mps;
mod profile;
#[allow(unsafe_code)]
mod ptx;
#[allow(unsafe_code)]
mod run;
mod twins;
mod world;

pub use hold::Hold;
pub use inject::Injection;
pub use kernel::{Kernel, Progress};
pub use profile::Profile;

use relight_sys::{Code, Source, lock};
use std::sync::{Arc, Mutex, MutexGuard};
use world::World;

/// A simulated machine: its GPUs, and every copy of the driver loaded on it. Clones share it.
#[derive(Clone)]
pub struct Sim(Arc<Mutex<World>>);

impl Default for Sim {
    fn default() -> Sim {
        Sim::new(Profile::Driver580)
    }
}

impl std::fmt::Debug for Sim {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Sim").finish_non_exhaustive()
    }
}

impl Sim {
    /// A machine with one GPU of 16 GiB and 8 multiprocessors.
    pub fn new(profile: Profile) -> Sim {
        let mut world = World::new(profile);
        twins::install(&mut world.machine);
        Sim(Arc::new(Mutex::new(world)))
    }

    /// A machine as environment variables describe it, for when it is in another process.
    ///
    /// `RELIGHT_SIM_PROFILE` is `580`, `old`, `watchdog` or `garbage`, and `RELIGHT_SIM_DEVICES`
    /// the number of GPUs. `RELIGHT_SIM_MPS=1` puts them under MPS.
    /// `RELIGHT_SIM_FAIL` lists calls that always fail, as in
    /// `cuInit=803,cuCtxCreate_v2=46`. There a number for the name means the one call that comes
    /// after that many, and the code can be `crash`, `hang`, or `stall`, which a cut-off ends.
    ///
    /// # Errors
    /// If one cannot be understood.
    pub fn from_env() -> Result<Sim, String> {
        let text = |name| std::env::var(name).unwrap_or_default();
        let sim = Sim::new(Profile::parse(text("RELIGHT_SIM_PROFILE").trim())?);
        if let Some(count) = Some(text("RELIGHT_SIM_DEVICES").trim()).filter(|it| !it.is_empty()) {
            sim.set_devices(
                count
                    .parse()
                    .map_err(|_| format!("RELIGHT_SIM_DEVICES is {count:?}; use a number"))?,
            );
        }
        match text("RELIGHT_SIM_MPS").trim() {
            "" | "0" => {}
            "1" => sim.set_attribute(relight_sys::types::CU_DEVICE_ATTRIBUTE_MPS_ENABLED, 1),
            other => return Err(format!("RELIGHT_SIM_MPS is {other:?}; use 0 or 1")),
        }
        for rule in text("RELIGHT_SIM_FAIL").split(',').filter(|rule| !rule.trim().is_empty()) {
            sim.inject(Injection::parse(rule.trim(), |name| entry::address_of(name).is_some())?);
        }
        Ok(sim)
    }

    /// Defines the kernel `name`, whose parameters have these sizes in bytes. A kernel without
    /// a twin cannot be looked up.
    ///
    /// `run` does the work of the whole grid, and is called again for as long as it returns
    /// [`Progress::Running`]. An error is a fault with that code. It must not call the driver.
    pub fn twin(
        &self,
        name: &str,
        parameters: &[usize],
        run: impl Fn(&mut Kernel<'_>) -> Result<Progress, Code> + Send + Sync + 'static,
    ) {
        self.world().machine.twin(name, parameters, run);
    }

    /// Makes calls fail. A failed call does nothing else.
    pub fn inject(&self, injection: Injection) {
        self.world().injections.push(injection);
    }

    /// Takes back every injection.
    pub fn clear_injections(&self) {
        self.world().injections.clear();
    }

    /// Runs `look` with the injections set aside, so that a test can inspect the driver without
    /// using them up. No other thread should be calling it meanwhile.
    pub fn uninjected<T>(&self, look: impl FnOnce() -> T) -> T {
        let injections = std::mem::take(&mut self.world().injections);
        let found = look();
        self.world().injections = injections;
        found
    }

    /// Keeps every thread that calls `function` inside the driver until the result is dropped.
    pub fn hold(&self, function: &str) -> Hold {
        Hold::new(&self.0, function)
    }

    /// Leaves `function` out of every copy of the driver that is loaded from now on.
    pub fn remove_function(&self, function: &str) {
        self.world().missing.push(function.into());
    }

    /// Makes private copies impossible, as on another platform.
    pub fn forbid_private_copies(&self) {
        self.world().allows_copies = false;
    }

    /// While this is set, cutting a private copy off is incomplete: its calls mean nothing any more,
    /// but it keeps the device and its memory.
    pub fn fail_cut_offs(&self, fail: bool) {
        self.world().fails_cut_offs = fail;
    }

    /// Sets how many GPUs there are. With none, the driver does not start.
    pub fn set_devices(&self, count: u8) {
        self.world().machine.devices = count.into();
    }

    /// Sets each GPU's memory. A context takes 64 MiB of it.
    pub fn set_memory(&self, bytes: usize) {
        self.world().machine.memory = bytes;
    }

    /// Sets a `CU_DEVICE_ATTRIBUTE_*`. The compute mode is enforced, and so is MPS, with each copy
    /// of the driver as a client.
    pub fn set_attribute(&self, attribute: u32, value: i32) {
        self.world().machine.attributes.insert(attribute, value);
    }

    /// Makes the driver refuse a `CU_DEVICE_ATTRIBUTE_*`, as one that is older than it does.
    pub fn remove_attribute(&self, attribute: u32) {
        self.world().machine.unknown_attributes.push(attribute);
    }

    /// The device memory in use, over all GPUs and copies.
    pub fn device_bytes(&self) -> usize {
        self.world().machine.used.values().sum()
    }

    /// How many private copies are loaded.
    pub fn private_copies(&self) -> usize {
        self.world().copies.values().filter(|copy| copy.is_private).count()
    }

    /// How many driver calls have been made.
    pub fn calls(&self) -> u64 {
        self.world().calls.values().sum()
    }

    /// How many calls of `function` have been made.
    pub fn calls_to(&self, function: &str) -> u64 {
        self.world().calls.get(function).copied().unwrap_or(0)
    }

    /// Everything done that would be undefined behaviour on a real driver, such as the use of a
    /// stale handle. Each is also printed on standard error, and its call fails.
    pub fn violations(&self) -> Vec<String> {
        self.world().machine.violations.clone()
    }

    /// A newly loaded shared copy of the driver.
    #[doc(hidden)]
    pub fn source(&self) -> Box<dyn Source> {
        Box::new(entry::Loaded::new(&self.0, false))
    }

    /// For the shared library: how its copy notices that it has been cut off, and how a blocked
    /// thread then passes the time that it stays.
    #[doc(hidden)]
    pub fn cut_off_when(&self, is_cut: fn() -> bool, linger: fn(std::time::Duration)) {
        let mut world = self.world();
        (world.is_cut, world.linger) = (is_cut, linger);
    }

    /// For the shared library: handles are heap blocks, and variables have addresses of the process.
    #[doc(hidden)]
    pub fn borrow_addresses(&self) {
        self.world().machine.borrows_addresses = true;
    }

    fn world(&self) -> MutexGuard<'_, World> {
        lock(&self.0)
    }
}
