//! The functions that the library exports, each of which passes its call to the simulator.

use crate::footprint;
use relight_sim::Sim;
use relight_sys::drop_in_types::*;
use relight_sys::types::*;
use relight_sys::{Code, Source};
use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

static DRIVER: LazyLock<Option<Box<dyn Source>>> = LazyLock::new(|| {
    let sim = Sim::from_env().inspect_err(|error| eprintln!("simulated driver: {error}")).ok()?;
    sim.cut_off_when(footprint::is_cut_off, footprint::linger);
    sim.borrow_addresses();
    Some(sim.source())
});

/// A number that differs from one start of the driver to the next.
static STARTED_BY: AtomicU64 = AtomicU64::new(0);

fn forward(name: &CStr, call: impl FnOnce(*mut c_void) -> Code) -> Code {
    let Some(driver) = DRIVER.as_deref() else { return Code::INVALID_VALUE };
    if name == c"cuInit" && !footprint::take() {
        return Code::OPERATING_SYSTEM;
    }
    if name == c"cuInit" {
        let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
        let _ = STARTED_BY.compare_exchange(0, now, SeqCst, SeqCst);
    }
    if name == c"cuStreamCreateWithPriority" && footprint::is_cut_off() {
        footprint::fail_untidily();
    }
    footprint::visit();
    driver.api().symbol(name).map_or(Code::NOT_SUPPORTED, |function| call(function.as_ptr()))
}

macro_rules! exports {
    ($($name:ident($($param:ident: $type:ty),*);)*) => {
        $(
            #[unsafe(no_mangle)]
            unsafe extern "C" fn $name($($param: $type),*) -> Code {
                const NAME: &[u8] = concat!(stringify!($name), "\0").as_bytes();
                // SAFETY: the name ends in its only NUL, the simulator's function of that name has
                // this type, and the caller passes what the real one requires.
                unsafe {
                    forward(CStr::from_bytes_with_nul_unchecked(NAME), |function| {
                        std::mem::transmute::<*mut c_void, unsafe extern "C" fn($($type),*) -> Code>(function)($($param),*)
                    })
                }
            }
        )*

        pub const ALL: &[(&str, *const ())] = &[$((stringify!($name), $name as _)),*];
    };
}

mod of_the_crate {
    use super::*;
    relight_sys::with_functions!(exports);
}

mod of_programs {
    use super::*;
    relight_sim::with_more_functions!(exports);
}

/// It gives the newest version of a function, and has one that no header has.
#[unsafe(no_mangle)]
unsafe extern "C" fn cuGetProcAddress(
    name: *const c_char,
    found: *mut *const (),
    _: c_int,
    _: u64,
) -> Code {
    extern "C" fn from_the_future() -> Code {
        Code::SUCCESS
    }
    let own = [
        ("cuGetProcAddress_v2", cuGetProcAddress_v2 as _),
        ("cuSimulatedFuture", from_the_future as _),
    ];
    let all = || of_the_crate::ALL.iter().chain(of_programs::ALL).chain(&own);
    // SAFETY: the caller passes a C string, and a place for the address.
    unsafe {
        let name = CStr::from_ptr(name).to_string_lossy();
        let known = all().find(|it| it.0.strip_suffix("_v2").unwrap_or(it.0) == name);
        found.write(known.map_or(std::ptr::null(), |it| it.1));
        known.map_or(Code::NOT_FOUND, |_| Code::SUCCESS)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuGetProcAddress_v2(
    name: *const c_char,
    found: *mut *const (),
    version: c_int,
    flags: u64,
    status: Option<&mut c_uint>,
) -> Code {
    // SAFETY: passed on to the caller.
    let is_missing = unsafe { cuGetProcAddress(name, found, version, flags) } != Code::SUCCESS;
    status.into_iter().for_each(|status| *status = is_missing.into());
    Code::SUCCESS
}

/// Gives a table of one function, as the runtime gets from the real driver. That function says
/// whether the driver had been started, and stayed the same while it did some work.
#[unsafe(no_mangle)]
extern "C" fn cuGetExportTable(table: &mut *const extern "C" fn() -> bool, _: usize) -> Code {
    extern "C" fn is_whole() -> bool {
        let before = STARTED_BY.load(SeqCst);
        (0..2000).for_each(|turn| _ = std::hint::black_box(turn));
        before != 0 && STARTED_BY.load(SeqCst) == before
    }
    /// Its padding keeps the function off the page that the loader reads, as most of the real
    /// driver's tables are.
    #[repr(C)]
    struct Table([u8; 4096], extern "C" fn() -> bool);
    static mut TABLE: Table = Table([0; _], is_whole);
    // SAFETY: only the address is taken.
    *table = unsafe { &raw const TABLE.1 };
    Code::SUCCESS
}

/// Its presence is how relight knows to label its output as simulated.
#[unsafe(no_mangle)]
extern "C" fn relightSimulated() -> c_int {
    1
}
