//! Copying the image and the options of a module or a library, which need not outlast the call.

use crate::carried::code::Source;
use crate::driver::types::*;
use object::LittleEndian as Le;
use object::elf::{ELFMAG, FileHeader64, SHT_NOBITS, SectionHeader64};
use relight_sys::tile_ir;
use relight_sys::types::CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES;
use std::ffi::CStr;
use std::sync::Arc;

/// The first words of a fat binary and of its wrapper, from the toolkit's `fatbinary_section.h`.
const FAT_BINARY: [u8; 4] = 0xBA55_ED50_u32.to_le_bytes();
const WRAPPER: [u8; 4] = 0x4662_43B1_u32.to_le_bytes();
const TILE_IR: [u8; 4] = *tile_ir::MAGIC.first_chunk().unwrap();

/// A copy, or what stands in the way of one.
pub type Copying<T> = Result<T, &'static str>;

/// The length of an image, which the driver's functions are not told.
///
/// # Safety
/// The driver must have accepted it.
unsafe fn length_of(start: *const u8) -> Option<usize> {
    // SAFETY: passed on to the caller; the headers of an image that loads lie within it.
    unsafe {
        match start.cast::<[u8; 4]>().read() {
            FAT_BINARY => {
                let header = usize::from(start.add(6).cast::<u16>().read_unaligned());
                Some(start.add(8).cast::<usize>().read_unaligned().saturating_add(header))
            }
            ELFMAG => {
                let header = &*start.cast::<FileHeader64<Le>>();
                let (table, count) =
                    (header.e_shoff.get(Le) as usize, header.e_shnum.get(Le).into());
                let sections: &[SectionHeader64<Le>] =
                    std::slice::from_raw_parts(start.add(table).cast(), count);
                let stored = sections.iter().filter(|it| it.sh_type.get(Le) != SHT_NOBITS);
                let ends = stored.map(|it| (it.sh_offset.get(Le) + it.sh_size.get(Le)) as usize);
                let segments =
                    usize::from(header.e_phnum.get(Le)) * usize::from(header.e_phentsize.get(Le));
                let tables =
                    [table + size_of_val(sections), header.e_phoff.get(Le) as usize + segments];
                ends.chain(tables).max().filter(|_| count > 0)
            }
            TILE_IR => tile_ir::length(|at| Some(start.add(at).read())),
            [0x7F, ..] => None,
            _ => Some(CStr::from_ptr(start.cast()).count_bytes()),
        }
    }
}

/// Whether the contents of a file can be passed as an image, which the driver then trusts to be
/// as long as its headers say.
pub fn is_whole(file: &[u8]) -> bool {
    use object::read::elf::{FileHeader, SectionHeader};
    let elf_is_whole = || {
        let header = FileHeader64::<Le>::parse(file).ok()?;
        header.program_headers(Le, file).ok()?;
        Some(header.section_headers(Le, file).ok()?.iter().all(|it| it.data(Le, file).is_ok()))
    };
    match file.first_chunk() {
        None | Some(&WRAPPER) => false,
        Some(&ELFMAG) => elf_is_whole() == Some(true),
        Some(&FAT_BINARY) => {
            // SAFETY: the header is there.
            file.len() >= 16 && unsafe { length_of(file.as_ptr()) } <= Some(file.len())
        }
        Some(&TILE_IR) => tile_ir::length(|at| file.get(at).copied()).is_some(),
        Some([first, ..]) => *first != 0x7F,
    }
}

/// An aligned copy of `bytes`, followed by zeros.
fn aligned(bytes: &[u8]) -> Box<[u64]> {
    let mut copy = vec![0u64; bytes.len() / 8 + 1].into_boxed_slice();
    // SAFETY: the copy is longer than the bytes.
    unsafe { copy.as_mut_ptr().cast::<u8>().copy_from(bytes.as_ptr(), bytes.len()) };
    copy
}

/// An image that lasts for as long as its code is loaded.
pub struct Image {
    start: Pointer,
    _copies: Vec<Box<[u64]>>,
}

impl Image {
    /// One that the program has promised to keep.
    pub fn borrowed(start: Pointer) -> Image {
        Image { start, _copies: Vec::new() }
    }

    /// # Safety
    /// The driver must have accepted the image.
    pub unsafe fn copy(start: Pointer) -> Copying<Image> {
        // SAFETY: passed on to the caller.
        unsafe {
            let copy = |start: usize| {
                let length = length_of(start as _).ok_or("an image whose length cannot be told")?;
                Ok(aligned(std::slice::from_raw_parts(start as *const u8, length)))
            };
            let copies = if (start.0 as *const [u8; 4]).read() != WRAPPER {
                vec![copy(start.0)?]
            // A later version of the wrapper lists more images. Only the linker makes those, as data
            // of the program that unloads them before it goes.
            } else if let [head, image, _] = (start.0 as *const [u64; 3]).read_unaligned()
                && head >> 32 == 1
            {
                let image = copy(image as usize)?;
                vec![[head, image.as_ptr() as u64, 0].into(), image]
            } else {
                return Ok(Image::borrowed(start));
            };
            Ok(Image { start: Pointer(copies[0].as_ptr() as usize), _copies: copies })
        }
    }

    pub fn start(&self) -> Pointer {
        self.start
    }
}

impl Source for Image {
    fn bytes(&self) -> Option<&[u8]> {
        // SAFETY: the driver has accepted the image, which lasts as long as this value.
        unsafe {
            let start = match (self.start.0 as *const [u8; 4]).read() {
                WRAPPER => (self.start.0 as *const *const u8).add(1).read_unaligned(),
                _ => self.start.0 as *const u8,
            };
            Some(std::slice::from_raw_parts(start, length_of(start)?))
        }
    }
}

/// The options of a load as the driver takes them: their names, their values and their count.
pub type Listed = (In<u32>, In<Pointer>, u32);

/// A copy of a list of options.
#[derive(Clone, Default)]
pub struct Options {
    names: Vec<u32>,
    /// A list of values may be null where no option needs one.
    values: Option<Vec<Pointer>>,
    table: Option<Arc<[usize; 4]>>,
}

impl Options {
    /// This must come before the call, since the driver writes to some values.
    ///
    /// # Safety
    /// Each list must be null or have `count` items.
    pub unsafe fn read(names: In<u32>, values: In<Pointer>, count: u32) -> Options {
        // SAFETY: passed on to the caller.
        let (names, listed) = unsafe { (names.list(count as usize), values.list(count as usize)) };
        Options {
            names: names.into(),
            values: (!values.is_null()).then(|| listed.into()),
            table: None,
        }
    }

    fn value_of(&mut self, name: u32) -> Option<&mut Pointer> {
        let at = self.names.iter().position(|&known| known == name)?;
        self.values.as_mut()?.get_mut(at).filter(|value| value.0 != 0)
    }

    /// Takes out the options that `is_unwanted` picks by name.
    pub fn without(mut self, is_unwanted: impl Fn(u32) -> bool) -> Options {
        let mut names = self.names.iter();
        self.values
            .iter_mut()
            .for_each(|it| it.retain(|_| names.next().is_some_and(|&it| !is_unwanted(it))));
        self.names.retain(|&name| !is_unwanted(name));
        self
    }

    /// Whether the program promises to keep a library's image for as long as the library.
    pub fn preserves_image(&mut self) -> bool {
        self.value_of(CU_LIBRARY_BINARY_IS_PRESERVED).is_some()
    }

    /// The compiler's options for a replay, which asks for no log and no time.
    pub fn for_compiler(self) -> Copying<Options> {
        let lists = [
            CU_JIT_GLOBAL_SYMBOL_NAMES,
            CU_JIT_REFERENCED_KERNEL_NAMES,
            CU_JIT_REFERENCED_VARIABLE_NAMES,
        ];
        if self.names.iter().any(|name| lists.contains(name)) {
            return Err("code that was compiled with a list of symbols");
        }
        Ok(self.without(|name| {
            (CU_JIT_WALL_TIME..=CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES).contains(&name)
        }))
    }

    /// A library's own options for a replay.
    ///
    /// # Safety
    /// The driver must have accepted them.
    pub unsafe fn for_library(mut self) -> Options {
        let keep = |value: &mut Pointer| {
            // SAFETY: that option's value points to two addresses and two sizes.
            let table = Arc::new(unsafe { (value.0 as *const [usize; 4]).read() });
            *value = (&*table).pass();
            table
        };
        self.table = self.value_of(CU_LIBRARY_HOST_UNIVERSAL_FUNCTION_AND_DATA_TABLE).map(keep);
        self
    }

    /// The result points into this value, which the driver may change.
    pub fn listed(&mut self) -> Listed {
        let values = self.values.as_mut().map_or(In::NULL, |values| (&mut values[..]).pass());
        ((&self.names[..]).pass(), values, self.names.len() as u32)
    }
}
