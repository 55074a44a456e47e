//! The imports that a restartable copy has in place of an ordinary copy's: an allocator that sees
//! who calls it, its former addresses, its own name for the loader, and thread-local data that can
//! be set back.

use super::super::holdings::Holdings;
use super::super::hooks::{Pointer, Text, bodies as ordinary, shielded};
use super::super::load::Placed;
use super::{addresses, debugger, heap};
use crate::lock;
use std::cell::Cell;
use std::ffi::{CStr, CString, c_char, c_int};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, OnceLock};

/// How a thread's block of the copy's thread-local data begins its life.
pub(super) struct ThreadLocals {
    pub values: Vec<u8>,
    pub size: usize,
}

struct Served {
    /// The name under which the loader knows the copy.
    name: CString,
    path: PathBuf,
    thread_locals: ThreadLocals,
}

static SLOT: AtomicUsize = AtomicUsize::new(0);
static COPY: Mutex<Option<Arc<Served>>> = Mutex::new(None);
pub(super) static AT_THREAD_LOCALS: OnceLock<fn()> = OnceLock::new();
static RESTARTS: AtomicUsize = AtomicUsize::new(0);

/// Says which copy the hooks serve.
pub(super) fn serve(placed: &Placed<'_>, path: &Path, thread_locals: ThreadLocals) {
    SLOT.store(placed.slot, SeqCst);
    let served = Served { name: placed.name.to_owned(), path: path.into(), thread_locals };
    *lock(&COPY) = Some(Arc::new(served));
}

/// Makes each thread set its thread-local data back when it next asks for it.
pub(super) fn outdate_thread_locals() {
    RESTARTS.fetch_add(1, SeqCst);
}

fn slot() -> usize {
    SLOT.load(SeqCst)
}

/// A function that passes its return address to `$body` as a fourth argument.
macro_rules! with_call_site {
    ($body:path) => {{
        #[unsafe(naked)]
        unsafe extern "C" fn entry() {
            #[cfg(target_arch = "x86_64")]
            std::arch::naked_asm!("mov rcx, [rsp]", "jmp {}", sym $body);
            #[cfg(target_arch = "aarch64")]
            std::arch::naked_asm!("mov x3, x30", "b {}", sym $body);
        }
        entry as *const ()
    }};
}

pub(super) fn address(import: &[u8]) -> Option<usize> {
    let hook = match import {
        b"malloc" => with_call_site!(malloc),
        b"calloc" => with_call_site!(calloc),
        b"memalign" | b"aligned_alloc" => with_call_site!(memalign),
        b"posix_memalign" => with_call_site!(posix_memalign),
        b"realloc" => with_call_site!(realloc),
        b"reallocarray" => with_call_site!(reallocarray),
        b"free" => free as _,
        b"getdelim" | b"__getdelim" => getdelim as _,
        b"getline" => getline as _,
        b"dlopen" => dlopen as _,
        b"dlsym" => dlsym as _,
        b"dlvsym" => dlvsym as _,
        b"__tls_get_addr" => thread_local_address as _,
        b"mmap" | b"mmap64" => mmap as _,
        b"munmap" => munmap as _,
        _ => return None,
    };
    Some(hook as usize)
}

// Only the loaded copy calls what follows, with the arguments of the C function of that name.

extern "C" fn malloc(size: usize, _: usize, _: usize, site: usize) -> Pointer {
    // SAFETY: `malloc` has no preconditions.
    heap::allocate(size, site, false, || unsafe { libc::malloc(size) })
}

extern "C" fn calloc(count: usize, size: usize, _: usize, site: usize) -> Pointer {
    // SAFETY: `calloc` has no preconditions.
    heap::allocate(count.saturating_mul(size), site, true, || unsafe { libc::calloc(count, size) })
}

extern "C" fn memalign(alignment: usize, size: usize, _: usize, site: usize) -> Pointer {
    // SAFETY: `memalign` checks the alignment.
    heap::allocate(size, site, false, || unsafe { libc::memalign(alignment, size) })
}

unsafe extern "C" fn posix_memalign(
    out: *mut Pointer,
    alignment: usize,
    size: usize,
    site: usize,
) -> c_int {
    let block = memalign(alignment, size, 0, site);
    if block.is_null() {
        return libc::ENOMEM;
    }
    // SAFETY: the copy passes a place for the result.
    unsafe { out.write(block) };
    0
}

/// Always moves the block, since its size is part of its name.
unsafe extern "C" fn realloc(block: Pointer, size: usize, _: usize, site: usize) -> Pointer {
    let moved = malloc(size, 0, 0, site);
    if !block.is_null() && !moved.is_null() {
        // SAFETY: the block is the C library's, and the copy gives it up.
        unsafe {
            moved.copy_from_nonoverlapping(block, size.min(libc::malloc_usable_size(block)));
            free(block);
        }
    }
    moved
}

unsafe extern "C" fn reallocarray(
    block: Pointer,
    count: usize,
    size: usize,
    site: usize,
) -> Pointer {
    // SAFETY: passed on to the copy.
    unsafe { realloc(block, count.saturating_mul(size), 0, site) }
}

unsafe extern "C" fn free(block: Pointer) {
    // SAFETY: the copy stays loaded, and gives the block up.
    unsafe {
        if block.is_null() || !Holdings::of(slot()).may_release() {
            return;
        }
        match heap::release(block) {
            heap::Released::Free => libc::free(block),
            heap::Released::SetAside => {}
            heap::Released::Unknown => ordinary::free(slot(), block),
        }
    }
}

/// The C library may reallocate the line, so it becomes an ordinary block without a name.
unsafe extern "C" fn getdelim(
    line: *mut *mut c_char,
    size: *mut usize,
    end: c_int,
    from: *mut libc::FILE,
) -> isize {
    // SAFETY: passed on to the copy.
    unsafe {
        heap::forget((*line).cast());
        ordinary::getdelim(slot(), line, size, end, from)
    }
}

unsafe extern "C" fn getline(
    line: *mut *mut c_char,
    size: *mut usize,
    from: *mut libc::FILE,
) -> isize {
    // SAFETY: passed on to the copy.
    unsafe { getdelim(line, size, b'\n'.into(), from) }
}

unsafe extern "C" fn mmap(
    hint: Pointer,
    length: usize,
    protection: c_int,
    flags: c_int,
    fd: c_int,
    offset: libc::off_t,
) -> Pointer {
    let only_reserves = protection == libc::PROT_NONE
        && flags & (libc::MAP_ANONYMOUS | libc::MAP_FIXED) == libc::MAP_ANONYMOUS;
    // SAFETY: the copy stays loaded, and the arguments are its own.
    unsafe {
        let former = || addresses::serve(&Holdings::of(slot()).mappings, hint as usize, length);
        match only_reserves.then(former).flatten() {
            Some(start) => start as Pointer,
            None => ordinary::mmap(slot(), hint, length, protection, flags, fd, offset),
        }
    }
}

unsafe extern "C" fn munmap(start: Pointer, length: usize) -> c_int {
    let range = start as usize..(start as usize).saturating_add(length);
    // SAFETY: as above.
    unsafe {
        match addresses::take_back(&Holdings::of(slot()).mappings, range) {
            true => 0,
            false => ordinary::munmap(slot(), start, length),
        }
    }
}

/// The driver opens itself by its soname, which in this process belongs to the drop-in.
unsafe extern "C" fn dlopen(name: Text, flags: c_int) -> Pointer {
    // SAFETY: the name is null or a C string.
    unsafe {
        let copy = lock(&COPY).clone();
        let own = copy.filter(|_| !name.is_null()).and_then(|copy| match CStr::from_ptr(name) {
            name if name == c"libcuda.so.1" => Some(copy.name.clone()),
            name if name == debugger::NAME => {
                shielded(|| debugger::copy_for(&copy.path, slot(), dlopen as _))
            }
            _ => None,
        });
        match own {
            Some(own) => ordinary::dlopen(slot(), own.as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD),
            None => ordinary::dlopen(slot(), name, flags),
        }
    }
}

/// A function that is looked up at run time must be the hook too.
unsafe fn looked_up(name: Text, found: Pointer) -> Pointer {
    // SAFETY: `name` is the C string that was just looked up.
    let hook = address(unsafe { CStr::from_ptr(name) }.to_bytes());
    hook.filter(|_| !found.is_null()).map_or(found, |hook| hook as Pointer)
}

unsafe extern "C" fn dlsym(handle: Pointer, name: Text) -> Pointer {
    // SAFETY: passed on to the copy.
    unsafe { looked_up(name, ordinary::dlsym(slot(), handle, name)) }
}

unsafe extern "C" fn dlvsym(handle: Pointer, name: Text, version: Text) -> Pointer {
    // SAFETY: passed on to the copy.
    unsafe { looked_up(name, ordinary::dlvsym(slot(), handle, name, version)) }
}

/// `index` is a module's number and an offset in its thread-local block, as the ELF ABI has it.
unsafe extern "C" fn thread_local_address(index: *const [usize; 2]) -> *mut u8 {
    unsafe extern "C" {
        fn __tls_get_addr(index: *const [usize; 2]) -> *mut u8;
    }
    thread_local!(static RESTARTS_SEEN: Cell<usize> = const { Cell::new(0) });
    let mut restarts = RESTARTS.load(SeqCst);
    // SAFETY: the copy stays loaded.
    let is_own = || unsafe { Holdings::of(slot()).threads.contains(libc::pthread_self()) };
    if RESTARTS_SEEN.get() != restarts && !is_own() {
        AT_THREAD_LOCALS.get().inspect(|hold_back| hold_back());
        restarts = RESTARTS.load(SeqCst);
    }
    // SAFETY: the copy asks only for its own data, whose block has the size of its segment.
    unsafe {
        let address = __tls_get_addr(index);
        if RESTARTS_SEEN.replace(restarts) != restarts
            && let Some(Served { thread_locals: initial, .. }) = lock(&COPY).as_deref()
        {
            let block = address.sub((*index)[1]);
            block.write_bytes(0, initial.size);
            block.copy_from_nonoverlapping(initial.values.as_ptr(), initial.values.len());
        }
        address
    }
}
