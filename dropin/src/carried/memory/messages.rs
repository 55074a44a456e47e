//! Messages of a few words and at most one descriptor, over Unix sockets.

use rustix::io::retry_on_intr;
use rustix::net::{self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};

pub fn send<const N: usize>(
    socket: BorrowedFd<'_>,
    words: [u64; N],
    descriptor: Option<BorrowedFd<'_>>,
) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let (mut control, bytes) = (SendAncillaryBuffer::new(&mut space), words.map(u64::to_ne_bytes));
    if descriptor.is_some() {
        control.push(SendAncillaryMessage::ScmRights(descriptor.as_slice()));
    }
    let parts = [IoSlice::new(bytes.as_flattened())];
    retry_on_intr(|| net::sendmsg(socket, &parts, &mut control, SendFlags::NOSIGNAL))?;
    Ok(())
}

/// A descriptor for which the table has no room does not arrive.
pub fn receive<const N: usize>(socket: BorrowedFd<'_>) -> io::Result<([u64; N], Option<OwnedFd>)> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let (mut control, mut bytes) = (RecvAncillaryBuffer::new(&mut space), [[0; 8]; N]);
    let received = retry_on_intr(|| {
        let mut parts = [IoSliceMut::new(bytes.as_flattened_mut())];
        net::recvmsg(socket, &mut parts, &mut control, RecvFlags::CMSG_CLOEXEC)
    })?;
    if received.bytes != size_of_val(&bytes) {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    let descriptor = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    });
    Ok((bytes.map(u64::from_ne_bytes), descriptor))
}
