//! What a library's file says about itself, and whether a private copy of it can be retired.

use super::{hooks, pages};
use memmap2::Mmap;
use object::elf;
use object::read::elf::{Dyn, FileHeader, ProgramHeader, Rela, SectionHeader, Sym};
use object::{LittleEndian as Le, SymbolIndex};
use std::ffi::CStr;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::Path;

const LE: Le = Le;
type Header = elf::FileHeader64<Le>;

#[cfg(target_arch = "x86_64")]
mod arch {
    use object::elf::*;
    pub const MACHINE: u16 = EM_X86_64;
    pub const ADDRESS: [u32; 3] = [R_X86_64_64, R_X86_64_GLOB_DAT, R_X86_64_JUMP_SLOT];
    pub const INDIRECT: u32 = R_X86_64_IRELATIVE;
}
#[cfg(target_arch = "aarch64")]
mod arch {
    use object::elf::*;
    pub const MACHINE: u16 = EM_AARCH64;
    pub const ADDRESS: [u32; 3] = [R_AARCH64_ABS64, R_AARCH64_GLOB_DAT, R_AARCH64_JUMP_SLOT];
    pub const INDIRECT: u32 = R_AARCH64_IRELATIVE;
}
pub(super) use arch::MACHINE;

/// Dependencies that hold no driver state. Any other would be shared between the copies.
const SYSTEM_LIBRARIES: &[&str] = &[
    "libc.so",
    "libm.so",
    "libdl.so",
    "libpthread.so",
    "librt.so",
    "libutil.so",
    "libgcc_s.so",
    "ld-linux",
];

/// A library's file, mapped for reading.
pub(super) struct Mapped {
    pub file: File,
    pub bytes: Mmap,
}

impl Mapped {
    pub fn open(path: &Path) -> io::Result<Mapped> {
        let file = File::open(path)?;
        // SAFETY: installers replace a library's file and do not write into it, which the
        // system's loader relies on too.
        Ok(Mapped { bytes: unsafe { Mmap::map(&file) }?, file })
    }
}

/// A read-only segment. It is mapped straight from the installed file.
pub(super) struct Segment {
    pub pages: Range<usize>,
    pub offset: usize,
    pub protection: i32,
}

/// What an address slot of the copy must point at.
pub(super) enum Target {
    Hook(usize),
    /// The copy's own definition, which a globally loaded system copy would otherwise take over.
    Own(usize),
}

#[derive(Default)]
pub(super) struct Layout {
    pub read_only: Vec<Segment>,
    /// The parts of the file that the loader reads before it runs any of the library's code.
    pub loader_parts: Vec<Range<usize>>,
    pub slots: Vec<(usize, Target)>,
    /// Pages that the loader makes read-only after relocation.
    pub relro: Range<usize>,
    /// The length of the library in memory.
    pub size: usize,
    /// Where it wants the libraries that it opens looked for: its `DT_RPATH` and its `DT_RUNPATH`.
    pub rpath: Vec<u8>,
    pub runpath: Vec<u8>,
}

/// Checks that `path` is a whole shared library for this processor.
pub(crate) fn check_complete(path: &Path) -> Result<(), String> {
    let mapped = Mapped::open(path).map_err(|error| format!("cannot be read: {error}"))?;
    header(&mapped.bytes).map(drop)
}

/// Whether the library at `path` defines the symbol `name`. None of its code runs.
pub(crate) fn defines(path: &Path, name: &CStr) -> bool {
    let look = |data: &[u8]| {
        let sections = header(data).ok()?.0.sections(LE, data).ok()?;
        let symbols = sections.symbols(LE, data, elf::SHT_DYNSYM).ok()?;
        let mut defined = symbols.iter().filter(|symbol| !symbol.is_undefined(LE));
        Some(defined.any(|symbol| symbols.symbol_name(LE, symbol) == Ok(name.to_bytes())))
    };
    path.is_file() && Mapped::open(path).is_ok_and(|mapped| look(&mapped.bytes) == Some(true))
}

fn header(data: &[u8]) -> Result<(&Header, &[elf::ProgramHeader64<Le>]), String> {
    let truncated = || format!("is truncated: it ends after {} bytes", data.len());
    if !data.starts_with(&elf::ELFMAG[..data.len().min(4)]) {
        return Err("is not a shared library".into());
    }
    if data.len() < size_of::<Header>() {
        return Err(truncated());
    }
    let header = Header::parse(data)
        .ok()
        .filter(|header| header.is_little_endian() && header.e_machine(LE) == MACHINE)
        .ok_or("is a library for another processor")?;
    let segments = header.program_headers(LE, data).map_err(|_| truncated())?;
    if segments.iter().any(|segment| segment.data(LE, data).is_err()) {
        return Err(truncated());
    }
    Ok((header, segments))
}

fn span((start, length): (u64, u64)) -> Range<usize> {
    start as usize..start.saturating_add(length) as usize
}

impl Layout {
    /// The error completes a sentence that begins with the library's name.
    pub fn read(data: &[u8]) -> Result<Layout, String> {
        let (header, segments) = header(data)?;
        let mut layout = Layout::default();
        layout.loader_parts.push(0..size_of::<Header>());
        layout.loader_parts.push(span((header.e_phoff(LE), size_of_val(segments) as u64)));
        let writable = layout.read_segments(segments)?;
        layout.read_sections(header, data).map_err(|refusal| refusal.0)?;
        if !layout.slots.iter().all(|(slot, _)| writable.iter().any(|w| w.contains(slot))) {
            return Err("has relocations in read-only memory".into());
        }
        if layout.loader_parts.iter().any(|part| part.end > data.len()) {
            return Err("has tables that lie outside its file".into());
        }
        Ok(layout)
    }

    /// Returns the writable pages.
    fn read_segments(
        &mut self,
        segments: &[elf::ProgramHeader64<Le>],
    ) -> Result<Vec<Range<usize>>, String> {
        let mut writable = Vec::new();
        for segment in segments {
            let (address, length) = (segment.p_vaddr(LE) as usize, segment.p_memsz(LE) as usize);
            let flags = segment.p_flags(LE);
            self.size = self.size.max(address.saturating_add(length));
            match segment.p_type(LE) {
                elf::PT_LOAD if flags & elf::PF_W != 0 => {
                    writable.push(pages(address, length));
                    self.loader_parts.push(span(segment.file_range(LE)));
                }
                elf::PT_LOAD if segment.p_filesz(LE) != segment.p_memsz(LE) => {
                    return Err("has a read-only segment that is not all in its file".into());
                }
                elf::PT_LOAD => self.read_only.push(Segment {
                    pages: pages(address, length),
                    offset: pages(segment.p_offset(LE) as usize, 0).start,
                    protection: libc::PROT_READ
                        | if flags & elf::PF_X != 0 { libc::PROT_EXEC } else { 0 },
                }),
                elf::PT_GNU_RELRO => {
                    self.relro = pages(address, 0).start..pages(address + length, 0).start;
                }
                _ => {}
            }
        }
        let overlap = |a: &Range<usize>, b: &Range<usize>| a.start < b.end && b.start < a.end;
        if self.read_only.iter().any(|r| writable.iter().any(|w| overlap(&r.pages, w))) {
            return Err("has read-only and writable segments that share a page".into());
        }
        Ok(writable)
    }

    fn read_sections(&mut self, header: &Header, data: &[u8]) -> Result<(), Refusal> {
        let sections = header.sections(LE, data)?;
        let symbols = sections.symbols(LE, data, elf::SHT_DYNSYM)?;
        let Some((dynamic, _)) = sections.dynamic(LE, data)?.filter(|_| !symbols.is_empty()) else {
            return refuse("has no section table to find its imports in");
        };
        for entry in dynamic {
            match entry.tag32(LE) {
                Some(elf::DT_NEEDED) => {
                    let name = String::from_utf8_lossy(entry.string(LE, symbols.strings())?);
                    if !SYSTEM_LIBRARIES.iter().any(|known| name.starts_with(known)) {
                        return refuse(format!("depends on {name}, which copies would share"));
                    }
                }
                Some(elf::DT_RPATH) => self.rpath = entry.string(LE, symbols.strings())?.into(),
                Some(elf::DT_RUNPATH) => self.runpath = entry.string(LE, symbols.strings())?.into(),
                Some(elf::DT_TEXTREL) => return refuse("has relocations in its code"),
                Some(elf::DT_REL) => return refuse("has relocations without addends"),
                Some(elf::DT_FLAGS_1)
                    if entry.d_val(LE) & u64::from(elf::DF_1_NODELETE | elf::DF_1_INITFIRST)
                        != 0 =>
                {
                    return refuse("is linked with -z nodelete or -z initfirst");
                }
                _ => {}
            }
        }
        for symbol in symbols.iter() {
            let name = String::from_utf8_lossy(symbols.symbol_name(LE, symbol)?);
            if symbol.is_undefined(LE) && hooks::is_untrackable(&name) {
                return refuse(format!("imports {name}, whose effects cannot be given back"));
            }
            if !symbol.is_undefined(LE)
                && (symbol.st_type() == elf::STT_GNU_IFUNC
                    || symbol.st_bind() == elf::STB_GNU_UNIQUE)
            {
                return refuse(format!("defines {name} as an indirect or unique symbol"));
            }
        }
        for section in sections.iter() {
            if section.sh_flags(LE) & u64::from(elf::SHF_ALLOC) == 0 {
                continue;
            }
            if !matches!(section.sh_type(LE), elf::SHT_PROGBITS | elf::SHT_X86_64_UNWIND) {
                self.loader_parts.extend(section.file_range(LE).map(span));
            }
            for relocation in section.rela(LE, data)?.map_or(&[][..], |(table, _)| table) {
                let kind = relocation.r_type(LE, false);
                if kind == arch::INDIRECT {
                    return refuse("runs its own code while it is relocated");
                }
                if !arch::ADDRESS.contains(&kind) {
                    continue;
                }
                let symbol = symbols.symbol(SymbolIndex(relocation.r_sym(LE, false) as usize))?;
                let target = if symbol.is_undefined(LE) {
                    hooks::index_of(symbols.symbol_name(LE, symbol)?).map(Target::Hook)
                } else {
                    let value = symbol.st_value(LE).wrapping_add_signed(relocation.r_addend(LE));
                    Some(Target::Own(value as usize))
                };
                self.slots.extend(target.map(|t| (relocation.r_offset(LE) as usize, t)));
            }
        }
        Ok(())
    }
}

struct Refusal(String);

fn refuse<T>(reason: impl Into<String>) -> Result<T, Refusal> {
    Err(Refusal(reason.into()))
}

impl From<object::Error> for Refusal {
    fn from(error: object::Error) -> Refusal {
        Refusal(format!("has damaged tables ({error})"))
    }
}
