//! Stream capture.

use super::call::Call;
use super::graphs;
use crate::carried::graphs::known;
use crate::driver::Outcome;
use crate::driver::types::{CUgraph, CUstream, Out};
use crate::fault::culprit::captured;
use crate::work::captures::{self, Capture};
use crate::work::effect::Stream;

/// Whether work on `stream` goes into a graph.
#[inline]
pub fn is_capturing(stream: Stream) -> bool {
    let mut status = 0u32;
    // SAFETY: the stream is the program's, and the pointer is to a live value.
    captures::count() > 0
        && unsafe { cu!(cuStreamIsCapturing(stream.handle, &mut status)) }.is_ok()
        && status != 0
}

/// `graph` is the program's graph that the capture adds to, or zero.
pub fn begin(call: &Call, stream: CUstream, graph: CUgraph) -> Outcome {
    let _streams = captures::STREAMS.lock();
    call.forward()?;
    // A fault ends captures unseen.
    if captures::count() == 0 {
        captured::start_afresh();
    }
    captures::begin(call.stream(stream), Capture { context: call.local.context(), graph });
    Ok(())
}

pub fn end(call: &Call, stream: CUstream, made: Out<CUgraph>) -> Outcome {
    let (stream, outcome) = (call.stream(stream), call.forward());
    let ended = (!is_capturing(stream)).then(|| captures::end(stream)).flatten();
    outcome?;
    // The program need not ask for a graph that it has already.
    match (ended.map_or(0, |capture| capture.graph), made.read().unwrap_or(0)) {
        (0, 0) => {}
        // This is the body of a graph that is still being captured, and is read with that.
        (given @ 1.., _) if !known::lock().graphs.contains_key(&given) => {}
        (0, graph) | (graph, _) => {
            graphs::read_graph(call, graph);
            captured::note_end(graph);
        }
    }
    Ok(())
}

/// A fault ends every capture.
pub fn get_status(call: &Call, status: Out<u32>) -> Outcome {
    call.forward_or(|| status.write(0))
}
