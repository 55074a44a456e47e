//! Streams, and the flag by which their kernels can be asked to stop.

use super::debug_as;
use crate::context::{Generation, Handle, Object, Pinned};
use crate::domain::Raw;
use crate::timeline::{Capture, Flag, Queue, StreamKind, Timeline};
use crate::{Context, Deadline, Error, Result};
use relight_sys::types::{CU_STREAM_NON_BLOCKING, CUstream};
use std::ops::RangeInclusive;
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

/// A queue of copies and launches that run in order. It never waits for the default stream.
pub struct Stream {
    pub(super) generation: Arc<Generation>,
    pub(super) queue: Arc<Queue>,
}

/// A kernel argument: the address of a 32-bit word that becomes 1 when a wait on this stream
/// misses its deadline. A kernel that polls it and returns keeps its context alive.
///
/// The work that was then unfinished may be partial. Each thread that sees it finish, by any wait,
/// poll or read and however late, gets [`Overdue::Stopped`](crate::Overdue::Stopped) once. Work that
/// is queued later runs whole.
///
/// `ptx/relight.cuh` and `ptx/cooperate.ptx` have the kernel's side.
pub struct StopFlag {
    pub(super) generation: Arc<Generation>,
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
        Stream::create(&self.current()?, priority, StreamKind::Owned)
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
            self.current()?
                .domain
                .call(|api| api.cuCtxGetStreamPriorityRange(&mut least, &mut most))
        }?;
        Ok(most..=least)
    }
}

impl Stream {
    #[track_caller]
    pub(super) fn create(
        generation: &Arc<Generation>,
        priority: i32,
        kind: StreamKind,
    ) -> Result<Stream> {
        generation.timeline.release_dropped_streams()?;
        let (handle, raw) = Handle::create(generation.clone(), |api| {
            let mut raw = null_mut();
            // SAFETY: the pointer is to a live value.
            unsafe { api.cuStreamCreateWithPriority(&mut raw, CU_STREAM_NON_BLOCKING, priority) }?;
            Ok((Object::Stream(Raw(raw)), raw))
        })?;
        Ok(Stream::of(handle, raw, kind))
    }

    /// A stream that is to record for `capture`, and never runs anything.
    #[track_caller]
    pub(super) fn create_in(
        generation: &Arc<Generation>,
        capture: &Arc<Capture>,
    ) -> Result<Stream> {
        let stream = Stream::create(generation, 0, StreamKind::Capturing)?;
        let _ = stream.queue.capture.set(capture.clone());
        Ok(stream)
    }

    pub(super) fn of(handle: Handle, raw: CUstream, kind: StreamKind) -> Stream {
        let generation = handle.generation.clone();
        Stream { queue: generation.timeline.add_stream(raw, kind, Box::new(handle)), generation }
    }

    #[inline(always)]
    pub(super) fn timeline(&self) -> &Timeline {
        &self.generation.timeline
    }

    /// Waits after a launch, if the context asks for that.
    #[inline(always)]
    #[track_caller]
    pub(super) fn after_launch(&self) -> Result<()> {
        let must_wait =
            self.generation.recipe.sync_launches && self.queue.kind != StreamKind::Capturing;
        if must_wait {
            crate::hint::rarely();
            return self.synchronize();
        }
        Ok(())
    }

    /// Refuses what a graph cannot record.
    pub(super) fn check_not_capturing(&self, what: &str) -> Result<()> {
        if self.queue.kind == StreamKind::Capturing {
            return Error::invalid(format!(
                "a graph cannot record {what}; do it on the stream itself"
            ));
        }
        Ok(())
    }

    /// Refuses what would spoil a host's capture of a borrowed stream, or be drawn into it.
    #[track_caller]
    pub(super) fn check_host_is_not_capturing(&self) -> Result<()> {
        // SAFETY: the stream is alive inside the gate.
        let ask = |api: &_| unsafe { self.queue.is_captured_by_host(api) };
        if self.queue.kind == StreamKind::Borrowed && self.generation.domain.call(ask)? {
            return Error::invalid(
                "the host is capturing the borrowed stream; do this once that has ended",
            );
        }
        self.generation.domain.check()
    }

    /// Waits for everything queued so far, until the current [`Deadline`] if there is one.
    ///
    /// # Errors
    /// [The usual errors](Error). This is where most kernel faults are noticed.
    #[doc(alias = "cuStreamSynchronize")]
    #[inline]
    #[track_caller]
    pub fn synchronize(&self) -> Result<()> {
        self.timeline().wait(&self.queue)?;
        self.generation.release_unused()
    }

    /// Waits for everything queued so far, until `deadline`.
    ///
    /// # Errors
    /// [`Error::Timeout`] says what became of an overdue kernel. Otherwise [as usual](Error).
    #[inline]
    #[track_caller]
    pub fn synchronize_by(&self, deadline: &Deadline) -> Result<()> {
        let _scope = deadline.enter();
        self.synchronize()
    }

    /// Whether everything queued so far has finished. It does not wait.
    ///
    /// # Errors
    /// [The usual errors](Error), and a timeout if it has finished because it was [stopped](StopFlag).
    #[doc(alias = "cuStreamQuery")]
    #[track_caller]
    pub fn is_idle(&self) -> Result<bool> {
        self.check_not_capturing("a query")?;
        self.timeline().poll_stream(&self.queue)
    }

    /// The flag for this stream's kernels to poll.
    ///
    /// # Errors
    /// [The usual errors](Error).
    #[track_caller]
    pub fn stop_flag(&self) -> Result<StopFlag> {
        self.check_not_capturing("the making of a stop flag")?;
        self.generation.domain.check()?;
        let address = self.queue.flag_address(|| {
            let Pinned { handle, pages, address } =
                Pinned::zeroed(&self.generation, size_of::<u32>())?;
            let set = move |is_up: bool| {
                // SAFETY: the page is aligned and alive, and the host touches it only here.
                unsafe { AtomicU32::from_ptr(pages.as_mut_ptr().cast()) }
                    .store(is_up.into(), SeqCst);
            };
            Ok((Flag { address, _owner: Box::new(handle) }, Box::new(set)))
        })?;
        Ok(StopFlag { generation: self.generation.clone(), queue: self.queue.clone(), address })
    }
}

impl Drop for Stream {
    /// The timeline holds a stream that has had work, until it next looks at its list.
    fn drop(&mut self) {
        if !crate::fork::is_child() {
            self.timeline().is_busy();
        }
    }
}
