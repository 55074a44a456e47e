//! Corrections to the loader's tables, so that a program finds what it would without the drop-in.

use crate::driver::{Function, api};
use libc::{Elf64_Phdr, Elf64_Sym, c_int, c_void, dl_phdr_info};
use object::elf::Rela64;
use object::read::elf::ElfFile64;
use object::{Endianness, Object, ObjectSection, ObjectSymbol, ObjectSymbolTable, SymbolIndex};
use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::Once;

/// A program or a library, as it is loaded.
pub struct Loaded {
    pub path: PathBuf,
    base: usize,
    segments: Vec<Elf64_Phdr>,
}

pub fn all_loaded() -> Vec<Loaded> {
    unsafe extern "C" fn add(info: *mut dl_phdr_info, _: usize, all: *mut c_void) -> c_int {
        // SAFETY: the loader passes a whole record, and the list that it was given below.
        unsafe {
            let dl_phdr_info { dlpi_name, dlpi_addr, dlpi_phdr, dlpi_phnum, .. } = *info;
            (*all.cast::<Vec<Loaded>>()).push(Loaded {
                path: OsStr::from_bytes(CStr::from_ptr(dlpi_name).to_bytes()).into(),
                base: dlpi_addr as usize,
                segments: std::slice::from_raw_parts(dlpi_phdr, dlpi_phnum.into()).to_vec(),
            });
        }
        0
    }
    let mut all = Vec::new();
    // SAFETY: the function takes this list.
    unsafe { libc::dl_iterate_phdr(Some(add), (&raw mut all).cast()) };
    all
}

impl Loaded {
    /// Stores a word in its tables, which may be read-only. If that is not allowed, they stay.
    ///
    /// # Safety
    /// The value must be right for the word at this address, if that is in this object.
    unsafe fn store(&self, address: usize, value: usize) {
        // SAFETY: it has no preconditions.
        let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        let of_kind = |kind| self.segments.iter().filter(move |it| it.p_type == kind);
        let start = |it: &Elf64_Phdr| self.base + it.p_vaddr as usize;
        let end = |it: &Elf64_Phdr| start(it) + it.p_memsz as usize;
        let Some(segment) =
            of_kind(libc::PT_LOAD).find(|it| (start(it)..end(it)).contains(&address))
        else {
            return;
        };
        // The loader seals whole pages, once it has filled them in.
        let is_sealed = of_kind(libc::PT_GNU_RELRO)
            .any(|it| (start(it) / page..end(it) / page).contains(&(address / page)));
        let has = |flag, protection| if segment.p_flags & flag != 0 { protection } else { 0 };
        let writing = if is_sealed { 0 } else { has(libc::PF_W, libc::PROT_WRITE) };
        let usual = libc::PROT_READ | has(libc::PF_X, libc::PROT_EXEC) | writing;
        // SAFETY: the page is mapped, and loses no permission. The caller vouches for the value.
        unsafe {
            let protect = |to| libc::mprotect((address / page * page) as _, page, to) == 0;
            if protect(usual | libc::PROT_WRITE) {
                (address as *mut usize).write_volatile(value);
                protect(usual);
            }
        }
    }

    /// Has it call `function` for the one that it imports as `name` through this `table`.
    ///
    /// # Safety
    /// The function must be able to stand in for that one.
    pub unsafe fn rebind(&self, table: &str, name: &str, function: usize) -> Option<()> {
        // SAFETY: the file is mapped already, by the loader.
        let bytes = unsafe { memmap2::Mmap::map(&std::fs::File::open(&self.path).ok()?) }.ok()?;
        let file = ElfFile64::<Endianness>::parse(&*bytes).ok()?;
        let symbols = file.dynamic_symbol_table()?;
        let table = file.section_by_name(table)?.data().ok()?;
        for relocation in object::pod::slice_from_all_bytes::<Rela64<Endianness>>(table).ok()? {
            let index = SymbolIndex(relocation.r_sym(file.endian(), false) as usize);
            if symbols.symbol_by_index(index).is_ok_and(|it| it.name_bytes() == Ok(name.as_bytes()))
            {
                let offset = relocation.r_offset.get(file.endian()) as usize;
                // SAFETY: passed on to the caller.
                unsafe { self.store(self.base + offset, function) };
            }
        }
        Some(())
    }
}

/// Libraries look a function up to learn whether the driver has it, so those that it lacks are
/// taken out of the drop-in's symbols. `ours` gives the address of an entry point by its number.
pub fn hide_missing_functions(ours: fn(usize) -> usize) {
    const RTLD_DL_SYMENT: c_int = 1;
    static HIDDEN: Once = Once::new();
    if HIDDEN.is_completed() {
        return;
    }
    let loaded = all_loaded();
    let missing = Function::ALL.iter().filter(|&&it| api::address(it as usize) == 0);
    let symbol_of = |&function: &Function| {
        let mut symbol = std::ptr::null_mut();
        // SAFETY: the call fills the record, for which zeros are valid, and names the symbol.
        unsafe {
            let mut info: libc::Dl_info = std::mem::zeroed();
            libc::dladdr1(ours(function as usize) as _, &mut info, &mut symbol, RTLD_DL_SYMENT);
            let name = (!symbol.is_null()).then(|| CStr::from_ptr(info.dli_sname).to_bytes());
            (name == Some(function.name().as_bytes())).then_some(symbol as usize)
        }
    };
    // The loader's lock is not taken within `HIDDEN`, for which a thread that has it could be waiting.
    let symbols: Vec<_> = missing.filter_map(symbol_of).collect();
    HIDDEN.call_once(|| {
        for value in symbols.iter().map(|it| it + std::mem::offset_of!(Elf64_Sym, st_value)) {
            // SAFETY: the loader passes over a symbol whose value is zero.
            loaded.iter().for_each(|object| unsafe { object.store(value, 0) });
        }
    });
}
