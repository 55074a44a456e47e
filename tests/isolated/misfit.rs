//! Private copies of `misfit.c`, a library that does what retirement cannot safely undo.

use relight_sys::{Library, PrivateCopy, Source};
use std::ffi::CStr;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicI64, Ordering::SeqCst};
use support::common::*;

type Word = &'static AtomicI64;

fn load() -> Box<dyn PrivateCopy> {
    let folder = tempfile::tempdir().unwrap();
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/isolated/misfit.c");
    let file = build_library(source.as_ref(), folder.path().join("misfit.so"), &[]);
    // SAFETY: the library does nothing when it is loaded.
    unsafe { Library::open(&file) }.unwrap().private_copy().unwrap()
}

fn function(copy: &dyn PrivateCopy, name: &CStr) -> extern "C" fn(Word) {
    // SAFETY: each of the library's functions takes a pointer to a word.
    unsafe { std::mem::transmute(copy.api().symbol(name).unwrap()) }
}

/// A word at the start of a page that is never unmapped.
fn word(value: impl Into<i64>) -> Word {
    let page = Box::leak(Box::new(memmap2::MmapMut::map_anon(1).unwrap()));
    // SAFETY: the page is aligned, and nothing else uses it.
    let word = unsafe { AtomicI64::from_ptr(page.as_mut_ptr().cast()) };
    word.store(value.into(), SeqCst);
    word
}

/// Calls a function on a new thread, and returns once it has set its word.
fn start(copy: &dyn PrivateCopy, name: &CStr) -> std::thread::JoinHandle<()> {
    let (function, word) = (function(copy, name), word(0));
    let thread = std::thread::spawn(move || function(word));
    eventually("it has begun", || word.load(SeqCst) == 1);
    thread
}

/// Retires a copy after `misbehave`, and checks that it names one leak, and that the copy's code is
/// still mapped exactly if that is the whole copy.
#[track_caller]
fn assert_leaks(leak: &str, misbehave: impl FnOnce(&dyn PrivateCopy)) {
    let copy = load();
    let code = copy.api().symbol(c"cuInit").unwrap();
    misbehave(&*copy);
    // SAFETY: the test calls the copy no more. Finding the threads inside it is retirement's job.
    let leaked = unsafe { copy.retire() }.leaked;
    assert_eq!(leaked.len(), 1, "{leaked:?}");
    assert_has(&leaked[0], leak);
    // SAFETY: zeros are a valid record, and the address is only looked up.
    let is_mapped = unsafe { libc::dladdr(code.as_ptr(), &mut std::mem::zeroed()) } != 0;
    assert_eq!(is_mapped, leaked[0].starts_with("the whole copy"));
}

pub fn what_retirement_cannot_be_sure_of_is_leaked_and_named() {
    assert_leaks("one of its threads did not stop", |copy| {
        start(copy, c"start_stubborn_thread").join().unwrap();
        assert!(!copy.cut_off());
    });
    assert_leaks("an exiting thread is inside it", |copy| {
        start(copy, c"hold_exiting_thread");
    });
    assert_leaks("it installed a signal handler", |copy| {
        function(copy, c"install_handler")(word(libc::SIGUSR1))
    });
    // SAFETY: the copy's handler is still there to take it.
    assert_eq!(unsafe { libc::raise(libc::SIGUSR1) }, 0);
    // SAFETY: the copy is loaded already, and the host only takes a reference to it.
    assert_leaks("the loader keeps it mapped", |copy| unsafe {
        let mut found: libc::Dl_info = std::mem::zeroed();
        libc::dladdr(function(copy, c"open_file") as _, &mut found);
        assert!(!libc::dlopen(found.dli_fname, libc::RTLD_NOW | libc::RTLD_NOLOAD).is_null());
    });

    let (file, descriptor) = (tempfile::tempfile().unwrap(), word(0));
    let is_open = |descriptor| std::fs::metadata(format!("/proc/self/fd/{descriptor}")).is_ok();
    assert_leaks("which now refers to another file", |copy| {
        function(copy, c"open_file")(descriptor);
        // SAFETY: the copy does not use its descriptor again.
        unsafe { libc::dup2(file.as_raw_fd(), descriptor.load(SeqCst) as i32) };
    });
    assert!(is_open(descriptor.load(SeqCst)));
    assert_leaks("1 descriptors of the host that the copy replaced", |copy| {
        function(copy, c"replace_descriptor")(word(file.as_raw_fd()))
    });
    assert!(is_open(file.as_raw_fd().into()));

    let page = word(7);
    assert_leaks("mapped over memory not its own, and its heap", |copy| {
        function(copy, c"map_over")(page);
        assert!(!copy.cut_off());
    });
    assert_eq!(page.load(SeqCst), 0);
}

pub fn a_wait_by_the_clock_ends_at_the_cut_off() {
    let copy = load();
    let waiter = start(&*copy, c"wait_for_an_hour");
    std::thread::sleep(std::time::Duration::from_millis(50));
    assert!(!waiter.is_finished() && copy.cut_off());
    eventually("the wait ends", || waiter.is_finished());
}
