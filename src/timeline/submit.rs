//! Queueing work on a stream, and noting it in the timeline.

use super::busy::Listed;
use super::progress::Span;
use super::queue::{Marker, Queue, StreamKind};
use super::stagger::Turn;
use super::state::Timeline;
use super::stops::Observer;
use super::suspects::Name;
use super::uses::{Use, Uses};
use crate::domain::{CallKind, Site};
use crate::hint::rarely;
use crate::{Deadline, Error, Overdue, Result, fork};
use relight_sys::types::{CU_EVENT_DISABLE_TIMING, CUstream};
use relight_sys::{Api, CallError, Code};
use std::panic::Location;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

/// The driver blocks a launch when about a thousand are queued, and then blocks queries of that
/// stream too. So a marker is recorded at this interval, and with two outstanding, relight waits
/// for the older one itself, where it can keep a deadline. The device never runs dry.
const PACE: u64 = 256;

#[cold]
fn ended_capture() -> CallError {
    let mut error = CallError::missing("a stream whose capture has ended");
    error.code = Some(Code::ILLEGAL_STATE);
    error
}

impl Timeline {
    /// Queues an operation that has these `uses` of buffers. It is a kernel if it has a name.
    #[inline(always)]
    #[track_caller]
    pub fn submit(
        &self,
        queue: &Arc<Queue>,
        name: Name,
        uses: &[Use<'_>],
        mut work: impl FnMut(&Api, CUstream) -> Result<(), CallError>,
    ) -> Result<()> {
        let (site, progress) = (Location::caller(), &*queue.progress);
        let is_pace_due = progress.queued() >= queue.paced.load(Relaxed) + PACE;
        let is_capturing = queue.kind == StreamKind::Capturing;
        let is_special = self.orders_streams | is_capturing | self.stagger.is_on();
        let mut _turn = None;
        if is_pace_due | progress.flag_state().is_up() | is_special {
            rarely();
            self.prepare(queue, uses)?;
            _turn = (name != Name::NONE).then(|| self.take_turn(queue)).flatten();
        }
        let kind = match queue.kind {
            _ if name == Name::NONE => CallKind::Quick,
            StreamKind::Owned => CallKind::OwnLaunch,
            _ => CallKind::Launch,
        };
        let mut position = None;
        let queued = self.domain.call_as(
            kind,
            site,
            #[inline(always)]
            |api| {
                let result;
                (result, position) = self.count(
                    queue,
                    name,
                    site,
                    #[inline(always)]
                    || {
                        let first = work(api, queue.raw.0);
                        first
                            .or_else(|it| self.domain.again_if_taken(it, || work(api, queue.raw.0)))
                    },
                );
                result
            },
        );
        if !uses.is_empty() {
            return queued.and(self.note_uses(queue, position, uses, site));
        }
        queued
    }

    /// Does what must come before an operation. `submit` calls it whenever there is something.
    #[inline(never)]
    #[track_caller]
    pub fn prepare(&self, queue: &Arc<Queue>, uses: &[Use<'_>]) -> Result<()> {
        fork::check()?;
        queue.capture_pass()?;
        if queue.kind == StreamKind::Owned {
            self.pace(queue)?;
        }
        self.lower_flag(queue)?;
        if self.orders_streams && queue.kind != StreamKind::Capturing {
            for it in uses {
                for (span, marker) in it.uses.conflicts(&queue.progress, it.writes) {
                    self.queue_wait(queue, &marker, span, Location::caller())?;
                }
                for span in it.uses.writes_elsewhere(&queue.progress) {
                    self.report_stop(&span.progress, span.position)?;
                }
            }
        }
        Ok(())
    }

    /// Comes before a launch, which keeps the result until it has been counted.
    #[inline(never)]
    fn take_turn(&self, queue: &Queue) -> Option<Turn<'_>> {
        let job = Observer::current();
        if !self.stagger.is_on() || !job.is_job() || queue.kind == StreamKind::Capturing {
            return None;
        }
        let is_in_the_way = |other: &&Arc<Queue>| {
            let mut launches =
                (!other.is_idle()).then(|| other.recent.job_launches()).into_iter().flatten();
            launches.any(|it| it.job != job.thread && !other.progress.has_finished(it.position))
        };
        let is_clear = || {
            let others: Vec<_> =
                self.busy.peek(|busy| busy.iter().filter(is_in_the_way).cloned().collect());
            // If the context is lost, the launch will say so.
            others.iter().all(|other| matches!(self.look_at(other), Ok(Some(_))))
        };
        let is_in_time = |deadline: Option<&Deadline>| deadline.is_none_or(|it| it.check().is_ok());
        let may_wait = || self.domain.is_open() && Deadline::with_current(is_in_time);
        self.stagger.take_turn(may_wait, is_clear)
    }

    /// Runs `work`, which queues one operation, and gives that a position unless it only went into
    /// a graph. It must be called inside the gate, so that teardown finds the stream busy.
    #[inline(always)]
    pub fn count<T>(
        &self,
        queue: &Arc<Queue>,
        name: Name,
        site: Site,
        work: impl FnOnce() -> Result<T, CallError>,
    ) -> (Result<T, CallError>, Option<u64>) {
        if queue.kind == StreamKind::Capturing {
            rarely();
            // `prepare` has refused an ended capture, unless another thread has ended it since.
            return match queue.capture_pass() {
                Ok(_pass) => (work(), None),
                Err(_) => (Err(ended_capture()), None),
            };
        }
        let (result, position) = queue.progress.count(Observer::at_work(), work);
        queue.recent.note(position, if result.is_ok() { name } else { Name::NONE }, site);
        self.busy.note_work(queue);
        (result, Some(position))
    }

    /// Notes the `uses` of the operation at `position`, if there was one.
    #[inline(never)]
    pub fn note_uses(
        &self,
        queue: &Arc<Queue>,
        position: Option<u64>,
        uses: &[Use<'_>],
        site: Site,
    ) -> Result<()> {
        if queue.kind == StreamKind::Capturing {
            // A graph can be replayed on any stream.
            uses.iter().for_each(|it| it.uses.expose());
        }
        let Some(position) = position else { return Ok(()) };
        let marker = self.orders_streams.then(|| self.mark(queue, CU_EVENT_DISABLE_TIMING, site));
        let marker = marker.transpose().map(|marked| marked.map(|(marker, _)| Arc::new(marker)));
        for it in uses {
            it.uses.note(&queue.progress, position, it.writes, marker.clone().unwrap_or(None));
        }
        marker.map(drop)
    }

    /// Notes a write to a buffer that has finished already. It has a position like any operation,
    /// so that it is known to come after a stop.
    #[track_caller]
    pub fn note_finished_write(&self, queue: &Queue, uses: &Uses) {
        Observer::at_work();
        if let Some(position) = queue.progress.count_finished() {
            queue.recent.note(position, Name::NONE, Location::caller());
            uses.note(&queue.progress, position, true, None);
        }
    }

    /// Records a new event, and returns it with the work that comes before it.
    pub fn mark(&self, queue: &Queue, flags: u32, site: Site) -> Result<(Marker, Span)> {
        let (marker, span) = (queue.owner.new_marker(flags, site)?, queue.span());
        self.record(queue, &marker, site).map(|()| (marker, span))
    }

    /// Holds the stream's later work back until `span`, after which `marker` was recorded. It tells
    /// of stops that `span` has had so far. One that is yet to come passes on to that later work.
    #[track_caller]
    pub fn submit_wait(&self, queue: &Arc<Queue>, marker: &Marker, span: Span) -> Result<()> {
        self.prepare(queue, &[])?;
        self.queue_wait(queue, marker, span.clone(), Location::caller())?;
        self.report_stop(&span.progress, span.position)
    }

    fn queue_wait(
        &self,
        queue: &Arc<Queue>,
        marker: &Marker,
        span: Span,
        site: Site,
    ) -> Result<()> {
        self.domain.call_as(CallKind::Quick, site, |api| {
            // SAFETY: both are alive inside the gate.
            let wait = || unsafe { api.cuStreamWaitEvent(queue.raw.0, marker.raw.0, 0) };
            let (result, position) = self.count(queue, Name::NONE, site, wait);
            result?;
            position.into_iter().for_each(|it| queue.progress.note_wait(it, span.clone()));
            Ok(())
        })
    }

    /// Refuses a launch once the deadline has passed, so that a loop of short kernels ends too.
    #[inline(always)]
    #[track_caller]
    pub fn admit_launch(&self, queue: &Arc<Queue>) -> Result<()> {
        match Deadline::with_current(|deadline| deadline.is_some()) {
            true => {
                rarely();
                self.admit_in_time(queue)
            }
            false => Ok(()),
        }
    }

    #[inline(never)]
    #[track_caller]
    fn admit_in_time(&self, queue: &Arc<Queue>) -> Result<()> {
        match Deadline::with_current(|deadline| deadline.map_or(Ok(()), Deadline::check)) {
            Err(Error::Timeout { .. }) if queue.kind == StreamKind::Capturing => Ok(()),
            Err(Error::Timeout { .. }) => {
                self.wait(queue)?;
                Err(self.domain.timeout(Overdue::Stopped))
            }
            other => other,
        }
    }

    /// Clears a stop flag that an earlier deadline left up, so that new work runs whole. If the
    /// overdue kernel is still running, the flag is cleared in the stream's order, behind it.
    #[track_caller]
    fn lower_flag(&self, queue: &Arc<Queue>) -> Result<()> {
        let Some(flag) = queue.flag.get().filter(|_| queue.progress.flag_state().is_up()) else {
            return Ok(());
        };
        self.look_at(queue)?;
        // A host's capture would take the clearing into its graph.
        if queue.kind != StreamKind::Owned {
            return Ok(());
        }
        let site = Location::caller();
        self.domain.call_as(CallKind::Quick, site, |api| {
            // SAFETY: the flag is a word that lives as long as the stream.
            let clear = || unsafe { api.cuMemsetD32Async(flag.address, 0, 1, queue.raw.0) };
            match queue.progress.lower_flag_in_order(clear)? {
                // It is counted only now, so that it is no part of the stop.
                true => self.count(queue, Name::NONE, site, || Ok(())).0,
                false => Ok(()),
            }
        })
    }

    #[track_caller]
    fn pace(&self, queue: &Arc<Queue>) -> Result<()> {
        let is_due = || queue.progress.queued() >= queue.paced.load(SeqCst) + PACE;
        if !is_due() {
            return Ok(());
        }
        let (limit, site) = (queue.paced.load(SeqCst).saturating_sub(PACE), Location::caller());
        let mut markers = Deadline::current()
            .lock(&queue.markers)
            .map_err(|error| self.stop_overdue(error, std::slice::from_ref(queue), site))?;
        // A stream that is often waited for needs no marker. Making one can take long, since the
        // driver lets other threads' copies go first.
        queue.paced.fetch_max(queue.progress.finished(), SeqCst);
        if !is_due() {
            return Ok(());
        }
        let position = queue.progress.queued();
        if let Some((marker, at)) = markers.front().filter(|(_, at)| *at <= limit) {
            self.reach_marker(marker, &queue.progress.span_to(*at))?;
        }
        let has_spare = markers.front().is_some_and(|(_, at)| queue.progress.has_finished(*at));
        let marker = match has_spare.then(|| markers.pop_front()).flatten() {
            Some((marker, _)) => marker,
            None => queue.owner.new_marker(CU_EVENT_DISABLE_TIMING, site)?,
        };
        self.record(queue, &marker, site)?;
        markers.push_back((marker, position));
        queue.paced.store(position, SeqCst);
        Ok(())
    }
}
