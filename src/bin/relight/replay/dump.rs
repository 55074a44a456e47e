//! Finding the faulty thread in a core dump. That is an ELF file whose sections are tables, as
//! `cudacoredump.h` describes. Each table belongs to one row of another: threads to a warp, warps
//! to a block. Later drivers make the rows longer.

use super::lines;
use super::place::Place;
use crate::output::Fallible;
use object::elf::{FileHeader64, SHT_LOUSER, SectionHeader64};
use object::read::elf::{FileHeader, SectionHeader};
use object::{LittleEndian as Le, SectionIndex};

const RELOCATED_IMAGE: u32 = SHT_LOUSER + 7;
const MULTIPROCESSORS: u32 = SHT_LOUSER + 11;
const THREADS: u32 = SHT_LOUSER + 15;

// Where the fields lie in their rows.
const THREAD_PC: usize = 0;
const THREAD_INDEX: usize = 20;
const THREAD_EXCEPTION: usize = 32;
const WARP_ERROR_PC: usize = 0;
const WARP_HAS_ERROR_PC: usize = 24;
const BLOCK_INDEX: usize = 8;
const MULTIPROCESSOR_HAS_ERROR_PC: usize = 12;
const MULTIPROCESSOR_ERROR_PC: usize = 16;

type Section = SectionHeader64<Le>;

fn word(row: &[u8], at: usize) -> Option<u32> {
    row.get(at..)?.first_chunk().copied().map(u32::from_le_bytes)
}

fn address(row: &[u8], at: usize) -> Option<u64> {
    row.get(at..)?.first_chunk().copied().map(u64::from_le_bytes)
}

fn index(row: &[u8], at: usize) -> Option<[u32; 3]> {
    Some([word(row, at)?, word(row, at + 4)?, word(row, at + 8)?])
}

fn is_set(row: &[u8], at: usize) -> bool {
    word(row, at).is_some_and(|value| value != 0)
}

pub(super) fn find_fault(dump: &[u8]) -> Fallible<Place> {
    let sections = FileHeader64::<Le>::parse(dump).and_then(|header| header.sections(Le, dump));
    let sections = sections.map_err(|error| format!("the core dump is damaged ({error})"))?;
    let of_type = |wanted| sections.iter().filter(move |section| section.sh_type(Le) == wanted);
    let rows = |section: &Section| {
        section
            .data(Le, dump)
            .unwrap_or_default()
            .chunks_exact(section.sh_entsize(Le).max(1) as usize)
    };
    let parent = |section: &Section| {
        let table = sections.section(SectionIndex(section.sh_link(Le) as usize)).ok()?;
        Some((table, rows(table).nth(section.sh_info(Le) as usize)?))
    };
    // A warp runs on a little after its fault, so its own note of the place is the better one.
    let faulty = of_type(THREADS).filter_map(|threads| {
        let (warps, warp) = parent(threads)?;
        let error_pc = address(warp, WARP_ERROR_PC).filter(|_| is_set(warp, WARP_HAS_ERROR_PC));
        let thread = rows(threads).find(|row| is_set(row, THREAD_EXCEPTION));
        let thread = thread.or_else(|| error_pc.and(rows(threads).next()))?;
        let (block, pc) =
            (index(parent(warps)?.1, BLOCK_INDEX)?, error_pc.or(address(thread, THREAD_PC)));
        Some((Some(block), Some(index(thread, THREAD_INDEX)?), pc?))
    });
    // The faulty warp may even have ended, and then only its multiprocessor knows.
    let ended = of_type(MULTIPROCESSORS)
        .flat_map(rows)
        .filter(|row| is_set(row, MULTIPROCESSOR_HAS_ERROR_PC));
    let mut ended =
        ended.filter_map(|row| Some((None, None, address(row, MULTIPROCESSOR_ERROR_PC)?)));
    let (block, thread, pc) =
        faulty.min().or_else(|| ended.next()).ok_or("the core dump names no faulty thread")?;
    let mut images = of_type(RELOCATED_IMAGE).filter_map(|section| section.data(Le, dump).ok());
    let (file, line) = images.find_map(|image| lines::find(image, pc)).unzip();
    Ok(Place { file, line, block, thread })
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    const CODE: u64 = 0x7F00_0000_0000;

    /// A section's type, its parent's number with its row there, and its own rows.
    type Table = (u32, [u32; 2], Vec<Vec<u8>>);

    fn elf(sections: &[Table]) -> Vec<u8> {
        let names = (object::elf::SHT_STRTAB, [0; 2], vec![b"\0.debug_line\0".to_vec()]);
        let (mut file, mut table) = (b"\x7fELF\x02\x01\x01".to_vec(), vec![0; 64]);
        file.resize(64, 0);
        for (kind, [link, info], rows) in sections.iter().chain([&names]) {
            let (bytes, name) = (rows.concat(), u32::from(*kind == object::elf::SHT_PROGBITS));
            let (start, parent) = (file.len() as u64, u64::from(*link) | u64::from(*info) << 32);
            let head = u64::from(name) | u64::from(*kind) << 32;
            let header = [head, 0, 0, start, bytes.len() as u64, parent, 1, rows[0].len() as u64];
            table.extend(header.iter().flat_map(|it| it.to_le_bytes()));
            file.extend(bytes);
        }
        let (start, count) = (file.len() as u64, sections.len() as u8 + 2);
        file[40..48].copy_from_slice(&start.to_le_bytes());
        file[58..64].copy_from_slice(&[64, 0, count, 0, count - 1, 0]);
        [file, table].concat()
    }

    /// Line 3 of `/src/k.py` is at `CODE`, and line 5 is the 16 bytes from 16 on.
    fn image() -> Vec<u8> {
        let header = b"\x01\x01\xfb\x0e\x0a\0\x01\x01\x01\x01\0\0\0\x01/src\0\0k.py\0\x01\0\0\0";
        let rows = b"\x03\x02\x01\x02\x10\x03\x02\x01\x02\x10\0\x01\x01";
        let length = (header.len() as u32).to_le_bytes();
        let program =
            [&[2, 0], &length[..], header, b"\0\x09\x02", &CODE.to_le_bytes(), rows].concat();
        let unit = [&(program.len() as u32).to_le_bytes(), &program[..]].concat();
        elf(&[(object::elf::SHT_PROGBITS, [0; 2], vec![unit])])
    }

    fn row(fields: &[(usize, u64)]) -> Vec<u8> {
        let mut row = vec![0; 56];
        fields.iter().for_each(|&(at, it)| row[at..at + 8].copy_from_slice(&it.to_le_bytes()));
        row
    }

    fn dump(is_warp_alive: bool) -> Vec<u8> {
        let processor =
            row(&[(MULTIPROCESSOR_HAS_ERROR_PC, 1), (MULTIPROCESSOR_ERROR_PC, CODE + 16)]);
        let warp = row(&[(WARP_ERROR_PC, CODE + 16), (WARP_HAS_ERROR_PC, 1)]);
        let thread = |x, exception| {
            row(&[(THREAD_PC, CODE), (THREAD_INDEX, x), (THREAD_EXCEPTION, exception)])
        };
        let sections = [
            (RELOCATED_IMAGE, [0; 2], vec![image()]),
            (MULTIPROCESSORS, [0; 2], vec![row(&[]), processor]),
            (SHT_LOUSER + 13, [2, 1], vec![row(&[(BLOCK_INDEX, 1)]), row(&[(BLOCK_INDEX, 5)])]),
            (SHT_LOUSER + 14, [3, 1], vec![row(&[]), warp]),
            (THREADS, [4, 0], vec![thread(0, 0)]),
            (THREADS, [4, 1], vec![thread(36, 0), thread(37, 14)]),
        ];
        elf(&sections[..if is_warp_alive { 6 } else { 2 }])
    }

    #[test]
    fn the_line_is_found_and_the_thread_too_unless_its_warp_has_ended() {
        let line = || Place { file: Some("/src/k.py".into()), line: Some(5), ..Place::default() };
        assert_eq!(find_fault(&dump(false)).unwrap(), line());
        let whole = Place { block: Some([5, 0, 0]), thread: Some([37, 0, 0]), ..line() };
        assert_eq!(find_fault(&dump(true)).unwrap(), whole);
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(5000))]
        #[test]
        fn a_damaged_dump_gives_a_place_or_an_error(
            edits in prop::collection::vec((any::<prop::sample::Index>(), prop_oneof![Just(0), Just(255), any::<u8>()]), 1..12),
            cut in prop::option::weighted(0.1, any::<prop::sample::Index>()),
        ) {
            let mut bytes = dump(true);
            edits.iter().for_each(|(at, byte)| *at.get_mut(&mut bytes) = *byte);
            bytes.truncate(cut.map_or(usize::MAX, |at| at.index(bytes.len())));
            prop_assert!(find_fault(&bytes).err().is_none_or(|it| it.to_string().contains("core dump")));
        }
    }
}
