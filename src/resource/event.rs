//! Points in a stream.

use super::debug_as;
#[cfg(doc)]
use crate::Error;
use crate::context::{Marker, Name, Queue, is_ready};
use crate::{Result, Stream};
use std::sync::Arc;
use std::time::Duration;

/// A point in a stream, which can be waited for and timed.
pub struct Event {
    pub(super) marker: Marker,
    queue: Arc<Queue>,
    position: u64,
}

debug_as!(Event, position);

impl Stream {
    /// Marks the end of what has been queued so far.
    ///
    /// # Errors
    /// [The usual errors](Error).
    #[doc(alias = "cuEventCreate", alias = "cuEventRecord")]
    #[track_caller]
    pub fn record_event(&self) -> Result<Event> {
        self.check_not_capturing("an event")?;
        let (marker, position) = (self.generation().marker(0)?, self.queue.position());
        self.queue.record(&marker)?;
        Ok(Event { marker, queue: self.queue.clone(), position })
    }

    /// Holds back what is queued from now on until `event` has been reached.
    ///
    /// # Errors
    /// If the event is another context's, or [as usual](Error).
    #[doc(alias = "cuStreamWaitEvent")]
    #[track_caller]
    pub fn wait_event(&self, event: &Event) -> Result<()> {
        self.check_not_capturing("a wait for an event")?;
        event.marker.handle.belongs_to(self.generation(), "event")?;
        // SAFETY: both are alive in this generation.
        self.queue.submit(Name::NONE, |api, stream| unsafe {
            api.cuStreamWaitEvent(stream, event.marker.raw.0, 0)
        })
    }
}

impl Event {
    /// Whether the stream has got this far. It does not wait.
    ///
    /// # Errors
    /// [The usual errors](Error).
    #[doc(alias = "cuEventQuery")]
    #[track_caller]
    pub fn is_reached(&self) -> Result<bool> {
        // SAFETY: the event is alive inside the gate.
        self.queue.generation().call(|api| is_ready(unsafe { api.cuEventQuery(self.marker.raw.0) }))
    }

    /// Waits until the stream has got this far, or the current [`Deadline`](crate::Deadline).
    ///
    /// # Errors
    /// [The usual errors](Error).
    #[doc(alias = "cuEventSynchronize")]
    #[track_caller]
    pub fn synchronize(&self) -> Result<()> {
        self.queue.wait_for_marker(&self.marker, self.position)?;
        self.queue.generation().reclaim_if_idle()
    }

    /// Waits for both events, and gives the device's time from `start` to this one, or zero if
    /// this one came first.
    ///
    /// # Errors
    /// If `start` is another context's, or [as usual](Error).
    #[doc(alias = "cuEventElapsedTime")]
    #[track_caller]
    pub fn since(&self, start: &Event) -> Result<Duration> {
        let generation = self.queue.generation();
        start.marker.handle.belongs_to(generation, "event")?;
        start.synchronize()?;
        self.synchronize()?;
        let mut milliseconds = 0.0;
        // SAFETY: both events are alive inside the gate.
        generation.call(|api| unsafe {
            api.cuEventElapsedTime(&mut milliseconds, start.marker.raw.0, self.marker.raw.0)
        })?;
        Ok(Duration::try_from_secs_f32(milliseconds / 1000.0).unwrap_or_default())
    }
}
