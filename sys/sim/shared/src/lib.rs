//! The simulated driver as a shared library, for `RELIGHT_DRIVER` and for testing the loader.
//!
//! Like libcuda it keeps its state in globals, and starting it takes a thread, descriptors,
//! mappings, a thread key and a socket name, none of which it ever gives back.
//! `relight_sim::Sim::from_env` lists the variables that configure it.
#![cfg(target_os = "linux")]

mod footprint;

use relight_sim::Sim;
use relight_sys::types::*;
use relight_sys::{CallError, Code, Source};
use std::ffi::{c_char, c_int, c_uint, c_void};
use std::sync::LazyLock;

static DRIVER: LazyLock<Option<Box<dyn Source>>> = LazyLock::new(|| {
    let sim = Sim::from_env().inspect_err(|error| eprintln!("simulated driver: {error}")).ok()?;
    sim.cut_off_when(footprint::is_cut_off);
    Some(sim.source())
});

fn forward(name: &str, call: impl FnOnce(&dyn Source) -> Result<(), CallError>) -> Code {
    let Some(driver) = DRIVER.as_deref() else { return Code::INVALID_VALUE };
    if name == "cuInit" && !footprint::take() {
        return Code::OPERATING_SYSTEM;
    }
    if name == "cuStreamCreateWithPriority" && footprint::is_cut_off() {
        footprint::fail_untidily();
    }
    footprint::visit();
    call(driver).map_or_else(|error| error.code.unwrap_or(Code::NOT_SUPPORTED), |()| Code::SUCCESS)
}

macro_rules! exports {
    ($($name:ident($($param:ident: $type:ty),*);)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($param: $type),*) -> Code {
            // SAFETY: the caller passes what the real function requires.
            forward(stringify!($name), |driver| unsafe { driver.api().$name($($param),*) })
        }
    )*};
}

relight_sys::with_functions!(exports);

/// Its presence is how relight knows to label its output as simulated.
#[unsafe(no_mangle)]
extern "C" fn relightSimulated() -> c_int {
    1
}
