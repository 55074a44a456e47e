//! Streams, and the flag by which their kernels can be asked to stop.

use super::debug_as;
use crate::context::{Generation, Kind, Object, Queue, Raw, pages};
use crate::{Context, Deadline, Error, Result};
use relight_sys::types::CU_STREAM_NON_BLOCKING;
use std::ops::RangeInclusive;
use std::ptr::null_mut;
use std::sync::Arc;

/// A queue of copies and launches that run in order. It never waits for the default stream.
pub struct Stream {
    pub(super) queue: Arc<Queue>,
}

/// A kernel argument: the address of a 32-bit word that becomes 1 when a wait on this stream
/// misses its deadline. A kernel that polls it and returns keeps its context alive.
///
/// `ptx/relight.cuh` and `ptx/cooperate.ptx` have the kernel's side.
pub struct StopFlag {
    pub(super) queue: Arc<Queue>,
    pub(super) address: u64,
}

debug_as!(Stream);
debug_as!(StopFlag, address);

impl Context {
    /// Makes a stream of the default priority.
    ///
    /// # Errors
    /// [The usual errors](Error).
    #[doc(alias = "cuStreamCreate")]
    #[track_caller]
    pub fn create_stream(&self) -> Result<Stream> {
        self.create_stream_with_priority(0)
    }

    /// Makes a stream. Lower numbers run first, and the driver clamps them to
    /// [`Context::stream_priorities`].
    ///
    /// # Errors
    /// [The usual errors](Error).
    #[doc(alias = "cuStreamCreateWithPriority")]
    #[track_caller]
    pub fn create_stream_with_priority(&self, priority: i32) -> Result<Stream> {
        Stream::create(&self.current()?, priority, Kind::Owned)
    }

    /// The device's priorities, from the most urgent to the least.
    ///
    /// # Errors
    /// [The usual errors](Error).
    #[doc(alias = "cuCtxGetStreamPriorityRange")]
    #[track_caller]
    pub fn stream_priorities(&self) -> Result<RangeInclusive<i32>> {
        let (mut least, mut most) = (0, 0);
        // SAFETY: both pointers are to live integers.
        unsafe {
            self.current()?.call(|api| api.cuCtxGetStreamPriorityRange(&mut least, &mut most))
        }?;
        Ok(most..=least)
    }
}

impl Stream {
    #[track_caller]
    pub(super) fn create(
        generation: &Arc<Generation>,
        priority: i32,
        kind: Kind,
    ) -> Result<Stream> {
        let (handle, raw) = generation.create_blocking(|api| {
            let mut raw = null_mut();
            // SAFETY: the pointer is to a live value.
            unsafe { api.cuStreamCreateWithPriority(&mut raw, CU_STREAM_NON_BLOCKING, priority) }?;
            Ok((Object::Stream(Raw(raw)), raw))
        })?;
        Ok(Stream { queue: Queue::new(handle, raw, kind) })
    }

    #[inline]
    pub(super) fn generation(&self) -> &Arc<Generation> {
        self.queue.generation()
    }

    /// Refuses what a graph cannot record.
    pub(super) fn check_not_capturing(&self, what: &str) -> Result<()> {
        if self.queue.kind == Kind::Capturing {
            return Error::invalid(format!(
                "a graph cannot record {what}; do it on the stream itself"
            ));
        }
        Ok(())
    }

    /// Waits for everything queued so far, until the current [`Deadline`] if there is one.
    ///
    /// # Errors
    /// [The usual errors](Error). This is where most kernel faults are noticed.
    #[doc(alias = "cuStreamSynchronize")]
    #[inline]
    #[track_caller]
    pub fn synchronize(&self) -> Result<()> {
        self.queue.wait()
    }

    /// Waits for everything queued so far, until `deadline`.
    ///
    /// # Errors
    /// [`Error::Timeout`] says what became of an overdue kernel. Otherwise [as usual](Error).
    #[inline]
    #[track_caller]
    pub fn synchronize_by(&self, deadline: &Deadline) -> Result<()> {
        let _scope = deadline.enter();
        self.queue.wait()
    }

    /// Whether everything queued so far has finished. It does not wait.
    ///
    /// # Errors
    /// [The usual errors](Error).
    #[doc(alias = "cuStreamQuery")]
    #[track_caller]
    pub fn is_idle(&self) -> Result<bool> {
        self.check_not_capturing("a query")?;
        let position = self.queue.position();
        // SAFETY: this is inside the gate.
        let is_idle = self.generation().call(|api| unsafe { self.queue.query(api) })?;
        if is_idle {
            self.queue.confirm(position);
        }
        Ok(is_idle)
    }

    /// The flag for this stream's kernels to poll.
    ///
    /// # Errors
    /// [The usual errors](Error).
    #[track_caller]
    pub fn stop_flag(&self) -> Result<StopFlag> {
        self.check_not_capturing("the making of a stop flag")?;
        self.generation().check()?;
        let page = || self.generation().pin(pages::anonymous(size_of::<u32>())?, None);
        let address = self.queue.flag.get_or_try_init(page)?.address;
        Ok(StopFlag { queue: self.queue.clone(), address })
    }
}
