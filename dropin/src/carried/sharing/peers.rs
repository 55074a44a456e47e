//! The socket on which a process answers for its IPC handles, and asking on another's.
//!
//! Its name is abstract, so that it goes with the process. Any user can connect to such a name or
//! take it over, so each side checks that the other is the same user.

use crate::carried::memory::messages;
use crate::gate::threads;
use crate::locks::{Lock, Rank};
use rustix::net::sockopt::{self, Timeout};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};
use std::time::Duration;

/// How long an owner gets to answer. It does not while it maps its memory in a recovery.
const FOR_ANSWER: Duration = Duration::from_secs(30);
const FOR_QUESTION: Duration = Duration::from_secs(1);

/// A process, by the random number in its socket's name.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Peer(pub u64);

pub type Words = [u64; 3];
pub type Answer = Option<(Words, OwnedFd)>;

static OWN: Lock<Option<Peer>> = Lock::new(Rank::Leaf);
static LISTENER: AtomicI32 = AtomicI32::new(-1);

fn socket(flags: SocketFlags) -> io::Result<OwnedFd> {
    let flags = flags | SocketFlags::CLOEXEC;
    Ok(net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)?)
}

fn check_user(connection: &OwnedFd) -> io::Result<()> {
    match sockopt::socket_peercred(connection)?.uid == rustix::process::geteuid() {
        true => Ok(()),
        false => Err(io::ErrorKind::PermissionDenied.into()),
    }
}

/// This process, if it has begun to answer.
pub fn own() -> Option<Peer> {
    *OWN.lock()
}

/// Begins to answer with `answer`, unless that has been done.
pub fn serve(answer: fn(Words) -> Answer) -> io::Result<Peer> {
    /// A child that kept the socket would make its parent seem alive.
    extern "C" fn in_child() {
        // SAFETY: the thread that owns the descriptor does not exist in the child.
        unsafe { libc::close(LISTENER.swap(-1, Relaxed)) };
    }
    let mut own = OWN.lock();
    if let Some(own) = *own {
        return Ok(own);
    }
    let (peer, listener) = (Peer(RandomState::new().hash_one(())), socket(SocketFlags::empty())?);
    net::bind(&listener, &peer.address()?)?;
    net::listen(&listener, libc::SOMAXCONN)?;
    let number = listener.as_raw_fd();
    threads::spawn("relight-ipc", move || {
        loop {
            match net::accept_with(&listener, SocketFlags::CLOEXEC) {
                Ok(connection) => _ = answer_one(&connection, answer),
                // The process is out of descriptors for now.
                Err(_) => std::thread::sleep(Duration::from_millis(10)),
            }
        }
    })?;
    LISTENER.store(number, Relaxed);
    // SAFETY: the handler makes one call, which is safe in a forked child.
    unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
    Ok(*own.insert(peer))
}

fn answer_one(connection: &OwnedFd, answer: fn(Words) -> Answer) -> io::Result<()> {
    check_user(connection)?;
    sockopt::set_socket_timeout(connection, Timeout::Recv, Some(FOR_QUESTION))?;
    let (words, descriptor) = answer(messages::receive(connection.as_fd())?.0).unzip();
    let descriptor = descriptor.as_ref().map(OwnedFd::as_fd);
    messages::send(connection.as_fd(), words.unwrap_or_default(), descriptor)
}

impl Peer {
    fn address(self) -> io::Result<SocketAddrUnix> {
        Ok(SocketAddrUnix::new_abstract_name(format!("relight-ipc-{:016x}", self.0).as_bytes())?)
    }

    pub fn ask(self, question: Words) -> io::Result<Answer> {
        let connection = socket(SocketFlags::empty())?;
        for which in [Timeout::Send, Timeout::Recv] {
            sockopt::set_socket_timeout(&connection, which, Some(FOR_ANSWER))?;
        }
        let address = self.address()?;
        rustix::io::retry_on_intr(|| net::connect(&connection, &address))?;
        check_user(&connection)?;
        messages::send(connection.as_fd(), question, None)?;
        let (words, descriptor) = messages::receive(connection.as_fd())?;
        Ok(descriptor.map(|descriptor| (words, descriptor)))
    }

    pub fn has_ended(self) -> bool {
        let knock = || Ok(net::connect(socket(SocketFlags::NONBLOCK)?, &self.address()?)?);
        knock().is_err_and(|error: io::Error| error.kind() == io::ErrorKind::ConnectionRefused)
    }
}
