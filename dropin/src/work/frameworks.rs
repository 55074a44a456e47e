//! Recognizing the callers that an error would harm. Some parts of PyTorch ask about work without
//! wanting its results, and end the process on an error. cuDNN can repeat one after a recovery.

use crate::gate::threads::Thread;
use crate::locks::{Lock, Rank};
use object::read::elf::{FileHeader, Sym};
use object::{LittleEndian as Le, elf};
use relight_sys::hash::WordMap;
use std::ffi::{CStr, OsStr, c_int};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

/// The names of threads that do all their work for other threads.
const HELPERS: [&[u8]; 2] = [AUTOGRAD, b"pt_gloo_runloop"];
pub const AUTOGRAD: &[u8] = b"pt_autograd_";

/// The name of the thread that polls every collective until it has ended.
const WATCHDOG: &[u8] = b"pt_nccl_watchdg";

/// The classes that poll events to learn when memory can be used again, as their symbols name them.
const ALLOCATORS: [&str; 2] = ["DeviceCachingAllocator", "CachingHostAllocatorImpl"];

/// How the names of cuDNN's libraries begin.
const CUDNN: &[u8] = b"libcudnn";

/// Such a caller is this near to the call that it makes.
const MOST_FRAMES: usize = 24;

pub fn is_helper(thread: &Thread) -> bool {
    HELPERS.iter().any(|name| thread.name.starts_with(name))
}

/// Whether the present call only wants to know that the GPU no longer uses something. That is so
/// of lost work too. This walks the stack, so it is asked only when the call is about to fail.
#[cold]
pub fn is_bookkeeper(thread: &Thread) -> bool {
    thread.name.starts_with(WATCHDOG) || is_any_caller(is_allocator)
}

/// Whether the present call comes from one of cuDNN's libraries. This walks the stack too.
#[cold]
pub fn is_within_cudnn() -> bool {
    is_any_caller(|_, _, file| file.file_name().is_some_and(|it| it.as_bytes().starts_with(CUDNN)))
}

/// `is_wanted` gets each caller's instruction, and the base address and the file of its library.
fn is_any_caller(is_wanted: impl Fn(usize, usize, &Path) -> bool) -> bool {
    let mut frames = [std::ptr::null_mut(); MOST_FRAMES];
    // SAFETY: the list has room for that many.
    let count = unsafe { libc::backtrace(frames.as_mut_ptr(), MOST_FRAMES as c_int) };
    frames[..count as usize].iter().any(|&instruction| {
        // SAFETY: `dladdr` fills the record, for which zeros are valid, with a C string if it
        // succeeds. The library stays loaded, since it is on the stack.
        let (base, file) = unsafe {
            let mut info: libc::Dl_info = std::mem::zeroed();
            if libc::dladdr(instruction, &mut info) == 0 || info.dli_fname.is_null() {
                return false;
            }
            (info.dli_fbase as usize, CStr::from_ptr(info.dli_fname))
        };
        is_wanted(instruction as usize, base, Path::new(OsStr::from_bytes(file.to_bytes())))
    })
}

fn is_allocator(instruction: usize, base: usize, file: &Path) -> bool {
    /// The allocators' code in each library, by where that is loaded.
    static CODE: Lock<WordMap<usize, Arc<[Range<usize>]>>> = Lock::new(Rank::Leaf);
    let read = || allocators_in(file).unwrap_or_default().into();
    let code = CODE.lock().entry(base).or_insert_with(read).clone();
    code.iter().any(|code| code.contains(&(instruction - base)))
}

/// These functions are not exported, so they are looked for in the file's full table of symbols.
fn allocators_in(file: &Path) -> Option<Vec<Range<usize>>> {
    // SAFETY: the loader has this file mapped too, and relies on nobody writing into it.
    let data = &*unsafe { memmap2::Mmap::map(&std::fs::File::open(file).ok()?) }.ok()?;
    let sections = elf::FileHeader64::<Le>::parse(data).ok()?.sections(Le, data).ok()?;
    let symbols = sections.symbols(Le, data, elf::SHT_SYMTAB).ok()?;
    let is_allocators = |symbol: &&elf::Sym64<Le>| {
        let name = symbols.symbol_name(Le, symbol).map(String::from_utf8_lossy);
        name.is_ok_and(|name| ALLOCATORS.iter().any(|class| name.contains(class)))
    };
    let functions = symbols.iter().filter(|it| it.st_type() == elf::STT_FUNC).filter(is_allocators);
    let code =
        |it: &elf::Sym64<Le>| it.st_value(Le) as usize..(it.st_value(Le) + it.st_size(Le)) as usize;
    Some(functions.map(code).collect())
}
