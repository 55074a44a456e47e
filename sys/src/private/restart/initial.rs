//! The state of a copy before its constructors, and putting that back.

use super::super::load::Placed;
use super::super::pages;
use super::hooks::{self, ThreadLocals};
use super::imports::{damaged, imports};
use object::read::elf::{Dyn, ElfFile64, ProgramHeader};
use object::{LittleEndian as Le, elf};
use std::ffi::{c_char, c_int};
use std::ops::Range;
use std::path::Path;

/// What the library's file says. Addresses are relative to where it is loaded.
#[derive(Default)]
pub(super) struct Plan {
    writable: Vec<Range<usize>>,
    /// The pages of its data, but for those that the loader reads in every search for a symbol.
    data: Vec<Range<usize>>,
    size: usize,
    /// The pages that the loader makes read-only.
    relro: Range<usize>,
    /// Each import's slot, and the hook that replaces it.
    overrides: Vec<(usize, usize)>,
    init: Option<usize>,
    init_array: (usize, usize),
    /// The initial values of the thread-local segment, and its whole size.
    thread_locals: (Range<usize>, usize),
}

#[derive(Default)]
pub(super) struct InitialState {
    pages: Vec<(usize, Vec<u8>)>,
    constructors: Vec<usize>,
    pub image: Range<usize>,
    /// The pages of its data, each with its protection.
    pub data: Vec<(Range<usize>, c_int)>,
}

impl Plan {
    /// The error completes a sentence that begins with the library's name.
    pub fn read(data: &[u8]) -> Result<Plan, String> {
        let file = ElfFile64::<Le>::parse(data).map_err(damaged)?;
        let (mut plan, mut dynamic) = (Plan::default(), 0..0);
        for segment in file.elf_program_headers() {
            let (start, size) = (segment.p_vaddr(Le) as usize, segment.p_memsz(Le) as usize);
            plan.size = plan.size.max(start + size);
            match segment.p_type(Le) {
                elf::PT_DYNAMIC => dynamic = pages(start, size),
                elf::PT_LOAD if segment.p_flags(Le) & elf::PF_W != 0 => {
                    plan.writable.push(start..start + size);
                }
                elf::PT_GNU_RELRO => {
                    plan.relro = pages(start, 0).start..pages(start + size, 0).start
                }
                elf::PT_TLS => {
                    plan.thread_locals = (start..start + segment.p_filesz(Le) as usize, size);
                }
                _ => {}
            }
            for entry in segment.dynamic(Le, data).map_err(damaged)?.unwrap_or_default() {
                let value = entry.d_val(Le) as usize;
                match entry.tag32(Le) {
                    Some(elf::DT_INIT) => plan.init = Some(value),
                    Some(elf::DT_INIT_ARRAY) => plan.init_array.0 = value,
                    Some(elf::DT_INIT_ARRAYSZ) => plan.init_array.1 = value / size_of::<usize>(),
                    _ => {}
                }
            }
        }
        for whole in plan.writable.iter().map(|it| pages(it.start, it.len())) {
            let mut edges = [dynamic.start, dynamic.end, plan.relro.end, whole.start, whole.end]
                .map(|edge| edge.clamp(whole.start, whole.end));
            edges.sort_unstable();
            let parts = edges.windows(2).map(|pair| pair[0]..pair[1]);
            plan.data.extend(parts.filter(|it| !it.is_empty() && !dynamic.contains(&it.start)));
        }
        // What the loader makes read-only can never change.
        let relro = &plan.relro;
        for range in plan.writable.iter_mut().filter(|range| relro.contains(&range.start)) {
            range.start = relro.end.min(range.end);
        }
        for (slot, name) in imports(data)? {
            plan.overrides.extend(hooks::address(name).map(|hook| (slot, hook)));
        }
        Ok(plan)
    }

    /// Rebinds the imports that differ from an ordinary copy's, and saves the result.
    ///
    /// # Safety
    /// The copy must be of this plan's file, relocated, and writable in all its slots.
    pub unsafe fn prepare(&self, placed: &Placed<'_>, path: &Path) -> InitialState {
        let base = placed.base;
        // SAFETY: passed on to the caller; every address lies in one of the copy's segments.
        unsafe {
            let bytes = |range: &Range<usize>| {
                std::slice::from_raw_parts((base + range.start) as *const u8, range.len()).to_vec()
            };
            for &(slot, hook) in &self.overrides {
                ((base + slot) as *mut usize).write_unaligned(hook);
            }
            let data = |it: &Range<usize>| {
                let write = if self.relro.contains(&it.start) { 0 } else { libc::PROT_WRITE };
                (base + it.start..base + it.end, libc::PROT_READ | write)
            };
            let (values, size) = &self.thread_locals;
            hooks::serve(placed, path, ThreadLocals { values: bytes(values), size: *size });
            let (array, count) = self.init_array;
            let listed = (0..count).map(|at| ((base + array) as *const usize).add(at).read());
            InitialState {
                pages: self.writable.iter().map(|it| (base + it.start, bytes(it))).collect(),
                constructors: self.init.map(|init| base + init).into_iter().chain(listed).collect(),
                image: base..base + self.size,
                data: self.data.iter().map(data).collect(),
            }
        }
    }
}

impl InitialState {
    /// Puts the pages back, and runs the constructors as the loader would.
    ///
    /// # Safety
    /// No thread may be inside the copy.
    pub unsafe fn restore(&self) {
        type Constructor = unsafe extern "C" fn(c_int, *const *const c_char, *const *const c_char);
        let empty_list = [std::ptr::null()];
        hooks::outdate_thread_locals();
        // SAFETY: the addresses are those of the copy, which is never unloaded.
        unsafe {
            for (start, saved) in &self.pages {
                (*start as *mut u8).copy_from_nonoverlapping(saved.as_ptr(), saved.len());
            }
            for &address in &self.constructors {
                let constructor = std::mem::transmute::<usize, Constructor>(address);
                constructor(0, empty_list.as_ptr(), empty_list.as_ptr());
            }
        }
    }
}
