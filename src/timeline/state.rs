//! The timeline of one domain, and the ways of looking at it that do not wait.

use super::busy::{BusyList, Listed};
use super::evidence::{Evidence, Involvement};
use super::progress::{Progress, Span};
use super::queue::{Marker, Queue, StreamKind, StreamOwner};
use super::stagger::Stagger;
use super::stops::{Observer, Seen, Stops};
use super::suspects::{Name, Names};
use super::uses::Uses;
use crate::domain::{Domain, Workload, is_ready};
use crate::task::Task;
use crate::{Deadline, Fault, Overdue, Result};
use relight_sys::types::CUstream;
use std::sync::Arc;
use std::time::Duration;

/// The driver holds a query only behind a call that waits for the GPU, so one that takes this long
/// has found it busy.
const QUERY_PATIENCE: Duration = Duration::from_millis(50);

/// How many dropped streams are asked about when a new one is made.
const DROPPED_AT_ONCE: usize = 64;

/// Lock order: the busy list or a buffer's uses, then a stream's progress, then the stops. None is
/// held across a driver call.
pub(crate) struct Timeline {
    pub(super) domain: Arc<Domain>,
    pub(super) busy: BusyList<Queue>,
    /// Whether each use of a buffer waits for its uses on other streams.
    pub(super) orders_streams: bool,
    pub(super) evidence: Evidence,
    pub stagger: Stagger,
    stops: Arc<Stops>,
    names: Names,
}

impl Timeline {
    pub fn new(domain: &Arc<Domain>, orders_streams: bool) -> Arc<Timeline> {
        let timeline = Arc::new(Timeline {
            domain: domain.clone(),
            busy: BusyList::new(),
            orders_streams,
            evidence: Evidence::default(),
            stagger: Stagger::new(),
            stops: Arc::default(),
            names: Names::default(),
        });
        let _ = domain.workload.set(Arc::downgrade(&timeline) as _);
        timeline
    }

    pub fn add_stream(
        &self,
        raw: CUstream,
        kind: StreamKind,
        owner: Box<dyn StreamOwner>,
    ) -> Arc<Queue> {
        Arc::new(Queue::new(raw, kind, owner, Progress::new(self.stops.clone())))
    }

    /// The index under which a launch of this kernel is remembered.
    pub fn name(&self, kernel: &str) -> Name {
        self.names.index_of(kernel)
    }

    /// Whether there is work that has not been seen to finish.
    #[inline(always)]
    pub fn is_busy(&self) -> bool {
        self.busy.is_busy()
    }

    /// The streams that have such work.
    pub fn busy_streams(&self) -> Vec<Arc<Queue>> {
        self.busy.prune(<[_]>::to_vec)
    }

    /// Whether the GPU is running some of that work. It never gets stuck in the driver.
    pub fn is_running(self: &Arc<Self>) -> bool {
        Workload::is_running(self.clone())
    }

    /// Whether the job with this observer has work that has not been seen to finish.
    pub fn has_work_of(&self, job: Observer) -> bool {
        self.busy.peek(|busy| busy.iter().any(|it| it.progress.owners().contains(&job.thread)))
    }

    /// What the job with this observer had unfinished when things went wrong.
    pub fn involvement_of(&self, job: Observer) -> Involvement {
        self.evidence.about(job)
    }

    /// Whether `observer` has been given an error for stopped work.
    pub fn has_told_of_stop(&self, observer: Observer) -> bool {
        self.stops.has_told(observer)
    }

    /// The work that may still use a buffer.
    pub fn unfinished_uses(&self, uses: &Uses) -> Vec<Span> {
        let mut spans = match uses.is_exposed() {
            true => self.busy.prune(|busy| busy.iter().map(|queue| queue.span()).collect()),
            false => uses.spans(),
        };
        spans.retain(|span| !span.has_finished());
        spans
    }

    /// Lets go of every stream, at teardown.
    pub fn abandon(&self) {
        self.busy.take_all().iter().for_each(|queue| queue.progress.abandon());
    }

    /// Asks the driver whether the stream is idle, and returns the position reached if it is.
    #[track_caller]
    pub(super) fn look_at(&self, queue: &Queue) -> Result<Option<u64>> {
        let position = queue.progress.queued();
        // SAFETY: this is inside the gate.
        let is_idle = self.domain.call(|api| unsafe { queue.query(api) })?;
        Ok(is_idle.then_some(position).inspect(|&position| queue.progress.finish(position)))
    }

    /// Asks the driver about every busy stream. It tells nobody of stops.
    #[track_caller]
    pub fn refresh(&self) -> Result<()> {
        for queue in self.busy_streams() {
            self.look_at(&queue)?;
        }
        Ok(())
    }

    /// Gives back streams that were dropped with work on them, and that nobody will wait for.
    #[track_caller]
    pub fn release_dropped_streams(&self) -> Result<()> {
        let dropped: Vec<_> = self.busy.prune(|busy| {
            let dropped = busy.iter().filter(|queue| Arc::strong_count(queue) == 1);
            dropped.rev().take(DROPPED_AT_ONCE).cloned().collect()
        });
        for queue in dropped {
            self.look_at(&queue)?;
        }
        self.busy.prune(|_| Ok(()))
    }

    /// Whether all of the stream's work has finished. Stopped work is an error.
    #[track_caller]
    pub fn poll_stream(&self, queue: &Queue) -> Result<bool> {
        let Some(position) = self.look_at(queue)? else { return Ok(false) };
        self.report_stop(&queue.progress, position).map(|()| true)
    }

    /// The same for `span`, after which `marker` was recorded.
    #[track_caller]
    pub fn poll_marker(&self, marker: &Marker, span: &Span) -> Result<bool> {
        // SAFETY: the event is alive inside the gate.
        if !self.domain.call(|api| is_ready(unsafe { api.cuEventQuery(marker.raw.0) }))? {
            return Ok(false);
        }
        span.progress.finish(span.position);
        self.report_stop(&span.progress, span.position).map(|()| true)
    }

    #[inline]
    fn fail_if_stopped(&self, is_stopped: bool) -> Result<()> {
        if is_stopped { Err(self.domain.timeout(Overdue::Stopped)) } else { Ok(()) }
    }

    /// Fails if this thread has yet to hear of a stop in the finished work up to `position`.
    #[inline]
    pub(super) fn report_stop(&self, progress: &Progress, position: u64) -> Result<()> {
        self.fail_if_stopped(progress.tell_of_stop(Observer::current, position))
    }

    pub(super) fn report_stops(&self, seen: Seen) -> Result<()> {
        self.fail_if_stopped(self.stops.tell(Observer::current(), seen))
    }

    /// Fails if this thread has yet to hear that the work which last wrote a buffer was stopped.
    pub fn report_stopped_write(&self, uses: &Uses) -> Result<()> {
        self.domain.check()?;
        self.fail_if_stopped(uses.tell_of_stop())
    }
}

impl Workload for Timeline {
    fn is_running(self: Arc<Self>) -> bool {
        if !self.busy.peek(|busy| busy.iter().any(|queue| !queue.is_idle())) {
            return false;
        }
        // The work may have finished unseen. A fault ends it too, but only a kill then frees a
        // thread that is stuck.
        let ask = move |_: &_| self.refresh().is_err() || self.is_busy();
        Task::spawn("relight-query", ask).wait(&Deadline::after(QUERY_PATIENCE)).unwrap_or(true)
    }

    fn name_suspects(&self, fault: &mut Fault) {
        self.busy.peek(|busy| {
            self.evidence.note_loss(busy);
            for Queue { progress, recent, .. } in busy.iter().map(|queue| &**queue) {
                recent.accuse(progress.finished() + 1..progress.queued() + 1, &self.names, fault);
            }
        });
    }
}
