//! Loading the process's own copy of the driver.

use crate::address::file_of;
use crate::search::{DRIVER_VARIABLE, Origin, SONAME, candidates};
use crate::{Api, Code, CopyError, LoadError, PrivateCopy, Resolver, Source};
use std::ffi::{CStr, c_void};
use std::mem::ManuallyDrop;
use std::path::{Path, PathBuf};
use std::ptr::NonNull;

/// The driver as the system's loader maps it. It is never unloaded: its threads outlive any
/// handle, and while it is loaded no private copy can take its soname.
#[derive(Debug)]
pub struct Library {
    api: Api,
    path: PathBuf,
    origin: Origin,
}

struct Exports(ManuallyDrop<libloading::Library>);

/// The drop-in driver, with just the functions that the driver behind it has.
#[cfg(private_copies)]
struct ThroughDropIn {
    drop_in: Box<dyn Resolver>,
    behind: Api,
}

#[cfg(private_copies)]
// SAFETY: the drop-in's functions behave as the driver's do.
unsafe impl Resolver for ThroughDropIn {
    fn symbol(&self, name: &CStr) -> Option<NonNull<c_void>> {
        let own = self.behind.symbol(name)?;
        Some(self.drop_in.symbol(name).unwrap_or(own))
    }
}

// SAFETY: the names are the CUDA driver's, and whoever opened the library vouched for it.
unsafe impl Resolver for Exports {
    fn symbol(&self, name: &CStr) -> Option<NonNull<c_void>> {
        // SAFETY: the symbol is only read as an address.
        NonNull::new(*unsafe { self.0.get::<*mut c_void>(name) }.ok()?)
    }
}

/// Who answers when a function is looked up.
#[derive(Clone, Copy)]
enum Lookup {
    /// A preloaded layer may.
    Usual,
    #[cfg(private_copies)]
    PastLayers,
}

impl Library {
    /// Loads the library that `RELIGHT_DRIVER` names, or else the first that the search finds.
    /// In a process that has the drop-in driver, calls go through that. It does not call `cuInit`.
    ///
    /// # Errors
    /// If there is none, naming every place tried; or if the one found is the stub.
    pub fn find() -> Result<Library, LoadError> {
        let places = match drop_in_symbol(DROP_IN_MARK) {
            Some(_) => vec![(SONAME.into(), Origin::Loader)],
            None => candidates(std::env::var_os(DRIVER_VARIABLE)),
        };
        // SAFETY: the driver's installed files and the process's environment are trusted here as
        // the system's loader trusts them.
        unsafe { Library::first_of(places, Lookup::Usual) }
    }

    /// Loads the first driver among `places`.
    ///
    /// # Safety
    /// As [`Library::open`], for each of them.
    unsafe fn first_of(
        places: Vec<(PathBuf, Origin)>,
        lookup: Lookup,
    ) -> Result<Library, LoadError> {
        let mut tried = Vec::new();
        let mut stub = None;
        for (path, origin) in places {
            // SAFETY: passed on to the caller.
            match unsafe { Library::load(&path, origin, lookup) } {
                Err(LoadError::Unusable { path, problem }) if origin != Origin::Environment => {
                    tried.push((path, problem));
                }
                Err(error @ LoadError::Stub { .. }) => stub = stub.or(Some(error)),
                outcome => return outcome,
            }
        }
        Err(stub.unwrap_or(LoadError::NotFound { tried }))
    }

    /// Loads the library at `path`. It does not call `cuInit`.
    ///
    /// # Errors
    /// If the file is missing, damaged, not a CUDA driver, or the stub.
    ///
    /// # Safety
    /// Loading runs the library's code, and its `cu` functions must be the driver's.
    pub unsafe fn open(path: &Path) -> Result<Library, LoadError> {
        // SAFETY: passed on to the caller.
        unsafe { Library::load(path, Origin::Explicit, Lookup::Usual) }
    }

    /// Why this library was chosen.
    pub fn origin(&self) -> Origin {
        self.origin
    }

    /// Loads the driver that the drop-in stands in front of. The loader would answer the driver's
    /// name with the drop-in, so only files are tried.
    ///
    /// # Errors
    /// As [`Library::find`], and if `RELIGHT_DRIVER` names the drop-in.
    ///
    /// # Safety
    /// As [`Library::open`], for whatever the search finds.
    #[cfg(private_copies)]
    #[doc(hidden)]
    pub unsafe fn behind_drop_in() -> Result<Library, LoadError> {
        let mut places = crate::search::files(std::env::var_os(DRIVER_VARIABLE));
        let is_drop_in = |path: &Path| crate::private::defines(path, DROP_IN_MARK);
        if let [(path, Origin::Environment)] = &*places
            && is_drop_in(path)
        {
            let problem = format!("is relight's drop-in, which {DRIVER_VARIABLE} cannot name");
            return Err(LoadError::Unusable { path: path.clone(), problem });
        }
        places.retain(|(path, _)| !is_drop_in(path));
        // SAFETY: passed on to the caller.
        unsafe { Library::first_of(places, Lookup::PastLayers) }
    }

    /// Checks that `path` is a whole drop-in driver for this processor. None of its code runs.
    ///
    /// # Errors
    /// The end of a sentence that begins with the file's name.
    #[cfg(private_copies)]
    #[doc(hidden)]
    pub fn check_drop_in(path: &Path) -> Result<(), String> {
        crate::private::check_complete(path)?;
        crate::private::defines(path, DROP_IN_MARK).then_some(()).ok_or("is another library".into())
    }

    unsafe fn load(path: &Path, origin: Origin, lookup: Lookup) -> Result<Library, LoadError> {
        let unusable = |problem: String| LoadError::Unusable { path: path.to_owned(), problem };
        let mut name = path.to_owned();
        if origin != Origin::Loader {
            // Absolute, so that the loader takes it as a file and a later `chdir` changes nothing.
            name = std::path::absolute(path).map_err(|e| unusable(format!("is no path: {e}")))?;
            check_file(&name).map_err(unusable)?;
        }
        // SAFETY: passed on to the caller.
        let library = unsafe { map(&name) }.map_err(|error| {
            let detail = std::error::Error::source(&error).map(ToString::to_string);
            unusable(format!("cannot be loaded: {}", detail.unwrap_or_else(|| error.to_string())))
        })?;
        let exports: Box<dyn Resolver> = match lookup {
            Lookup::Usual => Box::new(Exports(ManuallyDrop::new(library))),
            #[cfg(private_copies)]
            Lookup::PastLayers => {
                let handle = libloading::os::unix::Library::from(library).into_raw();
                Box::new(crate::private::PastLayers(handle as usize))
            }
        };
        let Some(init) = exports.symbol(c"cuInit") else {
            return Err(unusable("is a library, but not a CUDA driver: it has no cuInit".into()));
        };
        #[cfg(private_copies)]
        if exports.symbol(DROP_IN_MARK).is_some() {
            // SAFETY: passed on to the caller.
            let Library { api: behind, path, origin } = unsafe { Library::behind_drop_in() }?;
            let api = Api::new(Box::new(ThroughDropIn { drop_in: exports, behind }));
            return Ok(Library { api, path, origin });
        }
        let path = file_of(init).filter(|_| origin == Origin::Loader).unwrap_or(name);
        let api = Api::new(exports);
        // SAFETY: the pointer is to a live integer, and the call needs no `cuInit`.
        match unsafe { api.cuDriverGetVersion(&mut 0) } {
            Err(e) if e.code == Some(Code::STUB_LIBRARY) => Err(LoadError::Stub { path }),
            _ => Ok(Library { api, path, origin }),
        }
    }
}

impl Source for Library {
    fn api(&self) -> &Api {
        &self.api
    }

    fn path(&self) -> &Path {
        &self.path
    }

    #[cfg(private_copies)]
    fn private_copy(&self) -> Result<Box<dyn PrivateCopy>, CopyError> {
        Ok(Box::new(crate::private::LoadedCopy::load(&self.path)?))
    }

    #[cfg(not(private_copies))]
    fn private_copy(&self) -> Result<Box<dyn PrivateCopy>, CopyError> {
        Err(CopyError::Unsupported("they need Linux with glibc, on x86-64 or AArch64".into()))
    }
}

/// A function that only the drop-in driver exports.
const DROP_IN_MARK: &CStr = c"relight_recover";

/// A function of the drop-in driver, if this process has loaded that. It loads nothing.
#[cfg(private_copies)]
#[doc(hidden)]
pub fn drop_in_symbol(name: &CStr) -> Option<NonNull<c_void>> {
    use libloading::os::unix::{Library, RTLD_LAZY};
    // SAFETY: the library is loaded already, and the drop-in is never unloaded.
    unsafe {
        let loaded = Library::open(Some(SONAME), RTLD_LAZY | libc::RTLD_NOLOAD).ok()?;
        NonNull::new(*loaded.get::<*mut c_void>(name).ok()?)
    }
}

/// There is no drop-in driver on this platform.
#[cfg(not(private_copies))]
#[doc(hidden)]
pub fn drop_in_symbol(_: &CStr) -> Option<NonNull<c_void>> {
    None
}

/// Refuses what the loader would misreport or crash on: a truncated library raises SIGBUS.
fn check_file(path: &Path) -> Result<(), String> {
    let metadata = std::fs::metadata(path).map_err(|error| match error.kind() {
        std::io::ErrorKind::NotFound => "does not exist".to_owned(),
        _ => format!("cannot be read: {error}"),
    })?;
    if metadata.is_dir() {
        return Err("is a directory, not a library".into());
    }
    if !metadata.is_file() {
        return Err("is not a regular file".into());
    }
    if metadata.len() == 0 {
        return Err("is an empty file".into());
    }
    #[cfg(private_copies)]
    crate::private::check_complete(path)?;
    Ok(())
}

#[cfg(unix)]
unsafe fn map(name: &Path) -> Result<libloading::Library, libloading::Error> {
    use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};
    // It is never unloaded, and saying so keeps the drop-in from answering in its place.
    let flags = RTLD_NOW | RTLD_LOCAL | libc::RTLD_NODELETE;
    // SAFETY: passed on to the caller.
    unsafe { Library::open(Some(name), flags) }.map(Into::into)
}

#[cfg(windows)]
unsafe fn map(name: &Path) -> Result<libloading::Library, libloading::Error> {
    use libloading::os::windows::{LOAD_LIBRARY_SEARCH_SYSTEM32, Library};
    // SAFETY: passed on to the caller.
    unsafe { Library::load_with_flags(name, LOAD_LIBRARY_SEARCH_SYSTEM32) }.map(Into::into)
}
