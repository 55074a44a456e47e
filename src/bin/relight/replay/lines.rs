//! From an instruction's address to its source line, by a relocated image's DWARF.

use gimli::{DebugLine, DebugLineOffset, LittleEndian};
use object::read::elf::ElfFile64;
use object::{Object, ObjectSection};
use std::path::PathBuf;

/// `-lineinfo` writes line programs and no units that would point to them, so all are read in turn.
pub fn find(image: &[u8], address: u64) -> Option<(String, u64)> {
    let image = ElfFile64::<object::LittleEndian>::parse(image).ok()?;
    let programs = DebugLine::new(image.section_by_name(".debug_line")?.data().ok()?, LittleEndian);
    let mut offset = 0;
    while let Ok(program) = programs.program(DebugLineOffset(offset), 8, None, None) {
        let header = program.header();
        offset += header.unit_length() + usize::from(header.format().initial_length_size());
        let (mut rows, mut before) = (program.rows(), None::<gimli::LineRow>);
        while let Ok(Some((header, &row))) = rows.next_row() {
            // Of several rows for one address the last is that of the innermost inlined function.
            if let Some(found) =
                before.filter(|it| (it.address()..row.address()).contains(&address))
            {
                let file = found.file(header)?;
                let text = |value| match value {
                    gimli::AttributeValue::String(text) => {
                        Some(gimli::EndianSlice::to_string_lossy(&text).into_owned())
                    }
                    _ => None,
                };
                let path: PathBuf = file
                    .directory(header)
                    .and_then(text)
                    .into_iter()
                    .chain(text(file.path_name()))
                    .collect();
                return Some((path.to_string_lossy().into(), found.line()?.get()));
            }
            before = Some(row).filter(|row| !row.end_sequence());
        }
    }
    None
}
