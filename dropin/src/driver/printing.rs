//! Hearing failed assertions. The driver prints a line on standard error for each thread that fails
//! one, and tells nobody else. So its import of `stderr` is bound to a stream of ours, which keeps
//! the first line of each assertion, drops its repeats, and passes all other text on.

use crate::locks::{Lock, Rank};
use libc::FILE;
use object::read::elf::ElfFile64;
use object::{LittleEndian as Le, Object, ObjectSymbol, ObjectSymbolTable, RelocationTarget};
use relight::dropin::Assertion;
use relight_sys::Source;
use relight_sys::restart::{self, Restartable};
use std::ffi::{c_char, c_int, c_void};
use std::sync::OnceLock;

/// Further assertions of one fault are printed, and not kept.
const MOST_ASSERTIONS: usize = 16;
const LONGEST_LINE: usize = 1 << 16;

#[derive(Default)]
struct Heard {
    unfinished_line: Vec<u8>,
    assertions: Vec<Assertion>,
}

static HEARD: Lock<Heard> = Lock::new(Rank::Leaf);

/// glibc's `cookie_io_functions_t`.
#[repr(C)]
struct Functions {
    read: usize,
    write: unsafe extern "C" fn(*mut c_void, *const c_char, usize) -> isize,
    seek: usize,
    close: usize,
}

unsafe extern "C" {
    static stderr: *mut FILE;
    fn fopencookie(cookie: *mut c_void, mode: *const c_char, functions: Functions) -> *mut FILE;
}

/// The first assertion that has failed since the latest fault was over.
pub fn assertion() -> Option<Assertion> {
    HEARD.lock().assertions.first().cloned()
}

/// Whether an assertion would be heard, and none has been.
pub fn is_awaited() -> bool {
    matches!(BINDING.get(), Some(Some(_))) && HEARD.lock().assertions.is_empty()
}

pub fn clear() {
    HEARD.lock().assertions.clear();
}

impl Heard {
    /// Returns what is to be printed.
    fn hear(&mut self, text: &[u8]) -> Vec<u8> {
        let mut passed = Vec::new();
        for part in text.split_inclusive(|&byte| byte == b'\n') {
            self.unfinished_line.extend(part);
            if part.ends_with(b"\n") || self.unfinished_line.len() > LONGEST_LINE {
                let line = std::mem::take(&mut self.unfinished_line);
                if !self.is_repeat(&line) {
                    passed.extend(line);
                }
            }
        }
        passed
    }

    fn is_repeat(&mut self, line: &[u8]) -> bool {
        let Some(new) = Assertion::parse(&String::from_utf8_lossy(line)) else { return false };
        let is_same =
            |it: &&mut Assertion| (&it.file, it.line, &it.text) == (&new.file, new.line, &new.text);
        if let Some(known) = self.assertions.iter_mut().find(is_same) {
            known.threads += 1;
            return true;
        }
        if self.assertions.len() < MOST_ASSERTIONS {
            self.assertions.push(new);
        }
        false
    }
}

unsafe extern "C" fn write(_: *mut c_void, text: *const c_char, length: usize) -> isize {
    restart::uncancellable(|| {
        // SAFETY: the C library passes this many bytes, and its own stream is open.
        unsafe {
            let passed = HEARD.lock().hear(std::slice::from_raw_parts(text.cast(), length));
            libc::fwrite(passed.as_ptr().cast(), 1, passed.len(), stderr);
        }
    });
    length as isize
}

/// Our stream, and the places at which the driver keeps the address of the variable `stderr`.
struct Binding {
    stream: usize,
    slots: Vec<usize>,
}

static BINDING: OnceLock<Option<Binding>> = OnceLock::new();

fn prepare(copy: &'static Restartable) -> Option<Binding> {
    // SAFETY: the loader relies as well on nobody writing into the driver's file.
    let data = unsafe { memmap2::Mmap::map(&std::fs::File::open(copy.path()).ok()?) };
    let data = data.ok()?;
    let file = ElfFile64::<Le>::parse(&*data).ok()?;
    let symbols = file.dynamic_symbol_table()?;
    let wanted = symbols.symbols().find(|it| it.is_undefined() && it.name() == Ok("stderr"))?;
    let relocations = file.dynamic_relocations()?;
    let slots = relocations.filter(|it| it.1.target() == RelocationTarget::Symbol(wanted.index()));
    let slots = slots.map(|it| copy.image().start + it.0 as usize).collect();
    let functions = Functions { read: 0, write, seek: 0, close: 0 };
    // SAFETY: the mode is a C string, and a stream may lack the other functions.
    let stream = unsafe { fopencookie(std::ptr::null_mut(), c"w".as_ptr(), functions).as_mut() }?;
    // SAFETY: nothing has used the stream yet.
    unsafe { libc::setvbuf(stream, std::ptr::null_mut(), libc::_IONBF, 0) };
    Some(Binding { stream: std::ptr::from_mut(stream) as usize, slots })
}

/// Must follow the driver's load and each restart, before any thread is in it. If it does not work,
/// the driver prints as usual, and reports have no assertion.
pub fn listen(copy: &'static Restartable) {
    let Some(Binding { stream, slots }) = BINDING.get_or_init(|| prepare(copy)) else { return };
    let (variable, page) = (std::ptr::from_ref(stream) as usize, rustix::param::page_size());
    for &slot in slots {
        // The page that the loader reads is not listed. It is left writable, which it may have been.
        let listed = copy.data_pages().iter().find(|pages| pages.0.contains(&slot));
        let writable: c_int = libc::PROT_READ | libc::PROT_WRITE;
        let start = (slot / page * page) as *mut c_void;
        // SAFETY: the slot is one of the copy's imports, and the variable lasts for good.
        unsafe {
            if (slot as *const usize).read() != variable
                && libc::mprotect(start, page, writable) == 0
            {
                (slot as *mut usize).write(variable);
                libc::mprotect(start, page, listed.map_or(writable, |pages| pages.1));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_assertion_is_printed_once_and_other_text_as_it_is() {
        let line = |thread| {
            format!("a.cu:7: f: block: [1,0,0], thread: [{thread},0,0] Assertion `x` failed.\n")
        };
        let (mut heard, text) = (super::Heard::default(), line(3) + "other\n" + &line(4));
        let printed: Vec<_> = text.as_bytes().chunks(5).flat_map(|it| heard.hear(it)).collect();
        assert_eq!(printed, (line(3) + "other\n").into_bytes());
        assert_eq!((heard.assertions[0].thread, heard.assertions[0].threads), ([3, 0, 0], 2));
    }
}
