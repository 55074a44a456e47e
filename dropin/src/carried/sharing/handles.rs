//! The 64 bytes of an IPC handle, and the owner's answer to whoever opens one.

use super::events;
use super::peers::{self, Answer, Peer, Words};
use crate::carried::memory::{self, chunks::Owner};
use crate::driver::Outcome;
use crate::driver::settings::say;
use relight::Code;
use std::io::ErrorKind;
use std::os::fd::OwnedFd;

/// It sets our handles apart from the driver's, and ends in the version of this exchange.
const MARK: u64 = u64::from_ne_bytes(*b"relight1");

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Subject {
    Memory,
    Event,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Handle {
    owner: Peer,
    subject: Subject,
    /// The owner's address or event, and a number that no other thing there has had.
    place: usize,
    serial: u64,
}

/// This process, which answers for its handles from now on.
pub fn serving() -> Outcome<Peer> {
    peers::serve(answer).map_err(|error| {
        say(format_args!(
            "CUDA IPC needs a Unix socket and a thread ({error}); raise the limits on open files \
             and processes"
        ));
        Code::OPERATING_SYSTEM.into()
    })
}

/// For memory the words are the length of its chunk, and its offset and length in that.
fn answer([subject, place, serial]: Words) -> Answer {
    if subject == Subject::Event as u64 {
        return Some((Words::default(), events::descriptor_of(place as usize, serial)?));
    }
    let memory = memory::lock();
    let found = memory.chunks.find(place as usize)?;
    let is_meant = found.serial == serial && matches!(found.owner, Owner::Context(_));
    let (chunk, physical) = memory.chunks.physical_at(found.start).filter(|_| is_meant)?;
    let words = [chunk.len(), found.start - chunk.start, found.bytes].map(|it| it as u64);
    Some((words, memory.store.descriptor_of(physical).ok()?))
}

impl Handle {
    pub fn new(subject: Subject, place: usize, serial: u64) -> Outcome<Handle> {
        Ok(Handle { owner: serving()?, subject, place, serial })
    }

    pub fn to_bytes(self) -> [u8; 64] {
        let words = [MARK, self.owner.0, self.subject as u64, self.place as u64, self.serial];
        let mut bytes = [0; 64];
        bytes[..size_of_val(&words)].copy_from_slice(words.map(u64::to_ne_bytes).as_flattened());
        bytes
    }

    /// Nothing, unless it is one of ours for this subject.
    pub fn from_bytes(bytes: [u8; 64], subject: Subject) -> Option<Handle> {
        let [mark, owner, its_subject, place, serial] =
            std::array::from_fn(|at| u64::from_ne_bytes(bytes.as_chunks().0[at]));
        let handle = Handle { owner: Peer(owner), subject, place: place as usize, serial };
        (mark == MARK && its_subject == subject as u64).then_some(handle)
    }

    /// Asks the owner. A code cannot say what is wrong, so a message does.
    pub fn open(self) -> Outcome<(Words, OwnedFd)> {
        // As the driver does.
        if peers::own() == Some(self.owner) {
            return Err(Code::INVALID_CONTEXT.into());
        }
        let problem = match self.owner.ask([self.subject as u64, self.place as u64, self.serial]) {
            Ok(Some(answer)) => return Ok(answer),
            Ok(None) => "its owner has freed it, or one of the two processes has too many open \
                         files; keep it alive until it has been opened"
                .into(),
            Err(error) => match error.kind() {
                ErrorKind::ConnectionRefused => "its owner has ended, or is in another network \
                                                 namespace; keep it running until this is opened"
                    .into(),
                ErrorKind::PermissionDenied | ErrorKind::ConnectionReset => {
                    "its owner is another user's, or has just ended; run both as one user".into()
                }
                _ => format!("its owner did not answer ({error}); see whether that is stopped"),
            },
        };
        say(format_args!("an IPC handle cannot be opened: {problem}"));
        Err(Code::INVALID_HANDLE.into())
    }
}
