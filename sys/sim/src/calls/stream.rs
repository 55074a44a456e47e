//! Streams and events.

use super::{BLOCKED, Call, Out, Outcome};
use crate::handles::Id;
use crate::world::{Operation, Stream, Thing};
use relight_sys::Code;
use relight_sys::types::*;
use std::ffi::{c_int, c_uint};
use std::time::Instant;

/// With this many operations queued, the next one blocks, as measured.
const QUEUE_LIMIT: usize = 1022;

impl Call<'_> {
    /// The stream, in a context that works.
    pub(super) fn stream(&mut self, stream: CUstream) -> Outcome<&mut Stream> {
        let context = self.context()?;
        // 1 and 2 are the legacy stream and the thread's own.
        let default = self.thread().stack.last().copied().unwrap_or(context);
        let id = if stream as Id <= 2 { default } else { stream as Id };
        match self.copy.streams.get_mut(&id) {
            Some(stream) if stream.context == context && !stream.is_destroyed => Ok(stream),
            _ => {
                self.machine
                    .violation(format!("{}: stream {id:#x} is stale or foreign", self.function));
                Err(Code::INVALID_HANDLE)
            }
        }
    }

    pub(super) fn enqueue(&mut self, stream: CUstream, operation: Operation) -> Outcome {
        if self.stream(stream)?.queue.len() >= QUEUE_LIMIT {
            self.advance();
        }
        match self.stream(stream)? {
            Stream { capture: Some(_), .. } => self.capture_operation(stream, operation)?,
            Stream { queue, .. } if queue.len() < QUEUE_LIMIT => queue.push_back(operation),
            _ => return Err(BLOCKED),
        }
        Ok(())
    }

    fn event(&mut self, event: CUevent) -> Outcome<(&mut Option<u64>, Option<Instant>)> {
        self.thing(event as Id, |thing| match thing {
            Thing::Event { pending, reached } => Some((pending, *reached)),
            _ => None,
        })
    }

    pub unsafe fn cuStreamCreateWithPriority(
        &mut self,
        stream: *mut CUstream,
        _: c_uint,
        _: c_int,
    ) -> Outcome {
        let (context, green, id) = (self.context()?, self.current_green(), self.new_handle());
        self.copy.streams.insert(id, Stream { context, green, ..Stream::default() });
        unsafe { stream.put(id as _) }
    }

    pub unsafe fn cuStreamCreate(&mut self, stream: *mut CUstream, flags: c_uint) -> Outcome {
        unsafe { self.cuStreamCreateWithPriority(stream, flags, 0) }
    }

    pub fn cuStreamDestroy_v2(&mut self, stream: CUstream) -> Outcome {
        let found = self.stream(stream)?;
        (found.is_destroyed, found.capture) = (true, None);
        if found.queue.is_empty() {
            self.copy.streams.remove(&(stream as Id));
            self.copy.handles.free(stream as Id);
        }
        Ok(())
    }

    pub fn cuStreamQuery(&mut self, stream: CUstream) -> Outcome {
        if let Some(capture) = &mut self.stream(stream)?.capture {
            capture.is_spoilt = true;
            return Err(Code::STREAM_CAPTURE_UNSUPPORTED);
        }
        self.disturb_captures()?;
        self.advance();
        if self.stream(stream)?.queue.is_empty() { Ok(()) } else { Err(Code::NOT_READY) }
    }

    pub fn cuStreamSynchronize(&mut self, stream: CUstream) -> Outcome {
        self.cuStreamQuery(stream)
            .map_err(|code| if code == Code::NOT_READY { BLOCKED } else { code })
    }

    pub fn cuStreamWaitEvent(&mut self, stream: CUstream, event: CUevent, _: c_uint) -> Outcome {
        let pending = *self.event(event)?.0;
        match self.captured_event(event) {
            Some((origin, tail)) => self.follow_in_capture(stream, origin, tail),
            None => self.enqueue(stream, Operation::Await(pending)),
        }
    }

    pub fn cuLaunchHostFunc(&mut self, stream: CUstream, function: usize, data: usize) -> Outcome {
        self.enqueue(stream, Operation::Callback { function, data, stream: None })
    }

    pub fn cuStreamAddCallback(
        &mut self,
        stream: CUstream,
        function: usize,
        data: usize,
        _: c_uint,
    ) -> Outcome {
        self.enqueue(stream, Operation::Callback { function, data, stream: Some(stream as usize) })
    }

    /// Events that block come in batches, so that a test can have handles which a replay moves.
    pub unsafe fn cuEventCreate(&mut self, event: *mut CUevent, flags: c_uint) -> Outcome {
        const BLOCKING_SYNC: c_uint = 1;
        let context = self.context()?;
        let id = match self.machine.borrows_addresses && flags & BLOCKING_SYNC != 0 {
            true => self.copy.handles.next_of_batch(),
            false => self.new_handle(),
        };
        self.copy.things.insert(id, (Some(context), Thing::Event { pending: None, reached: None }));
        unsafe { event.put(id as _) }
    }

    pub fn cuEventDestroy_v2(&mut self, event: CUevent) -> Outcome {
        self.remove(event as Id, |thing| matches!(thing, Thing::Event { .. }))?;
        self.forget_captured_event(event);
        Ok(())
    }

    pub fn cuEventRecord(&mut self, event: CUevent, stream: CUstream) -> Outcome {
        self.event(event)?;
        self.forget_captured_event(event);
        if let Some(capture) = &mut self.stream(stream)?.capture {
            capture.events.insert(event as Id, capture.tail.clone());
        } else {
            self.copy.records_made += 1;
            let number = self.copy.records_made;
            self.enqueue(stream, Operation::Record(event as Id, number))?;
            *self.event(event)?.0 = Some(number);
        }
        Ok(())
    }

    pub fn cuEventQuery(&mut self, event: CUevent) -> Outcome {
        if let Some((origin, _)) = self.captured_event(event) {
            self.stream(origin as _)?.capture.iter_mut().for_each(|it| it.is_spoilt = true);
            return Err(Code::CAPTURED_EVENT);
        }
        self.disturb_captures()?;
        self.advance();
        if self.event(event)?.0.is_none() { Ok(()) } else { Err(Code::NOT_READY) }
    }

    pub fn cuEventSynchronize(&mut self, event: CUevent) -> Outcome {
        self.cuEventQuery(event)
            .map_err(|code| if code == Code::NOT_READY { BLOCKED } else { code })
    }

    pub unsafe fn cuEventElapsedTime(
        &mut self,
        milliseconds: *mut f32,
        start: CUevent,
        end: CUevent,
    ) -> Outcome {
        let (start, end) = self.event(start)?.1.zip(self.event(end)?.1).ok_or(Code::NOT_READY)?;
        let seconds = (end - start).as_secs_f32() - (start - end).as_secs_f32();
        unsafe { milliseconds.put(seconds * 1000.0) }
    }
}
