//! Reading which functions a library imports.

use object::read::elf::ElfFile64;
use object::{LittleEndian as Le, Object, ObjectSymbol, ObjectSymbolTable};
use object::{RelocationFlags, RelocationTarget, elf};

/// Ways of reaching thread-local data that do not call `__tls_get_addr`, and so cannot be hooked.
#[cfg(target_arch = "x86_64")]
const DIRECT_THREAD_LOCALS: [u32; 2] = [elf::R_X86_64_TPOFF64, elf::R_X86_64_TLSDESC];
#[cfg(target_arch = "aarch64")]
const DIRECT_THREAD_LOCALS: [u32; 2] = [elf::R_AARCH64_TLS_TPREL, elf::R_AARCH64_TLSDESC];

pub(super) fn damaged(error: object::Error) -> String {
    format!("has damaged tables ({error})")
}

/// The slot and the name of each of a library's imports.
pub(super) fn imports(data: &[u8]) -> Result<Vec<(usize, &[u8])>, String> {
    let (file, mut imports) = (ElfFile64::<Le>::parse(data).map_err(damaged)?, Vec::new());
    let symbols = file.dynamic_symbol_table().ok_or("has no table of symbols")?;
    for (slot, relocation) in file.dynamic_relocations().into_iter().flatten() {
        if let RelocationFlags::Elf { r_type } = relocation.flags()
            && DIRECT_THREAD_LOCALS.contains(&r_type)
        {
            return Err("has thread-local data that cannot be set back".into());
        }
        if let RelocationTarget::Symbol(index) = relocation.target()
            && let symbol = symbols.symbol_by_index(index).map_err(damaged)?
            && symbol.is_undefined()
        {
            imports.push((slot as usize, symbol.name_bytes().map_err(damaged)?));
        }
    }
    Ok(imports)
}
