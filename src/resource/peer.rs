//! Copies between contexts, which may be on different GPUs and in different copies of the driver.

use super::copy::check_apart;
use super::transfer::{finish, zeroed_vec};
use crate::{DeviceSlice, Result, Stream};
use bytemuck::Pod;
use std::sync::Arc;

/// A copy goes in pieces of this size, between which a deadline or a cancellation can end it.
const PIECE: usize = 64 << 20;

impl Stream {
    /// Waits for this stream and for `peer`, and copies from a buffer of `peer`'s context to one
    /// of this stream's. The two may be on different GPUs.
    ///
    /// The copy has finished on return, so that neither context is left depending on the other.
    /// The driver makes it if both are in the same shared copy. A private context shares no
    /// addresses with any other, so its values pass through host memory, 64 MiB at a time.
    ///
    /// # Errors
    /// As [`Stream::write`] on this stream and [`Stream::read`] on `peer`, or if the two sides
    /// overlap. The target may then be partly written. [`Context::is_healthy`] tells which context
    /// a sticky error is from.
    ///
    /// [`Context::is_healthy`]: crate::Context::is_healthy
    #[doc(alias = "cuMemcpyPeer", alias = "cuMemcpyPeerAsync")]
    #[track_caller]
    pub fn copy_from_peer<'a, 'b, T: Pod>(
        &self,
        to: impl Into<DeviceSlice<'a, T>>,
        peer: &Stream,
        from: impl Into<DeviceSlice<'b, T>>,
    ) -> Result<()> {
        let from = from.into();
        let to = self.target(to.into(), from.len)?.cast::<u8>()?;
        let from = peer.source(from, from.len)?.cast::<u8>()?;
        self.check_not_capturing("a copy that waits")?;
        self.check_host_is_not_capturing().and(peer.check_host_is_not_capturing())?;
        let (ours, theirs) = (&self.generation, &peer.generation);
        let share_addresses = Arc::ptr_eq(ours, theirs)
            || !(ours.domain.is_private() || theirs.domain.is_private())
                && ours.recipe.driver.is(&theirs.recipe.driver);
        if share_addresses {
            check_apart(to.address, from.address, to.len)?;
        }
        self.wait_before_lending(to.handle.uses.write())?;
        peer.wait_before_lending(from.handle.uses.read())?;
        match share_addresses {
            true => self.copy_in_driver(to, peer, from),
            false => self.copy_through_host(to, peer, from),
        }
    }

    #[track_caller]
    fn copy_in_driver(
        &self,
        to: DeviceSlice<'_, u8>,
        peer: &Stream,
        from: DeviceSlice<'_, u8>,
    ) -> Result<()> {
        let (ours, theirs) = (&self.generation.domain, &peer.generation.domain);
        // The copy is made in our context, which would not notice a fault or a reset of theirs.
        theirs.ask_for_fault()?;
        let copy_piece_at = |at: usize| {
            self.copy_piece(at, |api, stream| {
                let bytes = PIECE.min(to.len - at);
                let (to, from) = (to.address + at as u64, from.address + at as u64);
                // SAFETY: each piece is within both sides, and both contexts are alive inside their
                // gates until it has finished.
                let copy = || unsafe {
                    let (target, source) = (ours.context.0, theirs.context.0);
                    finish(
                        api,
                        stream,
                        api.cuMemcpyPeerAsync(to, target, from, source, bytes, stream),
                    )
                };
                // A gate that has shut stays shut, so the query below reports it.
                theirs.gate.pass(copy).unwrap_or(Ok(()))
            })
        };
        let copied = (0..to.len).step_by(PIECE).try_for_each(copy_piece_at);
        copied.and(ours.check()).and(theirs.ask_for_fault())?;
        self.timeline().note_finished_write(&self.queue, &to.handle.uses);
        Ok(())
    }

    #[track_caller]
    fn copy_through_host(
        &self,
        to: DeviceSlice<'_, u8>,
        peer: &Stream,
        from: DeviceSlice<'_, u8>,
    ) -> Result<()> {
        let mut staging = zeroed_vec(to.len.min(PIECE), "allocate room for a copy")?;
        for (index, (to, from)) in to.chunks(PIECE)?.zip(from.chunks(PIECE)?).enumerate() {
            if index > 0 {
                self.admit_next_piece()?;
            }
            peer.read(&mut staging[..from.len], from)?;
            self.write(to, &staging[..to.len])?;
        }
        peer.generation.domain.check().and(self.generation.domain.check())
    }
}
