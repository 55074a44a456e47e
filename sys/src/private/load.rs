//! Loading a copy, and unloading it.

use super::holdings::Holdings;
use super::image::{ImageFile, Storage};
use super::layout::{Layout, Mapped, Target};
use super::libraries::{self, Libraries};
use super::symbols::Dlsym;
use super::{hooks, starter};
use crate::address::file_of;
use crate::{Api, CopyError, PrivateCopy, Resolver, Retirement};
use std::cell::Cell;
use std::ffi::{CStr, CString, c_int, c_void};
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;
use std::sync::atomic::{AtomicPtr, Ordering::SeqCst};

pub(crate) struct LoadedCopy {
    api: Api,
    /// Null once unloaded.
    handle: Arc<AtomicPtr<c_void>>,
    name: CString,
    pub(super) holdings: Arc<Holdings>,
}

/// Where a copy has been loaded.
#[cfg_attr(not(feature = "restart"), expect(dead_code))]
pub(super) struct Placed<'a> {
    pub base: usize,
    pub slot: usize,
    /// The name under which the loader knows it.
    pub name: &'a CStr,
}

type Prepare<'a> = &'a dyn Fn(Placed<'_>);

/// A copy's functions. One that lies outside its image would run in some other copy, and is not found.
#[derive(Clone)]
struct Exports {
    handle: Arc<AtomicPtr<c_void>>,
    image: Range<usize>,
    dlsym: Dlsym,
}

impl Exports {
    fn look_up(&self, name: &CStr) -> Option<NonNull<c_void>> {
        let handle = NonNull::new(self.handle.load(SeqCst))?;
        // SAFETY: the handle is open, since nobody may use a copy while it is retired.
        NonNull::new(unsafe { (self.dlsym)(handle.as_ptr(), name.as_ptr()) })
    }

    /// Fails unless every function of the table that is found at all is the copy's own. A layer that
    /// answers for them may enforce limits, so it is not bypassed.
    fn prove_private(&self) -> Result<(), CopyError> {
        for name in Api::FUNCTIONS {
            let found = CString::new(*name).ok().and_then(|name| self.look_up(&name));
            if let Some(address) = found.filter(|it| !self.image.contains(&it.addr().get())) {
                let other = file_of(address).unwrap_or_else(|| "other code".into());
                return Err(CopyError::Unsupported(format!(
                    "a preloaded layer answers for the driver, and takes {name} from {}",
                    other.display()
                )));
            }
        }
        Ok(())
    }
}

// SAFETY: the copy is of a library that was vouched for when the system copy was opened.
unsafe impl Resolver for Exports {
    fn symbol(&self, name: &CStr) -> Option<NonNull<c_void>> {
        self.look_up(name).filter(|address| self.image.contains(&address.addr().get()))
    }
}

impl LoadedCopy {
    pub fn load(path: &Path) -> Result<LoadedCopy, CopyError> {
        LoadedCopy::load_with(path, libc::dlsym, &|_| {})
    }

    /// Calls `prepare` when the copy's imports are rebound and still writable, before any of its
    /// code has run.
    pub(super) fn load_with(
        path: &Path,
        dlsym: Dlsym,
        prepare: Prepare<'_>,
    ) -> Result<LoadedCopy, CopyError> {
        let name = path.display();
        if path.starts_with("/usr/lib/wsl") {
            let reason = format!("{name} only forwards to WSL's one instance of the driver");
            return Err(CopyError::Unsupported(reason));
        }
        let source = Mapped::open(path)
            .map_err(|error| CopyError::Failed(format!("{name} cannot be read: {error}")))?;
        let layout = Layout::read(&source.bytes)
            .map_err(|reason| CopyError::Unsupported(format!("{name} {reason}")))?;
        libraries::note_source(&source.file);
        let search_path = libraries::search_path(path, &layout.rpath, &layout.runpath);
        let holdings = Holdings::claim(Libraries::new(search_path))?;
        let (handle, name) = load_into(holdings.slot, &source, &layout, prepare)
            .inspect_err(|_| holdings.release(&mut Retirement::default()))?;
        let handle = Arc::new(AtomicPtr::new(handle));
        let image = base_of(&name).map_or(0..0, |base| base..base + layout.size);
        let exports = Exports { handle: handle.clone(), image, dlsym };
        let api = Api::new(Box::new(exports.clone()));
        let copy = LoadedCopy { api, handle, name, holdings };
        // SAFETY: nobody has called the copy.
        exports.prove_private().inspect_err(|_| _ = unsafe { copy.retire() })?;
        Ok(copy)
    }
}

/// Loads a library with the hooks of `slot`. Returns its handle, and the loader's name for it.
pub(super) fn load_into(
    slot: usize,
    source: &Mapped,
    layout: &Layout,
    prepare: Prepare<'_>,
) -> Result<(*mut c_void, CString), CopyError> {
    let mut failures = Vec::new();
    for storage in Storage::candidates() {
        match load_through(&storage, source, layout, slot, prepare) {
            Ok(loaded) => return Ok(loaded),
            Err(error) => failures.push(format!("{storage}: {error}")),
        }
    }
    Err(CopyError::Failed(format!("{}. {}", failures.join("; "), Storage::advice())))
}

// SAFETY: `Holdings::cut_off` returns true only once every descriptor and mapping of the device
// is gone, at which the kernel module stops the copy's work.
unsafe impl PrivateCopy for LoadedCopy {
    fn api(&self) -> &Api {
        &self.api
    }

    fn disown(&self, descriptor: i32) {
        self.holdings.descriptors.forget(descriptor);
    }

    fn has_had_device(&self) -> bool {
        self.holdings.descriptors.has_had_device()
    }

    fn cut_off(&self) -> bool {
        self.holdings.cut_off()
    }

    unsafe fn retire(&self) -> Retirement {
        let mut report = Retirement::default();
        let handle = self.handle.swap(null_mut(), SeqCst);
        if handle.is_null() {
            return report;
        }
        self.holdings.cut_off();
        if let Some(reason) = self.holdings.reason_to_stay() {
            report.leaked.push(format!("the whole copy, because {reason}"));
            return report;
        }
        // SAFETY: its threads have ended, and the caller vouches for all others.
        unsafe { libc::dlclose(handle) };
        if base_of(&self.name).is_some() {
            report.leaked.push("the whole copy, because the loader keeps it mapped".into());
            return report;
        }
        self.holdings.release(&mut report);
        report
    }
}

/// What the starter's constructor needs, since it takes no arguments.
struct Pending<'a> {
    name: &'a CStr,
    layout: &'a Layout,
    segments: &'a [Staged],
    slot: usize,
    prepare: Prepare<'a>,
    outcome: Cell<io::Result<()>>,
}

thread_local! {
    static PENDING: Cell<*const c_void> = const { Cell::new(std::ptr::null()) };
}

/// A read-only segment, mapped in advance so that any failure comes while it can be reported.
struct Staged {
    start: Cell<*mut c_void>,
    length: usize,
}

impl Drop for Staged {
    fn drop(&mut self) {
        if !self.start.get().is_null() {
            // SAFETY: the mapping was never moved into the copy, so it is still this value's.
            unsafe { libc::munmap(self.start.get(), self.length) };
        }
    }
}

fn load_through(
    storage: &Storage,
    source: &Mapped,
    layout: &Layout,
    slot: usize,
    prepare: Prepare<'_>,
) -> io::Result<(*mut c_void, CString)> {
    let image = ImageFile::create(storage)?;
    crate::resize(&image.file, source.bytes.len())?;
    for part in &layout.loader_parts {
        image.file.write_all_at(&source.bytes[part.clone()], part.start as u64)?;
    }
    let starter = ImageFile::create(storage)?;
    starter.file.write_all_at(&starter::build(&image.name, before_constructors), 0)?;

    let mut segments = Vec::new();
    for segment in &layout.read_only {
        let (length, fd) = (segment.pages.len(), source.file.as_raw_fd());
        let offset = segment.offset as libc::off_t;
        // SAFETY: a new mapping at an address that the kernel picks.
        match unsafe {
            libc::mmap(null_mut(), length, segment.protection, libc::MAP_PRIVATE, fd, offset)
        } {
            libc::MAP_FAILED => return Err(io::Error::last_os_error()),
            start => segments.push(Staged { start: Cell::new(start), length }),
        }
    }

    let outcome = Cell::new(Err(io::Error::other("the loader did not run the starter")));
    let pending =
        Pending { name: &image.name, layout, segments: &segments, slot, prepare, outcome };
    PENDING.set((&raw const pending).cast());
    let opened = open(&starter.name, 0);
    PENDING.set(std::ptr::null());
    let opened = opened?;
    let handle =
        pending.outcome.replace(Ok(())).and_then(|()| open(&image.name, libc::RTLD_NOLOAD));
    // SAFETY: the starter has no code, and `handle` now keeps the copy loaded.
    unsafe { libc::dlclose(opened) };
    Ok((handle?, image.name.clone()))
}

fn open(name: &CStr, flags: c_int) -> io::Result<*mut c_void> {
    // SAFETY: the file is the starter or the copy; `dlerror` gives a C string or null.
    unsafe {
        let handle = libc::dlopen(name.as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL | flags);
        if !handle.is_null() {
            return Ok(handle);
        }
        let message = NonNull::new(libc::dlerror()).map(|text| CStr::from_ptr(text.as_ptr()));
        Err(io::Error::other(message.unwrap_or(c"dlopen failed").to_string_lossy()))
    }
}

/// Called by the loader when the copy is relocated and none of its code has run.
extern "C" fn before_constructors() {
    // SAFETY: `load_through` points this at a value that outlives its `dlopen` call.
    if let Some(pending) = unsafe { PENDING.get().cast::<Pending<'_>>().as_ref() } {
        pending.outcome.set(pending.complete());
    }
}

impl Pending<'_> {
    fn complete(&self) -> io::Result<()> {
        let base = base_of(self.name).ok_or_else(|| io::Error::other("the copy is not mapped"))?;
        let check = |failed: bool| if failed { Err(io::Error::last_os_error()) } else { Ok(()) };
        for (staged, segment) in self.segments.iter().zip(&self.layout.read_only) {
            let (length, flags) = (staged.length, libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED);
            let to = (base + segment.pages.start) as *mut c_void;
            // SAFETY: it replaces the copy's mapping of the sparse file by the same range of the
            // installed file.
            let moved = unsafe { libc::mremap(staged.start.get(), length, length, flags, to) };
            check(moved == libc::MAP_FAILED)?;
            staged.start.set(null_mut());
        }
        let relro = &self.layout.relro;
        let protect = |protection| {
            // SAFETY: the pages are the copy's own.
            check(
                unsafe { libc::mprotect((base + relro.start) as _, relro.len(), protection) } != 0,
            )
        };
        protect(libc::PROT_READ | libc::PROT_WRITE)?;
        for (slot, target) in &self.layout.slots {
            let address = match *target {
                Target::Hook(index) => hooks::address(self.slot, index),
                Target::Own(offset) => base.wrapping_add(offset),
            };
            // SAFETY: `Layout::read` checked that the slot is in a writable segment.
            unsafe { ((base + slot) as *mut usize).write_unaligned(address) };
        }
        (self.prepare)(Placed { base, slot: self.slot, name: self.name });
        protect(libc::PROT_READ)
    }
}

/// The load address of the library that was opened as `name`.
fn base_of(name: &CStr) -> Option<usize> {
    type Search<'a> = (&'a CStr, Option<usize>);
    unsafe extern "C" fn visit(
        info: *mut libc::dl_phdr_info,
        _: usize,
        data: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader passes a valid record, and `data` is the `Search` below.
        unsafe {
            let (info, search) = (&*info, &mut *data.cast::<Search<'_>>());
            if !info.dlpi_name.is_null() && CStr::from_ptr(info.dlpi_name) == search.0 {
                search.1 = Some(info.dlpi_addr as usize);
            }
            search.1.is_some().into()
        }
    }
    let mut search: Search<'_> = (name, None);
    // SAFETY: `search` outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut search).cast()) };
    search.1
}
