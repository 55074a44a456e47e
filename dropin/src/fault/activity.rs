//! Asking whether streams still have work, without spoiling a capture or blocking the asker.

use crate::carried::progress;
use crate::driver::{Outcome, contexts};
use crate::gate::{passage, threads};
use crate::work::effect::{Span, Stream};
use crate::work::{captures, tracker};
use relight::Code;
use std::sync::mpsc;

/// Asks whether a stream in `which` has work. That is done on a thread of its own, since a query
/// blocks behind a launch whose queue is full. If the thread cannot start, no answer is sent.
pub fn ask(which: impl Fn(Stream) -> bool + Send + 'static) -> mpsc::Receiver<bool> {
    let (sender, answer) = mpsc::channel();
    let _ = threads::spawn("relight-query", move || {
        threads::with_local(|local| {
            let _inside = passage::enter(local);
            let _ = sender.send(any_has_work(which, false));
        });
    });
    answer
}

/// The same question, on this thread, which must be inside the gate. If it `is_a_wait`, the program
/// will take the answer to mean that its work is done.
pub fn any_has_work(which: impl Fn(Stream) -> bool, is_a_wait: bool) -> bool {
    let _alive = contexts::LIVES.read();
    let (streams, mut finished) = (captures::STREAMS.lock(), Vec::new());
    let unfinished: Vec<_> = tracker::lock().ledger.unfinished().filter(|it| which(it.0)).collect();
    let has_work = unfinished.into_iter().any(|(stream, context, ticket)| {
        // SAFETY: neither the stream nor its context can be destroyed meanwhile.
        let answer = unsafe { query(stream, context, is_a_wait) };
        if answer.is_ok() && progress::is_saved(stream) {
            finished.push(Span::Stream(stream, ticket));
        }
        // Nobody else can ask about a private stream, so that counts as busy.
        stream.is_private() || answer.is_err_and(|failure| failure.code == Code::NOT_READY)
    });
    drop(streams);
    finished.into_iter().for_each(progress::finish);
    has_work
}

unsafe fn query(stream: Stream, context: usize, is_a_wait: bool) -> Outcome {
    let mut capture = 0u32;
    // SAFETY: passed on to the caller, and the pointer is to a live value.
    let query = || unsafe {
        cu!(cuStreamIsCapturing(stream.handle, &mut capture))?;
        if capture != 0 {
            return Err(Code::ILLEGAL_STATE.into());
        }
        if is_a_wait {
            progress::save(stream)?;
        }
        cu!(cuStreamQuery(stream.handle))
    };
    match stream.can_be_named() {
        // SAFETY: passed on to the caller.
        true => unsafe { contexts::within(context, || contexts::beside_captures(query)) },
        false => Err(Code::INVALID_HANDLE.into()),
    }
}
