//! The Python stack of the present thread.
//!
//! Frameworks launch without the interpreter's lock, and with locks of their own, so to take it could
//! deadlock. None is needed: a thread's frames stand still while it is in a call. They are read as
//! `faulthandler` reads them, with functions that neither allocate nor count references.

use crate::locks::{Lock, Rank};
use relight::dropin::Frame;
use relight_sys::hash::WordMap;
use std::ffi::{CStr, c_char, c_int};
use std::sync::{Arc, LazyLock};

/// A deeper stack loses its outermost frames.
const MOST_FRAMES: usize = 256;
const USUAL_FRAMES: usize = 48;
const MOST_PLACES: usize = 1 << 15;

/// Offsets in `PyThreadState`, in a frame and in `PyCodeObject`, from CPython's headers.
struct Layout {
    /// The pointers that lead from the thread's state to its innermost frame.
    innermost: &'static [usize],
    context: usize,
    previous: usize,
    code: usize,
    /// A pointer into the code's bytecode, or in 3.10 an instruction's index.
    instruction: usize,
    bytecode: Option<usize>,
    /// The name follows the file.
    file: usize,
    first_line: usize,
    line_table: usize,
    /// A number that no other code has had, or zero once those have run out.
    version: Option<usize>,
}

const V3_10: Layout = Layout {
    innermost: &[24],
    context: 240,
    previous: 24,
    code: 32,
    instruction: 96,
    bytecode: None,
    file: 104,
    first_line: 40,
    line_table: 120,
    version: None,
};
const V3_11: Layout = Layout {
    innermost: &[56, 8],
    context: 224,
    previous: 48,
    code: 32,
    instruction: 56,
    bytecode: Some(184),
    file: 112,
    first_line: 72,
    line_table: 136,
    version: None,
};
const V3_12: Layout = Layout {
    innermost: &[56, 0],
    context: 208,
    previous: 8,
    code: 0,
    bytecode: Some(192),
    first_line: 68,
    version: Some(92),
    ..V3_11
};
const V3_13: Layout = Layout { innermost: &[72], bytecode: Some(200), ..V3_12 };
const V3_14: Layout = Layout { bytecode: Some(208), ..V3_13 };

type Object = usize;

struct Interpreter {
    layout: &'static Layout,
    code_type: Object,
    is_running: extern "C" fn() -> c_int,
    thread_state: extern "C" fn() -> usize,
    line_of: unsafe extern "C" fn(Object, c_int) -> c_int,
    text_length: unsafe extern "C" fn(Object) -> isize,
    copy_text: unsafe extern "C" fn(Object, *mut u32, isize, c_int) -> *mut u32,
    bytes_length: unsafe extern "C" fn(Object) -> isize,
    bytes_start: unsafe extern "C" fn(Object) -> *const u8,
}

/// # Safety
/// `T` must be the type of the symbol's address.
unsafe fn symbol<T>(name: &CStr) -> Option<T> {
    // SAFETY: the name is a C string, and the rest is passed on to the caller.
    unsafe {
        let found = libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr());
        (!found.is_null()).then(|| std::mem::transmute_copy(&found))
    }
}

/// Nothing, if the program is not CPython or its layout is not known.
static INTERPRETER: LazyLock<Option<Interpreter>> = LazyLock::new(|| {
    // SAFETY: each type is that of CPython's documentation.
    unsafe {
        let version = symbol::<extern "C" fn() -> *const c_char>(c"Py_GetVersion")?();
        let version = CStr::from_ptr(version).to_string_lossy();
        // Objects have another header in a build that has no global lock, and before 3.13 in one
        // that traces references.
        let has = |name| symbol::<usize>(name).is_some();
        let is_special =
            has(c"_Py_MergeZeroLocalRefcount") || &*version < "3.13" && has(c"_Py_ForgetReference");
        let layout = match version.get(..5).filter(|_| !is_special)? {
            "3.10." => &V3_10,
            "3.11." => &V3_11,
            "3.12." => &V3_12,
            "3.13." => &V3_13,
            "3.14." => &V3_14,
            _ => return None,
        };
        Some(Interpreter {
            layout,
            code_type: symbol(c"PyCode_Type")?,
            is_running: symbol(c"Py_IsInitialized")?,
            thread_state: symbol(c"PyGILState_GetThisThreadState")?,
            line_of: symbol(c"PyCode_Addr2Line")?,
            text_length: symbol(c"PyUnicode_GetLength")?,
            copy_text: symbol(c"PyUnicode_AsUCS4")?,
            bytes_length: symbol(c"PyBytes_Size")?,
            bytes_start: symbol(c"PyBytes_AsString")?,
        })
    }
});

/// A place in some code that has been seen before. Other code may have that address by now, so its
/// version is compared, or without one all that the frame was made from.
struct Place {
    version: u32,
    /// The first line, then the file's and the name's length and characters.
    identity: Vec<u32>,
    line_table: Vec<u8>,
    frame: Arc<Frame>,
}

#[derive(Default)]
struct Places {
    known: WordMap<(Object, usize), Place>,
    identity: Vec<u32>,
}

/// # Safety
/// There must be a `T` at that address.
unsafe fn field<T>(object: usize, offset: usize) -> T {
    // SAFETY: passed on to the caller.
    unsafe { ((object + offset) as *const T).read() }
}

fn this_thread() -> Option<(&'static Interpreter, usize)> {
    let python = INTERPRETER.as_ref().filter(|python| (python.is_running)() != 0)?;
    Some((python, (python.thread_state)())).filter(|it| it.1 != 0)
}

/// The address of the thread's context of variables, of which each asyncio task has its own.
pub fn task() -> u64 {
    // SAFETY: the state is this thread's, and has this layout.
    this_thread().map_or(0, |(python, state)| unsafe { field(state, python.layout.context) })
}

/// The innermost frame is last.
pub fn stack() -> Vec<Arc<Frame>> {
    static PLACES: Lock<Places> = Lock::new(Rank::Leaf);
    let Some((python, state)) = this_thread() else { return Vec::new() };
    let (layout, mut stack, mut places) =
        (python.layout, Vec::with_capacity(USUAL_FRAMES), PLACES.lock());
    // SAFETY: the frames are this thread's and have this layout, and each keeps its code alive.
    unsafe {
        let follow = |from: usize, &offset: &usize| if from == 0 { 0 } else { field(from, offset) };
        let mut frame = layout.innermost.iter().fold(state, follow);
        while frame != 0 && stack.len() < MOST_FRAMES {
            // From 3.14 the low bits are tags. The interpreter's own frames may have no code.
            let code = field::<usize>(frame, layout.code) & !3;
            if code != 0 && field::<Object>(code, size_of::<usize>()) == python.code_type {
                let offset = match layout.bytecode {
                    Some(start) => {
                        field::<usize>(frame, layout.instruction).wrapping_sub(code + start)
                    }
                    None => (field::<c_int>(frame, layout.instruction) as usize).wrapping_mul(2),
                };
                let found = places.frame(python, code, offset);
                stack.extend((found.line > 0 && found.file != "<shim>").then_some(found));
            }
            frame = field(frame, layout.previous);
        }
    }
    stack.reverse();
    stack
}

impl Places {
    /// # Safety
    /// `code` must be a live code object.
    unsafe fn frame(&mut self, python: &Interpreter, code: Object, offset: usize) -> Arc<Frame> {
        let (Places { known, identity }, layout) = (self, python.layout);
        // SAFETY: passed on to the caller. These fields are two strings and some bytes, and there is
        // room for each string.
        unsafe {
            let version = layout.version.map_or(0, |at| field(code, at));
            if let Some(place) =
                known.get(&(code, offset)).filter(|it| version != 0 && it.version == version)
            {
                return place.frame.clone();
            }
            identity.clear();
            identity.push(field(code, layout.first_line));
            for text in field::<[Object; 2]>(code, layout.file) {
                let length = (python.text_length)(text).max(0);
                identity.push(length as u32);
                let start = identity.len();
                identity.resize(start + length as usize, 0);
                (python.copy_text)(text, identity[start..].as_mut_ptr(), length, 0);
            }
            let table = field(code, layout.line_table);
            let length = (python.bytes_length)(table) as usize;
            let table = std::slice::from_raw_parts((python.bytes_start)(table), length);
            let is_same = |it: &Place| {
                it.version == version && it.identity == *identity && it.line_table == table
            };
            if !known.get(&(code, offset)).is_some_and(is_same) {
                let (file, name) = identity[2..].split_at(identity[1] as usize);
                let line = (python.line_of)(code, offset as c_int).max(0) as u32;
                let frame = Arc::new(Frame::new(text_of(file), line, text_of(&name[1..])));
                if known.len() >= MOST_PLACES {
                    known.clear();
                }
                let place =
                    Place { version, identity: identity.clone(), line_table: table.into(), frame };
                known.insert((code, offset), place);
            }
        }
        known[&(code, offset)].frame.clone()
    }
}

fn text_of(characters: &[u32]) -> String {
    characters.iter().map(|&it| char::from_u32(it).unwrap_or(char::REPLACEMENT_CHARACTER)).collect()
}
