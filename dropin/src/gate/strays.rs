//! Holding back threads that enter the driver by another way than the gate.
//!
//! The runtime and NVIDIA's libraries call the driver through its export tables. So for a restart,
//! the driver's data gets a protection key that only the recovering thread and those that it starts
//! have. Any other thread that touches the data takes a page fault, and sleeps in the handler.
//!
//! The tables are part of that data, so a thread that begins such a call is stopped before it is in
//! the driver. One that is stopped within the driver was there before. The data is then opened
//! until it has left, and closed again.
//!
//! Without protection keys the data cannot stay closed. A thread is then stopped only where the
//! driver first asks for its thread-local data.

use super::processors;
use crate::locks::{Lock, Rank};
use libc::{SIGSEGV, c_int, c_void, siginfo_t};
use relight_sys::restart::Restartable;
use rustix::thread::futex;
use std::cell::Cell;
use std::ops::Range;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicPtr, AtomicU32, Ordering::SeqCst};
use std::sync::{LazyLock, OnceLock};
use std::time::{Duration, Instant};

const PKEY_DISABLE_ACCESS: u32 = 1;

/// How long a thread that was stopped within the driver gets to go on, before it is stopped again.
const MOMENT: Duration = Duration::from_micros(50);

unsafe extern "C" {
    fn pkey_alloc(flags: u32, rights: u32) -> c_int;
    fn pkey_mprotect(start: *mut c_void, bytes: usize, protection: c_int, key: c_int) -> c_int;
    fn pkey_set(key: c_int, rights: u32) -> c_int;
}

/// No thread has it, unless it is given.
static KEY: LazyLock<Option<c_int>> = LazyLock::new(|| {
    // SAFETY: a new key protects nothing yet.
    Some(unsafe { pkey_alloc(0, PKEY_DISABLE_ACCESS) }).filter(|&key| key > 0)
});

/// What the handler needs, since it may not take a lock.
struct Watched {
    copy: &'static Restartable,
    /// The code that may be running for the driver: its own, the drop-in's and the C library's.
    code: Vec<Range<usize>>,
}

static WATCHED: OnceLock<Watched> = OnceLock::new();

/// The process in which strays are held back, or zero.
static HOLDING_IN: AtomicI32 = AtomicI32::new(0);
static IS_CLOSED: AtomicBool = AtomicBool::new(false);
/// How many threads have been stopped within the driver.
static STOPPED_WITHIN: AtomicU32 = AtomicU32::new(0);
/// Goes up whenever a stopped thread may be free to go.
static CHANGES: AtomicU32 = AtomicU32::new(0);

/// The program's own handler. Each is leaked, since a thread may be reading the one before.
static PROGRAMS_HANDLER: AtomicPtr<libc::sigaction> = AtomicPtr::new(null_mut());
static PROTECTING: Lock<()> = Lock::new(Rank::Leaf);

thread_local!(static IS_ADMITTED: Cell<bool> = const { Cell::new(false) });

/// Holds strays back until it is dropped, on the thread that made it.
pub struct Barred(&'static Watched);

impl Barred {
    pub fn new(copy: &'static Restartable) -> Barred {
        let watched = WATCHED.get_or_init(|| {
            copy.at_first_visits(|| {
                sleep_while(|| !IS_ADMITTED.get() && is_holding());
            });
            let functions = [libc::pthread_mutex_lock as _, libc::memcpy as _, admit as *const ()];
            let code = functions.into_iter().map(|function| segment_of(function as usize));
            Watched { copy, code: code.chain([copy.image()]).collect() }
        });
        admit();
        // SAFETY: the key is ours.
        KEY.map(|key| unsafe { pkey_set(key, 0) });
        HOLDING_IN.store(std::process::id() as i32, SeqCst);
        install_handler();
        Barred(watched)
    }

    /// Closes the driver's data, whose own threads must have ended. Returns false if some thread
    /// would not leave the driver within `patience`.
    pub fn close(&self, patience: Duration) -> bool {
        let deadline = Instant::now() + patience;
        let is_anyone_within = || STOPPED_WITHIN.load(SeqCst) > 0;
        while Instant::now() < deadline && self.0.protect(true) {
            if processors::await_turns(deadline, is_anyone_within) && !is_anyone_within() {
                KEY.is_none().then(open);
                return true;
            }
            open();
            while is_anyone_within() && Instant::now() < deadline {
                std::thread::sleep(MOMENT);
            }
            std::thread::sleep(MOMENT);
        }
        open();
        false
    }
}

impl Drop for Barred {
    fn drop(&mut self) {
        open();
        // The signal of a thread that has just touched the data must still find the handler.
        let has_arrived =
            processors::await_turns(Instant::now() + Duration::from_secs(1), || false);
        // SAFETY: the key is ours, and the action is the one that was there before.
        unsafe {
            KEY.map(|key| pkey_set(key, PKEY_DISABLE_ACCESS));
            if has_arrived && present_handler().sa_sigaction == on_page_fault as *const () as usize
            {
                libc::sigaction(SIGSEGV, PROGRAMS_HANDLER.load(SeqCst), null_mut());
            }
        }
        IS_ADMITTED.set(false);
        HOLDING_IN.store(0, SeqCst);
        wake_all();
    }
}

/// Lets a thread that the recovering one has started use the driver. It has inherited the key.
pub fn admit() {
    IS_ADMITTED.set(true);
}

/// Opens the driver's data. That must come before a cut-off, since the driver's threads end in a
/// signal handler, which has no key. Threads that were stopped outside the driver stay stopped.
pub fn open() {
    if let Some(watched) = WATCHED.get().filter(|_| IS_CLOSED.load(SeqCst)) {
        watched.protect(false);
        wake_all();
    }
}

impl Watched {
    fn protect(&self, is_closed: bool) -> bool {
        let _protecting = PROTECTING.lock();
        IS_CLOSED.store(true, SeqCst);
        let has_worked = self.set_protection(is_closed);
        IS_CLOSED.store(is_closed, SeqCst);
        has_worked
    }

    fn set_protection(&self, is_closed: bool) -> bool {
        let failures = self.copy.data_pages().iter().filter(|(pages, ordinary)| {
            let (start, bytes) = (pages.start as _, pages.len());
            // SAFETY: the pages are the driver's, and whoever touches them is held or let on.
            0 != unsafe {
                match *KEY {
                    Some(key) => {
                        pkey_mprotect(start, bytes, *ordinary, key * c_int::from(is_closed))
                    }
                    None => libc::mprotect(start, bytes, ordinary * c_int::from(!is_closed)),
                }
            }
        });
        failures.count() == 0
    }
}

fn is_holding() -> bool {
    HOLDING_IN.load(SeqCst) == std::process::id() as i32
}

fn sleep_while(condition: impl Fn() -> bool) {
    loop {
        let seen = CHANGES.load(SeqCst);
        if !condition() {
            return;
        }
        let _ = futex::wait(&CHANGES, futex::Flags::PRIVATE, seen, None);
    }
}

fn wake_all() {
    CHANGES.fetch_add(1, SeqCst);
    let _ = futex::wake(&CHANGES, futex::Flags::PRIVATE, i32::MAX as u32);
}

fn present_handler() -> libc::sigaction {
    // SAFETY: zeros are a valid action, and nothing is changed.
    unsafe {
        let mut action = std::mem::zeroed();
        libc::sigaction(SIGSEGV, std::ptr::null(), &mut action);
        action
    }
}

fn install_handler() {
    let (theirs, ours) = (present_handler(), on_page_fault as *const () as usize);
    let same = |it: &libc::sigaction| {
        (it.sa_sigaction, it.sa_flags) == (theirs.sa_sigaction, theirs.sa_flags)
    };
    // SAFETY: a stored action is never freed, and the handler is safe to run in a signal.
    unsafe {
        if theirs.sa_sigaction != ours && !PROGRAMS_HANDLER.load(SeqCst).as_ref().is_some_and(same)
        {
            PROGRAMS_HANDLER.store(Box::leak(Box::new(theirs)), SeqCst);
        }
        let sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK | libc::SA_NODEFER;
        libc::sigaction(
            SIGSEGV,
            &libc::sigaction { sa_sigaction: ours, sa_flags, ..theirs },
            null_mut(),
        );
    }
}

/// When this returns, the thread tries its instruction again.
unsafe extern "C" fn on_page_fault(signal: c_int, info: *mut siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel passes both records.
    let (address, registers) =
        unsafe { ((*info).si_addr() as usize, &(*context.cast::<libc::ucontext_t>()).uc_mcontext) };
    #[cfg(target_arch = "x86_64")]
    let instruction = registers.gregs[libc::REG_RIP as usize] as usize;
    #[cfg(target_arch = "aarch64")]
    let instruction = registers.pc as usize;
    let is_data =
        |it: &&Watched| it.copy.data_pages().iter().any(|pages| pages.0.contains(&address));
    match WATCHED.get().filter(is_data) {
        // A child that was forked meanwhile has nobody to open the data for it.
        Some(watched) if !is_holding() => _ = watched.set_protection(false),
        Some(watched) if watched.code.iter().any(|code| code.contains(&instruction)) => {
            STOPPED_WITHIN.fetch_add(1, SeqCst);
            sleep_while(|| IS_CLOSED.load(SeqCst));
            STOPPED_WITHIN.fetch_sub(1, SeqCst);
        }
        Some(_) => sleep_while(is_holding),
        // SAFETY: the arguments are the kernel's.
        None => unsafe { pass_on(signal, info, context) },
    }
}

/// Gives a fault that has nothing to do with the driver to the program's own handler.
unsafe fn pass_on(signal: c_int, info: *mut siginfo_t, context: *mut c_void) {
    type Handler = unsafe extern "C" fn(c_int, *mut siginfo_t, *mut c_void);
    // SAFETY: the action was stored before this handler was installed. A plain handler ignores the
    // surplus arguments.
    unsafe {
        let theirs = &*PROGRAMS_HANDLER.load(SeqCst);
        match theirs.sa_sigaction {
            libc::SIG_DFL | libc::SIG_IGN => _ = libc::sigaction(signal, theirs, null_mut()),
            handler => std::mem::transmute::<usize, Handler>(handler)(signal, info, context),
        }
    }
}

/// The loaded segment that `address` lies in.
fn segment_of(address: usize) -> Range<usize> {
    unsafe extern "C" fn visit(
        info: *mut libc::dl_phdr_info,
        _: usize,
        found: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader passes a valid record, and `found` is the range below.
        let (info, found) = unsafe { (&*info, &mut *found.cast::<Range<usize>>()) };
        // SAFETY: the record has that many headers.
        let headers = unsafe { std::slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into()) };
        let segment = |it: &libc::Elf64_Phdr| {
            let start = info.dlpi_addr.wrapping_add(it.p_vaddr) as usize;
            start..start + it.p_memsz as usize
        };
        let around = headers.iter().map(segment).find(|it| it.contains(&found.start));
        around.map(|around| *found = around).is_some().into()
    }
    let mut found = address..address;
    // SAFETY: `found` outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut found).cast()) };
    found
}
