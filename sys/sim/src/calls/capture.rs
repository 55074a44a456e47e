//! Stream capture. Other streams join one by waiting for an event that was recorded in it.

use super::{Call, Out, Outcome};
use crate::handles::Id;
use crate::world::{Capture, Operation};
use relight_sys::Code;
use relight_sys::types::*;
use std::collections::BTreeSet;
use std::ffi::c_uint;

impl Call<'_> {
    fn captures(&mut self) -> impl Iterator<Item = &mut Capture> {
        self.copy.streams.values_mut().filter_map(|stream| stream.capture.as_mut())
    }

    fn capture_of(&mut self, stream: CUstream) -> Outcome<&mut Capture> {
        self.stream(stream)?.capture.as_mut().ok_or(Code::ILLEGAL_STATE)
    }

    pub(super) fn capture_operation(&mut self, stream: CUstream, operation: Operation) -> Outcome {
        let own = self.capture_of(stream)?;
        let (origin, after) = (own.origin, own.tail.clone());
        let operations = &mut self.capture_of(origin as _)?.operations;
        let index = operations.len();
        operations.push((operation, after));
        self.capture_of(stream)?.tail = vec![index];
        Ok(())
    }

    /// If the event was last recorded in an open capture, its origin and what the event follows.
    pub(super) fn captured_event(&mut self, event: CUevent) -> Option<(Id, Vec<usize>)> {
        self.captures().find_map(|it| Some((it.origin, it.events.get(&(event as Id))?.clone())))
    }

    pub(super) fn forget_captured_event(&mut self, event: CUevent) {
        self.captures().for_each(|capture| _ = capture.events.remove(&(event as Id)));
    }

    /// Has the stream's next operation follow `tail` too, in the capture that `origin` began.
    pub(super) fn follow_in_capture(
        &mut self,
        stream: CUstream,
        origin: Id,
        tail: Vec<usize>,
    ) -> Outcome {
        let own =
            self.stream(stream)?.capture.get_or_insert(Capture { origin, ..Capture::default() });
        if own.origin != origin {
            own.is_spoilt = true;
            return Err(Code::STREAM_CAPTURE_MERGE);
        }
        own.tail.extend(tail);
        own.tail.sort_unstable();
        own.tail.dedup();
        Ok(())
    }

    pub fn cuStreamBeginCapture_v2(&mut self, stream: CUstream, mode: c_uint) -> Outcome {
        let (origin, is_global) = (stream as Id, mode == CU_STREAM_CAPTURE_MODE_GLOBAL);
        match &mut self.stream(stream)?.capture {
            Some(_) => return Err(Code::ILLEGAL_STATE),
            none => *none = Some(Capture { origin, is_global, ..Capture::default() }),
        }
        Ok(())
    }

    pub unsafe fn cuStreamEndCapture(&mut self, stream: CUstream, graph: *mut CUgraph) -> Outcome {
        let own = self.capture_of(stream)?;
        if own.origin != stream as Id {
            return Err(Code::STREAM_CAPTURE_UNMATCHED);
        }
        let (operations, tail) = (std::mem::take(&mut own.operations), own.tail.clone());
        let streams = self.copy.streams.values_mut();
        let parts = streams.filter_map(|it| it.capture.take_if(|it| it.origin == stream as Id));
        if parts.filter(|part| part.is_spoilt).count() > 0 {
            return Err(Code::STREAM_CAPTURE_INVALIDATED);
        }
        // Each operation must lead to the origin's end, directly or through another.
        let followed = operations.iter().flat_map(|(_, after)| after).chain(&tail);
        if followed.collect::<BTreeSet<_>>().len() < operations.len() {
            return Err(Code::STREAM_CAPTURE_UNJOINED);
        }
        unsafe { graph.put(self.build_graph(operations)? as _) }
    }

    pub unsafe fn cuStreamIsCapturing(&mut self, stream: CUstream, status: *mut c_uint) -> Outcome {
        let capture = self.stream(stream)?.capture.as_ref();
        unsafe { status.put(capture.map_or(0, |capture| 1 + c_uint::from(capture.is_spoilt))) }
    }
}
