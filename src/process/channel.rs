//! Frames on a socket: a 32-bit length, then that many bytes of CBOR values.

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags};
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

const HEADER: usize = size_of::<u32>();

/// The protocol's own messages need this much room, however small the limit on jobs.
const LEAST_LIMIT: usize = 1 << 20;

/// An answer usually comes within this time, and waking from sleep would take as long again.
pub(super) const SPIN: Duration = Duration::from_micros(200);

/// Why a message did not get across.
#[derive(Debug)]
pub(crate) enum Trouble {
    /// The other side has gone.
    Closed,
    /// The other side sent this, or did this, and cannot be trusted further.
    Broken(String),
    /// The wait was given up. It can be taken up again.
    Late(crate::Error),
}

/// One end. It never blocks; waiting is its owner's business.
pub(crate) struct Channel {
    socket: OwnedFd,
    pub most_bytes: usize,
    incoming: Vec<u8>,
    outgoing: Vec<u8>,
    sent: usize,
}

/// The values in one frame, to be read in order.
pub(crate) struct Frame(std::io::Cursor<Vec<u8>>);

impl Frame {
    pub fn next<T: DeserializeOwned>(&mut self) -> Result<T, String> {
        ciborium::from_reader(&mut self.0).map_err(|error| match error {
            ciborium::de::Error::Semantic(_, message) => message,
            other => other.to_string(),
        })
    }
}

impl Channel {
    pub fn new(socket: OwnedFd) -> Channel {
        Channel {
            socket,
            most_bytes: LEAST_LIMIT,
            incoming: Vec::new(),
            outgoing: Vec::new(),
            sent: 0,
        }
    }

    pub fn socket(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }

    /// Makes the next frame to send. After an error there is none.
    pub fn stage(
        &mut self,
        head: &impl Serialize,
        body: &(impl Serialize + ?Sized),
    ) -> Result<(), String> {
        let mut frame = std::mem::take(&mut self.outgoing);
        self.sent = 0;
        frame.clear();
        frame.extend([0; HEADER]);
        ciborium::into_writer(head, &mut frame).map_err(|error| error.to_string())?;
        let before = frame.len();
        ciborium::into_writer(body, &mut frame)
            .map_err(|error| format!("cannot be encoded ({error})"))?;
        let (bytes, most) = (frame.len() - before, self.most_bytes);
        let length = u32::try_from(frame.len() - HEADER).ok().filter(|_| bytes <= most);
        let length =
            length.ok_or_else(|| format!("takes {bytes} bytes, over the limit of {most}"))?;
        frame[..HEADER].copy_from_slice(&length.to_le_bytes());
        self.outgoing = frame;
        Ok(())
    }

    /// Sends what it can, and returns whether that was all.
    pub fn flush(&mut self) -> Result<bool, Trouble> {
        while self.sent < self.outgoing.len() {
            let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
            match net::send(&self.socket, &self.outgoing[self.sent..], flags) {
                Ok(count) => self.sent += count,
                Err(Errno::AGAIN | Errno::INTR) => return Ok(false),
                Err(_) => return Err(Trouble::Closed),
            }
        }
        Ok(true)
    }

    /// Reads what has come, and returns a frame once it is whole. Memory grows only with the
    /// bytes that really arrive.
    pub fn receive(&mut self) -> Result<Option<Frame>, Trouble> {
        loop {
            let announced =
                self.incoming.first_chunk().map(|&header| u32::from_le_bytes(header) as usize);
            let most = self.most_bytes.saturating_add(LEAST_LIMIT);
            if let Some(bytes) = announced.filter(|&bytes| bytes > most) {
                return Err(Trouble::Broken(format!("it announced a message of {bytes} bytes")));
            }
            let (have, whole) = (self.incoming.len(), HEADER + announced.unwrap_or(0));
            if announced.is_some() && have == whole {
                let mut frame = std::io::Cursor::new(std::mem::take(&mut self.incoming));
                frame.set_position(HEADER as u64);
                return Ok(Some(Frame(frame)));
            }
            self.incoming.resize(whole.min(have + (1 << 18)), 0);
            let read = net::recv(&self.socket, &mut self.incoming[have..], RecvFlags::DONTWAIT);
            self.incoming.truncate(have + read.map_or(0, |(count, _)| count));
            match read {
                Ok((1.., _)) => {}
                Err(Errno::AGAIN | Errno::INTR) => return Ok(None),
                _ => return Err(Trouble::Closed),
            }
        }
    }

    /// The child's way to send: it has nothing else to attend to.
    pub fn flush_all(&mut self) -> Result<(), Trouble> {
        while !self.flush()? {
            await_any([(self.socket(), PollFlags::OUT)], None);
        }
        Ok(())
    }

    /// The child's way to receive.
    pub fn await_frame(&mut self) -> Result<Frame, Trouble> {
        let start = Instant::now();
        loop {
            if let Some(frame) = self.receive()? {
                return Ok(frame);
            }
            if start.elapsed() > SPIN {
                await_any([(self.socket(), PollFlags::IN)], None);
            }
        }
    }

    /// Returns whether there was room for it.
    pub fn send_descriptor(&self, descriptor: BorrowedFd<'_>) -> Result<bool, Trouble> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let (mut extra, list) = (net::SendAncillaryBuffer::new(&mut space), [descriptor]);
        extra.push(net::SendAncillaryMessage::ScmRights(&list));
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        match net::sendmsg(&self.socket, &[IoSlice::new(&[0])], &mut extra, flags) {
            Ok(_) => Ok(true),
            Err(Errno::AGAIN | Errno::INTR) => Ok(false),
            Err(Errno::PIPE | Errno::CONNRESET) => Err(Trouble::Closed),
            Err(error) => {
                Err(Trouble::Broken(format!("it could not be sent a descriptor: {error}")))
            }
        }
    }

    pub fn await_descriptor(&self) -> Option<OwnedFd> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut extra = net::RecvAncillaryBuffer::new(&mut space);
        rustix::io::retry_on_intr(|| {
            net::recvmsg(
                &self.socket,
                &mut [IoSliceMut::new(&mut [0])],
                &mut extra,
                RecvFlags::CMSG_CLOEXEC,
            )
        })
        .ok()?;
        extra.drain().find_map(|message| match message {
            net::RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
            _ => None,
        })
    }
}

/// Sleeps until one of the descriptors is ready, and says which are.
pub(super) fn await_any<const N: usize>(
    wanted: [(BorrowedFd<'_>, PollFlags); N],
    limit: Option<Duration>,
) -> [bool; N] {
    let mut list = wanted.map(|(fd, events)| PollFd::from_borrowed_fd(fd, events));
    let _ = poll(&mut list, limit.and_then(|limit| Timespec::try_from(limit).ok()).as_ref());
    list.map(|entry| !entry.revents().is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::process::message::{Greeting, Reply, Request};
    use proptest::prelude::*;
    use std::io::Write;
    use std::os::unix::net::UnixStream;

    fn fed(bytes: &[u8]) -> Channel {
        let (ours, mut theirs) = UnixStream::pair().unwrap();
        theirs.write_all(bytes).unwrap();
        Channel::new(ours.into())
    }

    fn framed(head: &impl Serialize) -> Vec<u8> {
        let mut channel = fed(&[]);
        channel.stage(head, &()).unwrap();
        channel.outgoing
    }

    proptest! {
        #[test]
        fn any_bytes_end_in_trouble_and_never_in_a_panic(
            noise in prop::collection::vec(any::<u8>(), 0..200),
            changes in prop::collection::vec((any::<prop::sample::Index>(), any::<u8>()), 0..6),
        ) {
            let mut bytes = framed(&Reply::Failed { message: "no".into(), code: None });
            for (at, byte) in changes {
                *at.get_mut(&mut bytes) = byte;
            }
            bytes.extend((noise.len() as u32).to_le_bytes());
            bytes.extend(noise);
            let mut channel = fed(&bytes);
            let mut frames = 0;
            while let Ok(frame) = channel.receive() {
                let frame = frame.expect("the other side has closed, so nothing is pending").0;
                let copy = || Frame(frame.clone());
                let _ = (copy().next::<Reply>(), copy().next::<Request>(), copy().next::<Greeting>());
                frames += 1;
            }
            prop_assert!(frames <= bytes.len() / HEADER);
        }
    }

    #[test]
    fn a_frame_survives_the_trip() {
        let mut frame = fed(&framed(&Reply::Panicked("é\0".into()))).receive().unwrap().unwrap();
        assert!(matches!(frame.next(), Ok(Reply::Panicked(message)) if message == "é\0"));
    }
}
