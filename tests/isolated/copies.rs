//! Loading and retiring private copies.

use crate::{driver, private, set_env};
use relight::{Context, CopyError, Deadline, Driver, Error, Isolation, Overdue};
use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use support::common::*;
use support::footprint::{Footprint, cycle, open_devices, soak};

/// Opens files, maps memory and allocates, so that it gets the numbers and addresses that a copy
/// has just let go of, and checks each a little later.
fn be_a_host(stop: &AtomicBool) {
    let mut held = std::collections::VecDeque::new();
    for mark in (1..=u8::MAX).cycle().take_while(|_| !stop.load(SeqCst)) {
        let (file, mut pages) = (tempfile::tempfile().unwrap(), memmap2::MmapMut::map_anon(8192));
        file.write_all_at(&[mark], 0).unwrap();
        pages.as_mut().unwrap().fill(mark);
        held.push_back((mark, file, pages.unwrap(), vec![mark; 256]));
        if held.len() > 32 {
            let ((mark, file, pages, block), mut byte) = (held.pop_front().unwrap(), [0]);
            file.read_exact_at(&mut byte, 0).unwrap();
            assert!(pages.iter().chain(&block).chain(&byte).all(|&found| found == mark));
        }
        std::thread::yield_now();
    }
}

fn beside_hosts(work: &dyn Fn()) {
    let stop = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let hosts = [(); 2].map(|()| scope.spawn(|| be_a_host(&stop)));
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
        stop.store(true, SeqCst);
        hosts.into_iter().for_each(|host| host.join().unwrap());
        outcome.unwrap();
    });
}

pub fn a_thousand_cycles_leave_nothing_and_touch_nothing_of_the_hosts() {
    soak(&driver(), beside_hosts);
}

pub fn retirement_gives_back_each_kind_of_thing() {
    let (_driver, before) = (driver(), Footprint::now());
    let context = private();
    assert!(Kit::new(&context).unwrap().fault().unwrap_err().is_sticky());
    // A thread that has used the copy, and ends after it has gone.
    let (used, retired) = (std::sync::Barrier::new(2), std::sync::Barrier::new(2));
    let given = std::thread::scope(|scope| {
        context.recover().unwrap();
        scope.spawn(|| (assert_works(&context), used.wait(), retired.wait()));
        used.wait();
        (context.close().unwrap().retirement.unwrap(), retired.wait()).0
    });
    assert_eq!((given.threads, given.descriptors, &given.leaked), (1, 8, &vec![]));
    assert!(given.thread_keys >= 1 && given.heap_blocks >= 1 && given.mapped_bytes >= 192 << 20);
    before.assert_back();
}

pub fn copies_on_several_threads_are_told_apart() {
    let (_driver, before) = (driver(), Footprint::now());
    // Not `renew`, which gives retirement less time than valgrind needs for four at once.
    let use_and_retire = |context: Context| {
        assert_works(&context);
        assert_eq!(Deadline::never().scope(|| context.close()).unwrap().leaked, [""; 0]);
    };
    beside_hosts(&|| {
        std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| (0..10).for_each(|_| use_and_retire(private())));
            }
        })
    });
    before.assert_back();
}

pub fn a_kill_ends_one_copy_and_spares_the_others() {
    let contexts = [private(), private(), Context::new(&driver(), Isolation::Shared).unwrap()];
    let [victim, others @ ..] = contexts.each_ref().map(|context| Kit::new(context).unwrap());
    victim.spin(LONG).unwrap();
    let error = victim.stream.synchronize_by(&soon()).unwrap_err();
    assert!(matches!(error, Error::Timeout { work: Overdue::Killed, .. }), "{error}");
    contexts[0].recover().unwrap();
    assert_works(&contexts[0]);
    assert_eq!(others.map(|kit| kit.echo(5).unwrap()), [5, 5]);
}

pub fn a_driver_that_frees_twice_after_a_kill_harms_nobody() {
    let context = private();
    let outcome = context.with_raw(|api| {
        let kit = Kit::new(&context).unwrap();
        kit.spin(LONG).and_then(|()| kit.stream.synchronize_by(&soon())).unwrap_err();
        // SAFETY: the pointer is to a live value.
        unsafe { api.cuStreamCreateWithPriority(&mut std::ptr::null_mut(), 0, 0) }
    });
    assert!(matches!(outcome, Err(Error::Lost(_))));
    assert_eq!(context.recover().unwrap().teardown.unwrap().leaked, [""; 0]);
}

/// The simulator's library has the real one's soname.
pub fn the_system_copy_is_never_shadowed() {
    let context = private();
    let own = context.with_raw(|api| Ok(api.symbol(c"cuInit").unwrap().as_ptr())).unwrap();
    let system = driver().shared_api().unwrap().symbol(c"cuInit").unwrap().as_ptr();
    // SAFETY: the names are C strings, and nothing new is loaded.
    let (by_name, global) = unsafe {
        let library = libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD);
        let find = |library| libc::dlsym(library, c"cuInit".as_ptr());
        (find(library), find(libc::RTLD_DEFAULT))
    };
    assert_eq!(by_name, system);
    assert!(own != system && own != global);
}

pub fn a_live_copy_keeps_no_image_of_its_own() {
    let context = private();
    let code = context.with_raw(|api| Ok(api.symbol(c"cuInit").unwrap().addr().get())).unwrap();
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let has_code = |line: &&str| {
        let mut ends = line.split(['-', ' ']).map(|end| usize::from_str_radix(end, 16).unwrap());
        (ends.next().unwrap()..ends.next().unwrap()).contains(&code)
    };
    let inode = maps.lines().find(has_code).unwrap().split_whitespace().nth(4).unwrap();
    assert_eq!(inode, sim_library().metadata().unwrap().ino().to_string());
}

/// Replaces the file as a package manager does, by the library with one name changed.
fn install(path: &Path, from: &str, to: &str) {
    let mut bytes = std::fs::read(sim_library()).unwrap();
    let at = (0..bytes.len()).find(|&at| bytes[at..].starts_with(from.as_bytes())).unwrap();
    bytes[at..][..to.len()].copy_from_slice(to.as_bytes());
    std::fs::write(path.with_extension("new"), bytes).unwrap();
    std::fs::rename(path.with_extension("new"), path).unwrap();
}

fn open(path: &Path) -> Driver {
    // SAFETY: the file is the simulator's library.
    unsafe { Driver::open(path) }.unwrap()
}

pub fn the_next_copy_comes_from_an_upgraded_file() {
    let folder = tempfile::Builder::new().prefix("odd path, é").tempdir().unwrap();
    let path = folder.path().join("libcuda.so.1");
    install(&path, "\0cuGraphLaunch\0", "\0cuGraphLaunsh\0");
    let context = Context::new(&open(&path), Isolation::Private).unwrap();
    let has_it = || context.with_raw(|api| Ok(api.symbol(c"cuGraphLaunch").is_some())).unwrap();
    install(&path, "", "");
    assert!(!has_it());
    assert_works(&context);
    context.renew().unwrap();
    assert!(has_it());
}

pub fn a_library_that_cannot_be_rebound_is_refused_with_the_reason() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("libcuda.so.1");
    install(&path, "", "");
    let (driver, before) = (open(&path), Footprint::now());
    let refusal = || match Context::new(&driver, Isolation::Private) {
        Err(Error::Copy(CopyError::Unsupported(reason))) => reason,
        other => panic!("{other:?}"),
    };
    install(&path, "\0pthread_create\0", "\0timer_create\0");
    assert_has(refusal(), "timer_create");
    File::options().write(true).open(&path).unwrap().set_len(5000).unwrap();
    assert_has(refusal(), "libcuda.so.1");
    before.assert_back();
}

pub fn released_copies_hold_no_device_open() {
    let contexts = [private(), private()];
    assert_ne!(open_devices(), [""; 0]);
    assert_eq!(driver().release_private_copies().unwrap().len(), 2);
    assert_eq!(open_devices(), [""; 0]);
    contexts[1].recover().unwrap();
    assert_works(&contexts[1]);
}

pub fn a_folder_can_stand_in_for_memfd() {
    let folder = tempfile::tempdir().unwrap();
    set_env("RELIGHT_COPY_DIR", folder.path().join("absent"));
    let error = Context::new(&driver(), Isolation::Private).unwrap_err();
    assert_has(error, "absent: No such file");
    set_env("RELIGHT_COPY_DIR", folder.path());
    cycle(&private(), 2);
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}
