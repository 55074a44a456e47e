//! Holds the descriptors of kept memory outside the process's table of open files.
//!
//! A descriptor keeps its memory alive, and must exist before a kill, after which the driver can
//! export nothing. There can be thousands. So each goes to a thread that has a table of its own,
//! where it uses up none of the program's limit and where no forked child inherits it.

use super::messages::{receive, send};
use crate::gate::threads;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use rustix::process::{Resource, getrlimit};
use std::collections::{HashMap, VecDeque};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd, OwnedFd};

const KEEP: u64 = 1;
const LEND: u64 = 2;
const CLOSE: u64 = 3;

/// A message is a request and a descriptor's key in one word, or else whether one worked.
const REQUEST_BITS: u32 = 2;

/// How many descriptors a series of loans asks for before they are needed. Waking the holding
/// thread for each would take about as long as the driver's own work on it.
const LOANS_AHEAD: usize = 32;

/// A descriptor that is being held.
pub struct Held {
    thread: usize,
    key: u64,
}

struct HoldingThread {
    socket: OwnedFd,
    is_full: bool,
}

#[derive(Default)]
pub struct Holder {
    threads: Vec<HoldingThread>,
    keys_made: u64,
}

/// Gives this thread a table that has only `kept` in it. Where the system allows neither way to
/// do that, it goes on sharing the process's, and its limit.
fn leave_shared_table(kept: u32) -> bool {
    // SAFETY: descriptors are closed only in a table that is this thread's alone.
    unsafe {
        let close = |first: u32, last: u32, flags: u32| {
            libc::syscall(libc::SYS_close_range, first, last, flags) == 0
        };
        if close(kept + 1, u32::MAX, libc::CLOSE_RANGE_UNSHARE) {
            return kept == 0 || close(0, kept - 1, 0);
        }
        let has_left = libc::unshare(libc::CLONE_FILES) == 0;
        let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX).min(1 << 20) as u32;
        (0..limit).filter(|&fd| has_left && fd != kept).for_each(|fd| _ = libc::close(fd as i32));
        has_left
    }
}

fn hold(socket: BorrowedFd<'_>) -> io::Result<()> {
    send(socket, [leave_shared_table(socket.as_raw_fd() as u32).into()], None)?;
    let mut held = HashMap::new();
    loop {
        let ([word], descriptor) = receive(socket)?;
        let (request, key) = (word % (1 << REQUEST_BITS), word >> REQUEST_BITS);
        match request {
            KEEP => held.extend(descriptor.map(|descriptor| (key, descriptor))),
            CLOSE => drop(held.remove(&key)),
            _ => {}
        }
        let descriptor = held.get(&key).map(OwnedFd::as_fd);
        let answer = |lent| send(socket, [descriptor.is_some().into()], lent);
        // The kernel limits the descriptors that one user has in transit.
        answer(descriptor.filter(|_| request == LEND)).or_else(|_| answer(None))?;
    }
}

impl HoldingThread {
    fn start() -> io::Result<HoldingThread> {
        let (socket, theirs) = net::socketpair(
            AddressFamily::UNIX,
            SocketType::SEQPACKET,
            SocketFlags::CLOEXEC,
            None,
        )?;
        let number = theirs.as_raw_fd();
        // SAFETY: the number stays open in whichever table the thread ends up with.
        threads::spawn("relight-holder", move || hold(unsafe { BorrowedFd::borrow_raw(number) }))?;
        match receive(socket.as_fd()) {
            Ok(([1], _)) => drop(theirs),
            _ => _ = theirs.into_raw_fd(),
        }
        Ok(HoldingThread { socket, is_full: false })
    }

    fn request(
        &self,
        request: u64,
        key: u64,
        descriptor: Option<BorrowedFd<'_>>,
    ) -> io::Result<()> {
        send(self.socket.as_fd(), [key << REQUEST_BITS | request], descriptor)
    }

    fn answer(&self) -> io::Result<([u64; 1], Option<OwnedFd>)> {
        receive(self.socket.as_fd())
    }

    fn ask(
        &self,
        request: u64,
        key: u64,
        descriptor: Option<BorrowedFd<'_>>,
    ) -> io::Result<([u64; 1], Option<OwnedFd>)> {
        self.request(request, key, descriptor)?;
        self.answer()
    }
}

fn out_of_descriptors() -> io::Error {
    io::Error::from_raw_os_error(libc::EMFILE)
}

impl Holder {
    pub fn keep(&mut self, descriptor: BorrowedFd<'_>) -> io::Result<Held> {
        self.keys_made += 1;
        let (key, known) = (self.keys_made, self.threads.len());
        for thread in 0..=known {
            if thread == known {
                self.threads.push(HoldingThread::start()?);
            }
            let holding = &mut self.threads[thread];
            holding.is_full = holding.is_full || holding.ask(KEEP, key, Some(descriptor))?.0 == [0];
            if !holding.is_full {
                return Ok(Held { thread, key });
            }
        }
        Err(out_of_descriptors())
    }

    /// A duplicate in the process's own table.
    pub fn lend(&self, held: &Held) -> io::Result<OwnedFd> {
        self.threads[held.thread].ask(LEND, held.key, None)?.1.ok_or_else(out_of_descriptors)
    }

    /// `lend` for many. Nothing else can be asked of the holder until the series is dropped.
    pub fn lend_each<'a>(&'a mut self, held: Vec<&'a Held>) -> Loans<'a> {
        Loans { threads: &self.threads, waiting: held.into(), requested: 0 }
    }

    /// Returns once the descriptor is closed, so that its memory counts as free.
    pub fn close(&mut self, held: Held) {
        let holding = &mut self.threads[held.thread];
        holding.is_full &= holding.ask(CLOSE, held.key, None).is_err();
    }
}

pub struct Loans<'a> {
    threads: &'a [HoldingThread],
    waiting: VecDeque<&'a Held>,
    /// How many of the first of those have been asked for.
    requested: usize,
}

impl Iterator for Loans<'_> {
    type Item = io::Result<OwnedFd>;

    fn next(&mut self) -> Option<io::Result<OwnedFd>> {
        let first = *self.waiting.front()?;
        if self.requested <= LOANS_AHEAD / 2 {
            for held in self.waiting.iter().take(LOANS_AHEAD).skip(self.requested) {
                if let Err(error) = self.threads[held.thread].request(LEND, held.key, None) {
                    self.waiting.truncate(self.requested);
                    return Some(Err(error));
                }
                self.requested += 1;
            }
        }
        self.waiting.pop_front();
        self.requested -= 1;
        Some(self.threads[first.thread].answer().and_then(|it| it.1.ok_or_else(out_of_descriptors)))
    }
}

impl Drop for Loans<'_> {
    /// An answer that was left unread would be taken for that of the next request.
    fn drop(&mut self) {
        let requested = self.waiting.iter().take(self.requested);
        requested.for_each(|held| _ = self.threads[held.thread].answer());
    }
}
