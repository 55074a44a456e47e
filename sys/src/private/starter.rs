//! A generated library of a few hundred bytes, whose only purpose is timing.
//!
//! `dlopen` relocates a library and runs its constructors in one step, and the imports have to
//! be rebound in between. The starter depends on the copy and is marked `DF_1_INITFIRST`, so the
//! loader calls the starter's one constructor at just that moment.

use super::layout::MACHINE;
use object::elf;
use std::ffi::CStr;

const HEADER: u64 = 64;
const SEGMENT: u64 = 56;
const DYNAMIC: u64 = HEADER + 3 * SEGMENT;
const DYNAMIC_ENTRIES: u64 = 9;
const CONSTRUCTOR: u64 = DYNAMIC + 16 * DYNAMIC_ENTRIES;
const SYMBOLS: u64 = CONSTRUCTOR + 8;
const SYMBOL: u64 = 24;
const STRINGS: u64 = SYMBOLS + SYMBOL;

/// The bytes of a library that needs `library` and calls `constructor` before anything else.
pub(super) fn build(library: &CStr, constructor: extern "C" fn()) -> Vec<u8> {
    let strings = [b"\0", library.to_bytes_with_nul()].concat();
    let length = STRINGS + strings.len() as u64;
    let words = |out: &mut Vec<u8>, words: &[u64]| {
        out.extend(words.iter().flat_map(|word| word.to_le_bytes()));
    };

    let mut out = elf::ELFMAG.to_vec();
    out.extend([elf::ELFCLASS64, elf::ELFDATA2LSB, elf::EV_CURRENT]);
    out.resize(16, 0);
    out.extend(elf::ET_DYN.to_le_bytes());
    out.extend(MACHINE.to_le_bytes());
    out.extend(u32::from(elf::EV_CURRENT).to_le_bytes());
    words(&mut out, &[0, HEADER, 0]); // entry point, segment table, section table
    out.extend(0u32.to_le_bytes()); // flags
    out.extend([HEADER as u16, SEGMENT as u16, 3, 0, 0, 0].iter().flat_map(|n| n.to_le_bytes()));

    for (kind, start, size, alignment) in [
        (elf::PT_LOAD, 0, length, super::page_size() as u64),
        (elf::PT_DYNAMIC, DYNAMIC, 16 * DYNAMIC_ENTRIES, 8),
        // Without this one the loader would make every stack executable.
        (elf::PT_GNU_STACK, 0, 0, 16),
    ] {
        out.extend(kind.to_le_bytes());
        out.extend((elf::PF_R | elf::PF_W).to_le_bytes());
        words(&mut out, &[start, start, start, size, size, alignment]);
    }

    let dynamic: [(u32, u64); DYNAMIC_ENTRIES as usize] = [
        (elf::DT_NEEDED, 1),
        (elf::DT_FLAGS_1, elf::DF_1_INITFIRST.into()),
        (elf::DT_INIT_ARRAY, CONSTRUCTOR),
        (elf::DT_INIT_ARRAYSZ, 8),
        (elf::DT_SYMTAB, SYMBOLS),
        (elf::DT_SYMENT, SYMBOL),
        (elf::DT_STRTAB, STRINGS),
        (elf::DT_STRSZ, strings.len() as u64),
        (elf::DT_NULL, 0),
    ];
    for (tag, value) in dynamic {
        words(&mut out, &[tag.into(), value]);
    }
    // An absolute address in this process, so it needs no relocation.
    words(&mut out, &[constructor as usize as u64]);
    out.resize(STRINGS as usize, 0); // the null symbol
    out.extend(strings);
    out
}
