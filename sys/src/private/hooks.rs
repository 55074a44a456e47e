//! The C library functions that a copy calls through relight.
//!
//! Each hook is compiled once for every slot, so it knows its copy without looking at return
//! addresses, which tail calls falsify. Variadic functions are declared with their longest list
//! of integer arguments, which both supported ABIs pass as they do fixed ones.

use super::descriptors::{Stream, is_open};
use super::holdings::{Holdings, SLOTS};
use super::{heap, keys, set_errno, thread_exit, threads};
use libc::{DIR, FILE, mode_t, off_t, pthread_key_t, pthread_t, sockaddr, socklen_t};
use std::ffi::{CStr, c_char, c_int, c_long, c_uint, c_ulong, c_void};

/// Imports that take something from the process, or leave it a pointer into the copy, and have
/// no hook. A library that has one is refused.
const UNTRACKABLE: &[&str] = &[
    "aio_read",
    "aio_write",
    "brk",
    "clone",
    "close_range",
    "closefrom",
    "fanotify_init",
    "fmemopen",
    "fopencookie",
    "freopen",
    "freopen64",
    "io_setup",
    "mq_notify",
    "mq_open",
    "on_exit",
    "open_memstream",
    "openlog",
    "openpty",
    "pidfd_open",
    "posix_openpt",
    "putenv",
    "recvmmsg",
    "sbrk",
    "sem_open",
    "setbuf",
    "signalfd",
    "sigset",
    "thrd_create",
    "timer_create",
    "tss_create",
];

pub(super) fn is_untrackable(import: &str) -> bool {
    UNTRACKABLE.contains(&import)
}

const CANCEL_DISABLE: c_int = 1;

unsafe extern "C" {
    fn pthread_setcancelstate(state: c_int, previous: *mut c_int) -> c_int;
    fn getdelim(line: *mut *mut c_char, size: *mut usize, end: c_int, from: *mut FILE) -> isize;
}

unsafe extern "C-unwind" {
    /// Declared as unwinding: this is where a copy's own threads are usually cancelled.
    #[link_name = "poll"]
    fn cancellable_poll(fds: *mut libc::pollfd, count: libc::nfds_t, timeout: c_int) -> c_int;
}

/// Runs a hook that reaches a cancellation point. Cancellation must not unwind through it.
pub(super) fn shielded<T>(work: impl FnOnce() -> T) -> T {
    let mut previous = 0;
    // SAFETY: it changes only this thread's state, which is restored below.
    unsafe { pthread_setcancelstate(CANCEL_DISABLE, &mut previous) };
    let result = work();
    // SAFETY: as above.
    unsafe { pthread_setcancelstate(previous, &mut previous) };
    result
}

fn refused() -> c_int {
    set_errno(libc::ENODEV);
    -1
}

/// Runs a call that returns a new descriptor.
fn opening(copy: &Holdings, call: impl FnOnce() -> c_int) -> c_int {
    shielded(|| copy.in_kernel(|| copy.descriptors.keep(call()))).unwrap_or_else(refused)
}

/// Records the two descriptors of a pipe or socket pair.
unsafe fn pair(copy: &Holdings, fds: *mut c_int, result: c_int) -> c_int {
    if result == 0 {
        // SAFETY: the call succeeded, so it wrote both.
        for fd in unsafe { fds.cast::<[c_int; 2]>().read() } {
            copy.descriptors.keep(fd);
        }
    }
    result
}

/// Runs a `dup2`. Overwriting one of the host's descriptors does not make it the copy's.
fn overwriting(copy: &Holdings, target: c_int, call: impl FnOnce() -> c_int) -> c_int {
    let was_own = copy.descriptors.forget(target);
    let foreign = !was_own && is_open(target);
    let result = call();
    if foreign && result >= 0 {
        copy.descriptors.note_overwritten();
    } else if was_own || result >= 0 {
        copy.descriptors.keep(target);
    }
    result
}

/// Records the descriptors that arrived in a message.
unsafe fn received(copy: &Holdings, message: *mut libc::msghdr) {
    // SAFETY: `recvmsg` succeeded, so the control data is well formed.
    unsafe {
        let mut header = libc::CMSG_FIRSTHDR(message);
        while let Some(part) = header.as_ref() {
            if (part.cmsg_level, part.cmsg_type) == (libc::SOL_SOCKET, libc::SCM_RIGHTS) {
                let fds = libc::CMSG_DATA(header).cast::<c_int>();
                for index in 0..(part.cmsg_len - libc::CMSG_LEN(0) as usize) / size_of::<c_int>() {
                    copy.descriptors.keep(fds.add(index).read_unaligned());
                }
            }
            header = libc::CMSG_NXTHDR(message, header);
        }
    }
}

/// The driver binds an abstract socket named after the process, which only one copy can hold.
/// A bare address family asks the kernel for a free name, and leaves that one to the system copy.
unsafe fn bind_length(address: *const sockaddr, length: socklen_t) -> socklen_t {
    let family = size_of::<libc::sa_family_t>() as socklen_t;
    // SAFETY: the address has `length` bytes.
    let is_abstract = length > family
        && unsafe {
            c_int::from((*address).sa_family) == libc::AF_UNIX && (*address).sa_data[0] == 0
        };
    if is_abstract { family } else { length }
}

/// A host thread that sleeps in `poll` would keep the device open, so it sleeps in slices.
unsafe fn poll(
    copy: &Holdings,
    fds: *mut libc::pollfd,
    count: libc::nfds_t,
    timeout: c_int,
) -> c_int {
    const SLICE_MS: c_int = 5;
    // SAFETY: the arguments are the driver's. No value with a destructor is live across the
    // cancellable call.
    unsafe {
        if copy.threads.contains(libc::pthread_self()) {
            return cancellable_poll(fds, count, timeout);
        }
        let mut left = timeout;
        loop {
            let slice = if left < 0 { SLICE_MS } else { left.min(SLICE_MS) };
            let ready = shielded(|| copy.in_kernel(|| libc::poll(fds, count, slice)));
            left -= if left > 0 { slice } else { 0 };
            match ready {
                Some(0) if left != 0 => {}
                ready => return ready.unwrap_or_else(refused),
            }
        }
    }
}

/// A thread that waits for the GPU looks for errors only once a second, by the raw monotonic clock.
/// Once the copy is cut off, that clock races, so that each such thread gives up at once. No sleep
/// can be timed by it, so none gets longer.
unsafe fn read_clock(copy: &Holdings, clock: c_int, time: *mut libc::timespec) -> c_int {
    // SAFETY: the arguments are the driver's, and a call that succeeded has filled the record.
    unsafe {
        let result = libc::clock_gettime(clock, time);
        if copy.is_cut() && clock == libc::CLOCK_MONOTONIC_RAW && result == 0 {
            (*time).tv_sec += copy.skip_a_second();
        }
        result
    }
}

/// A function looked up at run time must be the hook too. The driver finds `pipe2`, `eventfd`,
/// `accept4` and `bind` this way.
unsafe fn looked_up(copy: &Holdings, name: *const c_char, found: *mut c_void) -> *mut c_void {
    // SAFETY: `name` is the C string that was just looked up.
    match index_of(unsafe { CStr::from_ptr(name) }.to_bytes()) {
        Some(index) if !found.is_null() => address(copy.slot, index) as *mut c_void,
        _ => found,
    }
}

unsafe fn system_call(copy: &Holdings, number: c_long, a: [c_long; 6]) -> c_long {
    use libc::*;
    // SAFETY: the arguments are the driver's, for this system call.
    unsafe {
        let real = || syscall(number, a[0], a[1], a[2], a[3], a[4], a[5]);
        #[allow(non_upper_case_globals)]
        match number {
            SYS_memfd_create | SYS_openat | SYS_openat2 | SYS_eventfd2 | SYS_socket | SYS_dup
            | SYS_accept4 | SYS_epoll_create1 | SYS_pidfd_open | SYS_pidfd_getfd
            | SYS_userfaultfd | SYS_perf_event_open => opening(copy, || real() as c_int).into(),
            SYS_pipe2 => pair(copy, a[0] as _, real() as c_int).into(),
            SYS_close => bodies::close(copy.slot, a[0] as _).into(),
            SYS_mmap => {
                copy.mappings.map(a[0] as _, a[1] as _, a[2] as _, a[3] as _, a[4] as _, a[5]) as _
            }
            SYS_munmap => bodies::munmap(copy.slot, a[0] as _, a[1] as _).into(),
            SYS_mremap => {
                copy.mappings.remap(a[0] as _, a[1] as _, a[2] as _, a[3] as _, a[4] as _) as _
            }
            _ => real(),
        }
    }
}

macro_rules! hooks {
    ($copy:ident; $($name:ident $(| $alias:ident)* ($($param:ident: $type:ty),*) -> $result:ty = $body:expr;)*) => {
        const NAMES: &[&[&str]] = &[$(&[stringify!($name) $(, stringify!($alias))*],)*];

        #[allow(non_snake_case, unused_variables, unused_unsafe, clippy::too_many_arguments)]
        pub(super) mod bodies {
            use super::*;
            $(
                #[inline(never)]
                pub unsafe fn $name(slot: usize, $($param: $type),*) -> $result {
                    // SAFETY: only the loaded copy in `slot` calls this, with the arguments of
                    // the C function, and they are passed on unchanged.
                    unsafe {
                        let $copy = Holdings::of(slot);
                        $body
                    }
                }
            )*
        }

        mod entries {
            use super::*;
            $(
                pub unsafe extern "C-unwind" fn $name<const SLOT: usize>($($param: $type),*) -> $result {
                    // SAFETY: as in the body.
                    unsafe { bodies::$name(SLOT, $($param),*) }
                }
            )*
        }

        fn address_in<const SLOT: usize>(index: usize) -> usize {
            [$(entries::$name::<SLOT> as *const () as usize,)*][index]
        }
    };
}

pub(super) type Text = *const c_char;
pub(super) type Pointer = *mut c_void;

hooks! { copy;
    malloc(size: usize) -> Pointer = copy.heap.keep(libc::malloc(size));
    calloc(count: usize, size: usize) -> Pointer = copy.heap.keep(heap::zeroed(count, size));
    memalign | aligned_alloc(alignment: usize, size: usize) -> Pointer = copy.heap.keep(libc::memalign(alignment, size));
    posix_memalign(block: *mut Pointer, alignment: usize, size: usize) -> c_int = {
        let result = libc::posix_memalign(block, alignment, size);
        if result == 0 { copy.heap.keep(*block); }
        result
    };
    realloc(block: Pointer, size: usize) -> Pointer = {
        if !copy.may_release() && !block.is_null() {
            let moved = malloc(copy.slot, size);
            if !moved.is_null() { moved.copy_from(block, size.min(libc::malloc_usable_size(block))); }
            return moved;
        }
        let was_own = copy.heap.forget(block);
        let moved = libc::realloc(block, size);
        if moved.is_null() && size != 0 && was_own { copy.heap.keep(block); }
        copy.heap.keep(moved)
    };
    reallocarray(block: Pointer, count: usize, size: usize) -> Pointer = realloc(copy.slot, block, count.saturating_mul(size));
    free(block: Pointer) -> () = if copy.may_release() { copy.heap.forget(block); libc::free(block) };
    strdup | __strdup(text: Text) -> *mut c_char = copy.heap.keep(libc::strdup(text));
    strndup | __strndup(text: Text, size: usize) -> *mut c_char = copy.heap.keep(libc::strndup(text, size));
    // These may reallocate the block that they are given.
    getdelim | __getdelim(line: *mut *mut c_char, size: *mut usize, end: c_int, from: *mut FILE) -> isize = {
        copy.heap.forget(*line);
        let result = shielded(|| super::getdelim(line, size, end, from));
        copy.heap.keep(*line);
        result
    };
    getline(line: *mut *mut c_char, size: *mut usize, from: *mut FILE) -> isize = getdelim(copy.slot, line, size, b'\n'.into(), from);

    mmap | mmap64(hint: Pointer, length: usize, protection: c_int, flags: c_int, fd: c_int, offset: off_t) -> Pointer = copy.mappings.map(hint, length, protection, flags, fd, offset);
    munmap(start: Pointer, length: usize) -> c_int = if copy.may_release() { copy.mappings.unmap(start, length) } else { 0 };
    mremap(from: Pointer, old: usize, length: usize, flags: c_int, to: Pointer) -> Pointer = copy.mappings.remap(from, old, length, flags, to);
    shmat(segment: c_int, hint: Pointer, flags: c_int) -> Pointer = copy.mappings.attach(segment, hint, flags);
    shmdt(start: Pointer) -> c_int = if copy.may_release() { copy.mappings.detach(start) } else { 0 };

    open | open64 | __open_2 | __open64_2(path: Text, flags: c_int, mode: mode_t) -> c_int = opening(copy, || libc::open(path, flags, mode));
    openat | openat64 | __openat_2 | __openat64_2(at: c_int, path: Text, flags: c_int, mode: mode_t) -> c_int = opening(copy, || libc::openat(at, path, flags, mode));
    creat | creat64(path: Text, mode: mode_t) -> c_int = opening(copy, || libc::creat(path, mode));
    mkstemp | mkstemp64(template: *mut c_char) -> c_int = opening(copy, || libc::mkstemp(template));
    shm_open(name: Text, flags: c_int, mode: mode_t) -> c_int = opening(copy, || libc::shm_open(name, flags, mode));
    memfd_create(name: Text, flags: c_uint) -> c_int = opening(copy, || libc::memfd_create(name, flags));
    eventfd(value: c_uint, flags: c_int) -> c_int = opening(copy, || libc::eventfd(value, flags));
    epoll_create(size: c_int) -> c_int = opening(copy, || libc::epoll_create(size));
    epoll_create1(flags: c_int) -> c_int = opening(copy, || libc::epoll_create1(flags));
    timerfd_create(clock: c_int, flags: c_int) -> c_int = opening(copy, || libc::timerfd_create(clock, flags));
    inotify_init() -> c_int = opening(copy, || libc::inotify_init());
    inotify_init1(flags: c_int) -> c_int = opening(copy, || libc::inotify_init1(flags));
    socket(family: c_int, kind: c_int, protocol: c_int) -> c_int = opening(copy, || libc::socket(family, kind, protocol));
    accept(fd: c_int, address: *mut sockaddr, length: *mut socklen_t) -> c_int = accept4(copy.slot, fd, address, length, 0);
    accept4(fd: c_int, address: *mut sockaddr, length: *mut socklen_t, flags: c_int) -> c_int = opening(copy, || libc::accept4(fd, address, length, flags));
    dup(fd: c_int) -> c_int = opening(copy, || libc::dup(fd));
    dup2(fd: c_int, target: c_int) -> c_int = overwriting(copy, target, || libc::dup2(fd, target));
    dup3(fd: c_int, target: c_int, flags: c_int) -> c_int = overwriting(copy, target, || libc::dup3(fd, target, flags));
    fcntl | fcntl64(fd: c_int, command: c_int, argument: c_long) -> c_int = match command {
        libc::F_DUPFD | libc::F_DUPFD_CLOEXEC => opening(copy, || libc::fcntl(fd, command, argument)),
        _ => shielded(|| libc::fcntl(fd, command, argument)),
    };
    pipe(fds: *mut c_int) -> c_int = pair(copy, fds, libc::pipe(fds));
    pipe2(fds: *mut c_int, flags: c_int) -> c_int = pair(copy, fds, libc::pipe2(fds, flags));
    socketpair(family: c_int, kind: c_int, protocol: c_int, fds: *mut c_int) -> c_int = pair(copy, fds, libc::socketpair(family, kind, protocol, fds));
    recvmsg(fd: c_int, message: *mut libc::msghdr, flags: c_int) -> isize = {
        let length = shielded(|| libc::recvmsg(fd, message, flags));
        if length >= 0 { received(copy, message); }
        length
    };
    close(fd: c_int) -> c_int = if copy.may_release() { copy.descriptors.forget(fd); shielded(|| libc::close(fd)) } else { 0 };
    fopen | fopen64(path: Text, mode: Text) -> *mut FILE = copy.descriptors.keep_stream(shielded(|| libc::fopen(path, mode)), Stream::File);
    fdopen(fd: c_int, mode: Text) -> *mut FILE = {
        let stream = libc::fdopen(fd, mode);
        if !stream.is_null() && copy.descriptors.forget(fd) { copy.descriptors.keep_stream(stream, Stream::File); }
        stream
    };
    fclose(stream: *mut FILE) -> c_int = if copy.may_release() { copy.descriptors.forget_stream(stream); shielded(|| libc::fclose(stream)) } else { 0 };
    // The C library is left to provide the buffer, which may have to outlast the copy.
    setvbuf(stream: *mut FILE, buffer: Pointer, mode: c_int, size: usize) -> c_int = libc::setvbuf(stream, std::ptr::null_mut(), mode, size);
    opendir(path: Text) -> *mut DIR = copy.descriptors.keep_stream(shielded(|| libc::opendir(path)), Stream::Directory);
    fdopendir(fd: c_int) -> *mut DIR = {
        let stream = libc::fdopendir(fd);
        if !stream.is_null() && copy.descriptors.forget(fd) { copy.descriptors.keep_stream(stream, Stream::Directory); }
        stream
    };
    closedir(stream: *mut DIR) -> c_int = if copy.may_release() { copy.descriptors.forget_stream(stream); shielded(|| libc::closedir(stream)) } else { 0 };
    bind(fd: c_int, address: *const sockaddr, length: socklen_t) -> c_int = libc::bind(fd, address, bind_length(address, length));
    ioctl(fd: c_int, request: c_ulong, argument: Pointer) -> c_int = copy.in_kernel(|| libc::ioctl(fd, request, argument)).unwrap_or_else(refused);
    poll(fds: *mut libc::pollfd, count: libc::nfds_t, timeout: c_int) -> c_int = super::poll(copy, fds, count, timeout);
    clock_gettime(clock: c_int, time: *mut libc::timespec) -> c_int = read_clock(copy, clock, time);
    syscall(number: c_long, a: c_long, b: c_long, c: c_long, d: c_long, e: c_long, f: c_long) -> c_long = system_call(copy, number, [a, b, c, d, e, f]);

    pthread_create(id: *mut pthread_t, attributes: *const libc::pthread_attr_t, start: threads::Start, argument: Pointer) -> c_int = copy.threads.create(id, attributes, start, argument);
    pthread_join(id: pthread_t, result: *mut Pointer) -> c_int = shielded(|| copy.threads.join(id, result));
    pthread_detach(id: pthread_t) -> c_int = copy.threads.detach(id);
    // A thread that retirement has joined must not be signalled: its identifier is freed.
    pthread_kill(id: pthread_t, signal: c_int) -> c_int = if copy.is_cut() { libc::ESRCH } else { libc::pthread_kill(id, signal) };
    pthread_key_create | __pthread_key_create(key: *mut pthread_key_t, destructor: keys::Destructor) -> c_int = copy.keys.create(key, destructor, thread_exit::exit_key());
    pthread_key_delete(key: pthread_key_t) -> c_int = copy.keys.delete(key);
    pthread_setspecific(key: pthread_key_t, value: Pointer) -> c_int = { thread_exit::note_visit(copy); libc::pthread_setspecific(key, value) };

    dlopen(name: Text, flags: c_int) -> Pointer = shielded(|| copy.libraries.open(name, flags));
    dlclose(handle: Pointer) -> c_int = if copy.may_release() { copy.libraries.forget(handle); shielded(|| libc::dlclose(handle)) } else { 0 };
    dlsym(handle: Pointer, name: Text) -> Pointer = looked_up(copy, name, libc::dlsym(handle, name));
    dlvsym(handle: Pointer, name: Text, version: Text) -> Pointer = looked_up(copy, name, libc::dlvsym(handle, name, version));

    sigaction(signal: c_int, action: *const libc::sigaction, previous: *mut libc::sigaction) -> c_int = {
        if action.as_ref().is_some_and(|action| action.sa_sigaction > libc::SIG_IGN) { copy.note_signal_handler(); }
        libc::sigaction(signal, action, previous)
    };
    signal(signal: c_int, handler: libc::sighandler_t) -> libc::sighandler_t = {
        if handler > libc::SIG_IGN { copy.note_signal_handler(); }
        libc::signal(signal, handler)
    };

    // A copy ends as a killed process does, so its exit and fork handlers are never registered:
    // they could wait for locks that its stopped threads hold.
    __cxa_atexit | __cxa_at_quick_exit | __cxa_thread_atexit_impl | __cxa_finalize | atexit | __register_atfork | pthread_atfork() -> c_int = 0;
}

pub(super) fn index_of(import: &[u8]) -> Option<usize> {
    NAMES.iter().position(|names| names.iter().any(|name| name.as_bytes() == import))
}

/// The address of hook `index` for the copy in `slot`.
pub(super) fn address(slot: usize, index: usize) -> usize {
    macro_rules! by_slot {
        ($($row:literal)*) => {
            [$([
                address_in::<{ $row * 8 }>, address_in::<{ $row * 8 + 1 }>,
                address_in::<{ $row * 8 + 2 }>, address_in::<{ $row * 8 + 3 }>,
                address_in::<{ $row * 8 + 4 }>, address_in::<{ $row * 8 + 5 }>,
                address_in::<{ $row * 8 + 6 }>, address_in::<{ $row * 8 + 7 }>,
            ],)*]
        };
    }
    type Addresses = fn(usize) -> usize;
    const BY_SLOT: [[Addresses; 8]; SLOTS / 8] = by_slot!(0 1 2 3 4 5 6 7);
    BY_SLOT[slot / 8][slot % 8](index)
}
