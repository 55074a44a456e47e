//! Host callbacks. Each is queued through the drop-in, so that a report can name those that never
//! ran, and so that a kill never cancels one of the driver's threads inside the program's code.

use super::effect::Span;
use super::tracker;
use crate::driver::state;
use crate::gate::threads;
use crate::locks::{Lock, Rank};
use relight::Code;
use relight_sys::restart::uncancellable;
use std::collections::BTreeMap;
use std::ffi::CStr;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

#[derive(Clone, Copy)]
pub struct Callback {
    pub function: usize,
    pub data: usize,
    /// For a callback of `cuStreamAddCallback`, which is told its stream and a code, and which
    /// runs even after an error.
    pub stream: Option<usize>,
    /// The work that has finished when it runs, itself included.
    pub after: Span,
}

static QUEUED: Lock<BTreeMap<usize, Callback>> = Lock::new(Rank::Leaf);

/// Returns the function and the data to give the driver in the callback's place.
pub fn add(callback: Callback) -> (usize, usize) {
    static NEXT: AtomicUsize = AtomicUsize::new(1);
    let number = NEXT.fetch_add(1, Relaxed);
    QUEUED.lock().insert(number, callback);
    let stand_in = if callback.stream.is_some() { with_code as *const () } else { plain as _ };
    (stand_in as usize, number)
}

pub fn remove(number: usize) -> Option<Callback> {
    QUEUED.lock().remove(&number)
}

extern "C" fn plain(number: usize) {
    with_code(0, Code::SUCCESS, number);
}

extern "C" fn with_code(_: usize, code: Code, number: usize) {
    // A driver that is cut off takes killed work for finished.
    if !state::has(state::CUT)
        && let Some(callback) = remove(number)
    {
        uncancellable(|| {
            if code == Code::SUCCESS {
                tracker::lock().ledger.finish(callback.after);
            }
            callback.run(code);
        });
    }
}

impl Callback {
    fn run(self, code: Code) {
        type Plain = unsafe extern "C" fn(usize);
        type WithCode = unsafe extern "C" fn(usize, Code, usize);
        threads::with_local(|local| {
            let was_in_callback = local.is_in_callback.replace(true);
            // SAFETY: the program queued this function, of this type, with this data.
            unsafe {
                match self.stream {
                    Some(stream) => std::mem::transmute::<usize, WithCode>(self.function)(
                        stream, code, self.data,
                    ),
                    None => std::mem::transmute::<usize, Plain>(self.function)(self.data),
                }
            }
            local.is_in_callback.set(was_in_callback);
        });
    }

    /// The function's symbol, or else its file and offset.
    fn name(self) -> String {
        // SAFETY: `dladdr` fills the record, for which zeros are valid, with C strings or nulls.
        unsafe {
            let mut info: libc::Dl_info = std::mem::zeroed();
            libc::dladdr(self.function as _, &mut info);
            let text = |text: *const libc::c_char| {
                (!text.is_null()).then(|| CStr::from_ptr(text).to_string_lossy())
            };
            match (text(info.dli_sname), text(info.dli_fname)) {
                (Some(symbol), _) => symbol.into(),
                (_, Some(file)) => format!("{file}+{:#x}", self.function - info.dli_fbase as usize),
                _ => format!("{:#x}", self.function),
            }
        }
    }
}

/// The names of the callbacks that will never run, if the driver is restarted now.
pub fn names() -> Vec<String> {
    let queued: Vec<_> = QUEUED.lock().values().copied().collect();
    queued.into_iter().filter(|it| it.stream.is_none()).map(Callback::name).collect()
}

/// Takes out the callbacks that CUDA promises to run even after an error, and that a driver which
/// is cut off will not. The result runs them, and must be called with the gate open.
pub fn take_promised(code: Code) -> impl FnOnce() {
    let mut queued = QUEUED.lock();
    let promised: Vec<_> = queued.values().copied().filter(|it| it.stream.is_some()).collect();
    queued.retain(|_, callback| callback.stream.is_none());
    move || promised.into_iter().for_each(|callback| callback.run(code))
}

pub fn clear() {
    QUEUED.lock().clear();
}
